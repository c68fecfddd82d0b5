"""Keyposes on OGBench's cube-double, and skills on its scene, against flat policies with twice the training steps."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_latency, format_success, write_table
from benchmarks.policies.skill_chain_task import create_skill_chain_task
from deftly.recipes.catalog import RECIPES

parser = build_parser(__doc__)
parser.add_argument("part", choices=["cubes", "skills"])
parser.add_argument("--episodes", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

env, recipe = {
    "cubes": ("ogbench/cube-double-v0", "cube-hierarchy"),
    "skills": ("ogbench/scene-v0", "scene-skills"),
}[args.part]
dataset = deftly.collect(env, args.out / f"{args.part}-{args.seed}", episodes=300, seed=args.seed)
flat_options = {"hierarchy": None, "subgoal": (), "keyposes": (), "skills": None, "skill_horizon": None}
# A training step of a flat policy costs about half as much.
flat_options["steps"] = 2 * RECIPES[recipe].training.steps


def train_and_evaluate(name, task, options):
    """Return the formatted success rate, training time and time per chunk."""
    run = args.out / f"{args.part}-{args.seed}-{name}"
    training = deftly.train(dataset, run, recipe=recipe, seed=args.seed, **options)
    result = evaluate_cached(run, task, args.episodes, args.seed)
    return format_success(result), f"{training.seconds:.0f} s", format_latency(result)


if args.part == "cubes":
    no_features = {"ignore": (), "offsets": (), "symmetries": ()}
    variants = {
        "`cube-hierarchy`": (recipe, {}),
        "Flat, with the same features": ("flat", flat_options),
        "Flat, without the recipe's offsets, ignored values and symmetries": (
            "no-features",
            flat_options | no_features,
        ),
    }
    rows = [(label, *train_and_evaluate(name, env, options)) for label, (name, options) in variants.items()]
    write_table("keyposes", ["Policy", "Success", "Training", "Per chunk"], rows)
else:
    rows = []
    for label, goals, name, task, options in (
        ("`scene-skills`", "Five to seven skills", recipe, create_skill_chain_task(), {}),
        ("Flat, with twice the steps", "Five to seven skills", "flat", create_skill_chain_task(), flat_options),
        ("`scene-skills`", "OGBench's five", recipe, env, {}),
    ):
        success, training_time, latency = train_and_evaluate(name, task, options)
        print(f"{label} trained in {training_time}")
        rows.append((label, goals, success, latency))
    write_table("skills", ["Policy", "Goals", "Success", "Per chunk"], rows)
