"""How well the score of `eval --data` ranks pick-place policies, and whether it flags those that ignore cameras."""

from dataclasses import asdict

from scipy.stats import spearmanr

import deftly
from benchmarks.common import build_parser, format_success, load_or_compute, write_table
from benchmarks.so101.runs import collect_demonstrations, evaluate_run, train_cached, train_with_defaults

TASK = "pick-place"
VARIANTS = {
    "steps-100": "--steps 100",
    "steps-300": "--steps 300",
    "steps-600": "--steps 600",
    "steps-1200": "--steps 1200",
    "episodes-5": "--steps 600 --episodes 0:5",
    "episodes-15": "--steps 600 --episodes 0:15",
    "front": "--steps 600 --obs state front",
    "wrist": "--steps 600 --obs state wrist",
    "small-images": "--steps 1200 --image-size 20",
    "state": "--steps 1200 --batch-size 64 --obs state",
    "short-horizon": "--steps 600 --horizon 16 --n-executed 4 --no-trim-idle",
}

parser = build_parser(__doc__)
parser.add_argument("--variants", nargs="+", default=list(VARIANTS))
args = parser.parse_args()
runs = {f"`{VARIANTS[name]}`": train_cached(args.out, TASK, name, *VARIANTS[name].split())[0] for name in args.variants}
runs["The defaults"] = train_with_defaults(args.out, TASK)[0]
held_out_data = collect_demonstrations(args.out, TASK, count=5, seed=1)  # as many as `train` holds out
rows = []
scores = []
success_rates = []
for label, run in runs.items():
    assessment = load_or_compute(
        run / "assessment.json",
        lambda run=run: asdict(deftly.evaluate_on_data(run, held_out_data, report=False).assessment),
    )
    result = evaluate_run(run, TASK)
    scores.append(assessment["score"])
    success_rates.append(result["success_rate"])
    effect = assessment["all_cameras_effect"]
    cells = (f"{effect['mean']:+.0%}" if effect else "", "yes" * assessment["ignores_cameras"], assessment["verdict"])
    rows.append((label, format_success(result), f"{assessment['score']:.2f}", *cells))
rows.append(("Rank correlation with success", "", f"{spearmanr(scores, success_rates).statistic:.2f}", "", "", ""))
write_table(
    "so101_offline_score", ["Policy", "Success", "Score", "Effect of the cameras", "Ignores them", "Verdict"], rows
)
