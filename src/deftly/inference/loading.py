"""Builds the runtime `Policy` of any stored policy. For a compiled run or an exported file, this needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

import deftly_runtime
from deftly.console import log_message
from deftly.errors import require, require_choice
from deftly.files import StrPath
from deftly.inference.graphs import load_graph, store_graph
from deftly.inference.source import PolicySource, build_instructions, open_policy
from deftly.option_types import InferenceOptions, LoadOptions
from deftly.policies.config import POLICY_KIND
from deftly.policies.external_configs import LeRobotPolicyConfig
from deftly.policies.schema import POLICY_SCHEMA
from deftly.specs import ActionKind, PolicySpec
from deftly_runtime.guarded_policy import guard_act, pop_limits
from deftly_runtime.kinds import apply_kinds
from deftly_runtime.policy import Engine, Policy, Projection

if TYPE_CHECKING:
    from deftly.features.demonstrations import Demonstrations
    from deftly.policies.base import PolicyModel

Precision = Literal["float32", "int8"]


def load(
    run: StrPath,
    *,
    compiled: bool = True,
    device: str = "cpu",
    precision: Precision = "float32",
    unfinished: bool = False,
    seed: int | None = None,
    guard: bool = True,
    realtime: bool = False,
    **options: Unpack[LoadOptions],
) -> Policy:
    """Open a policy. Its files are only read. `act` is guarded, and `predict` returns the model's own output.

    Args:
        run: A run directory, a file that `export` wrote, or LeRobot's `pretrained_model` directory.
        compiled: Act through one onnxruntime graph. False runs the same code in eager torch, as policies with a
            frozen vision model always do.
        device: cuda or mps acts in torch on a GPU, which pays only for large networks. An exported file takes
            cuda, tensorrt or coreml, which are execution providers of onnxruntime.
        precision: int8 makes a large backbone faster, at an error that `export` measures.
        unfinished: Accept the last checkpoint of a run that was stopped or that diverged.
        seed: Seeds the sampling noise.
        guard: False leaves `act` unguarded too.
        realtime: For a robot: `act` keeps to the control rate, and refuses observations far outside the training data.
        options: Those of `Guard`; and `n_executed` and the sampling options, in place of the run's own.

    Returns:
        A policy that takes and gives NumPy arrays in the data's units.

    Raises:
        InputError: If `run` is not a finished policy, or an option is invalid for it.
    """
    limits = pop_limits(cast("dict[str, Any]", options))
    require_choice("precision", precision, ("float32", "int8"))
    require(precision == "float32" or (compiled and device == "cpu"), "int8 needs the compiled graph, on the CPU.")
    path = Path(run).expanduser()
    if path.is_file() and path.suffix == ".onnx":
        require(
            not options and compiled and precision == "float32",
            f"How {path} samples was fixed when it was exported. Export it again to change that.",
        )
        policy = deftly_runtime.load(path, seed=seed, guard=False, device=device)
    else:
        policy = load_unguarded(open_policy(path, unfinished, options), compiled, device, precision, seed)
    return guard_act(policy, guard, limits, realtime)


def load_unguarded(
    source: PolicySource,
    compiled: bool = True,
    device: str = "cpu",
    precision: str = "float32",
    seed: int | None = None,
) -> Policy:
    """`load`, for an open policy and without the guard."""
    policy = source.policy
    if source.run is None and source.path.is_file():
        return deftly_runtime.load(source.path, seed=seed, guard=False)
    is_lerobot = isinstance(policy, LeRobotPolicyConfig)
    if is_lerobot and compiled and not policy.is_compilable:
        steps = policy.get_options()["sampling_steps"]
        log_message(f"{source.path} samples {steps} steps. For speed, use the sampler ddim with 10 sampling steps.")
    if compiled and device == "cpu" and (policy.is_compilable or (is_lerobot and precision != "float32")):
        return build_policy(source, partial(load_graph, source, precision), seed)
    require(precision == "float32", "This policy acts in eager torch, which has no int8.")
    return build_eager_policy(source, source.load_model(), seed, device=device, compiled=compiled)


def build_policy(
    source: PolicySource,
    build_engine: Callable[[bool], Engine],
    seed: int | None = None,
    *,
    spec: PolicySpec | None = None,
    projection: Projection | None = None,
) -> Policy:
    """Return an unguarded `Policy` with all that a guard needs. Every operation builds its policy here.

    Args:
        build_engine: Returns the engine, with or without the prefix inputs.
        spec: In place of the policy's own, for a wrapper that takes more noise or other observations.
    """
    return Policy(
        replace(spec or source.policy.get_spec(), actions=source.get_declared_actions()),
        build_engine(False),
        seed,
        instructions=build_instructions(source.policy),
        blending=partial(build_engine, True),
        dataset_statistics=cache(source.load_statistics),
        projection=projection,
    )


def build_eager_policy(
    source: PolicySource,
    model: "PolicyModel",
    seed: int | None = None,
    *,
    device: str = "cpu",
    compiled: bool = False,
    spec: PolicySpec | None = None,
    projection: Projection | None = None,
) -> Policy:
    """`build_policy`, around `model` in torch."""
    from deftly.inference.engine import PolicyEngine

    def build_engine(has_prefix: bool) -> Engine:
        return PolicyEngine(model, has_prefix).move_to(device, compiled).predict_chunk

    return build_policy(source, build_engine, seed, spec=spec or model.spec, projection=projection)


def load_for_data(
    source: PolicySource, demos: "Demonstrations", compiled: bool = True, seed: int | None = None
) -> tuple[Policy, Mapping[str, Any]]:
    """Return a policy, and each of its observations in `demos`, indexed by frame. Sensors come from the cache."""
    sensors = source.policy.get_features().sensors
    if not sensors:
        return load_unguarded(source, compiled, seed=seed), demos.features
    from deftly.features.streams import open_streams

    spec = source.policy.get_spec()
    spec = replace(
        spec,
        observations=spec.observations | {sensor.name: sensor.preprocessed_shape for sensor in sensors},
        modalities={sensor.name: spec.modalities[sensor.name] for sensor in sensors if sensor.input_kind == "raw"},
    )
    policy = build_eager_policy(source, source.load_model(raw_inputs=False), seed, spec=spec)
    return policy, demos.features | open_streams(demos.source, sensors, policy.instructions)


def configure(
    run: StrPath, *, action_kinds: Sequence[ActionKind] = (), **options: Unpack[InferenceOptions]
) -> dict[str, Any]:
    """Make inference options the run's own. The weights do not change.

    Args:
        run: A finished run directory.
        action_kinds: Declares them, for driving a robot: one per action dimension, or one for all.
        options: `n_executed` and the sampling options.

    Returns:
        All of the run's inference options.

    Raises:
        InputError: If an option is invalid for the run.
    """
    source = open_policy(run, options=options)
    if options or action_kinds:
        directory = source.run
        require(directory, f"{run} is not a run directory, so it cannot be changed. Give the options to export.")
        assert directory is not None
        if action_kinds:
            source = source.with_policy(
                source.policy.with_actions(apply_kinds(source.get_declared_actions(), action_kinds))
            )
        config = directory.read_manifest()["config"]
        model = POLICY_SCHEMA.encode(source.config)
        with directory.lock(POLICY_KIND, config, model):
            graph_path = store_graph(source)
            directory.write_manifest(POLICY_KIND, config, model)
            for stale_path in set(directory.graphs.glob("*")) - {graph_path}:
                stale_path.unlink()
    return source.policy.get_options()
