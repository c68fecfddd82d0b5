"""From a depth image to a served policy, in simulation. Requires the extra `planning`, and downloads nothing.

A grasper and a motion planner lift a can off the table. Their episodes are recorded, and train a policy that needs no
planning. The policy is distilled to one step, exported and served, and the server controls the arm through the guard.
"""

import argparse
from pathlib import Path

import numpy as np
import trimesh

import deftly
from cell import TABLE, Cell, build_mujoco_model
from deftly.grasping import Grasper, physics, shapes
from deftly.planning import Planner, plan_pick
from deftly_runtime.trials import wilson_interval
from panda import READY, write_urdf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/example"), help="output directory")
parser.add_argument("--episodes", type=int, default=100, help="number of demonstrations to record")
parser.add_argument("--steps", type=int, default=1500, help="optimizer steps, for both training and distillation")
parser.add_argument("--trials", type=int, default=20, help="number of evaluation episodes")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

CONTROL_RATE = 10
MAX_OBJECT_OFFSET = 0.05
SIMULATION_STEPS_PER_ACTION = round(1 / CONTROL_RATE / physics.STEP)
planner = Planner.pretrained(write_urdf(args.out))
grasper = Grasper.pretrained()
mesh = trimesh.creation.cylinder(radius=0.02, height=0.06)
can = shapes.Body(np.array(mesh.triangles), [np.array(mesh.vertices)], 0.1)
model = build_mujoco_model(planner.robot, grasper.gripper, can)


def plan_actions(points):
    """Yield an action for each control step: seven joint targets and the gripper command."""
    pick = plan_pick(planner, points, READY, [TABLE], grasper=grasper, speed=0.6)
    for trajectory, grip in ((pick.approach, 0), (pick.reach, 0), (pick.lift, 1)) if pick.solved else ():
        hold_times = np.zeros(3 * grip)  # the arm is stationary while the fingers close
        times = np.arange(0, trajectory.times[-1], 1 / CONTROL_RATE) + 1 / CONTROL_RATE
        for joint_targets in trajectory.at(np.r_[hold_times, times]):
            yield np.r_[joint_targets, grip]


# 1. Record demonstrations: depth image, grasp, motion plan, execution. Running the script again resumes.
action_dims = [deftly.ActionDim(name, "rad", "position") for name in planner.robot.names]
action_dims.append(deftly.ActionDim("grip", "flag", "position"))
with deftly.DatasetWriter(args.out / "demos", CONTROL_RATE, actions=action_dims) as writer:
    rng = np.random.default_rng([0, writer.episodes])
    while writer.episodes < args.episodes:
        cell = Cell(model, can, rng, MAX_OBJECT_OFFSET)
        points = cell.capture_points()
        for action in plan_actions(points):
            writer.add_frame({"joints": cell.joint_positions, "object": points.mean(0), "action": action})
            cell.move_joints(action[:7], action[7], SIMULATION_STEPS_PER_ACTION)
        if cell.is_lifted:
            writer.end_episode("lift the can")
        else:
            writer.discard_episode()

# 2. Train, distill and export.
options = {"obs": ["joints", "object"], "sampler": "euler", "sampling_steps": 4, "noise_scale": 0.6, "n_executed": 8}
teacher = deftly.train(args.out / "demos", args.out / "teacher", steps=args.steps, batch_size=256, **options)
student = deftly.distill(teacher.run, args.out / "student", steps=args.steps, batch_size=256)
exported = deftly.export(student.run, args.out / "policy.onnx")

# 3. Serve on localhost, and evaluate on held-out object positions.
success_count = 0
rng = np.random.default_rng([1])
with deftly.Server(deftly.load(exported.path), port=0) as server:
    policy = deftly.connect(server.address, realtime=False)
    for _ in range(args.trials):
        cell = Cell(model, can, rng, MAX_OBJECT_OFFSET)
        object_position = cell.capture_points().mean(0)
        policy.reset()
        for _ in range(12 * CONTROL_RATE):
            action = policy.act({"joints": cell.joint_positions, "object": object_position})
            cell.move_joints(action[:7], action[7], SIMULATION_STEPS_PER_ACTION)
            if cell.is_lifted:
                break
        success_count += cell.is_lifted
low, high = wilson_interval(success_count, args.trials)
print(f"Lifted {success_count} of {args.trials} ({low:.0%} to {high:.0%}). The report is {student.report}.")
