"""Converts between actions in the data's units and the normalized chunks that the model generates."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from deftly.constants import get_constant, select_columns
from deftly.geometry.frames import Frame, wrap_angle
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.normalization import Moments, Normalizer
from deftly.transforms.precision import disable_autocast
from deftly.transforms.rotations import RotationTransform

ROTATION_BOUND = 1e4
"""A bound that never applies, since clipping one component would change the rotation."""


class ActionTransform(nn.Module):
    """Encodes actions ``(B, horizon, A)`` as chunks ``(B, horizon, generated_dim)``, and decodes them.

    In every method, `state` is the latest state, ``(B, 1, D)``, in the data's units.
    """

    low: Tensor
    high: Tensor
    relative_mask: Tensor
    is_angle: Tensor
    periods: Tensor
    centers: Tensor

    def __init__(self, features: FeatureSpec, horizon: int) -> None:
        super().__init__()
        self.features = features
        geometry = features.action_geometry
        action_dim = len(features.actions)
        self.rotations = nn.ModuleList(
            RotationTransform(rotation, features.uses_so3) for rotation in geometry.rotations
        )
        # Elements of SO(3) come last in a chunk, and are not normalized.
        self.euclidean_dim = len(features.non_rotation_dims) if features.uses_so3 else features.generated_dim
        self.normalizer = Normalizer(horizon, self.euclidean_dim)
        self.register_buffer("low", torch.full((action_dim,), -torch.inf))
        self.register_buffer("high", torch.full((action_dim,), torch.inf))
        relative_mask = [float(column is not None) for column in features.relative_state_indices]
        is_angle = [dim in geometry.angles for dim in range(action_dim)]
        periods = [geometry.get_period(dim) for dim in range(action_dim)]
        self.register_buffer("relative_mask", torch.tensor(relative_mask), persistent=False)
        self.register_buffer("is_angle", torch.tensor(is_angle), persistent=False)
        self.register_buffer("periods", torch.tensor(periods), persistent=False)
        self.register_buffer("centers", torch.tensor(features.angle_centers or [0.0] * action_dim), persistent=False)

    def map_offsets(self, chunk: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to the denormalized offsets ``(B, horizon, euclidean_dim)`` that `chunk` represents."""
        offsets = self.normalizer.denormalize(chunk[..., : self.euclidean_dim])
        with disable_autocast(chunk):
            offsets = function(offsets)
        return torch.cat([self.normalizer(offsets), chunk[..., self.euclidean_dim :]], -1)

    def _compute_reference(self, state: Tensor) -> Tensor:
        """Return the action ``(B, 1, A)`` that offsets are relative to."""
        reference = (
            select_columns(state, [column or 0 for column in self.features.relative_state_indices]) * self.relative_mask
        )
        return reference + self.centers if self.features.angle_centers else reference

    def _rotate_vectors(self, offsets: Tensor, state: Tensor, rotate: Callable[[Frame, Tensor], Tensor]) -> Tensor:
        """Apply `rotate`, with the reference frame, to each point and vector in `offsets` ``(B, horizon, A)``."""
        groups = (*self.features.action_geometry.points, *self.features.action_geometry.vectors)
        if self.features.frame is None or not groups:
            return offsets
        frame = Frame.from_pose(select_columns(state, self.features.frame))
        action_dim = len(self.features.actions)
        rotated_dims = [dim for group in groups for dim in group]
        indices = [action_dim + rotated_dims.index(dim) if dim in rotated_dims else dim for dim in range(action_dim)]
        return select_columns(
            torch.cat([offsets, *(rotate(frame, select_columns(offsets, group)) for group in groups)], -1), indices
        )

    def _compute_offsets(self, actions: Tensor, state: Tensor) -> Tensor:
        offsets = actions - self._compute_reference(state)
        if self.features.action_geometry.angles:
            steps = offsets - torch.cat([torch.zeros_like(offsets[:, :1]), offsets[:, :-1]], 1)
            offsets = torch.where(self.is_angle, wrap_angle(steps, self.periods).cumsum(1), offsets)
        offsets = self._rotate_vectors(offsets, state, Frame.rotate_to_local)
        if not self.rotations:
            return offsets
        rotations = [transform(actions, state) for transform in self.rotations]
        return torch.cat([select_columns(offsets, self.features.non_rotation_dims), *rotations], -1)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit the normalizer and the action range to `batches` of actions ``(B, horizon, A)`` and their states."""
        first_actions = []
        extremes = []

        def compute_offsets(actions: Tensor, state: Tensor) -> Tensor:
            first_actions.append(actions[:, 0].clone())
            extremes.extend([actions.amin((0, 1)), actions.amax((0, 1))])
            return self._compute_offsets(actions, state)[..., : self.euclidean_dim]

        self.normalizer.fit(Moments.from_batches(compute_offsets(*batch) for batch in batches))
        self.low.copy_(torch.stack(extremes).amin(0))
        self.high.copy_(torch.stack(extremes).amax(0))
        actions = torch.cat(first_actions)
        for transform in self._list_rotations():
            transform.fit(actions)
            self.low[list(transform.columns)] = -ROTATION_BOUND
            self.high[list(transform.columns)] = ROTATION_BOUND

    def _list_rotations(self) -> list[RotationTransform]:
        return [transform for transform in self.rotations if isinstance(transform, RotationTransform)]

    def encode(self, actions: Tensor, state: Tensor) -> Tensor:
        offsets = self._compute_offsets(actions, state)
        if not self.features.uses_so3:
            return self.normalizer(offsets)
        return torch.cat([self.normalizer(offsets[..., : self.euclidean_dim]), offsets[..., self.euclidean_dim :]], -1)

    def _decode_offsets(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return denormalized offsets in the order of the action, with each rotation in the data's representation."""
        if not self.rotations:
            return self.normalizer.denormalize(chunk)
        offsets = self.normalizer.denormalize(chunk[..., : self.euclidean_dim])
        dims = self.features.non_rotation_dims
        rotations = (chunk if self.features.uses_so3 else offsets)[..., len(dims) :].chunk(len(self.rotations), -1)
        groups = [offsets[..., : len(dims)]]
        for transform, rotation in zip(self._list_rotations(), rotations, strict=True):
            groups.append(transform.decode(rotation, state))
            dims = [*dims, *transform.columns]
        return select_columns(torch.cat(groups, -1), [dims.index(dim) for dim in range(len(dims))])

    def decode(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Invert `encode`, and clip the actions to the demonstrated range."""
        offsets = self._rotate_vectors(self._decode_offsets(chunk, state), state, Frame.rotate_to_world)
        actions = offsets + self._compute_reference(state)
        low = self.low
        high = self.high
        if self.features.action_geometry.angles:
            midpoint = (low + high) / 2
            actions = torch.where(self.is_angle, midpoint + wrap_angle(actions - midpoint, self.periods), actions)
        indices = zip(self.features.relative_state_indices, self.features.measured_state_indices, strict=True)
        is_tracked = [relative is not None and relative == measured for relative, measured in indices]
        if any(is_tracked):
            # The range extends to a joint that starts slightly outside it, so that clipping causes no jump.
            margin = (high - low) * get_constant(is_tracked, low)
            position = self._compute_reference(state).clamp(low - margin, high + margin)
            low = torch.minimum(low, position)
            high = torch.maximum(high, position)
        # A non-finite value must reach the caller's check, and not be clipped to a joint limit.
        return torch.where(actions.abs() < torch.inf, actions.clamp(low, high), actions)
