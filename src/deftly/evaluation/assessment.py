"""Compares a policy with baselines on recorded episodes, and probes its cameras.

Every predictor gets the latest observation in place of its history. Extrapolating the arm's velocity predicts a
recording well, but does not tell where to go.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from deftly.data.events import find_gripper_events
from deftly.data.windows import WindowIndex
from deftly.evaluation.baselines import compute_state_features, predict_baselines
from deftly.evaluation.camera_probes import CameraProbe, History, change_lighting, match_progress, shift_view
from deftly.evaluation.statistics import MeanEstimate, estimate_by_episode
from deftly.evaluation.verdict import Assessment, CameraEffect, PredictorError, reach_verdict
from deftly.features.demonstrations import Demonstrations
from deftly.features.imitation import select_imitated_frames
from deftly.features.statistics import list_rotation_dims
from deftly.specs import Array
from deftly.transforms.feature_spec import FeatureSpec
from deftly_runtime.policy import Policy
from deftly_runtime.rotations import unwrap_rotations

DEFAULT_RATE = 10.0
LOOKAHEAD_SECONDS = 0.5
"""How much of each chunk is compared. The first few actions follow from the arm's momentum alone."""
EVENT_SECONDS = 1.5
"""The time before a gripper event, in which the approach decides whether a grasp or a release succeeds."""
PROBE_COUNT = 256
MAX_BASELINE_FRAMES = 50_000
BATCH_SIZE = 64
SALIENCY_QUANTILES = (0.05, 0.25, 0.45, 0.65, 0.85)


@dataclass(frozen=True)
class ChunkTargets:
    """The recorded chunks of `demos`, as offsets from holding still, in standard deviations of each action."""

    demos: Demonstrations
    features: FeatureSpec
    step_count: int
    action_std: Array

    @cached_property
    def windows(self) -> WindowIndex:
        return WindowIndex(self.demos.ends, 1, self.step_count)

    def get_episodes(self, frames: Array) -> Array:
        return np.searchsorted(self.demos.ends, frames, side="right")

    def normalize_chunks(self, chunks: Array, frames: Array) -> Array:
        hold_actions = np.broadcast_to(compute_hold_actions(self.features, self.demos, frames)[:, None], chunks.shape)
        offsets = unwrap_rotations(chunks, hold_actions, list_rotation_dims(self.features)) - hold_actions
        return np.divide(offsets, self.action_std, out=np.zeros_like(offsets), where=self.action_std > 0)

    def get_targets(self, frames: Array) -> Array:
        """Return ``(N, step_count, A)``."""
        return self.normalize_chunks(self.demos.actions[self.windows.get_frame_indices(frames)[1]], frames)

    @cached_property
    def imitated_frames(self) -> Array:
        """The frames that a person drove, without the idle starts."""
        return select_imitated_frames(self.demos, self.features, 1, trim_idle=True).indices.to_array()


def gather_history(policy: Policy, observations: Mapping[str, Any], frame_indices: Array) -> History:
    """Return each of the policy's `observations` at `frame_indices` ``(B, n_obs)``."""
    return {key: observations[key][frame_indices] for key in policy.spec.observations}


def get_previous_actions(demos: Demonstrations, frames: Array) -> Array:
    """Return the recorded actions ``(N, A)`` that precede `frames`. An episode's first action precedes itself."""
    return demos.actions[WindowIndex(demos.ends, 2, 1).get_frame_indices(frames)[0][:, 0]]


def compute_hold_actions(features: FeatureSpec, demos: Demonstrations, frames: Array) -> Array:
    """Return the actions that hold still: zero for a rate, the measured state for a position, else the previous one."""
    actions = get_previous_actions(demos, frames)
    for index, (dim, state_index) in enumerate(zip(features.actions, features.measured_state_indices, strict=True)):
        if dim.is_rate:
            actions[:, index] = 0
        elif state_index is not None:
            actions[:, index] = demos.states[frames, state_index]
    return actions


def compute_action_std(demos: Demonstrations) -> Array:
    """Return each action's standard deviation ``(A,)``, or 0 for one that is constant up to rounding."""
    std = demos.actions.std(0, dtype=np.float64).astype(np.float32)
    return std * (std > 1e-6 * np.abs(demos.actions).max(0))


class Assessor:
    """Measures `policy`, from `load_for_data`, on the episodes `selected` of `all_demos`. The others fit baselines."""

    def __init__(
        self,
        policy: Policy,
        observations: Mapping[str, Any],
        features: FeatureSpec,
        all_demos: Demonstrations,
        selected: list[int],
        seed: int,
    ) -> None:
        self.policy = policy
        self.observations = observations
        self.features = features
        self.selected = selected
        self.rate = features.rate or DEFAULT_RATE
        step_count = min(max(round(LOOKAHEAD_SECONDS * self.rate), 1), policy.spec.horizon)
        arguments = (features, step_count, compute_action_std(all_demos))
        self.all_targets = ChunkTargets(all_demos, *arguments)
        self.targets = ChunkTargets(all_demos.select(selected), *arguments)
        self.rng = np.random.default_rng(seed)
        self.seed = seed
        demos = self.targets.demos
        text_name = features.text_sensor.name if features.text_sensor else None
        self.probes = [
            CameraProbe(sensor, demos.source, observations, text_name)
            for sensor in features.sensors
            if sensor.modality.kind == "image" and not sensor.is_goal
        ]

    def _compute_errors(self, frames: Array, edit_history: Callable[[History, Array], History] | None = None) -> Array:
        """Return the policy's mean absolute normalized error ``(N,)``. The noise is the same in every call."""
        rng = np.random.default_rng(self.seed)
        chunks = []
        for batch in np.split(frames, range(BATCH_SIZE, len(frames), BATCH_SIZE)):
            frame_indices = batch[:, None].repeat(self.policy.spec.n_obs, 1)
            history = gather_history(self.policy, self.observations, frame_indices)
            history = history if edit_history is None else edit_history(history, frame_indices)
            noise = rng.standard_normal(self.policy.spec.noise_shape(len(batch)))
            chunks.append(self.policy.predict_horizon(history, noise)[:, : self.targets.step_count])
        return self._compare_with_targets(self.targets.normalize_chunks(np.concatenate(chunks), frames), frames)

    def _compare_with_targets(self, offsets: Array | float, frames: Array) -> Array:
        return np.abs(offsets - self.targets.get_targets(frames)).mean((1, 2))

    def _compute_predictor_errors(self, frames: Array) -> dict[str, Array]:
        errors = {"policy": self._compute_errors(frames), "holding still": self._compare_with_targets(0.0, frames)}
        all_ends = self.all_targets.demos.ends
        queries = frames + (all_ends[self.selected] - self.targets.demos.ends)[self.targets.get_episodes(frames)]
        pool = np.union1d(self.rng.permutation(self.all_targets.imitated_frames)[:MAX_BASELINE_FRAMES], queries)
        if len(set(episodes := self.all_targets.get_episodes(pool))) < 2:
            return errors
        states = self.all_targets.demos.states[pool]
        predictions = predict_baselines(
            compute_state_features(states), self.all_targets.get_targets(pool), episodes, pool.searchsorted(queries)
        )
        return errors | {name: self._compare_with_targets(offsets, frames) for name, offsets in predictions.items()}

    def _sample_frames(self) -> tuple[Array, Array]:
        """Return a sample of all frames, and one of the frames shortly before a gripper event, which may be empty."""
        demos = self.targets.demos
        frames = self.targets.imitated_frames
        is_event = find_gripper_events(self.features.actions, demos.actions, demos.ends, self.all_targets.demos.actions)
        following = WindowIndex(demos.ends, 1, round(EVENT_SECONDS * self.rate) + 1).get_frame_indices(frames)[1]
        samples = (frames, frames[is_event[following].any(1)])
        first, second = (np.sort(self.rng.permutation(sample)[:PROBE_COUNT]) for sample in samples)
        return first, second

    def assess(self, held_out: bool | None, episode_indices: list[int], unobserved_cameras: list[str]) -> Assessment:
        """Return the assessment. `episode_indices` are those of the selected episodes in the user's dataset."""
        frames, event_frames = self._sample_frames()
        errors = self._compute_predictor_errors(frames)
        event_errors = self._compute_predictor_errors(event_frames) if len(event_frames) else {}

        def estimate(values: Array, at_frames: Array) -> MeanEstimate:
            return estimate_by_episode(values, self.targets.get_episodes(at_frames))

        predictors = tuple(
            PredictorError(
                name, estimate(values, frames), estimate(event_errors[name], event_frames) if event_errors else None
            )
            for name, values in errors.items()
        )
        if event_errors:
            frames = event_frames
            errors = event_errors
        policy_errors = errors["policy"]

        def measure_increase(edit_history: Callable[[History, Array], History]) -> MeanEstimate:
            increases = self._compute_errors(frames, edit_history) - policy_errors
            return estimate(increases / (policy_errors.mean() + 1e-12), frames)

        matches = match_progress(self.targets.demos.actions, self.targets.demos.ends)

        def swap_frames(history: History, frame_indices: Array, names: list[str]) -> History:
            return history | {name: self.observations[name][matches[frame_indices]] for name in names}

        cameras = tuple(
            CameraEffect(
                probe.name,
                measure_increase(partial(swap_frames, names=[probe.name])),
                measure_increase(partial(probe.edit_history, edit_images=change_lighting)),
                measure_increase(partial(probe.edit_history, edit_images=shift_view)),
            )
            for probe in self.probes
        )
        names = [probe.name for probe in self.probes]
        episodes = self.targets.get_episodes(frames)
        worst = max(set(episodes.tolist()), key=lambda episode: policy_errors[episodes == episode].mean())
        return reach_verdict(
            predictors,
            cameras,
            measure_increase(partial(swap_frames, names=names)) if names else None,
            held_out=held_out,
            episode_count=len(self.selected),
            worst_episode=episode_indices[worst],
            unobserved_cameras=unobserved_cameras,
        )

    def render_saliency(self) -> dict[str, list[Array]]:
        """Return, for each camera, images ``(H, W, 3)`` of the first episode that are lit where the policy looks."""
        frames = self.targets.imitated_frames
        frames = frames[self.targets.get_episodes(frames) == self.targets.get_episodes(frames[0])]
        windows = np.quantile(frames, SALIENCY_QUANTILES, method="lower")[:, None].repeat(self.policy.spec.n_obs, 1)
        std = np.where(self.targets.action_std > 0, self.targets.action_std, np.inf)

        def predict(history: History) -> Array:
            noise = np.zeros(self.policy.spec.noise_shape(len(next(iter(history.values())))))
            return self.policy.predict_horizon(history, noise)[:, : self.targets.step_count] / std

        return {
            probe.name: [
                probe.render_saliency(gather_history(self.policy, self.observations, row), row, predict)
                for row in windows[:, None]
            ]
            for probe in self.probes
        }
