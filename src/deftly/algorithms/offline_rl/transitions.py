"""Training windows, with the outcomes of their actions."""

import numpy as np
import torch

from deftly.algorithms.offline_rl.rewards import Outcomes
from deftly.features.demonstrations import Demonstrations
from deftly.features.windows import DemonstrationWindows
from deftly.policies.config import DiffusionPolicyConfig
from deftly.policies.state_planner import FUTURE_STATES
from deftly.randomness import sample_integers
from deftly.runs.weight_migrations import add_prefix, get_under
from deftly.training.interfaces import Batch

REWARDS = "label/rewards"
DISCOUNTS = "label/discounts"
RETURNS = "label/returns"
EPISODE_RETURNS = "label/episode_returns"
NEXT = "label/next/"


class TransitionDataset(DemonstrationWindows):
    """A sampled batch adds `REWARDS`, `DISCOUNTS`, `RETURNS` and `EPISODE_RETURNS`, each ``(B,)``.

    With `include_future_states` it has `FUTURE_STATES`. Otherwise the window after the executed actions follows under
    the prefix `NEXT`.
    """

    def __init__(
        self, demos: Demonstrations, policy: DiffusionPolicyConfig, outcomes: Outcomes, include_future_states: bool
    ) -> None:
        super().__init__(demos, policy.features, policy.horizons.n_obs, policy.horizons.horizon)
        self.outcomes = outcomes
        self.n_executed = policy.horizons.n_executed
        self.states = demos.states if include_future_states else None
        # Symmetries add copies of the episodes, which earn the same rewards.
        copy_offsets = np.arange(0, len(self), len(outcomes.rewards))
        self.valid_frames = torch.from_numpy((outcomes.valid_frames + copy_offsets[:, None]).ravel())
        _, offsets, counts = np.unique(
            self.window_index.get_last_indices(self.valid_frames.numpy()), return_index=True, return_counts=True
        )
        self.episode_offsets = torch.from_numpy(offsets)
        self.episode_counts = torch.from_numpy(counts)

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        """Every episode is equally likely. Sampled by frame, long failures would outweigh short successes."""
        episodes = sample_integers(generator, len(self.episode_offsets), batch_size)
        offsets = self.episode_offsets[episodes]
        indices = self.valid_frames[
            offsets + sample_integers(generator, 2**40, batch_size) % self.episode_counts[episodes]
        ]
        frames = indices.numpy()
        outcomes = self.outcomes
        labels = {
            REWARDS: outcomes.rewards.take(frames, mode="wrap"),
            DISCOUNTS: outcomes.discounts.take(frames, mode="wrap"),
            RETURNS: outcomes.returns.take(frames, mode="wrap"),
            EPISODE_RETURNS: outcomes.returns.take(self.valid_frames[offsets].numpy(), mode="wrap"),
        }
        batch = self.get_batch(indices) | {key: torch.from_numpy(values) for key, values in labels.items()}
        last_frames = self.window_index.get_last_indices(frames)
        if self.states is not None:
            future_frames = np.minimum(self.window_index.get_frame_indices(frames)[1] + 1, last_frames[:, None])
            return batch | {FUTURE_STATES: torch.from_numpy(self.states[future_frames])}
        return batch | add_prefix(
            NEXT, self.get_batch(torch.from_numpy(np.minimum(frames + self.n_executed, last_frames)))
        )


def get_next_window(batch: Batch) -> Batch:
    return get_under(NEXT, batch)
