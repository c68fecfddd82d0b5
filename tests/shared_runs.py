"""Runs with known action distributions. Each is trained once per process, without a graph, and must not be modified.

`base_directory` is ``tmp_path_factory.getbasetemp()``.
"""

from functools import cache
from unittest.mock import patch

import numpy as np

import deftly
from deftly.policies.config import DiffusionPolicyConfig
from toys import TINY_OPTIONS, generate_fork_episodes

UNBIASED_SAMPLING = {"sampler": "dpm++", "noise_scale": 1}
"""Keeps the frequencies of the modes, which the default sampling options do not."""
BIMODAL_OPTIONS = (
    TINY_OPTIONS | UNBIASED_SAMPLING | {"horizon": 4, "n_executed": 2, "n_obs": 1, "relative": "none", "holdout": 0}
)
BIMODAL_HISTORY = {"state": np.random.default_rng(1).normal(size=(2000, 1, 1))}
MODE_RADIUS = 0.25


def write_run(command, *arguments, **options):
    """Call a training command without compiling a graph or writing a report."""
    with patch.object(DiffusionPolicyConfig, "is_compilable", False), patch("deftly.evaluation.report.write_report"):
        command(*arguments, **options)


def generate_bimodal_episodes(major_mode=-1, minor_mode=0):
    """The action is constant in an episode, near `minor_mode` in 30% of them. The state is independent noise."""
    rng = np.random.default_rng(0)
    modes = np.where(np.arange(500) % 10 < 3, minor_mode, major_mode)
    return [{"state": rng.normal(size=(4, 1)), "action": np.full((4, 1), mode + rng.normal(0, 0.03))} for mode in modes]


def measure_mode_frequencies(policy, modes=(-1, 0)):
    """Return for each of `modes` the fraction of chunks whose every action is within `MODE_RADIUS` of it."""
    policy.reset(seed=0)
    chunks = policy.predict_horizon(BIMODAL_HISTORY)
    return np.array([(np.abs(chunks - mode) < MODE_RADIUS).all((1, 2)).mean() for mode in modes])


@cache
def train_bimodal_run(base_directory, major_mode=-1, process="flow"):
    path = base_directory / f"bimodal{major_mode}-{process}"
    options = BIMODAL_OPTIONS | {"steps": 400, "sampling_steps": 8, "process": process}
    options["sampler"] = options["sampler"] if process == "flow" else None
    write_run(deftly.train, generate_bimodal_episodes(major_mode), path, **options)
    return path


@cache
def train_bimodal_student(base_directory):
    path = base_directory / "bimodal-student"
    teacher = train_bimodal_run(base_directory)
    write_run(deftly.distill, teacher, path, data=generate_bimodal_episodes(), steps=300, batch_size=128)
    return path


@cache
def train_fork_run(base_directory):
    """30% of its demonstrations go left."""
    directory = base_directory / "shared-fork"
    deftly.convert(generate_fork_episodes(), directory / "data")
    options = {"steps": 1500, "width": 64, "depth": 2, "batch_size": 256, "horizon": 8} | UNBIASED_SAMPLING
    write_run(deftly.train, directory / "data", directory / "run", **options)
    return directory / "run"
