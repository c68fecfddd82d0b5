"""Enforces hard constraints at inference time, by projection during denoising, after DPCC (Römer et al. 2025)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deftly.data.formats import DataSource
from deftly.data.windows import WindowIndex
from deftly.diffusion.guides import project_estimate
from deftly.diffusion.types import Denoiser, NoiseLevel
from deftly.errors import InputError, require, require_extra, require_range
from deftly.features.declarations import ColumnIndex
from deftly.features.demonstrations import concatenate_features
from deftly.features.windows import concatenate_states
from deftly.files import StrPath
from deftly.inference.loading import build_eager_policy
from deftly.inference.projection import SOLVER_TOLERANCE, LinearDynamics, Projector, build_guard_constraints
from deftly.inference.provenance import select_policy_data
from deftly.inference.source import open_policy
from deftly.inference.steering import get_action_range
from deftly.policies.base import Observation
from deftly.policies.denoising import ActionCodec, Guide, repeat_batch
from deftly.policies.guided import GuidedPolicy
from deftly.specs import Array, PolicySpec
from deftly.transforms.feature_spec import FeatureSpec
from deftly_runtime.guarded_policy import guard_act, pop_limits
from deftly_runtime.policy import Policy

MAX_PROJECTED_NOISE = 0.6
"""Estimates are projected once the noise is at most this fraction of the iterate."""
MAX_WINDOWS = 200_000


@dataclass(frozen=True)
class ProjectionGuide(Guide):
    """Projects late clean estimates, and the finished chunk, onto the constraints."""

    projector: Projector
    histories: Tensor
    """Of the constrained position, ``(B, n_obs, D)``."""

    def correct_actions(self, actions: Tensor, codec: ActionCodec) -> Tensor:
        if not actions.isfinite().all():
            return actions
        projected = map(self.projector.project_actions, self.histories.double().numpy(), actions.double().numpy())
        return actions.new_tensor(np.array(list(projected)))

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        def project_clean(clean: Tensor, level: NoiseLevel) -> Tensor:
            if level.sigma / (level.alpha + level.sigma) > MAX_PROJECTED_NOISE:
                return clean
            actions = self.correct_actions(codec.decode(clean), codec)
            is_action = codec.expand_step_weights(torch.ones(actions.shape[:2])) > 0
            return torch.where(is_action, codec.encode(actions), clean)

        return project_estimate(denoiser, project_clean) if codec.denoises_actions else denoiser

    def repeat_batch(self, count: int) -> Self:
        return replace(self, histories=repeat_batch(self.histories, count))


@dataclass(frozen=True)
class PositionConstraint:
    """Stateless, so that a server's clients do not affect each other."""

    projector: Projector
    columns: list[int]
    features: FeatureSpec
    spec: PolicySpec

    def build_guides(self, observation: Observation) -> list[Guide]:
        states = concatenate_states(observation, self.features, self.spec.n_obs)
        return [ProjectionGuide(self.projector, states[..., self.columns])]

    def project_plan(
        self, history: Mapping[str, Array], plan: Array, bounds: Array, previous_action: Array, max_steps: Array
    ) -> Array:
        """Implement the policy's `Projection`."""
        states = concatenate_features(history[selector.name] for selector in self.features.observations)
        is_rate = [dim.is_rate for dim in self.spec.actions]
        padding = np.tile(np.where(is_rate, 0, plan[-1]), (self.spec.horizon - len(plan), 1))
        constraints = build_guard_constraints(bounds, previous_action, max_steps)
        positions = states[:, self.columns].astype(np.float64)
        projected = self.projector.project_actions(positions, np.concatenate([plan, padding]), constraints)
        return projected[: len(plan)].astype(np.float32)


def _broadcast_limit(values: ArrayLike, shape: tuple[int, ...], message: str) -> Array:
    try:
        result = np.broadcast_to(np.asarray(values, np.float64), shape)
    except (TypeError, ValueError):
        raise InputError(f"{message}, for a position of this size.") from None
    require(not np.isnan(result).any(), f"{message}, without NaN.")
    return result


def constrain(
    run: StrPath,
    position: str,
    *,
    keep_out: Sequence[ArrayLike] = (),
    keep_in: ArrayLike | None = None,
    max_step: ArrayLike = np.inf,
    tightening: float = 1.0,
    data: DataSource | None = None,
    seed: int | None = None,
    guard: bool = True,
    realtime: bool = False,
    **options: Any,
) -> Policy:
    """Load a policy that keeps an observed position within limits at every step.

    Args:
        run: Any policy that `load` takes, unless its actions have rotations.
        position: The part of an observation that the actions move, such as ``state[0:2]``. Limits are in its units.
        keep_out: Spheres, each as the ``D`` coordinates of its center and then its radius.
        keep_in: The lowest and the highest position, ``(2, D)``.
        max_step: The largest change of each coordinate per step. It limits the position, not the guard's actions.
        tightening: The margin, as a multiple of the dynamics model's largest error on the demonstrations.
        data: The run's training data, if it has moved. For a policy without one, any data with its observations.
        seed: As for `load`.
        guard: As for `load`.
        realtime: As for `load`.
        options: As for `load`.

    Returns:
        The constrained policy. It raises `InputError` at a position from which the constraints are infeasible.

    Raises:
        InputError: If a limit is malformed or is tighter than the margin, or the data is missing.
    """
    require_extra("osqp", "planning")
    require_range("tightening", tightening, 0, 100)
    limits = pop_limits(options)
    source = open_policy(run, options=options)
    features = source.policy.get_features()
    require(
        not features.action_geometry.rotations,
        "constrain solves a quadratic program that is linear in the actions, and rotations are not a linear space.",
    )
    demos = select_policy_data(
        source.path, source.run, source.config, data, "The dynamics are fitted to the", "data="
    ).demos
    spec = source.policy.get_spec()
    is_action, columns = ColumnIndex(demos).resolve_selector(position)
    require(not is_action, "The position must be part of an observation.")
    position_dim = len(columns)
    windows = WindowIndex(demos.ends, spec.n_obs, spec.horizon + 1)
    past, future = windows.get_frame_indices(np.random.default_rng(0).permutation(len(windows))[:MAX_WINDOWS])
    is_unpadded = future[:, -1] > future[:, -2]
    positions = demos.states[:, list(columns)].astype(np.float64)
    dynamics = LinearDynamics.fit_windows(
        positions[past[is_unpadded]], demos.actions[future[is_unpadded, :-1]], positions[future[is_unpadded, 1:]]
    )
    # Steps that are not executed only shape the plan, so they take the margin of the last executed step.
    errors = dynamics.max_errors[:, np.minimum(np.arange(spec.horizon), spec.n_executed - 1)]
    margins = tightening * errors + 2 * SOLVER_TOLERANCE * dynamics.position_std
    sphere_dim = position_dim + 1
    spheres = np.array(
        [_broadcast_limit(sphere, (sphere_dim,), f"Each keep_out must be {sphere_dim} numbers") for sphere in keep_out]
    ).reshape(-1, sphere_dim)
    keep_in = [[-np.inf], [np.inf]] if keep_in is None else keep_in
    bounds = _broadcast_limit(keep_in, (2, position_dim), f"keep_in must be 2 rows of {position_dim}")
    max_steps = _broadcast_limit(max_step, (position_dim,), f"max_step must be one number or {position_dim}")
    require(
        np.isfinite(spheres).all() and (spheres[:, -1] > 0).all(),
        "Each keep_out needs a finite center and a positive radius.",
    )
    half_widths = (bounds[1] - bounds[0]) / 2
    for name, limit, margin in (("max_step", max_steps, margins[1]), ("keep_in", half_widths, margins[0])):
        require(
            (limit > margin).all(),
            f"{name} is infeasible: it is within the margin for the dynamics model's error, "
            f"{margin.max(0).round(4).tolist()}.",
        )
    model = source.load_model()
    low, high = get_action_range(source, model)
    projector = Projector(dynamics, margins, low, high, spheres, bounds, max_steps)
    constraint = PositionConstraint(projector, list(columns), features, spec)
    policy = build_eager_policy(
        source, GuidedPolicy(model, constraint.build_guides), seed, projection=constraint.project_plan
    )
    return guard_act(policy, guard, limits, realtime)
