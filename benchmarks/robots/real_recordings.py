"""`train`, `eval`, `export` and `dry-run` with default options, on real robots' recordings and on one by LeRobot.

DEMOS contains lerobot_v21_koch_screwdriver and lerobot_v21_g1_bottle. Each exported policy then replays the last
episode through the controller, with every fifth observation dropped.
"""

import logging

import numpy as np

import deftly
import deftly_runtime
from benchmarks.common import LEROBOT_SCRIPT_DIRECTORY, build_parser, run_deftly, run_timed, write_table

args = build_parser(__doc__, "demos", lerobot=True).parse_args()
logging.getLogger("deftly").setLevel(logging.ERROR)
so101_path = args.out / "so101-data"
if not so101_path.exists():
    run_timed([args.lerobot / "bin/python", LEROBOT_SCRIPT_DIRECTORY / "ideal_robot.py", "record", so101_path])


def count_moving_holds(export_path, dataset):
    """Return the number of holds, and the number of holds that command a velocity or change a position."""
    controller = deftly_runtime.Controller(deftly_runtime.load(export_path), realtime=False)
    is_position = np.array([dim.kind == "position" for dim in controller.spec.actions])
    episode = dataset[-1]
    keys = list(controller.spec.observations)
    hold_count = 0
    moving_count = 0
    previous_action = None
    for step, values in enumerate(zip(*(episode[key] for key in keys), strict=True)):
        action = controller.step(None if step % 5 == 4 else dict(zip(keys, values, strict=True)))
        if controller.holding:
            hold_count += 1
            moving_count += not np.array_equal(action, np.where(is_position, previous_action, 0))
        previous_action = action
    return hold_count, moving_count


rows = []
for label, path in {
    "Koch with a screwdriver": args.demos / "lerobot_v21_koch_screwdriver",
    "Unitree G1": args.demos / "lerobot_v21_g1_bottle",
    "An ideal SO-101 with a camera, written by LeRobot": so101_path,
}.items():
    run = args.out / path.name.replace("-data", "")
    export_path = args.out / f"{path.name}.onnx"
    run_deftly("train", path, "--out", run)
    evaluation = run_deftly("eval", run, "--data", path)
    kinds = [dim["kind"] for dim in run_deftly("export", run, "--out", export_path, "--prefix")["limits"]]
    run_deftly("dry-run", export_path, "--data", path)
    hold_count, moving_count = count_moving_holds(export_path, deftly.open_dataset(path))
    split = "held-out" if evaluation["held_out"] else "training"
    rows.append(
        (
            label,
            ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)),
            f"{evaluation['guard_altered_fraction']:.1%} of {split} steps",
            f"{moving_count} of {hold_count}",
        )
    )
write_table(
    "real_recordings",
    ["Recording", "Action kinds", "The guard would alter", "Holds with motion"],
    rows,
    lerobot=args.lerobot,
)
