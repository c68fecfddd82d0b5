"""Generates, filters and ranks grasps on one object's point cloud."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deftly.errors import InputError, NonFiniteError, require, require_range
from deftly.files import StrPath
from deftly.geometry import lazy_roma as roma
from deftly.grasping.clouds import LENGTH_SCALE, PADDING_VALUE, CanonicalCloud, compute_voxels
from deftly.grasping.collisions import count_contacts, sort_points_spatially
from deftly.grasping.config import RUN_KIND, GrasperConfig
from deftly.grasping.constraints import GraspConstraints
from deftly.grasping.energy import EnergyGenerator
from deftly.grasping.model import GraspModel
from deftly.grasping.networks import POSE_SPACE, flip_grasps
from deftly.options import convert_value
from deftly.runs.checkpoint import load_weights
from deftly.runs.directory import RunDirectory
from deftly.specs import Array

MIN_POINTS = 20
MAX_POINTS = 20_000_000
MAX_OBJECT_POINTS = 30_000
MAX_DIAMETER = 3.0
"""In meters. Any graspable object whose coordinates are in millimeters exceeds it."""
MIN_SCORE = 0.15
MIN_SEPARATION = 0.01
MIN_SEPARATION_DEGREES = 15.0
MIN_BATCH_SIZE = 256
MAX_SAMPLING_ROUNDS = 4
MAX_EXTRA_DEPTH = 0.014
CLEARANCE = 0.003
"""The minimum distance to obstacles in meters, at the grasp and over the last `APPROACH_DISTANCE` meters before it."""
APPROACH_DISTANCE = 0.08


@dataclass(frozen=True)
class Grasps:
    """Grasps in the frame of the input points, by descending score. There may be fewer than requested, or none."""

    poses: Array = field(default_factory=lambda: np.zeros((0, 4, 4)))
    """``(N, 4, 4)`` poses of ACRONYM's gripper frame, in meters: it approaches along +z, and closes along x."""
    scores: Array = field(default_factory=lambda: np.zeros(0))
    """``(N,)``: the estimated probability of passing the physics test."""
    widths: Array = field(default_factory=lambda: np.zeros(0))
    """``(N,)``: the extent in meters of the points between the fingers. Approach fully open: more may be occluded."""
    reason: str | None = None
    """The reason that there are no grasps, or None if there are any."""

    def __len__(self) -> int:
        return len(self.poses)


def validate_points(points: ArrayLike, subject: str = "The points") -> Array:
    """Return `points` as float64 ``(N, 3)``, without non-finite rows and the zero rows of missing depth pixels."""
    try:
        values = np.asarray(points, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{subject} are not an array of numbers.") from None
    require(values.ndim == 2 and values.shape[1] == 3, f"{subject} must have the shape (N, 3), not {values.shape}.")
    require(len(values) <= MAX_POINTS, f"{subject} have {len(values):,} rows; the limit is {MAX_POINTS:,}.")
    return values[np.isfinite(values).all(1) & values.any(1)]


def validate_point_count(count: int) -> None:
    require(count >= MIN_POINTS, f"There are only {count} valid points. A grasp requires at least {MIN_POINTS}.")


def preprocess_object_points(points: ArrayLike) -> Array:
    """Validate one object's `points`, subsample them to `MAX_OBJECT_POINTS`, and remove outliers."""
    values = validate_points(points)
    validate_point_count(len(values))
    if len(values) > MAX_OBJECT_POINTS:
        values = values[np.random.default_rng(0).choice(len(values), MAX_OBJECT_POINTS, replace=False)]
    radii = np.linalg.norm(values - values.mean(0), axis=1)
    values = values[radii <= 3 * np.quantile(radii, 0.95)]
    diameter = 2 * np.linalg.norm(values - values.mean(0), axis=1).max()
    require(
        diameter <= MAX_DIAMETER,
        f"The points span {diameter:.4g}, but an object may span at most {MAX_DIAMETER:g} m. "
        "If they are in millimeters, pass --units mm, or in Python divide them by 1000.",
    )
    require(diameter > 0.002, f"The points span only {diameter:.2g} m, which is too small to grasp.")
    return values


def select_distinct_poses(poses: Array, pinch_z: float, count: int) -> list[int]:
    """Return the indices of the first `count` poses that remain after non-maximum suppression.

    A pose is suppressed by an earlier one within `MIN_SEPARATION` at its origin or pinch point, and within
    `MIN_SEPARATION_DEGREES` with or without exchanging the fingers.
    """
    rotations = poses[:, :3, :3]
    trace_threshold = 1 + 2 * np.cos(np.radians(MIN_SEPARATION_DEGREES + 0.01))
    positions = np.stack([poses[:, :3, 3], poses[:, :3, 3] + pinch_z * poses[:, :3, 2]])
    selected: list[int] = []
    is_candidate = np.ones(len(poses), bool)
    while is_candidate.any() and len(selected) < count:
        selected.append(index := int(is_candidate.argmax()))
        cosines = (rotations * rotations[index]).sum(1)
        is_near = np.linalg.norm(positions - positions[:, index, None], axis=2).min(0) < MIN_SEPARATION + 1e-6
        is_candidate &= ~(is_near & (np.abs(cosines[:, 0] + cosines[:, 1]) + cosines[:, 2] > trace_threshold))
    return selected


class Grasper:
    """A grasp generator and a scorer for one parallel gripper."""

    def __init__(self, description: GrasperConfig, model: GraspModel) -> None:
        self.gripper = description.gripper
        self.method = description.method
        self.model = model.eval().requires_grad_(False)

    @classmethod
    def pretrained(cls) -> Self:
        """Load the packaged weights for the Panda hand, which were trained on procedural objects only."""
        return cls.load(Path(__file__).with_name("panda"))

    @classmethod
    def load(cls, run: StrPath) -> Self:
        """Load a trained grasper.

        Args:
            run: A run directory from `train_grasper`.

        Raises:
            InputError: `run` is not a finished grasper run.
        """
        directory = RunDirectory(run)
        config = convert_value(directory.read_finished_model(RUN_KIND), GrasperConfig, str(directory.manifest))
        model = GraspModel(config.method)
        load_weights(directory.weights, model)
        return cls(config, model)

    def sample(self, points: ArrayLike, count: int = 10, *, seed: int = 0) -> Array:
        """Sample poses from the generator, without ranking or collision checks.

        Args:
            points: One object's points ``(N, 3)`` in meters, in any frame.
            count: The number of samples, from 1 to 10,000.
            seed: Seeds the sampling noise.

        Returns:
            Gripper poses ``(count, 4, 4)`` in the frame of `points`.

        Raises:
            InputError: `points` are not one object in meters, or `count` is out of range.
        """
        require_range("count", count, 1, 10_000)
        cloud = CanonicalCloud.from_points(preprocess_object_points(points), self.gripper)
        return self._sample_poses(cloud, count, GraspConstraints(), torch.Generator().manual_seed(seed))

    def generate(
        self,
        points: ArrayLike,
        count: int = 10,
        *,
        obstacles: ArrayLike | None = None,
        approach: ArrayLike | None = None,
        tolerance: float = 30.0,
        region: ArrayLike | None = None,
        seed: int = 0,
    ) -> Grasps:
        """Generate the highest-scoring grasps on one object. Any two differ by at least 1 cm or 15°.

        Args:
            points: ``(N, 3)`` in meters, in any frame: one view of the object, or its whole surface.
            count: The maximum number of grasps, from 1 to 1,000.
            obstacles: ``(M, 3)`` points that the gripper must avoid, at the grasp and during the approach.
            approach: The required approach direction ``(3,)``.
            tolerance: The maximum angle to `approach`, in degrees.
            region: The allowed pinch points: a sphere (x, y, z, radius), or the points ``(K, 3)`` of a part.
            seed: Seeds the sampling noise.

        Returns:
            Up to `count` grasps in the frame of `points`. If there are none, `reason` states why.

        Raises:
            InputError: `points` are not one object in meters, or another argument is invalid.
            NonFiniteError: The generator's output is not finite.
        """
        require_range("count", count, 1, 1000)
        require_range("seed", seed, 0, 2**32 - 1)
        points = preprocess_object_points(points)
        constraints = GraspConstraints.from_options(approach, tolerance, region)
        cloud = CanonicalCloud.from_points(points, self.gripper)
        generator = torch.Generator().manual_seed(seed)
        local_points = cloud.values[cloud.values[:, 0] < PADDING_VALUE / 2, :3]
        object_points = local_points * self.gripper.scale @ cloud.axes.T + cloud.center
        obstacle_points = self._crop_obstacles(
            np.zeros((0, 3)) if obstacles is None else validate_points(obstacles, "The obstacles"), object_points
        )
        poses = np.zeros((0, 4, 4))
        scores = np.zeros(0)
        widths = np.zeros(0)
        pass_counts = np.zeros(3, int)  # after the constraint, obstacle and score filters
        for _ in range(MAX_SAMPLING_ROUNDS):
            samples = self._sample_poses(cloud, max(MIN_BATCH_SIZE, 2 * count), constraints, generator)
            samples = samples[constraints.is_satisfied(samples, self.gripper)]
            candidates = self._resolve_collisions(samples, obstacle_points)
            collision_counts, enclosed_counts, min_x, max_x = count_contacts(object_points, candidates, self.gripper).T
            is_valid = (collision_counts <= 1) & (enclosed_counts >= 3)  # one colliding point may be noise
            is_valid &= constraints.is_satisfied(candidates, self.gripper)
            candidate_scores = self._score_poses(cloud, candidates[is_valid])
            is_accepted = candidate_scores >= MIN_SCORE
            pass_counts += len(samples), len(candidates), is_accepted.sum()
            poses = np.concatenate([poses, candidates[is_valid][is_accepted]])
            scores = np.concatenate([scores, candidate_scores[is_accepted]])
            widths = np.concatenate([widths, (max_x - min_x)[is_valid][is_accepted]])
            order = np.argsort(-scores, kind="stable")
            selected = order[select_distinct_poses(poses[order], self.gripper.pinch_z, count)]
            if len(selected) == count and pass_counts[2] >= min(6 * count, count + 40):
                break
        if len(selected):
            return Grasps(poses[selected], scores[selected], widths[selected])
        reasons = (
            "No grasp satisfies the requested approach direction or region.",
            "Every grasp collides with an obstacle.",
            f"No grasp is likely to hold. The object may be too wide or too flat for an opening of "
            f"{self.gripper.width} m.",
        )
        return Grasps(reason=reasons[int(pass_counts.argmin())])

    def score(self, points: ArrayLike, poses: ArrayLike) -> Array:
        """Score grasps from any source.

        Args:
            points: One object's points ``(N, 3)`` in meters, in any frame.
            poses: Gripper poses ``(K, 4, 4)`` in that frame.

        Returns:
            ``(K,)``: the estimated probability of passing the physics test.

        Raises:
            InputError: `points` are not one object in meters, or `poses` are not finite 4×4 matrices.
        """
        poses = np.asarray(poses, np.float64)
        require(poses.shape[1:] == (4, 4) and np.isfinite(poses).all(), "poses must be finite, of shape (N, 4, 4).")
        return self._score_poses(CanonicalCloud.from_points(preprocess_object_points(points), self.gripper), poses)

    def energy(self, points: ArrayLike, poses: Tensor) -> Tensor:
        """Compute a grasp cost for gradient-based optimization.

        Args:
            points: One object's points ``(N, 3)`` in meters, in any frame.
            poses: Gripper poses ``(K, 4, 4)`` in that frame.

        Returns:
            ``(K,)`` energies, which are low at good grasps and differentiable in `poses`.

        Raises:
            InputError: The grasper's method is not "energy", or `points` are not one object in meters.
        """
        if not isinstance(generator := self.model.generator, EnergyGenerator):
            raise InputError(f"energy requires a grasper trained with method='energy', not {self.method!r}.")
        cloud = CanonicalCloud.from_points(preprocess_object_points(points), self.gripper)
        axes = poses.new_tensor(cloud.axes)
        pinch_points = poses[:, :3, 3] + self.gripper.pinch_z * poses[:, :3, 2]
        positions = (pinch_points - poses.new_tensor(cloud.center)) @ axes / (LENGTH_SCALE * self.gripper.scale)
        pose_vectors = torch.cat([positions, roma.rotmat_to_unitquat(axes.T @ poses[:, :3, :3])], -1)
        return generator.compute_energy(torch.from_numpy(cloud.values)[None], pose_vectors[None].float())[0]

    @torch.no_grad()
    def _sample_poses(
        self, cloud: CanonicalCloud, count: int, constraints: GraspConstraints, generator: torch.Generator
    ) -> Array:
        prior_samples = POSE_SPACE.map_gaussian(torch.randn(count, 7, generator=generator))
        initial_poses = constraints.restrict_prior(prior_samples, cloud, generator)
        clouds = torch.from_numpy(cloud.values)[None]
        pose_vectors = self.model.generator.sample_poses(clouds, initial_poses[None], generator)[0]
        if not pose_vectors.isfinite().all():
            raise NonFiniteError("The grasper computed a non-finite pose. Its weights may be corrupt.")
        return cloud.decode_poses(pose_vectors.numpy())

    def _score_poses(self, cloud: CanonicalCloud, poses: Array) -> Array:
        """Return the success probability of each pose, averaged with that of its finger-exchanged equivalent."""
        if not len(poses):
            return np.zeros(0)
        pose_vectors = torch.from_numpy(cloud.encode_poses(poses))
        pose_vectors = torch.cat([pose_vectors, flip_grasps(pose_vectors)])[None]
        probabilities = self.model.scorer.predict_success(torch.from_numpy(cloud.values)[None], pose_vectors)
        return probabilities.view(2, -1).mean(0).double().numpy()

    def _crop_obstacles(self, obstacles: Array, object_points: Array) -> Array:
        """Return the obstacle points that a grasp on the object can touch, downsampled and spatially sorted."""
        margin = 0.25 * self.gripper.scale + APPROACH_DISTANCE
        in_bounds = (obstacles > object_points.min(0) - margin) & (obstacles < object_points.max(0) + margin)
        obstacles = obstacles[in_bounds.all(1)]
        if not len(obstacles):
            return obstacles
        return sort_points_spatially(compute_voxels(obstacles, 0.005 * self.gripper.scale)[0])

    def _resolve_collisions(self, poses: Array, obstacles: Array) -> Array:
        """Return the poses that are collision-free, if necessary after a short retraction along the approach axis.

        An object on a table is observed from above, so samples are too shallow. A pose within `MAX_EXTRA_DEPTH` of an
        obstacle is therefore moved to its deepest collision-free position.
        """
        if not len(obstacles):
            return poses

        def check_collisions(candidates: Array) -> Array:
            return count_contacts(obstacles, candidates, self.gripper, APPROACH_DISTANCE, CLEARANCE)[:, :2].sum(1) > 0

        def advance_poses(candidates: Array, distance: float) -> Array:
            candidates = candidates.copy()
            candidates[:, :3, 3] += distance * self.gripper.scale * candidates[:, :3, 2]
            return candidates

        deeper_poses = advance_poses(poses, MAX_EXTRA_DEPTH)
        collides = check_collisions(deeper_poses)
        collision_free = [poses[~collides]]
        poses = deeper_poses[collides]
        for _ in range(18):
            poses = advance_poses(poses, -0.002)
            collides = check_collisions(poses)
            collision_free.append(poses[~collides])
            poses = poses[collides]
        return np.concatenate(collision_free)
