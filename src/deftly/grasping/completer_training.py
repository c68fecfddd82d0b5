"""Trains the thickness model on rendered views of procedural objects."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from deftly.envs.shards import generate_shards
from deftly.errors import require_range
from deftly.files import StrPath
from deftly.grasping import shapes, views
from deftly.grasping.completion import RUN_KIND
from deftly.grasping.grasper import MIN_POINTS
from deftly.grasping.height_map import RESOLUTION, HeightMap, ThicknessModel
from deftly.models.initialization import seed_initialization
from deftly.randomness import sample_integers
from deftly.runs.directory import RunDirectory
from deftly.specs import Array
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, train_model

VIEWS_PER_OBJECT = 4
SHARD_KEYS = {"images": "pictures", "thickness": "thickness"}
"""The key in the stored shards of each batch entry."""


def _generate_shard(first_seed: int, object_indices: range) -> dict[str, Array]:
    rows = []
    for index in object_indices:
        triangles = shapes.generate_body(first_seed + index).triangles
        rng = np.random.default_rng([first_seed, index])
        for _ in range(VIEWS_PER_OBJECT):
            axes = Rotation.random(rng=rng).as_matrix()
            points = views.render_view(triangles, axes, rng, rng.uniform(0.0018, 0.004), rng.uniform(0.0002, 0.0016))
            if len(points) >= MIN_POINTS:
                height_map = HeightMap.from_points(rng.permutation(points), axes[:, 2])
                rows.append((height_map.to_image(), height_map.compute_target(triangles)))
    columns = zip(*rows, strict=True)
    return {key: np.array(column, np.float16) for key, column in zip(SHARD_KEYS.values(), columns, strict=True)}


def train_completer(out: StrPath, *, objects: int = 5000, steps: int = 6000, seed: int = 0) -> Path:
    """Train a completer on procedural objects. Repeating the call resumes an interrupted run.

    Args:
        out: The run directory.
        objects: The number of objects to render, from 2 to 100,000.
        steps: The number of optimizer steps.
        seed: Seeds the objects, the initial weights and the batches.

    Returns:
        The run directory, for `Completer.load`.

    Raises:
        InputError: An argument is out of range, or `out` contains a run with other arguments.
    """
    require_range("objects", objects, 2, 100_000)
    run = RunDirectory(out)
    config = TrainingConfig(steps, 64, seed=seed)
    with run.lock(RUN_KIND, {"objects": objects, "steps": steps, "seed": seed}, {}):
        if not run.is_finished:
            data = generate_shards(
                partial(_generate_shard, seed * 2**20), objects, 250, run.path / "views", "Rendering objects"
            )
            tensors = {
                name: torch.from_numpy(data[key]).unflatten(1, (RESOLUTION, RESOLUTION))
                for name, key in SHARD_KEYS.items()
            }

            def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
                rows = sample_integers(generator, len(tensors["images"]), batch_size)
                flips = sample_integers(generator, 2, batch_size, 2, 1, 1, 1)
                batch = {key: tensor[rows].float() for key, tensor in tensors.items()}
                for axis in (1, 2):
                    is_flipped = flips[:, axis - 1] > 0
                    batch = {key: torch.where(is_flipped, tensor.flip(axis), tensor) for key, tensor in batch.items()}
                return {key: tensor.flatten(1, 2) for key, tensor in batch.items()}

            with seed_initialization(seed):
                model = ThicknessModel()
            train_model(model, sample_batch, config, run)
        shutil.rmtree(run.path / "views", ignore_errors=True)
    return run.path
