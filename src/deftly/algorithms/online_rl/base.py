"""What the online algorithms share: acting with exploration, and turning episodes into transitions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.envs.rollout import Rollout
from deftly.envs.task import Observation
from deftly.errors import NonFiniteError, require
from deftly.evaluation.actor import ObservationAdapter
from deftly.policies.base import PolicyModel
from deftly.policies.diffusion import DiffusionPolicy
from deftly.specs import VALUE_RANGE, Array
from deftly.training.interfaces import Algorithm, Batch
from deftly_runtime.validation import validate_history

SHAPING_WEIGHT = 0.1
"""Where success is reported, the simulator's reward, paid forever, is worth at most this fraction of a success."""

TransitionBatch = dict[str, Tensor]
"""One row per chunk: `features`, what `explore` recorded, `rewards`, `discounts`, the `next` features, and `last`."""


class OnlineAlgorithm[P: PolicyModel](Algorithm[P]):
    """A policy, and the networks that improve it. Its encoders are frozen, so features are computed only once."""

    reward_scale: Tensor
    replay_rounds = 10_000
    """How many of the latest rounds it learns from."""
    noise_correlation = 0.0
    """Of its noise draws other than the first, from one chunk to the next."""
    noise_draw_count = 2
    """How many chunks of noise `explore` takes."""

    def __init__(self, policy: P, config: OnlineConfig) -> None:
        super().__init__(policy)
        self.config = config
        self.n_executed = policy.spec.n_executed
        self.noise_shape = policy.spec.noise_shape(1)[-2:]
        self.register_buffer("reward_scale", torch.zeros(()))

    def explore(self, observation: Batch, noise: Tensor) -> tuple[Tensor, Batch]:
        """Return actions ``(B, horizon, A)``, and what to record, which includes `features`.

        Args:
            noise: Standard normal, ``(noise_draw_count, B, *noise_shape)``.
        """
        raise NotImplementedError

    def build_transitions(self, rollouts: Sequence[Rollout]) -> TransitionBatch:
        """The last chunk before a timeout is left out: it only shows what followed the one before."""
        all_rewards = np.concatenate([rollout.rewards for rollout in rollouts])
        require(np.isfinite(all_rewards).all(), "The environment gave a reward that is not finite.")
        if not self.reward_scale:
            self.reward_scale.fill_(np.abs(all_rewards).max())
        discount = self.config.discount
        episodes = []
        for rollout in rollouts:
            weight = 1.0 if rollout.success is None else SHAPING_WEIGHT
            rewards = rollout.rewards * weight * (1 - discount) / (float(self.reward_scale) or 1)
            rewards[-1] += bool(rollout.success)
            rewards = np.pad(rewards, (0, -len(rewards) % self.n_executed)).reshape(-1, self.n_executed)
            columns = {key: np.stack([record[key] for record in rollout.log]) for key in rollout.log[0]}
            row_count = len(rewards) - (not rollout.terminated)
            indices = np.arange(len(rewards))
            columns |= {
                "rewards": (VALUE_RANGE * rewards @ discount ** np.arange(self.n_executed)).astype(np.float32),
                "discounts": np.float32(discount**self.n_executed) * (indices < len(rewards) - 1),
                "next": np.roll(columns["features"], -1, 0),
                "last": indices == row_count - 1,
            }
            episodes.append({key: values[:row_count] for key, values in columns.items()})
        transitions = {
            key: torch.from_numpy(np.concatenate([episode[key] for episode in episodes])) for key in episodes[0]
        }
        require(len(transitions["last"]), f"Every episode timed out within one chunk of {self.n_executed} actions.")
        return transitions


def unfreeze_denoiser(policy: DiffusionPolicy, uses_low_learning_rate: bool) -> None:
    for module in (policy.context_encoder, policy.diffusion.backbone):
        module.requires_grad_(True).uses_low_learning_rate = uses_low_learning_rate  # type: ignore[assignment]


@dataclass
class EpisodeBuffer:
    rng: np.random.Generator
    previous_noise: Array | None = None
    log: list[dict[str, Array]] = field(default_factory=list)


@dataclass(frozen=True)
class ExplorationActor:
    """An actor that records each decision in the rollout's `log`."""

    adapter: ObservationAdapter
    algorithm: OnlineAlgorithm

    def create_episode_state(self, seed: int) -> EpisodeBuffer:
        return EpisodeBuffer(np.random.default_rng([seed, 1]))

    @torch.inference_mode()
    def predict_chunks(
        self, histories: Sequence[Sequence[Observation]], episode_states: Sequence[EpisodeBuffer]
    ) -> list[Array]:
        algorithm = self.algorithm
        inputs = validate_history(algorithm.policy.spec, self.adapter.build_inputs(histories))
        shape = (algorithm.noise_draw_count, *algorithm.noise_shape)
        noise = np.stack([buffer.rng.standard_normal(shape, np.float32) for buffer in episode_states], 1)
        correlation = algorithm.noise_correlation
        for buffer, correlated in zip(episode_states, noise[1:].swapaxes(0, 1), strict=True):
            if buffer.previous_noise is not None:
                correlated[:] = correlation * buffer.previous_noise + (1 - correlation**2) ** 0.5 * correlated
            buffer.previous_noise = correlated
        observation = {name: torch.tensor(frames) for name, frames in inputs.items()}
        chunk, record = algorithm.explore(observation, torch.from_numpy(noise))
        actions = chunk[:, : algorithm.n_executed].numpy()
        if not np.isfinite(actions).all():
            raise NonFiniteError(
                "The policy computed a non-finite action. Start a new run with a lower --learning-rate."
            )
        arrays = {key: values.numpy() for key, values in record.items()}
        for row, buffer in enumerate(episode_states):
            buffer.log.append({key: values[row] for key, values in arrays.items()})
        return list(actions)
