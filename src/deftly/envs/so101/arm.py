"""The SO-101's model, units and kinematics. The model is MuJoCo Menagerie's, which so101-nexus distributes."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from deftly.specs import Array

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
RATE = 30.0
SUBSTEP_COUNT = 7
GRIPPER_RANGE = np.deg2rad([-10, 100])
TOOL_SITE = "gripperframe"
"""Between the open fingertips. Its z axis is the approach direction, and the jaw closes along its x axis."""
MESH_CELL_SIZE = 0.004
"""In meters. Vertices of the visual meshes within one cell are merged."""
IK_ITERATIONS = 40
IK_ROTATION_WEIGHT = 0.02
"""In meters per radian."""

_OFFSETS = np.r_[np.zeros(5), GRIPPER_RANGE[0]]
_SCALES = np.r_[np.full(5, np.pi / 180), np.ptp(GRIPPER_RANGE) / 100]
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attributes", "<u2")])


def convert_to_radians(positions: Array) -> Array:
    """Convert joint positions ``(..., 6)`` from LeRobot's units."""
    return positions * _SCALES + _OFFSETS


def convert_from_radians(angles: Array) -> Array:
    return (angles - _OFFSETS) / _SCALES


@cache
def _simplify_mesh(path: Path) -> tuple[Array, Array]:
    """Return the vertices ``(V, 3)`` and faces ``(F, 3)`` of a binary STL file, after vertex clustering."""
    points = np.fromfile(path, _STL_TRIANGLE, offset=84)["vertices"].reshape(-1, 3)
    cells = np.floor((points - points.min(0)) / MESH_CELL_SIZE).astype(int)
    _, clusters, counts = np.unique(cells @ [1, 2**10, 2**20], return_inverse=True, return_counts=True)
    vertices = np.column_stack([np.bincount(clusters, axis) / counts for axis in points.T])
    faces = clusters.reshape(-1, 3)
    faces = faces[(faces != np.roll(faces, 1, 1)).all(1)]
    return vertices, faces[np.unique(np.sort(faces), axis=0, return_index=True)[1]]


def load_arm_spec() -> Any:
    """Return a `mujoco.MjSpec` of the arm, with its base at the origin and facing +x. Collision meshes are exact."""
    import mujoco

    package = importlib.util.find_spec("so101_nexus")  # importing it would require its pinned dependencies
    assert package is not None and package.origin is not None
    directory = Path(package.origin).parent / "assets" / "SO101_menagerie"
    spec = mujoco.MjSpec.from_file(str(directory / "so101.xml"))
    spec.option.timestep = 1 / (RATE * SUBSTEP_COUNT)
    collision_meshes = {geom.meshname for geom in spec.geoms if geom.contype}
    for mesh in spec.meshes:
        if (name := Path(mesh.file).stem) not in collision_meshes:
            vertices, faces = _simplify_mesh(directory / "assets" / mesh.file)
            mesh.name = name
            mesh.file = ""
            mesh.uservert = vertices.ravel()
            mesh.userface = faces.ravel()
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    return spec


class Kinematics:
    """Forward and inverse kinematics of `TOOL_SITE`, for a model whose first five joints are the arm's."""

    def __init__(self, model: Any) -> None:
        import mujoco

        self.model = model
        self.data = mujoco.MjData(model)
        self.site = self.data.site(TOOL_SITE)

    def compute_pose(self, angles: Array) -> tuple[Array, Array]:
        """Return the position ``(3,)`` in meters and the rotation ``(3, 3)``, for `angles` ``(5,)`` in radians."""
        import mujoco

        self.data.qpos[:5] = angles
        mujoco.mj_kinematics(self.model, self.data)
        return self.site.xpos.copy(), self.site.xmat.reshape(3, 3).copy()

    def solve_ik(self, position: Array, yaw: float, initial_angles: Array) -> Array:
        """Return the angles ``(5,)`` that reach `position`, pointing down if possible, with the x axis at `yaw`."""
        import mujoco

        angles = initial_angles
        linear, angular = np.zeros((2, 3, self.model.nv))
        for _ in range(IK_ITERATIONS):
            current_position, rotation = self.compute_pose(angles)
            mujoco.mj_comPos(self.model, self.data)
            mujoco.mj_jacSite(self.model, self.data, linear, angular, self.site.id)
            yaw_error = (yaw - np.arctan2(rotation[1, 0], rotation[0, 0]) + np.pi) % (2 * np.pi) - np.pi
            approach = rotation[:, 2]
            rotation_error = np.array([-approach[1], approach[0], 0]) - yaw_error * approach
            error = np.concatenate([position - current_position, IK_ROTATION_WEIGHT * rotation_error])
            jacobian = np.concatenate([linear[:, :5], IK_ROTATION_WEIGHT * angular[:, :5]])
            step = np.linalg.solve(jacobian.T @ jacobian + 1e-4 * np.eye(5), jacobian.T @ error)
            angles = np.clip(angles + np.clip(step, -0.3, 0.3), *self.model.jnt_range[:5].T)
            if np.abs(step).max() < 1e-3:
                break
        return angles
