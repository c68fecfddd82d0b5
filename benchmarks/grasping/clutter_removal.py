"""Remove five YCB objects from a simulated table, observed by one noisy depth camera. DATA contains ycb/ and acronym/.

In each of up to eight attempts, a floating gripper approaches the scene's best grasp, closes and lifts.
"""

from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

import deftly
from benchmarks.common import build_parser, format_success, print_table
from benchmarks.grasping.ycb import iterate_objects
from cell import CAMERA_POSITION, CAMERA_ROTATION, INTRINSICS, render_depth, sample_resting_pose
from deftly.grasping import Grasper, physics

HOME_POSITION = np.array([0, 0, 2.0])
parser = build_parser(__doc__, "data")
parser.add_argument("--run", type=Path, help="default: the pretrained grasper")
parser.add_argument("--scenes", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--development", action="store_true", help="skip the held-out objects")
args = parser.parse_args()
grasper = Grasper.load(args.run) if args.run else Grasper.pretrained()
bodies = {name: body for name, _, body, *_ in iterate_objects(args.data, args.out, args.development)}


def run_scene(rng):
    names = rng.choice(list(bodies), 5, replace=False).tolist()
    mount = '<freejoint name="hand"/><inertial pos="0 0 0.03" mass="1" diaginertia="0.01 0.01 0.01"/>'
    world = f"""<worldbody><geom type="plane" size="0 0 1" conaffinity="3"/><body name="arm" mocap="true"/></worldbody>
      {physics.hand_xml(grasper.gripper, mount=mount)}
      <equality><weld body1="arm" body2="hand" solref="0.01 1"/></equality>"""
    objects_xml = "".join(physics.body_xml(bodies[name], name) for name in names)
    model = mujoco.MjModel.from_xml_string(f"<mujoco>{physics.OPTIONS}{world}{objects_xml}</mujoco>")
    model.opt.gravity[2] = -9.81
    data = mujoco.MjData(model)

    def reset_gripper(position, rotation=None):
        quaternion = [1, 0, 0, 0] if rotation is None else Rotation.from_matrix(rotation).as_quat(scalar_first=True)
        data.mocap_pos[0] = position
        data.mocap_quat[0] = quaternion
        data.joint("hand").qpos = np.r_[position, quaternion]
        data.joint("finger0").qpos = 0
        data.joint("finger1").qpos = 0
        data.ctrl[0] = 0
        data.qvel[:] = 0

    def move_gripper(offset, step_count):
        start_position = data.mocap_pos[0].copy()
        for fraction in (1 - np.cos(np.linspace(0, np.pi, step_count))) / 2:
            data.mocap_pos[0] = start_position + fraction * offset
            mujoco.mj_step(model, data)

    reset_gripper(HOME_POSITION)
    while True:  # Rejection sampling of object poses without contacts.
        for name in names:
            data.joint(name).qpos = sample_resting_pose(bodies[name], rng.uniform(-0.2, 0.2, 2), rng)
        mujoco.mj_forward(model, data)
        if not data.ncon:
            break
    mujoco.mj_step(model, data, 200)
    remaining = set(names)
    attempt_count = 0
    while remaining and attempt_count < 8:
        triangles = [
            bodies[name].triangles @ data.body(name).xmat.reshape(3, 3).T + data.body(name).xpos
            for name in sorted(remaining)
        ]
        depth = render_depth(np.concatenate(triangles), rng)
        grasps = deftly.grasp(depth, intrinsics=INTRINSICS, count=1, model=grasper, seed=attempt_count).grasps
        attempt_count += 1
        if not len(grasps):
            continue
        rotation = CAMERA_ROTATION @ grasps.poses[0, :3, :3]
        position = CAMERA_ROTATION @ grasps.poses[0, :3, 3] + CAMERA_POSITION
        initial_heights = {name: data.body(name).xipos[2] for name in remaining}
        reset_gripper(position - 0.08 * rotation[:, 2], rotation)
        move_gripper(0.08 * rotation[:, 2], 150)
        data.ctrl[0] = 1
        mujoco.mj_step(model, data, physics.CLOSING_STEPS)
        move_gripper(np.array([0, 0, 0.4]), 350)
        mujoco.mj_step(model, data, 100)
        for name in [name for name in remaining if data.body(name).xipos[2] > initial_heights[name] + 0.15]:
            remaining.remove(name)
            # Without collisions, the object falls out of the scene.
            geom_mask = model.geom_bodyid == model.body(name).id
            model.geom_contype[geom_mask] = 0
            model.geom_conaffinity[geom_mask] = 0
        reset_gripper(HOME_POSITION)
        mujoco.mj_step(model, data, 200)
    descriptions = [f"{name} {data.body(name).xipos.round(2)}" for name in sorted(remaining)]
    print(f"Remaining after {attempt_count} attempts:", *descriptions, grasps.reason or "", flush=True)
    return {"successes": 5 - len(remaining), "episodes": 5, "attempts": attempt_count}


results = [run_scene(np.random.default_rng([args.seed, index])) for index in range(args.scenes)]
print_table(
    ["Removed", "Objects", "Attempts"],
    [(format_success(*results), 5 * args.scenes, sum(result["attempts"] for result in results))],
)
