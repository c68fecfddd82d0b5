"""A state-based and an image-based Push-T policy, alone and composed, with noise on the block's measured pose."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_success, write_table
from deftly.envs.pusht import build_pusht_task

parser = build_parser(__doc__, "state_run")
parser.add_argument("image_runs", type=Path, nargs="+")
parser.add_argument(
    "--pixels", type=float, nargs="+", default=[5, 10], help="standard deviations of the noise; 100 px is also 1 rad"
)
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class PoseNoiseWrapper(gymnasium.ObservationWrapper):
    def __init__(self, pixels, render):
        super().__init__(build_pusht_task().build_env(render))
        self.noise_std = pixels * np.array([0, 0, 1, 1, 0.01])

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng([seed, 3])
        return super().reset(seed=seed, options=options)

    def observation(self, state):
        return self.rng.normal(state, self.noise_std)


rows = []
for image_run in args.image_runs:
    composed_run = deftly.compose([args.state_run, image_run], args.out / f"composed-{image_run.name}").run
    for pixels in args.pixels:
        task = replace(build_pusht_task(), name=f"pose-noise-{pixels:g}", build_env=partial(PoseNoiseWrapper, pixels))
        # The noise does not affect images.
        evaluations = [(args.state_run, task), (image_run, "pusht"), (composed_run, task)]
        results = [evaluate_cached(run, env, args.episodes, args.seed) for run, env in evaluations]
        rows.append((image_run.name, f"{pixels:g} px", *map(format_success, results)))
write_table("composition", ["Image run", "Pose noise", "State", "Images", "Composed"], rows)
