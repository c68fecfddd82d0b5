"""Default training on each SO-101 task, and pick-place under each shift."""

from benchmarks.common import build_parser, format_success, write_table
from benchmarks.so101.runs import DEMONSTRATION_COUNTS, evaluate_run, format_minutes, train_with_defaults
from deftly.envs.shifts import SHIFTS

CONSTANT_INSTRUCTION = "put the cube in the bin"
ALL_JOBS = ["pick-place:0", "pick-place:1", "stack:0", "language:0"]

parser = build_parser(__doc__)
parser.add_argument("--jobs", nargs="+", default=ALL_JOBS, help="each is TASK:SEED")
args = parser.parse_args()
task_rows = []
shift_rows = []
for job in args.jobs:
    task, seed = job.split(":")
    run, training = train_with_defaults(args.out, task, seed)
    cells = (DEMONSTRATION_COUNTS[task], format_minutes(training))
    task_rows.append((f"`{task}`, seed {seed}", *cells, format_success(evaluate_run(run, task))))
    if task == "language":
        result = evaluate_run(run, task, instruction=CONSTANT_INSTRUCTION)
        task_rows.append((f"The same policy, always told {CONSTANT_INSTRUCTION!r}", "", "", format_success(result)))
    if task == "pick-place":
        results = [evaluate_run(run, task, shift=shift) for shift in SHIFTS]
        shift_rows.append((seed, *map(format_success, results), format_success(*results)))
write_table("so101_success", ["Task", "Demonstrations", "Training", "Success"], task_rows)
write_table("so101_shifts", ["Seed", "Camera", "Lighting", "Background", "Distractors", "All four"], shift_rows)
