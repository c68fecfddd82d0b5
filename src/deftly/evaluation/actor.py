"""Runs a policy in a batch of simulator episodes, after checking that the two are compatible."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deftly.data.selectors import Selector, parse_selector
from deftly.envs.render_config import RenderConfig, can_render
from deftly.envs.task import INSTRUCTION_INDEX, Observation, Task
from deftly.errors import require
from deftly.specs import ActionDim, Array, PolicySpec, describe_shapes, is_same_rate
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.sensor_spec import SensorSpec
from deftly_runtime.history import stack_history
from deftly_runtime.policy import Policy

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ObservationAdapter:
    """Maps a simulator's observations to a policy's inputs."""

    spec: PolicySpec
    selectors: tuple[Selector, ...]
    """Select the vector inputs from the simulator's keys."""
    render_config: RenderConfig
    sensor_keys: dict[str, str]
    """The simulator's key for each image or point cloud input."""
    instruction_embeddings: dict[str, Array]
    """For each text input, ``(N, D)``: one embedding, or one for each value of `INSTRUCTION_INDEX`."""

    def select_vectors(self, observation: Observation) -> Observation:
        """Return the policy's vector inputs, with the leading dimensions of `observation`."""
        return {selector.name: selector.select_values(observation[selector.key]) for selector in self.selectors}

    def build_inputs(self, histories: Sequence[Sequence[Observation]]) -> Observation:
        """Return the policy's inputs ``{name: (B, n_obs, ...)}``, given all observations so far of B episodes."""
        leading_shape = (len(histories), self.spec.n_obs)
        latest = histories[0][-1]
        keys = {*(selector.key for selector in self.selectors), *self.sensor_keys.values()}
        # Preallocated, because holding every episode's images in a list of copies is several times slower.
        batch = {key: np.empty(leading_shape + latest[key].shape, latest[key].dtype) for key in keys}
        for index, history in enumerate(histories):
            window = stack_history(history, self.spec.n_obs)
            for key in keys:
                batch[key][index] = window[key]
        inputs = self.select_vectors(batch) | {name: batch[key] for name, key in self.sensor_keys.items()}
        for name, table in self.instruction_embeddings.items():
            indices = [history[-1][INSTRUCTION_INDEX][0] if len(table) > 1 else 0 for history in histories]
            inputs[name] = table[indices, None].repeat(self.spec.n_obs, 1)
        return inputs


@dataclass(frozen=True)
class PolicyActor:
    """The batched equivalent of an unguarded `Policy.act`. An episode's state is its noise generator."""

    policy: Policy
    adapter: ObservationAdapter

    def create_episode_state(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, 1])  # independent of the stream that samples the initial state

    def predict_chunks(
        self, histories: Sequence[Sequence[Observation]], episode_states: Sequence[np.random.Generator]
    ) -> list[Array]:
        spec = self.policy.spec
        noise_shape = spec.noise_shape(1)
        noise = np.concatenate([rng.standard_normal(noise_shape, np.float32) for rng in episode_states], axis=-3)
        chunks = self.policy.predict_horizon(self.adapter.build_inputs(histories), noise)
        return list(chunks[:, : spec.n_executed])


def build_actor(policy: Policy, features: FeatureSpec, task: Task, instruction: str | None = None) -> PolicyActor:
    """Match each of a policy's inputs to an observation of `task`.

    Args:
        policy: Its guard, if it has one, is not applied.
        features: The policy's features, which give each input's source key and slice.
        task: The simulator.
        instruction: For a language-conditioned policy. Default: the task's own.

    Returns:
        A picklable actor for `iterate_rollouts`.

    Raises:
        InputError: If the observations, actions or control rates differ. The message shows both sides.
    """
    with task.make_env() as env:
        env_shapes = {key: value.shape for key, value in env.reset(seed=0)[0].items()}
        env_actions = task.actions or (ActionDim(""),) * env.action_space.shape[0]
    spec = policy.spec
    selectors = []
    mismatches = []
    for selector in features.observations:
        if env_shapes.get(selector.key) == selector.source_shape:
            selectors.append(selector)
        elif env_shapes.get(selector.name) == selector.shape:
            selectors.append(Selector(selector.name, selector.name, selector.shape))
        elif (aliased_selector := _resolve_alias(selector, task, env_shapes)) is not None:
            selectors.append(aliased_selector)
        else:
            mismatches.append(f"the observation {selector.name!r}")
    sensor_keys = {}
    embeddings = {}
    goals = {}
    render_shapes: Shapes = {}
    for sensor in features.sensors:
        if sensor.modality.kind == "text":
            require(instruction or task.instructions, f"{task.name} has no instruction. Pass one with --instruction.")
            texts = (task.evaluation_instructions or task.instructions[:1]) if instruction is None else [instruction]
            embeddings[sensor.name] = np.stack(list(map(policy.instructions, texts)))
            continue
        key = _find_sensor_key(sensor, task, env_shapes)
        if key is None or (sensor.is_goal and (task.build_expert is None or key in env_shapes)):
            mismatches.append(f"the observation {sensor.name!r}")
        elif sensor.is_goal:
            sensor_keys[sensor.name] = sensor.name
            goals[sensor.name] = (key, sensor.shape)
        else:
            sensor_keys[sensor.name] = key
            if key not in env_shapes:
                render_shapes[key] = sensor.shape
    require(embeddings or instruction is None, "This policy takes no instruction. Train one with --obs task.")
    if len(env_actions) != len(spec.actions) or any(
        len({policy_dim.kind, env_dim.kind} - {"unknown"}) > 1
        for policy_dim, env_dim in zip(spec.actions, env_actions, strict=True)
    ):
        mismatches.append("the actions")
    if not is_same_rate(spec.rate, task.rate):
        mismatches.append("the control rate")
    require(
        not mismatches,
        f"The policy and {task.name} do not fit; they differ in {' and '.join(mismatches)}.\n"
        f"  policy:      {_format_interface(spec.observations, spec.actions, spec.rate)}\n"
        f"  environment: {_format_interface(env_shapes | task.render_shapes, env_actions, task.rate)}",
    )
    render_config = RenderConfig(render_shapes, max((sensor.frames for sensor in features.sensors), default=1), goals)
    adapter = ObservationAdapter(spec, tuple(selectors), render_config, sensor_keys, embeddings)
    # This copy omits the text encoder, so that it is not pickled for the workers.
    return PolicyActor(Policy(spec, policy.engine), adapter)


def _find_sensor_key(sensor: SensorSpec, task: Task, env_shapes: Shapes) -> str | None:
    """Return the simulator's key for an image or a point cloud, or None."""
    keys = (sensor.key, sensor.name, task.observation_aliases.get(sensor.key, ""), re.split(r"[./]", sensor.key)[-1])
    return next(
        (key for key in keys if env_shapes.get(key) == sensor.shape or can_render(task, key, sensor.shape)), None
    )


def _resolve_alias(selector: Selector, task: Task, env_shapes: Shapes) -> Selector | None:
    """Translate a selector whose key follows a dataset format's convention, such as ``observation.state``."""
    unprefixed_key = re.sub(r"^obs(ervations?)?([./]|$)", "", selector.key) or "state"
    for expression in (
        task.observation_aliases.get(selector.key),
        task.observation_aliases.get(unprefixed_key),
        unprefixed_key if unprefixed_key in env_shapes else None,
    ):
        if (
            expression
            and expression not in task.render_shapes
            and (alias := parse_selector(expression, env_shapes)).shape == selector.source_shape
        ):
            dims = (
                None if alias.dims is selector.dims is None else tuple(alias.indices[dim] for dim in selector.indices)
            )
            return replace(alias, name=selector.name, dims=dims)
    return None


def _format_interface(shapes: Shapes, actions: Sequence[ActionDim], rate: float | None) -> str:
    kinds = ", ".join(dim.kind for dim in actions)
    return f"{describe_shapes(shapes)} -> action ({len(actions)},) [{kinds}]" + (f" at {rate:g} Hz" if rate else "")
