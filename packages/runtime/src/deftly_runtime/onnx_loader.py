"""Loads the ONNX file that `deftly export` writes."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from deftly_runtime import metadata
from deftly_runtime.errors import require
from deftly_runtime.graph import Graph
from deftly_runtime.guarded_policy import guard_policy
from deftly_runtime.instructions import Instructions
from deftly_runtime.policy import PREFIX, Policy, bind_empty_prefix


def load(
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    guard: bool = True,
    realtime: bool = True,
    device: str = "cpu",
    **limits: Any,
) -> Policy:
    """Load an exported policy.

    Args:
        path: A file that `deftly export` wrote.
        seed: Seeds the sampling noise.
        guard: False returns the graph's own output.
        realtime: `act` blocks if it is called faster than the control rate. Set it to False in a simulator.
        device: cpu, cuda, tensorrt or coreml: the execution provider of onnxruntime.
        limits: Options of `Guard`.

    Returns:
        A policy whose `act` and `predict` are both guarded.

    Raises:
        InputError: The file is not a readable export, `limits` are invalid, or the file has an unknown action kind.
    """
    graph = Graph(Path(path).expanduser().read_bytes(), device=device)
    require(metadata.KEY in graph.metadata, f"{path} was not written by deftly export.")
    record = json.loads(graph.metadata[metadata.KEY])
    spec, statistics = metadata.decode_metadata(record)
    embeddings = {text: np.array(vector, np.float32) for text, vector in record[metadata.INSTRUCTIONS_KEY].items()}
    supports_blending = PREFIX in graph.inputs
    policy = Policy(
        spec,
        bind_empty_prefix(graph, spec) if supports_blending else graph,
        seed,
        instructions=Instructions(known=embeddings),
        blending=(lambda: graph) if supports_blending else None,
        dataset_statistics=lambda: statistics,
    )
    # Kinds that the migration discards are needed only to stop a motor, which `hold` and `Controller` then refuse.
    require_kinds = any(action["kind"] == "unknown" for action in record["actions"])
    return guard_policy(policy, guard, limits, realtime, require_kinds)
