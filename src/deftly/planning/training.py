"""Trains a planner's prior for a robot and its scenes."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import msgspec
import numpy as np
import torch

from deftly.console import log_message
from deftly.envs.shards import generate_shards
from deftly.errors import InputError, require, require_range
from deftly.files import StrPath
from deftly.geometry import splines
from deftly.planning.expert_paths import ExpertPathGenerator
from deftly.planning.features import CONTROL_POINT_COUNT, compute_features
from deftly.planning.prior import RUN_KIND, Prior, PriorConfig, compute_signature
from deftly.planning.robot import Robot
from deftly.planning.scenes import Problem
from deftly.planning.world import World
from deftly.randomness import sample_integers
from deftly.runs.checkpoint import save_weights
from deftly.runs.directory import FINGERPRINT, RunDirectory
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, train_or_load_model

SHARD_SIZE = 1000


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Run torch on one thread. Its rounding depends on the thread count, and so would the trained weights."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def train_planner(
    robot: Robot,
    out: StrPath,
    problems: Sequence[Problem] = (),
    *,
    paths: int = 30_000,
    steps: int = 10_000,
    seed: int = 0,
) -> Path:
    """Train a prior for `Planner.load`. Repeating the call resumes an interrupted run.

    Args:
        robot: The result of `load_robot`.
        out: The run directory.
        problems: Typical problems, whose random perturbations are the training data. Invalid ones are skipped.
            Without any, the prior trains on random scenes only.
        paths: The number of expert paths to generate.
        steps: The number of optimizer steps.
        seed: Seeds the data, the initialization and the training.

    Returns:
        The path of the run directory.

    Raises:
        InputError: An argument is out of range, no problem is valid or solvable, or `out` holds a different run.
    """
    require_range("paths", paths, 2, 2_000_000)
    run = RunDirectory(out)
    training_config = TrainingConfig(steps, 256, seed=seed)
    valid_problems = []
    digest = hashlib.sha256()
    for problem_number, problem in enumerate(problems, 1):
        try:
            world = World(robot, problem)
            goal = world.resolve_goals(problem, np.random.default_rng(0))[0]
            for array in (world.start, goal, world.obstacles.shapes, world.obstacles.points):
                digest.update(array.round(4).tobytes())
            valid_problems.append(problem)
        except InputError as error:
            log_message(f"Skipping problem {problem_number}. {error}")
    require(valid_problems or not problems, "None of the problems is valid.")
    empty_world = World(robot, Problem(robot.lower, robot.upper), validate=False)
    feature_count = len(compute_features(empty_world, robot.lower, robot.upper))
    prior_config = PriorConfig(tuple(robot.names), compute_signature(robot), feature_count)
    request = {
        "robot": asdict(prior_config),
        "problems": digest.hexdigest()[:16],
        FINGERPRINT: {
            "geometry": _compute_digest(robot.joints, robot.spheres, sorted(map(sorted, robot.srdf.disabled_pairs))),
            "scenes": _compute_digest(*map(_list_scene_parts, valid_problems)),
        },
        "paths": paths,
        "steps": steps,
        "seed": seed,
    }
    with run.lock(RUN_KIND, request, prior_config):
        if not run.is_finished:
            generate_paths = ExpertPathGenerator(robot, valid_problems, seed)
            data = generate_shards(generate_paths, paths, SHARD_SIZE, run.path / "stages/paths", "Solving problems")
            control_points = data["controls"]
            fractions = splines.compute_line_control_points(np.zeros(1), np.ones(1), CONTROL_POINT_COUNT).astype(
                np.float32
            )
            offsets = torch.from_numpy(
                control_points - (1 - fractions) * control_points[:, :1] - fractions * control_points[:, -1:]
            )[:, 1:-1]
            features = torch.from_numpy(data["features"])
            prior = Prior(prior_config, seed)

            def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
                rows = sample_integers(generator, paths, batch_size)
                return {"features": features[rows].float(), "offsets": offsets[rows]}

            with _use_one_thread():
                prior.scale.copy_(offsets.square().mean(0).sqrt().clamp(min=1e-2))
                train_or_load_model(prior, sample_batch, training_config, RunDirectory(run.path / "stages/prior"))
            save_weights(run.weights, prior.half())
        shutil.rmtree(run.path / "stages", ignore_errors=True)
    return run.path


def _list_scene_parts(problem: Problem) -> list[object]:
    matrix = problem.collision_matrix
    entries = sorted((sorted(pair), is_allowed) for pair, is_allowed in matrix.entries.items())
    return [problem.start, problem.goal, problem.obstacles, problem.held, problem.allowed, entries, matrix.defaults]


def _compute_digest(*parts: object) -> str:
    """Return a hash of `parts`, which may be dataclasses, containers and arrays. It includes the field names."""
    content = msgspec.json.encode(parts, enc_hook=lambda array: array.tolist(), order="deterministic")
    return hashlib.sha256(content).hexdigest()[:16]
