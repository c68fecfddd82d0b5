"""Perturbed trajectories with corrective actions, after Diffusion Meets DAgger (Zhang 2024).

From pairs of nearby steps, a diffusion model learns how each observed point moves with the end effector: a grasped
object moves with it, and any other stays. The model then synthesizes the states of an episode in which the end
effector is perturbed, or approaches an object whose position is shifted.
"""

import tempfile
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from deftly.augmentation.base import Augmenter, EpisodeCopy
from deftly.augmentation.config import MotionConfig
from deftly.data.dataset import ACTION, Dataset
from deftly.data.selectors import parse_selector
from deftly.data.windows import get_last_frame_indices
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.errors import require
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.mlp import ResidualMLP
from deftly.models.initialization import seed_initialization
from deftly.models.layers import build_mlp
from deftly.randomness import sample_integers, sample_normal
from deftly.runs.directory import RunDirectory
from deftly.specs import Array
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, train_model
from deftly.transforms.normalization import Moments, Normalizer

HIDDEN_DIM = 64
TRAINING_STEPS = 500
PAIR_STEP_OFFSET = 4
"""Number of steps between the two states of a training pair."""
OFFSET_DECAY = 0.85
"""The fraction of the end effector's offset that remains after one step."""
PERTURBATION_PROBABILITY = 0.1
"""The probability of a new perturbation at each step."""
PROXIMITY_TOLERANCE = 0.1
"""In standard deviations of the end effector's position."""


class MotionCouplingDiffusion(nn.Module):
    """Generates couplings ``(B, P, 1)`` from a state: each point's displacement as a fraction of the end effector's."""

    def __init__(self, states: Tensor, point_count: int) -> None:
        super().__init__()
        config = DiffusionConfig(prediction="clean")
        self.point_count = point_count
        self.normalizer = Normalizer(states.shape[1])
        self.normalizer.fit(Moments.from_batches([states]))
        self.encoder = build_mlp(states.shape[1], HIDDEN_DIM, HIDDEN_DIM)
        backbone = ResidualMLP(point_count, 1, 1, HIDDEN_DIM, 2)
        self.diffusion = DiffusionModel(backbone, Euclidean(1), config, point_count, HIDDEN_DIM)
        self.solver = build_solver(config, SamplingConfig("euler", 4), self.diffusion.space)

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        features = self.normalizer(batch["states"])
        context = self.encoder(features + 0.1 * sample_normal(generator, *features.shape).to(features))
        return self.diffusion.compute_loss(batch["couplings"], context, generator).mean()

    @torch.no_grad()
    def sample_couplings(self, states: Array, rng: np.random.Generator) -> Array:
        """Return ``(T, P, 1)`` in [0, 1] for `states` ``(T, D)``. The steps share one noise sample, for consistency."""
        noise = torch.from_numpy(rng.standard_normal((1, self.point_count, 1), np.float32)).expand(len(states), -1, -1)
        denoiser = self.diffusion.build_denoiser(self.encoder(self.normalizer(torch.from_numpy(states))))
        return self.solver.sample(denoiser, noise).clamp(0, 1).numpy()


class RecoveryAugmenter(Augmenter):
    """Each copy offsets the end effector's position, and adds actions that make the offset decay."""

    def __init__(self, source: Dataset, config: MotionConfig, seed: int) -> None:
        require(
            not source.cameras,
            "--method recover changes the state, which camera images would contradict. "
            "Remove the cameras with convert --leave-out.",
        )
        shapes = source.shapes_with_aliases
        effector, *points = (parse_selector(text, shapes) for text in (config.end_effector_key or "", *config.points))
        position_dim = len(effector.indices)
        position_action = parse_selector(config.position_action_key or f"{ACTION}[0:{position_dim}]", shapes)
        require(
            all(point.key == effector.key and len(point.indices) == position_dim for point in points)
            and len(shapes[effector.key]) == 1,
            f"--points must be slices of the vector {effector.key!r}, "
            f"each with {position_dim} dimensions like --end-effector-key.",
        )
        require(
            position_action.key == ACTION and len(position_action.indices) == position_dim,
            f"--position-action-key must select {position_dim} dimensions of the action.",
        )
        self.source = source
        self.config = config
        self.seed = seed
        self.state_key = source.aliases.get(effector.key, effector.key)
        self.states = source.read(self.state_key).astype(np.float32)
        actions = source.read(ACTION)
        require(
            np.isfinite(self.states).all() and np.isfinite(actions).all(),
            f"{self.state_key!r} or the action has non-finite values. Locate them with deftly inspect.",
        )
        self.effector_indices = list(effector.indices)
        self.action_indices = list(position_action.indices)
        # A point that is always zero is an unused object slot.
        used_points = [point.indices for point in points if point.select_values(self.states).any()]
        self.point_indices = np.array(used_points, int).reshape(-1, position_dim)

        positions = self.states[:, self.effector_indices]
        commands = actions[:, self.action_indices]
        self.position_std = float(np.sqrt(positions.var(0).mean()))
        self.action_range = (commands.min(), commands.max())
        dims = [source.action_dims()[index] for index in self.action_indices]
        tracks_commands = np.sqrt(np.square(commands - positions).mean()) < 0.5 * self.position_std
        self.has_absolute_actions = tracks_commands and not any(dim.is_rate for dim in dims)

        nonterminal_steps = np.setdiff1d(np.arange(source.frames), source.ends - 1)
        displacements = (positions[nonterminal_steps + 1] - positions[nonterminal_steps]).ravel()
        commands = commands[nonterminal_steps].ravel()
        self.action_gain = float(displacements @ commands / (commands @ commands + 1e-30))
        explains_motion = self.action_gain * np.linalg.norm(commands) > 0.5 * np.linalg.norm(displacements) > 0
        has_delta_actions = explains_motion and not any(dim.kind == "position" for dim in dims)
        require(
            self.has_absolute_actions or has_delta_actions,
            f"{config.end_effector_key} does not follow the actions, either as absolute targets or as deltas.",
        )

    @cached_property
    def coupling_model(self) -> MotionCouplingDiffusion:
        states = torch.from_numpy(self.states)
        later_steps = np.minimum(np.arange(len(states)) + PAIR_STEP_OFFSET, get_last_frame_indices(self.source.ends))
        displacements = self.states[later_steps] - self.states
        effector_displacements = displacements[:, self.effector_indices]
        squared_norms = np.square(effector_displacements).sum(1)
        dot_products = displacements[:, self.point_indices] @ effector_displacements[..., None]
        couplings = torch.from_numpy((dot_products / (squared_norms[:, None, None] + 1e-30)).clip(0, 1))
        moving_steps = torch.from_numpy(np.flatnonzero(squared_norms >= 0.01 * squared_norms.mean()))

        def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
            steps = moving_steps[sample_integers(generator, len(moving_steps), batch_size)]
            return {"states": states[steps], "couplings": couplings[steps]}

        with seed_initialization(self.seed):
            model = MotionCouplingDiffusion(states, len(self.point_indices))
        with tempfile.TemporaryDirectory() as directory:  # training takes seconds and is deterministic
            train_model(
                model, sample_batch, TrainingConfig(TRAINING_STEPS, 128, seed=self.seed), RunDirectory(directory)
            )
        return model.cpu()

    def _sample_point_shifts(self, states: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return each point's shift ``(P, D)``, and per step that of the end effector's target point ``(T, D)``.

        A point shifts only along axes on which its initial position varies in the dataset. Points whose initial
        positions vary together get the same shift.
        """
        initial_positions = self.states[self.source.starts][:, self.point_indices]
        initial_std = initial_positions.std(0)
        deviations = (initial_positions - initial_positions.mean(0)).transpose(1, 2, 0)
        vary_together = np.abs(deviations[:, None] - deviations).max(-1) <= 0.1 * np.abs(deviations).max(-1)
        shifts = self.config.object_position_std * initial_std * rng.normal(size=self.point_indices.shape)
        if not shifts.any():
            return shifts, np.zeros((len(states), len(self.effector_indices)))
        shifts = np.take_along_axis(shifts, vary_together.argmax(1), 0)
        varying_points = np.flatnonzero(initial_std.max(1) > 0.01 * initial_std.max())
        point_positions = states[0, self.point_indices[varying_points]]
        distances = np.linalg.norm(states[:, None, self.effector_indices] - point_positions, axis=2)
        # A point is the target until the last step at which its distance is within tolerance of the minimum.
        is_near = distances <= distances.min(0) + PROXIMITY_TOLERANCE * self.position_std
        departure_steps = len(states) - 1 - is_near[::-1].argmax(0)
        visit_order = departure_steps.argsort(kind="stable")
        visits = np.searchsorted(departure_steps[visit_order], np.arange(len(states))).clip(max=len(visit_order) - 1)
        return shifts, shifts[varying_points[visit_order[visits]]]

    def create_copy(self, episode: int, global_copy_index: int, rng: np.random.Generator) -> EpisodeCopy:
        states = self.source.read(self.state_key, episode)
        actions = self.source.read(ACTION, episode)
        point_shifts, target_offsets = self._sample_point_shifts(states, rng)
        perturbations = rng.normal(0, self.config.perturbation_std * self.position_std, target_offsets.shape)
        is_perturbed = rng.random(len(states)) < PERTURBATION_PROBABILITY
        offsets = perturbations.copy()
        for step in range(1, len(states)):
            decayed_offset = target_offsets[step - 1] + OFFSET_DECAY * (offsets[step - 1] - target_offsets[step - 1])
            offsets[step] = decayed_offset + is_perturbed[step] * perturbations[step]
        if len(self.point_indices):
            couplings = self.coupling_model.sample_couplings(states.astype(np.float32), rng)
            states[:, self.point_indices] += point_shifts + couplings * (offsets[:, None] - point_shifts)
        states[:, self.effector_indices] += offsets
        corrections = (1 - OFFSET_DECAY) * (target_offsets - offsets)
        action_offsets = offsets + corrections if self.has_absolute_actions else corrections / self.action_gain
        actions[:, self.action_indices] = (actions[:, self.action_indices] + action_offsets).clip(*self.action_range)
        return EpisodeCopy({self.state_key: states, ACTION: actions})
