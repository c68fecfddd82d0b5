"""Every process, backbone and sampler on three tasks, at equal training time, with one factor changed at a time.

Each model trains on one core. Its task's time budget is converted to a step count by timing 30 steps first.
"""

from dataclasses import asdict

import deftly
from benchmarks.common import build_parser, format_score, format_success, load_or_compute, write_table
from benchmarks.performance.step_timer import measure_step_time
from deftly.algorithms.defaults import fill_fixed_defaults, fill_options
from deftly.devices import get_usable_core_count
from deftly.diffusion.config import PROCESSES
from deftly.envs.workers import open_worker_pool
from deftly.options import apply_options
from deftly.recipes.catalog import RECIPES

args = build_parser(__doc__, "pusht").parse_args()
DEMONSTRATION_COUNT = 15
# Push-T uses the recipe's features. A low DEMONSTRATION_COUNT keeps Meta-World's success rate from saturating.
TASKS = {
    "pusht": {
        "seconds": 40,
        "episodes": 300,
        "config": deftly.TrainConfig(features=RECIPES["pusht-state"].features, split=RECIPES["pusht-state"].split),
    },
    "metaworld/pick-place-v3": {"seconds": 12, "episodes": 100, "config": deftly.TrainConfig()},
    "metaworld/peg-insert-side-v3": {"seconds": 12, "episodes": 100, "config": deftly.TrainConfig()},
}
MODELS = {
    **{name: {"process": name} for name in PROCESSES},
    "ddpm, predicting noise": {"process": "ddpm", "prediction": "noise"},
    # With one token per action, an example costs several times more, so these backbones get smaller batches.
    **{name: {"backbone": name, "batch_size": 128} for name in ("unet", "transformer", "dit")},
    "flow, guidance 1.5": {"condition_dropout": 0.1, "guidance": 1.5},
}
SAMPLERS = {
    **{f"euler, {steps}": ("flow", {"sampler": "euler", "sampling_steps": steps}) for steps in (1, 2, 4, 8)},
    "dpm++, 4": ("flow", {"sampler": "dpm++", "sampling_steps": 4}),
    "dpm++, 8": ("flow", {}),
    "heun, 4": ("flow", {"sampler": "heun", "sampling_steps": 4}),
    "ddim with eta 0.5, 8": ("flow", {"sampler": "ddim", "eta": 0.5}),
    "ddpm, 8": ("flow", {"sampler": "ddpm"}),
    "euler, 4, karras grid": ("flow", {"sampler": "euler", "sampling_steps": 4, "grid": "karras"}),
    "dpm++, 8, noise scale 0.5": ("flow", {"noise_scale": 0.5}),
    "langevin, 32 (smld)": ("smld", {"sampler": "langevin"}),
    "euler, 1 (shortcut)": ("shortcut", {"sampling_steps": 1}),
    "euler, 1 (bridge)": ("bridge", {"sampling_steps": 1}),
}
data_paths = {"pusht": args.pusht}
for env in list(TASKS)[1:]:
    data_paths[env] = deftly.collect(env, args.out / "study" / env / "data", episodes=DEMONSTRATION_COUNT).source


def measure_variant(job):
    env, model_name, sampling_options = job
    task = TASKS[env]
    run = args.out / "study" / env / model_name
    config = fill_fixed_defaults(apply_options(task["config"], MODELS[model_name]))
    config = fill_options(config, {"trim_idle": False, "sampler": config.diffusion.process_spec.samplers[0]})
    steps = load_or_compute(
        run.parent / f"{model_name}.steps",
        lambda: round(task["seconds"] / measure_step_time(data_paths[env], config, 30)[0]),
    )

    def train_and_evaluate():
        training = deftly.train(data_paths[env], run, recipe=config, steps=steps)
        result = deftly.evaluate(run, env, episodes=task["episodes"], workers=1, report=False, **sampling_options)
        return asdict(result) | {"steps": steps, "seconds": training.seconds}

    return load_or_compute(run.parent / f"{model_name} {list(sampling_options.values())}.json", train_and_evaluate)


def iterate_rows(pool, variants):
    """Yield one row per variant. Its last cell is the training budget on Push-T."""
    results = iter(pool.map(measure_variant, [(env, *variant) for variant in variants.values() for env in TASKS]))
    for name in variants:
        pusht, *metaworld = (next(results) for _ in TASKS)
        yield [
            name,
            format_success(pusht),
            format_score(pusht),
            *map(format_success, metaworld),
            f"{pusht['latency_ms']['p50']:.2f}",
            f"{pusht['smoothness']['acceleration']:.1f}",
            f"{pusht['steps']} in {pusht['seconds']:.0f} s",
        ]


with open_worker_pool(get_usable_core_count()) as pool:
    write_table(
        "processes_and_backbones",
        ["Model", "Push-T", "Score", "pick-place-v3", "peg-insert-side-v3", "ms", "Second difference", "Updates"],
        iterate_rows(pool, {name: (name, {}) for name in MODELS}),
    )
    write_table(
        "samplers",
        ["Sampler, steps", "Push-T", "Score", "pick-place-v3", "peg-insert-side-v3", "ms", "Second difference"],
        [row[:-1] for row in iterate_rows(pool, SAMPLERS)],
    )
