"""A simulated Panda picks each graspable YCB object from a table, given one noisy depth image.

DATA contains grasping/ and planning/. The arm tracks the planned trajectories with position servos, and its
collision spheres are simulated.
"""

from pathlib import Path

import numpy as np

from benchmarks.common import build_parser, format_success, print_table
from benchmarks.grasping.ycb import iterate_objects
from cell import TABLE, Cell, build_mujoco_model
from deftly.grasping import Grasper, physics
from deftly.planning import Planner, plan_pick
from panda import READY

parser = build_parser(__doc__, "data")
parser.add_argument("--grasper", type=Path, help="default: the pretrained grasper")
parser.add_argument("--trials", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--development", action="store_true", help="skip the held-out objects")
args = parser.parse_args()
grasper = Grasper.load(args.grasper) if args.grasper else Grasper.pretrained()
planner = Planner.pretrained(args.data / "planning/panda/panda_spherized.urdf")


def run_trial(model, body, rng):
    """Return "lifted", "dropped", or the reason why planning failed."""
    cell = Cell(model, body, rng, reach=0.12)
    pick = plan_pick(planner, cell.capture_points(), READY, [TABLE], grasper=grasper, speed=0.5)
    if not pick.solved:
        return pick.reason
    for trajectory in (pick.approach, pick.reach, pick.lift):
        is_closed = trajectory is pick.lift
        if is_closed:
            cell.move_joints(pick.reach.positions[-1], is_closed, physics.CLOSING_STEPS)
        for joint_positions in trajectory.at(np.arange(0, trajectory.times[-1] + 0.3, physics.STEP)):
            cell.move_joints(joint_positions, is_closed)
    return "lifted" if cell.is_lifted else "dropped"


results = []
ycb_objects = iterate_objects(args.data / "grasping", args.out, args.development)
for index, (name, is_held_out, body, *_) in enumerate(ycb_objects):
    model = build_mujoco_model(planner.robot, grasper.gripper, body)
    rng = np.random.default_rng([args.seed, index])
    outcomes = [run_trial(model, body, rng) for _ in range(args.trials)]
    results.append({"successes": outcomes.count("lifted"), "episodes": args.trials, "held_out": is_held_out})
    print(name, *outcomes, sep=" | ", flush=True)
held_out = [result for result in results if result["held_out"]]
print_table(
    ["Objects", "Lifted", "Lifted, held out"],
    [(len(results), format_success(*results), format_success(*held_out) if held_out else "")],
)
