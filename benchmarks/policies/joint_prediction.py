"""A joint-only policy with no recipe, on real robot data: its error over 8 steps of the last 20 episodes."""

import numpy as np

import deftly
from benchmarks.common import build_parser, run_deftly, run_deftly_cached, write_table
from deftly.data.windows import WindowIndex

args = build_parser(__doc__, "data").parse_args()
dataset = deftly.open_dataset(args.data)
run = args.out / "joints"
split = len(dataset) - 20
options = ("--horizon", 16, "--sampler", "dpm++", "--noise-scale", 1, "--no-trim-idle", "--holdout", 0.04)
training = run_deftly_cached(
    args.out / "joints.json", "train", args.data, "--out", run, "--episodes", f":{split}", *options
)
result = run_deftly("eval", run, "--data", args.data, "--episodes", f"{split}:")
assert (result["held_out"], result["episodes"], result["ticks"]) == (True, 20, 8)


def build_regression_data(subset):
    """Return the policy's two observed states with a bias column, the next 8 actions, and a mask of unpadded steps."""
    indices = np.arange(subset.frames)
    past, future = WindowIndex(subset.ends, 2, 8).get_frame_indices(indices)
    states = subset.read("observation.state")[past].reshape(len(indices), -1)
    mask = future == indices[:, None] + np.arange(8)
    return np.c_[states, np.ones(len(indices))], subset.read("action")[future], mask


inputs, targets, _ = build_regression_data(dataset[:split])
weights = np.linalg.lstsq(inputs, targets.reshape(len(inputs), -1))[0]
inputs, targets, mask = build_regression_data(dataset[split:])
regression_errors = np.abs((inputs @ weights).reshape(targets.shape) - targets)
noiseless_result = deftly.evaluate_on_data(run, dataset, episodes=f"{split}:", report=False, noise_scale=0)
errors = {
    f"deftly, trained in {training['wall_seconds']:.0f} s": result["error"],
    "The same with `--noise-scale 0`": noiseless_result.error,
    "Holding the measured state": result["hold_still_error"],
    "Holding the last action, which the policy does not observe": result["last_action_error"],
    "Linear regression on the policy's inputs": regression_errors[mask].mean(),
}
write_table(
    "joint_prediction",
    ["Predictor", "Mean absolute error", "Relative to holding the state"],
    [(name, f"{error:.4f}", f"{error / result['hold_still_error']:.0%}") for name, error in errors.items()],
)
