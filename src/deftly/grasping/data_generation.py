"""Generates training data: rendered views of objects, and grasps labeled by the physics test."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from deftly.envs.shards import generate_shards
from deftly.grasping import shapes, views
from deftly.grasping.clouds import CanonicalCloud
from deftly.grasping.config import GrasperConfig
from deftly.grasping.file_io import read_acronym
from deftly.grasping.model import load_generator
from deftly.grasping.networks import POSE_SPACE
from deftly.grasping.physics import COLLIDED, DROPPED, HELD, ShakeTest
from deftly.specs import Array

OBJECTS_PER_SHARD = 50
VIEWS_PER_OBJECT = 4
GRASPS_PER_VIEW = 64
ANTIPODAL_SIMULATIONS_PER_OBJECT = 24
SAMPLE_SIMULATIONS_PER_VIEW = 11
MIN_VIEW_POINTS = 20


@dataclass(frozen=True)
class LabelJob:
    """Labels antipodal grasps or, if `generator_weights` is set, that generator's samples."""

    config: GrasperConfig
    first_seed: int
    mesh_paths: tuple[Path, ...] = ()
    """Mesh or ACRONYM files, which replace every second procedural object."""
    generator_weights: Path | None = None

    def __call__(self, object_indices: range) -> dict[str, Array]:
        rows = [row for index in object_indices for row in self._generate_rows(self.first_seed + index)]
        clouds, pose_vectors, outcomes = map(np.stack, zip(*rows, strict=True))
        return {"clouds": clouds.astype(np.float16), "placements": pose_vectors, "outcomes": outcomes}

    def _generate_rows(self, seed: int) -> list[tuple[Array, Array, Array]]:
        rng = np.random.default_rng(seed)
        gripper = self.config.gripper
        if self.mesh_paths and seed % 2:
            body, labeled_grasps = _load_object(self.mesh_paths[seed // 2 % len(self.mesh_paths)])
        else:
            body = shapes.generate_body(seed, gripper.scale)
            labeled_grasps = None
        clouds = [
            CanonicalCloud.from_points(_render_points(body, rng, gripper.scale), gripper)
            for _ in range(VIEWS_PER_OBJECT)
        ]
        shake_test = ShakeTest(body, gripper)
        if self.generator_weights is not None:
            torch_rng = torch.Generator().manual_seed(seed)
            initial_poses = POSE_SPACE.map_gaussian(
                torch.randn(VIEWS_PER_OBJECT, GRASPS_PER_VIEW, 7, generator=torch_rng)
            )
            values = torch.from_numpy(np.stack([cloud.values for cloud in clouds]))
            generator = _load_cached_generator(self.config.method, self.generator_weights)
            samples = generator.sample_poses(values, initial_poses, torch_rng).numpy()
            return [
                (cloud.values, pose_vectors, shake_test(cloud.decode_poses(pose_vectors), SAMPLE_SIMULATIONS_PER_VIEW))
                for cloud, pose_vectors in zip(clouds, samples, strict=True)
            ]
        if labeled_grasps is None:
            poses = np.r_[views.sample_antipodal_grasps(body.triangles, gripper, 900, rng), np.eye(4)[None]]
            labeled_grasps = poses, shake_test(poses, ANTIPODAL_SIMULATIONS_PER_OBJECT)
        poses, outcomes = labeled_grasps
        # Simulated grasps come first, followed by a random subset of the colliding and untested ones.
        order = np.argsort(rng.random(len(poses)) - np.isin(outcomes, (HELD, DROPPED)) + 0.2 * (outcomes == COLLIDED))
        selected = np.resize(order, GRASPS_PER_VIEW)
        return [(cloud.values, cloud.encode_poses(poses[selected]), outcomes[selected]) for cloud in clouds]


_load_cached_generator = cache(load_generator)


@cache
def _load_object(path: Path) -> tuple[shapes.Body, tuple[Array, Array] | None]:
    """Return the body in `path` and, for an ACRONYM file, its poses and outcomes."""
    if path.suffix != ".h5":
        return shapes.decompose_mesh(path), None
    mesh, mass, poses, successes = read_acronym(path)
    return shapes.decompose_mesh(mesh, mass), (poses, np.where(successes, HELD, DROPPED).astype(np.int8))


def _render_points(body: shapes.Body, rng: np.random.Generator, scale: float) -> Array:
    """Return the merged points of 1, 2 or 14 random views. One result in ten is subsampled to a sparse cloud."""
    view_count = rng.choice([1, 2, 14], p=[0.76, 0.04, 0.2])
    pixel_size = scale * rng.uniform(0.002, 0.0042) * view_count**0.25
    noise_std = scale * rng.uniform(0.0002, 0.0017) / view_count**0.3
    points = np.concatenate(
        [views.render_random_view(body.triangles, rng, pixel_size, noise_std) for _ in range(view_count)]
    )
    if rng.random() < 0.1:
        points = rng.permutation(points)[: rng.integers(300, 1500)]
    return points if len(points) >= MIN_VIEW_POINTS else views.sample_surface(body.triangles, 300, rng)[0]


def generate_dataset(job: LabelJob, object_count: int, shard_directory: Path, title: str) -> dict[str, Array]:
    """Return `clouds`, `pose_vectors` and `outcomes`, with one row per view. Existing shards are reused."""
    shards = generate_shards(job, object_count, OBJECTS_PER_SHARD, shard_directory, title)
    # Stored shards have the pose vectors under the key "placements".
    return {"clouds": shards["clouds"], "pose_vectors": shards["placements"], "outcomes": shards["outcomes"]}
