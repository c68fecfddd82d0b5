"""Converts a history of raw states to the normalized features that the network takes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from deftly.constants import get_constant, select_columns
from deftly.geometry.frames import Frame, wrap_angle
from deftly.geometry.rotations import encode_rotation_6d, to_quaternion
from deftly.randomness import sample_normal, sample_uniform
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.normalization import MAX_NORMALIZED_VALUE, Moments, Normalizer


class StateTransform(nn.Module):
    """Maps states ``(B, n_obs, D)``, in the data's units, to features ``(B, n_obs, feature_dim)``."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.spec = spec
        geometry = spec.state_geometry
        excluded = {*geometry.angles, *geometry.rotation_columns, *(spec.ignored or ())}
        excluded |= {column for pose in geometry.poses for column in pose[3:]}
        self.euclidean_columns: list[list[int]] = []
        start = 0
        for selector in spec.observations:
            end = start + len(selector.indices)
            self.euclidean_columns.append([column for column in range(start, end) if column not in excluded])
            start = end
        if not spec.state_dim:  # a policy with only sensors has one constant as its state
            self.euclidean_columns = [[0]]
        self.group_sizes = [group.shape[-1] for group in self._compute_groups(torch.ones(1, 1, spec.state_dim or 1))]
        self.feature_dim = sum(self.group_sizes) + len(spec.velocities)
        self.normalizer = Normalizer(sum(self.group_sizes))

    def _compute_groups(self, states: Tensor) -> list[Tensor]:
        """Return the unnormalized features, in groups that have a common scale."""
        geometry = self.spec.state_geometry
        groups = [select_columns(states, columns) for columns in self.euclidean_columns if columns]
        if geometry.angles:
            angles = select_columns(states, geometry.angles)
            if geometry.degrees:
                angles = angles * get_constant([2 * torch.pi / period for period in geometry.periods.values()], states)
            groups.append(torch.cat([angles.cos(), angles.sin()], -1))
        poses = {columns: Frame.from_pose(select_columns(states, columns)) for columns in geometry.poses}
        groups += [axis for columns, pose in poses.items() if len(columns) == 7 for axis in pose.get_leading_axes()]
        for rotation in geometry.rotations:
            groups.append(encode_rotation_6d(to_quaternion(select_columns(states, rotation.columns), rotation.form)))
        if self.spec.frame is not None:
            frame = poses.pop(self.spec.frame)
            groups += [frame.transform_to_local(select_columns(states, columns)) for columns in geometry.points]
            groups += [frame.rotate_to_local(select_columns(states, columns)) for columns in geometry.vectors]
            for pose in poses.values():
                groups += [frame.transform_to_local(pose.origin), *map(frame.rotate_to_local, pose.get_leading_axes())]
            groups += self._compute_terminal_origin(frame)
        if offsets := self.spec.offsets:
            targets = select_columns(states, [column for offset in offsets for column in offset.target])
            differences = targets - select_columns(states, [column for offset in offsets for column in offset.origin])
            widths = get_constant([offset.width for offset in offsets for _ in offset.target], states)
            groups += [differences, torch.tanh(differences / widths)]
        if terminal_features := self.spec.terminal_state_features:
            terminal_columns = [feature.column for feature in terminal_features]
            centers = get_constant([feature.center for feature in terminal_features], states)
            widths = get_constant([feature.width for feature in terminal_features], states)
            differences = self._wrap_differences(select_columns(states, terminal_columns) - centers, terminal_columns)
            groups.append(torch.tanh(differences / widths))
        return groups

    def _wrap_differences(self, differences: Tensor, columns: Sequence[int]) -> Tensor:
        """Wrap `differences` ``(..., len(columns))`` to within half a period, in those `columns` that are angles."""
        geometry = self.spec.state_geometry
        if not any(is_angle := [column in geometry.angles for column in columns]):
            return differences
        wrapped = wrap_angle(
            differences, get_constant([geometry.get_period(column) for column in columns], differences)
        )
        return torch.where(get_constant(is_angle, differences, torch.bool), wrapped, differences)

    def _compute_terminal_origin(self, frame: Frame) -> list[Tensor]:
        """If the origin of `frame` converges to one position, return that position in `frame`, and its scaled tanh."""
        assert self.spec.frame is not None
        by_column = {feature.column: feature for feature in self.spec.terminal_state_features}
        columns = self.spec.frame[: frame.origin.shape[-1]]
        if not all(column in by_column for column in columns):
            return []
        offset = frame.transform_to_local(get_constant([by_column[column].center for column in columns], frame.origin))
        return [offset, torch.tanh(offset / max(by_column[column].width for column in columns))]

    def fit(self, batches: Iterable[Tensor]) -> None:
        """Fit the normalizer to `batches` of states ``(N, D)``."""
        moments = Moments.from_batches(torch.cat(self._compute_groups(batch), -1) for batch in batches)
        # A feature's scale is at least 1% of min(its group's magnitude, 1), and at least 0.1% of its own mean.
        magnitudes = torch.hypot(moments.mean, moments.std).split(self.group_sizes)
        min_scale = torch.cat([group.max().clamp(max=1).expand(len(group)) for group in magnitudes]) / 100
        self.normalizer.fit(moments, torch.maximum(min_scale, moments.mean.abs() / 1000))

    def expand_normalization(self, states: Tensor) -> Tensor:
        """Increase the scale of each feature whose normalized RMS over `states` ``(N, D)`` exceeds 1.

        Returns:
            The factors ``(feature_dim,)`` by which the scales grew.
        """
        factors = self.normalizer(torch.cat(self._compute_groups(states), -1)).square().mean(0).sqrt().clamp(min=1)
        self.normalizer.scale.mul_(factors)
        self.normalizer.gain.div_(factors)
        return nn.functional.pad(factors, (0, len(self.spec.velocities)), value=1)

    def forward(self, states: Tensor) -> Tensor:
        features = self.normalizer(torch.cat(self._compute_groups(states), -1))
        if self.spec.velocities:
            columns, step_sizes = zip(*self.spec.velocities, strict=True)
            differences = self._wrap_differences(select_columns((states[:, -1:] - states), columns), columns)
            features = torch.cat([features, differences / get_constant(step_sizes, states)], -1)
        return features.clamp(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)

    def augment_features(self, features: Tensor, generator: torch.Generator) -> Tensor:
        """Apply history dropout and state noise to `features` ``(B, n_obs, feature_dim)``. Velocities get no noise."""
        is_dropped = sample_uniform(generator, len(features), 1, 1) < self.spec.history_dropout
        features = torch.where(is_dropped.to(features.device), features[:, -1:], features)
        if not self.spec.state_noise:
            return features
        # The noise scale is sampled per example, so that some examples are nearly noise-free.
        noise = sample_normal(generator, len(features), 1, sum(self.group_sizes))
        noise = noise * 2 * self.spec.state_noise * sample_uniform(generator, len(features), 1, 1)
        return features + nn.functional.pad(noise, (0, len(self.spec.velocities))).to(features)
