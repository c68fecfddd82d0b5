"""The physics test of a grasp, in MuJoCo.

The object is a free body without gravity. A collision with the open gripper is a failure. The fingers close for 0.3 s
with friction 1, and the object must then stay between them under 2 g in each of six directions, for 0.1 s each.
"""

import logging
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull

from deftly.errors import require_extra
from deftly.grasping.gripper import Gripper
from deftly.grasping.shapes import Body
from deftly.specs import Array

logger = logging.getLogger(__name__)

STEP = 0.002
"""The simulation time step, in seconds."""
CLOSING_STEPS = 150
SHAKE_STEPS = 50
SHAKE_ACCELERATIONS = 2 * 9.81 * np.array([[0, 0, 1], [0, 1, 0], [0, -1, 0], [0, 0, -1], [1, 0, 0], [-1, 0, 0]])
COLLIDED, DROPPED, HELD, UNTESTED = range(4)

OPTIONS = f"""
<option timestep="{STEP}" gravity="0 0 0" integrator="implicitfast" cone="elliptic" impratio="10"/>
<default><geom friction="1" condim="3" solref="0.004 1" solimp="0.99 0.999 0.001"/></default>"""


def _format_numbers(values: Any) -> str:
    return " ".join(f"{value:.6f}" for value in np.ravel(values))


def hand_xml(gripper: Gripper, palm: Array | None = None, mount: str = "") -> str:
    """Return the MJCF of a body named "hand", with two finger joints and one motor.

    Args:
        palm: Vertices ``(V, 3)`` that replace ``gripper.palm_corners()``.
        mount: MJCF to insert in the body, such as a joint.
    """
    half_size = np.divide(gripper.finger, 2)
    travel = gripper.width / 2
    fingers = "".join(
        f"""<body name="finger{index}" pos="{sign * (travel + half_size[0])} 0 {gripper.tip - half_size[2]}">
          <joint name="finger{index}" type="slide" axis="{-sign} 0 0" range="0 {travel}" solreflimit="0.004 1"
                 damping="{gripper.force * 0.2 / travel}" armature="1"/>
          <geom type="box" size="{_format_numbers(half_size)}" mass="0.05" contype="2" conaffinity="0"/></body>"""
        for index, sign in enumerate((-1, 1))
    )
    return f"""
    <asset><mesh name="palm" vertex="{_format_numbers(gripper.palm_corners() if palm is None else palm)}"/></asset>
    <worldbody><body name="hand">{mount}<geom type="mesh" mesh="palm" contype="2" conaffinity="0"/>
      {fingers}</body></worldbody>
    <equality><joint joint1="finger0" joint2="finger1" solref="0.004 1" solimp="0.99 0.999 0.001"/></equality>
    <actuator><motor joint="finger0" gear="{2 * gripper.force}"/></actuator>"""


def body_xml(body: Body, name: str) -> str:
    """Return the MJCF of `body` as a free body of uniform density."""
    meshes = "".join(
        f'<mesh name="{name}/{index}" vertex="{_format_numbers(part)}"/>' for index, part in enumerate(body.parts)
    )
    density = body.mass / sum(ConvexHull(part).volume for part in body.parts)
    geoms = "".join(
        f'<geom type="mesh" mesh="{name}/{index}" density="{density}" conaffinity="3"/>'
        for index in range(len(body.parts))
    )
    return f'<asset>{meshes}</asset><worldbody><body name="{name}"><freejoint name="{name}"/>{geoms}</body></worldbody>'


class ShakeTest:
    """The physics test for one body and gripper. `palm` ``(V, 3)`` replaces ``gripper.palm_corners()``."""

    def __init__(self, body: Body, gripper: Gripper, palm: Array | None = None) -> None:
        require_extra("mujoco", "grasping")
        import mujoco

        self.mujoco = mujoco
        mujoco.set_mju_user_warning(logger.debug)  # the default handler writes a log file to the working directory
        self.model = mujoco.MjModel.from_xml_string(
            f"<mujoco>{OPTIONS}{body_xml(body, 'object')}{hand_xml(gripper, palm)}</mujoco>"
        )
        self.data = mujoco.MjData(self.model)
        self.finger_geom_ids = {int(self.model.body(f"finger{index}").geomadr[0]) for index in range(2)}

    def _check_collision(self, pose: Array) -> bool:
        """Reset the state to the open gripper at `pose`, and return whether it touches the object."""
        rotation = np.ascontiguousarray(pose[:3, :3].T, np.float64)
        self.data.qpos[:3] = -rotation @ pose[:3, 3]
        self.data.qpos[7:] = 0
        self.mujoco.mju_mat2Quat(self.data.qpos[3:7], rotation.ravel())
        self.mujoco.mj_kinematics(self.model, self.data)
        self.mujoco.mj_collision(self.model, self.data)
        return self.data.ncon > 0

    def _simulate_grasp(self) -> bool:
        """Close the gripper and apply each acceleration. Return whether both fingers are in contact after each."""
        data = self.data
        data.qvel[:] = 0
        data.qacc_warmstart[:] = 0
        data.ctrl[:] = 1
        for gravity, step_count in [(0, CLOSING_STEPS), *((vector, SHAKE_STEPS) for vector in SHAKE_ACCELERATIONS)]:
            self.model.opt.gravity[:] = gravity
            self.mujoco.mj_step(self.model, data, step_count)
            # MuJoCo resets an unstable simulation, which zeroes ctrl.
            if not data.ctrl[0] or not self.finger_geom_ids <= set(data.contact.geom.ravel().tolist()):
                return False
        return True

    def __call__(self, poses: Array, max_simulations: int | None = None) -> Array:
        """Return the outcomes ``(N,)`` of gripper `poses` ``(N, 4, 4)`` in the object frame.

        After `max_simulations` collision-free poses, the remaining ones are only checked for collision.
        """
        outcomes = np.full(len(poses), COLLIDED, np.int8)
        remaining = len(poses) if max_simulations is None else max_simulations
        for index, pose in enumerate(poses):
            if not self._check_collision(pose):
                outcomes[index] = UNTESTED if remaining <= 0 else HELD if self._simulate_grasp() else DROPPED
                remaining -= 1
        return outcomes
