"""Cumulative ablation on Push-T: the options are enabled one after another, ending at the recipe."""

from dataclasses import asdict

import deftly
from benchmarks.common import build_parser, format_score, format_success, load_or_compute, write_table
from deftly.devices import get_usable_core_count
from deftly.envs.workers import open_worker_pool
from deftly.recipes.catalog import RECIPES

args = build_parser(__doc__, "data").parse_args()
features = RECIPES["pusht-state"].features
sampling = RECIPES["pusht-state"].sampling
SAMPLING_OPTIONS = ("sampler", "sampling_steps", "noise_scale")
STAGES = {
    "Absolute actions, only the angle inferred": {
        "relative": "none",
        "history_dropout": 0,
        "terminal_state_features": False,
        "holdout": 0,
        "trim_idle": False,
        "frame": "none",
        "sampler": "dpm++",
        "sampling_steps": 8,
        "noise_scale": 1,
    },
    "Relative actions": {"relative": "auto"},
    "History dropout": {"history_dropout": features.history_dropout},
    "Terminal-state features": {"terminal_state_features": True},
    "The block's coordinate frame": {"frame": features.frame, "points": features.points},
    "Mirror symmetry": {"symmetries": features.symmetries},
    "Four Euler steps": {"sampler": sampling.sampler, "sampling_steps": sampling.sampling_steps},
    "The recipe's noise scale": {"noise_scale": sampling.noise_scale},
}


def measure_stage(job):
    stage_index, options = job
    sampling_options = {name: options.pop(name) for name in SAMPLING_OPTIONS if name in options}
    run = args.out / f"pusht-options-{min(stage_index, len(STAGES) - 3)}"

    def train_and_evaluate():
        deftly.train(args.data, run, **options)
        return asdict(deftly.evaluate(run, "pusht", episodes=500, workers=1, report=False, **sampling_options))

    return load_or_compute(args.out / f"pusht-options-{stage_index}.json", train_and_evaluate)


jobs = []
options = {}
for stage_index, stage_options in enumerate(STAGES.values()):
    options = options | stage_options
    jobs.append((stage_index, options))
with open_worker_pool(get_usable_core_count()) as pool:
    # The last two stages reuse the weights of the preceding stage.
    results = [*pool.map(measure_stage, jobs[:-2]), *pool.map(measure_stage, jobs[-2:])]
write_table(
    "pusht_ablation",
    ["Added option", "Success", "Score"],
    [(name, format_success(result), format_score(result)) for name, result in zip(STAGES, results, strict=True)],
)
