"""A simulated work cell: a Panda, a table with one object on it, and a depth camera. Lengths are in meters."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from deftly.geometry.cameras import Intrinsics, depth_to_cloud
from deftly.grasping import physics, scenes, views
from deftly.planning import box
from deftly.planning.picking import PANDA_HAND
from panda import READY

TABLE = box("table", [1, 1.4, 0.04], [0.7, 0, -0.02])
WORKSPACE_CENTER = np.array([0.5, 0, 0])
INTRINSICS = Intrinsics.centred(480, 640, 48)
# The camera pose and the table's triangles are relative to WORKSPACE_CENTER.
CAMERA_ROTATION = Rotation.from_euler("x", -145, degrees=True).as_matrix()
CAMERA_POSITION = np.array([0, -0.52, 0.75])
TABLE_TRIANGLES = 0.45 * np.array([[[-1, -1, 0], [1, -1, 0], [1, 1, 0]], [[-1, -1, 0], [1, 1, 0], [-1, 1, 0]]])


def render_depth(triangles, rng):
    """Return a noisy depth image ``(480, 640)`` of the table and `triangles`, relative to `WORKSPACE_CENTER`."""
    camera_triangles = (np.r_[TABLE_TRIANGLES, triangles] - CAMERA_POSITION) @ CAMERA_ROTATION
    pixels = camera_triangles[..., :2] / camera_triangles[..., 2:] * INTRINSICS[:2] + INTRINSICS[2:]
    # The buffer holds -1 / depth, which is linear in pixels. It is padded for vertices outside the image.
    z_buffer = np.zeros((3000, 3000))
    in_bounds = (np.abs(pixels - 500) < 1400).all((1, 2))
    views.rasterise(np.dstack([pixels + 1000, -1 / camera_triangles[..., 2]])[in_bounds], z_buffer)
    z_buffer = z_buffer[1000:1640, 1000:1480].T
    return np.where(z_buffer < 0, -1 / z_buffer.clip(max=-1e-9) + rng.normal(0, views.NOISE, z_buffer.shape), 0)


def sample_resting_pose(body, xy, rng):
    """Return a free joint's qpos ``(7,)`` that puts `body` upright on the table at `xy`, with a random yaw."""
    vertices = np.concatenate(body.parts)
    rotation = Rotation.from_rotvec([0, 0, rng.uniform(0, 7)])
    base_center = np.r_[(vertices.min(0) + vertices.max(0))[:2] / 2, vertices[:, 2].min() - 0.001]
    return np.r_[np.r_[xy, 0] - rotation.apply(base_center), rotation.as_quat(scalar_first=True)]


def format_pose(pose):
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
    return f'pos="{" ".join(map(str, pose[:3, 3]))}" quat="{" ".join(map(str, quaternion))}"'


def build_mujoco_model(robot, gripper, body):
    """Build the cell, with position servos and collision spheres on the arm. Control 0 closes the gripper."""
    arm = robot.build().arm
    hand_assets, _, remainder = physics.hand_xml(gripper).partition('<worldbody><body name="hand">')
    hand_body, _, hand_actuation = remainder.partition("</worldbody>")
    chain = f'<body name="hand" {format_pose(robot.mount(PANDA_HAND[0])[1] @ PANDA_HAND[1])}>{hand_body}'
    for index in reversed(range(7)):
        spheres = [
            sphere
            for body_index, start, stop in arm.links
            if body_index == index + 1 < 7
            for sphere in arm.spheres[start:stop]
        ]
        geoms = "".join(f'<geom size="{r}" pos="{x} {y} {z}" contype="2" conaffinity="0"/>' for x, y, z, r in spheres)
        chain = f"""<body {format_pose(arm.origins[index])} gravcomp="1"><joint name="j{index}" armature="0.3"/>{geoms}
          <inertial pos="0 0 0" mass="2" diaginertia="0.02 0.02 0.02"/>{chain}</body>"""
    servos = "".join(f'<position joint="j{index}" kp="20000" kv="200"/>' for index in range(7))
    table = f'<geom type="box" size="{" ".join(map(str, TABLE.half))}" {format_pose(TABLE.frame)} conaffinity="3"/>'
    elements = f"{hand_assets}<worldbody>{table}{chain}</worldbody>{hand_actuation}<actuator>{servos}</actuator>"
    elements += physics.body_xml(body, "object")
    model = mujoco.MjModel.from_xml_string(f"<mujoco>{physics.OPTIONS}{elements}</mujoco>")
    model.opt.gravity[2] = -9.81
    return model


class Cell:
    """One episode. The arm starts at `READY`, and the object within ±`reach` of `WORKSPACE_CENTER` in x and y."""

    def __init__(self, model, body, rng, reach):
        self.model = model
        self.data = mujoco.MjData(model)
        self.body = body
        self.rng = rng
        self.data.qpos[:7] = READY
        self.data.ctrl[1:] = READY
        xy = WORKSPACE_CENTER[:2] + rng.uniform(-reach, reach, 2)
        self.data.joint("object").qpos = sample_resting_pose(body, xy, rng)
        mujoco.mj_step(model, self.data, 300)
        self.object_state = self.data.body("object")
        self.initial_height = self.object_state.xipos[2]

    def capture_points(self):
        """Return the object's points ``(N, 3)`` in the robot frame, from one depth image."""
        triangles = self.body.triangles @ self.object_state.xmat.reshape(3, 3).T + self.object_state.xpos
        depth = scenes.remove_flying_pixels(render_depth(triangles - WORKSPACE_CENTER, self.rng), INTRINSICS.fx)
        points = (
            depth_to_cloud(depth, INTRINSICS).reshape(-1, 3) @ CAMERA_ROTATION.T + CAMERA_POSITION + WORKSPACE_CENTER
        )
        return points[(points[:, 2] > 0.005) & (np.linalg.norm(points - WORKSPACE_CENTER, axis=1) < 0.4)]

    @property
    def joint_positions(self):
        """``(8,)``: the seven arm joints, then one finger's displacement."""
        return self.data.qpos[:8].copy()

    def move_joints(self, joint_targets, grip, step_count=1):
        """Interpolate the servo targets linearly to `joint_targets` over `step_count` simulation steps."""
        for targets in np.linspace(self.data.ctrl[1:], joint_targets, step_count + 1)[1:]:
            self.data.ctrl[:] = grip, *targets
            mujoco.mj_step(self.model, self.data)

    @property
    def is_lifted(self):
        return bool(self.object_state.xipos[2] > self.initial_height + 0.1)
