"""Where compiled graphs are stored: a run's own in its directory, and others in the cache. Needs no torch to read."""

import hashlib
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec

import deftly
from deftly.data.cache import GRAPH_SUBDIRECTORY, get_cache_directory, list_cached_graphs
from deftly.files import read_json, write_bytes
from deftly.inference.source import PolicySource
from deftly.policies.schema import POLICY_SCHEMA
from deftly.runs.migrations import compute_v1_graph_name
from deftly_runtime.graph import DamagedGraphError, Graph

MAX_CACHE_BYTES = 2**30
"""The oldest graphs are evicted from the cache when it holds more."""


def trace_policy(source: PolicySource, precision: str = "float32", has_prefix: bool = False) -> bytes:
    from deftly.inference.engine import PolicyEngine

    return PolicyEngine(source.load_model(), has_prefix).trace_graph(precision).SerializeToString()


def _list_graph_paths(source: PolicySource) -> list[Path]:
    """Return where the run stores its graph, then where version 1 did. Names are digests, so none goes stale."""
    run = source.run
    assert run is not None
    policy = source.policy
    # A graph gives the whole horizon, so one serves every n_executed.
    policy = policy if policy.has_fixed_execution else policy.with_options({"n_executed": 1})
    policy = policy.map_leaves(lambda leaf: leaf.with_options(leaf.get_options()))
    weights_digest = run.compute_weights_digest()
    identity = msgspec.json.encode([weights_digest, deftly.__version__, POLICY_SCHEMA.encode(policy)])
    names = [hashlib.sha256(identity).hexdigest()[:16]]
    manifest = read_json(run.manifest)
    if manifest["version"] == 1 and not manifest["model"].get("members"):
        names.append(compute_v1_graph_name(manifest["model"], weights_digest, source.policy.get_options()))
    return [run.graphs / f"{name}.onnx" for name in names]


def _read_graph(paths: list[Path]) -> Graph | None:
    for path in paths:
        with suppress(OSError, DamagedGraphError):
            return Graph(path.read_bytes())
    return None


def read_stored_graph(source: PolicySource) -> bytes | None:
    """Return the graph that training compiled for the options of `source`, except perhaps for `n_executed`."""
    graph = _read_graph(_list_graph_paths(source)[:1]) if source.run and source.run.is_finished else None
    return None if graph is None else graph.model


def load_graph(source: PolicySource, precision: str = "float32", has_prefix: bool = False) -> Graph:
    """Return the compiled graph, which is traced only if it is in neither the run nor the cache."""
    if source.run is None or not source.run.is_finished:
        return Graph(trace_policy(source, precision, has_prefix))
    own_paths = _list_graph_paths(source)
    variant = "-prefix" * has_prefix + f"-{precision}" * (precision != "float32")
    cache_path = get_cache_directory() / GRAPH_SUBDIRECTORY / f"{own_paths[0].stem}{variant}.onnx"
    if graph := _read_graph([cache_path] if variant else [*own_paths, cache_path]):
        return graph
    graph = Graph(trace_policy(source, precision, has_prefix))
    with suppress(OSError):  # a robot's disk may be read-only
        write_bytes(cache_path, graph.model)
        paths = sorted(list_cached_graphs(), key=lambda path: -path.stat().st_mtime)
        for path, total_bytes in zip(paths, accumulate([path.stat().st_size for path in paths]), strict=True):
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
    return graph


def store_graph(source: PolicySource) -> Path | None:
    """Compile a finished run into its directory, unless that is done, so that `load` is fast. Return the path."""
    if not source.policy.is_compilable:
        return None
    path = _list_graph_paths(source)[0]
    if _read_graph([path]) is None:
        write_bytes(path, trace_policy(source))
    return path
