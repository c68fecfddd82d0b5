"""Trains a grasper in three resumable stages.

1. The generator is trained on antipodal grasps that pass the physics test.
2. The scorer is trained on the physics test's outcomes for the generator's samples.
3. The generator is fine-tuned on the grasps that score highest given each view.
"""

import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deftly.console import log_message, track_progress
from deftly.errors import require
from deftly.files import StrPath, compute_file_digest
from deftly.geometry.mesh_io import MESH_SUFFIXES
from deftly.grasping.config import RUN_KIND, GrasperConfig, GrasperTrainingConfig
from deftly.grasping.data_generation import LabelJob, generate_dataset
from deftly.grasping.gripper import PANDA, Gripper
from deftly.grasping.model import GraspModel
from deftly.grasping.networks import Scorer, flip_grasps
from deftly.grasping.physics import COLLIDED, DROPPED, HELD, UNTESTED
from deftly.randomness import sample_integers, sample_uniform
from deftly.runs.checkpoint import save_weights
from deftly.runs.directory import FINGERPRINT, RunDirectory
from deftly.specs import Array
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, BatchSampler, train_or_load_model

GENERATOR_GRASPS_PER_VIEW = 12
SCORER_GRASPS_PER_VIEW = 4
SCORE_EXPONENT = 6


class ScorerLoss(nn.Module):
    """Binary cross-entropy of the scorer's two logits, masked where the outcome is unknown."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        pose_vectors = batch["pose_vectors"]
        outcomes = batch["outcomes"]
        flips = sample_uniform(generator, *outcomes.shape, 1).to(pose_vectors) < 0.5
        logits = self.scorer.compute_logits(
            batch["clouds"], torch.where(flips, flip_grasps(pose_vectors), pose_vectors)
        )
        targets = torch.stack([outcomes != COLLIDED, outcomes == HELD], -1).float()
        mask = torch.stack([outcomes >= 0, (outcomes == HELD) | (outcomes == DROPPED)], -1)
        return (nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none") * mask).mean()


def _build_batch_sampler(data: dict[str, Array], weights: Array, grasp_count: int) -> BatchSampler:
    """Sample uniformly among views with nonzero `weights`, then `grasp_count` grasps each in proportion to them."""
    valid_rows = torch.from_numpy(np.flatnonzero(weights.sum(1) > 0))
    require(
        len(valid_rows), "No grasp held on any object. Check the gripper's dimensions, and that meshes are in meters."
    )
    tensors = {key: torch.from_numpy(values) for key, values in data.items()}
    cumulative_weights = torch.from_numpy(weights).float().cumsum(1)

    def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
        rows = valid_rows[sample_integers(generator, len(valid_rows), batch_size)]
        thresholds = (1 - sample_uniform(generator, batch_size, grasp_count)) * cumulative_weights[rows, -1:]
        index = rows[:, None], torch.searchsorted(cumulative_weights[rows], thresholds)
        return {
            "clouds": tensors["clouds"][rows].float(),
            "pose_vectors": tensors["pose_vectors"][index],
            "outcomes": tensors["outcomes"][index],
        }

    return sample_batch


def _score_dataset(scorer: Scorer, data: dict[str, Array], mask: Array) -> Array:
    """Return the predicted success probability of each grasp in `mask`, and 0 for the others."""
    scores = np.zeros(mask.shape, np.float32)
    with track_progress("Scoring", len(mask)) as update_progress:
        for row in np.flatnonzero(mask.any(1)):
            cloud = torch.from_numpy(data["clouds"][row].astype(np.float32))
            pose_vectors = torch.from_numpy(data["pose_vectors"][row, mask[row]])
            scores[row, mask[row]] = scorer.predict_success(cloud[None], pose_vectors[None])[0]
            update_progress(row + 1)
    return scores


def train_grasper(
    out: StrPath, *, method: str = "flow", gripper: Gripper = PANDA, meshes: Sequence[StrPath] = (), **options: Any
) -> Path:
    """Train a grasp generator and its scorer in simulation. Repeating the call resumes an interrupted run.

    Args:
        out: The run directory.
        method: The generator: "flow", "energy" or "latent".
        gripper: The gripper's dimensions and force.
        meshes: Files or directories of meshes in meters, or of ACRONYM's .h5 files. They supply half of the objects.
        options: `objects`, the object count for antipodal grasps (4000); `steps` per stage (5000); and `seed` (0).

    Returns:
        The run directory, for `Grasper.load`.

    Raises:
        InputError: An argument is invalid, no grasp passes the physics test, or `out` contains a different run.
    """
    run = RunDirectory(out)
    config = GrasperConfig(method, gripper)
    training_config = GrasperTrainingConfig(**options)
    paths = [Path(path).expanduser() for path in ([meshes] if isinstance(meshes, str | Path) else meshes)]
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    files = [file for file in files if file.suffix.lower() in (*MESH_SUFFIXES, ".h5")]
    require(files or not paths, f"There is no mesh or ACRONYM file in {', '.join(map(str, paths))}.")
    arguments = {
        "description": asdict(config),
        "effort": asdict(training_config),
        "meshes": [file.name for file in files],
        FINGERPRINT: {f"mesh {index} ({file.name})": compute_file_digest(file) for index, file in enumerate(files)},
    }
    with run.lock(RUN_KIND, arguments, config):
        if not run.is_finished:
            start_time = time.monotonic()
            save_weights(run.weights, _train_stages(run.path / "stages", config, training_config, tuple(files)).half())
            log_message(f"Trained in {time.monotonic() - start_time:.0f} s since the last start.")
        shutil.rmtree(run.path / "stages", ignore_errors=True)
    return run.path


def _train_stages(
    directory: Path, config: GrasperConfig, training_config: GrasperTrainingConfig, mesh_paths: tuple[Path, ...]
) -> GraspModel:
    seed = training_config.seed
    model = GraspModel(config.method, seed)
    first_seed = seed * 2**20

    def train_stage(name: str, module: nn.Module, sampler: BatchSampler, batch_size: int, learning_rate: float) -> Path:
        log_message(f"Stage: {name}.")
        stage_config = TrainingConfig(training_config.steps, batch_size, learning_rate=learning_rate, seed=seed)
        run = RunDirectory(directory / name)
        train_or_load_model(module, sampler, stage_config, run)
        return run.weights

    job = LabelJob(config, first_seed, mesh_paths)
    antipodal = generate_dataset(job, training_config.objects, directory / "antipodal", "Testing antipodal grasps")
    sampler = _build_batch_sampler(antipodal, antipodal["outcomes"] == HELD, GENERATOR_GRASPS_PER_VIEW)
    weights_path = train_stage("generator", model.generator, sampler, 256, 3e-3)
    del sampler  # it references the arrays, which the concatenation below releases

    job = LabelJob(config, first_seed + 2**19, mesh_paths, weights_path)
    generated = generate_dataset(job, training_config.objects // 2, directory / "own", "Testing generated grasps")
    row_indices = np.arange(len(antipodal["clouds"]) + len(generated["clouds"]))[:, None]
    is_generated = row_indices >= len(antipodal["clouds"])
    data = {key: np.concatenate([antipodal.pop(key), generated.pop(key)]) for key in list(antipodal)}
    outcomes = data["outcomes"]
    # Antipodal views are twice as many, but only a quarter are used: at inference, the scorer ranks generated grasps.
    weights = (1 + 2.0 * np.isin(outcomes, (HELD, DROPPED))) * (is_generated | (row_indices % 4 == 0))
    sampler = _build_batch_sampler(data, weights, SCORER_GRASPS_PER_VIEW)
    train_stage("scorer", ScorerLoss(model.scorer), sampler, 128, 2e-3)

    scores = _score_dataset(model.scorer, data, (outcomes == HELD) | ((outcomes == UNTESTED) & is_generated))
    weights = scores**SCORE_EXPONENT * (scores > 0.2 * scores.max())
    train_stage("tuning", model.generator, _build_batch_sampler(data, weights, GENERATOR_GRASPS_PER_VIEW), 256, 2e-3)
    return model
