"""Time the trainer's steps, including batch sampling and the EMA update."""

import json
import tempfile

import numpy as np

import deftly
from deftly.algorithms.train import create_training_job
from deftly.options import apply_options


def measure_step_time(data, config, step_count):
    """Return the median seconds of `step_count` steps that follow 3 warm-up steps, and the parameter count."""
    job = create_training_job(deftly.open_dataset(data), apply_options(config, {"steps": step_count + 3, "holdout": 0}))
    algorithm, windows = job.initialize_algorithm(job.policy)
    with tempfile.TemporaryDirectory() as directory:
        trainer = deftly.Trainer(algorithm, windows, directory, job.plan.config.training, checkpoint_seconds=np.inf)
        trainer.fit()
        metrics = json.loads(trainer.run.metrics.read_text())
    return float(np.median(np.diff([row["wall_time"] for row in metrics["history"]])[2:])), metrics["parameters"]
