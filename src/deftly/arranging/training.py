"""Trains the pose model on procedural examples, and the instruction classifier on the instruction templates."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deftly.arranging.instruction_templates import INSTRUCTION_CLASSES, generate_instructions
from deftly.arranging.model import RUN_KIND, ArrangerModel, compute_object_features
from deftly.arranging.parser import compute_text_features
from deftly.arranging.structures import RELATIONS, ROLES, generate_poses
from deftly.files import StrPath
from deftly.models.initialization import seed_initialization
from deftly.randomness import sample_integers
from deftly.runs.directory import RunDirectory
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, train_model

OBJECT_COUNTS = (2, 2, 3, 4, 5, 7, 9)
"""The other counts are held out for the benchmark."""
_TABLEWARE_SIZES = np.array([[0.22, 0.22], [0.09, 0.17], [0.025, 0.18], [0.02, 0.21], [0.038, 0.17], [0.075, 0.085]])
"""In meters, for each of `ROLES`."""


def _generate_example(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and the normalized poses of a random structure of `count` objects."""
    structure = rng.choice(
        ["row", "column", *(RELATIONS if count == 2 else ["circle"]), *["setting"] * 2 * (count < 6)]
    )
    sizes = rng.uniform(0.025, 0.12) * np.exp(rng.normal(0, 0.5, (count, 2))).clip(0.25, 3)
    roles = np.full(count, -1)
    if structure == "setting":
        roles = np.r_[0, np.sort(rng.choice(np.arange(1, len(ROLES)), count - 1, replace=False))]
        sizes = _TABLEWARE_SIZES[roles] * rng.uniform(0.6, 1.35, (count, 1)) * rng.uniform(0.85, 1.15, (count, 2))
    sizes[int(structure in RELATIONS) :].sort(1)
    features, pose_scale = compute_object_features(structure, sizes, roles)
    return features, (generate_poses(structure, sizes, roles, rng) / pose_scale).astype(np.float32)


def fit_instruction_classifier() -> Tensor:
    """Return the weights of a class-balanced logistic regression from text features to `INSTRUCTION_CLASSES`."""
    texts, class_names = zip(*generate_instructions(), strict=True)
    features = compute_text_features(texts)
    labels = torch.tensor([INSTRUCTION_CLASSES.index(name) for name in class_names])
    weights = torch.zeros(features.shape[1], len(INSTRUCTION_CLASSES), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        cross_entropy = torch.nn.functional.cross_entropy(features @ weights, labels, 1 / labels.bincount())
        loss = cross_entropy + 1e-5 * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()


def train_arranger(out: StrPath, *, examples: int = 8000, steps: int = 6000, seed: int = 0) -> Path:
    """Train a model for `deftly.arrange`. Repeating the call resumes it.

    Args:
        out: The run directory.
        examples: Number of procedural examples for each entry of `OBJECT_COUNTS`.
        steps: Number of training steps.
        seed: The seed of the examples, the initialization and the batches.

    Returns:
        The path of the run directory.

    Raises:
        InputError: `out` contains something other than this run.
    """
    run = RunDirectory(out)
    config = TrainingConfig(steps, 96, weight_decay=0.01, seed=seed)
    rng = np.random.default_rng(seed)
    with run.lock(RUN_KIND, {"examples": examples, "steps": steps, "seed": seed}, {}):
        if not run.is_finished:
            datasets = []
            for count in OBJECT_COUNTS:
                columns = zip(*(_generate_example(count, rng) for _ in range(examples)), strict=True)
                datasets.append([torch.from_numpy(np.stack(column)) for column in columns])

            def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
                # All examples of a batch have the same object count.
                features, poses = datasets[int(torch.randint(len(datasets), (), generator=generator))]
                indices = sample_integers(generator, examples, batch_size)
                return {"features": features[indices], "poses": poses[indices]}

            with seed_initialization(seed):
                model = ArrangerModel()
            model.reader.copy_(fit_instruction_classifier())
            train_model(model, sample_batch, config, run)
    return run.path
