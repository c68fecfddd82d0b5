"""Each camera default against its alternative, on pick-place, at an equal step count and batch size."""

from benchmarks.common import build_parser, format_latency, format_success, print_table
from benchmarks.so101.runs import evaluate_run, format_minutes, train_cached
from deftly.envs.shifts import SHIFTS

TASK = "pick-place"
VARIANTS = {
    "defaults": "",
    "no-scene-augmentation": "--scene-augment 0",
    "cnn": "--encoders cnn",
    "short-horizon": "--horizon 16 --n-executed 4",
    "resnet18-pretrained": "--encoders resnet18-pretrained",
    "dinov2": "--encoders dinov2",
}

parser = build_parser(__doc__)
parser.add_argument("--variants", nargs="+", default=list(VARIANTS))
parser.add_argument("--steps", type=int, default=1200)
args = parser.parse_args()
rows = []
for name in args.variants:
    run_name = f"steps-{args.steps}" + f"-{name}" * (name != "defaults")
    run, training = train_cached(args.out, TASK, run_name, "--steps", args.steps, *VARIANTS[name].split())
    result = evaluate_run(run, TASK)
    shifted = [evaluate_run(run, TASK, 25, shift=f"{shift}:tuning") for shift in SHIFTS]
    label = f"`{VARIANTS[name]}`" if VARIANTS[name] else "None"
    rows.append(
        (label, format_minutes(training), format_success(result), format_success(*shifted), format_latency(result))
    )
print_table(["Change", "Training", "Success", "Under the four tuning shifts", "Per chunk"], rows)
