"""The datasets and runs that the SO-101 benchmarks share, cached under --out."""

import deftly
from benchmarks.common import evaluate_cached, run_deftly_cached

DEMONSTRATION_COUNTS = {"pick-lift": 50, "pick-place": 50, "stack": 50, "language": 150}
EPISODE_COUNT = 100
TEST_SEED = 0
"""Defaults are chosen on other initial states, and with the shifts' tuning set."""


def collect_demonstrations(out, task, count=None, seed=0):
    count = count or DEMONSTRATION_COUNTS[task]
    path = out / "so101" / f"{task}-{count}-{seed}-data"
    deftly.collect(f"so101/{task}", path, episodes=count, seed=seed)
    return path


def train_cached(out, task, name, *options):
    """Train with the command-line `options`; return the run directory and the command's result."""
    run = out / "so101" / f"{task}-{name}"
    data = collect_demonstrations(out, task)
    return run, run_deftly_cached(run.with_suffix(".json"), "train", data, "--out", run, *options)


def train_with_defaults(out, task, seed=0):
    return train_cached(out, task, f"seed-{seed}", "--seed", seed)


def evaluate_run(run, task, episodes=EPISODE_COUNT, seed=TEST_SEED, **options):
    return evaluate_cached(run, f"so101/{task}", episodes, seed, **options)


def format_minutes(result):
    return f"{result['wall_seconds'] / 60:.1f} min"
