"""`pusht-image` on the original background and on unseen ones, after each kind of augmentation.

With one variant, it writes that variant's score and success rate. With several, it writes a comparison of scores.
"""

from dataclasses import asdict

import deftly
from benchmarks.augmentation.textured_pusht import create_textured_task
from benchmarks.common import (
    build_parser,
    format_score,
    format_success,
    load_or_compute,
    run_deftly,
    run_deftly_cached,
    write_table,
)

LABELS = {"none": "None", "jitter": "Color jitter", "textures": "Random textures", "diffusion": "Diffusion"}
AUGMENT_OPTIONS = {"diffusion": [], "textures": ["--inpainting-model", "textures"]}
TRAINING_OPTIONS = {"none": ["--augment", 0], "jitter": ["--augment", 1], "textures": [], "diffusion": []}
parser = build_parser(__doc__, "zarr")
parser.add_argument("--variants", nargs="+", choices=list(LABELS), default=list(LABELS))
parser.add_argument("--steps", type=int, default=26_000)
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def measure_variant(variant):
    """Return the evaluation results on the original and on unseen backgrounds."""
    data = args.zarr
    if variant in AUGMENT_OPTIONS:
        data = args.out / f"backgrounds-{variant}-{args.seed}"
        options = ("--recipe", "pusht-backgrounds", "--out", data, *AUGMENT_OPTIONS[variant], "--seed", args.seed)
        augmentation = run_deftly_cached(data.with_suffix(".json"), "augment", args.zarr, *options)
        print(f"{variant}: augmentation took {augmentation['wall_seconds']:.0f} s")
    run = args.out / f"backgrounds-{variant}-{args.steps}-{args.seed}"

    def train_and_evaluate():
        options = ("--steps", args.steps, "--out", run, *TRAINING_OPTIONS[variant], "--seed", args.seed)
        run_deftly("train", data, "--recipe", "pusht-image", *options)
        return {
            name: asdict(deftly.evaluate(run, env, episodes=args.episodes, seed=args.seed, report=False))
            for name, env in {"Original": "pusht", "Unseen": create_textured_task()}.items()
        }

    return load_or_compute(run.with_suffix(".json"), train_and_evaluate)


if len(args.variants) == 1:
    results = measure_variant(args.variants[0])
    rows = [(name, format_score(result), format_success(result)) for name, result in results.items()]
    write_table("backgrounds", ["Background", "Score", "Success"], rows, save=args.variants == ["diffusion"])
else:
    rows = [(LABELS[variant], *map(format_score, measure_variant(variant).values())) for variant in args.variants]
    write_table("background_baselines", ["Augmentation", "Original background", "Unseen backgrounds"], rows)
