"""Kinematics, distances and collision geometry against MuJoCo, SciPy, finite differences and dense sampling."""

import mujoco
import numpy as np
import pytest
import trimesh
from scipy.interpolate import BSpline
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from arms import write_hobby_urdf
from deftly.geometry import splines
from deftly.planning import Problem, box, cloud, cylinder, kernels, load_robot, sphere
from deftly.planning.spheres import fit_spheres
from deftly.planning.world import World

ORIENTATION = Rotation.from_rotvec([0.4, -0.3, 0.9]).as_quat()
OBSTACLES = [
    box("box", [0.2, 0.1, 0.3], [0.2, 0, 0.3], ORIENTATION),
    cylinder("cylinder", 0.3, 0.06, [-0.2, 0.1, 0.3], ORIENTATION),
    sphere("sphere", 0.1, [0, -0.2, 0.4]),
]
QUERIES = np.random.default_rng(0).uniform([-0.4, -0.4, 0], [0.4, 0.4, 0.6], (300, 3))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return load_robot(write_hobby_urdf(tmp_path_factory.mktemp("robot")))


def build_world(robot, obstacles):
    return World(robot, Problem([0] * 5, [0] * 5, obstacles), validate=False)


def test_spline_basis_matches_scipy():
    expected = BSpline(np.r_[0, 0, 0, np.linspace(0, 1, 7), 1, 1, 1], np.eye(9), 3)
    for order in range(3):
        np.testing.assert_allclose(
            splines.compute_basis(9, 31, order), expected(np.linspace(0, 1, 31), order), atol=1e-9
        )


def test_forward_kinematics_matches_mujoco(robot, tmp_path):
    model = mujoco.MjModel.from_xml_path(str(write_hobby_urdf(tmp_path)))
    data = mujoco.MjData(model)
    assert robot.names == ["slide", "pan", "lift", "elbow", "wrist"]
    for q in robot.sample_configurations(np.random.default_rng(0), 20):
        data.qpos[:] = [*q, 0.04, 0.04]
        mujoco.mj_kinematics(model, data)
        for link in ("fore", "palm", "right"):
            expected = np.c_[data.body(link).xmat.reshape(3, 3), data.body(link).xpos]
            np.testing.assert_allclose(robot.compute_link_poses(q, link)[:3], expected, atol=1e-9)


def test_primitive_distances_match_mujoco(robot):
    wxyz = " ".join(map(str, np.roll(ORIENTATION, 1)))
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody>
      <geom type="box" size=".1 .05 .15" pos=".2 0 .3" quat="{wxyz}"/>
      <geom type="cylinder" size=".06 .15" pos="-.2 .1 .3" quat="{wxyz}"/><geom size=".1" pos="0 -.2 .4"/>
      <body mocap="true"><geom size=".01"/></body></worldbody></mujoco>""")
    data = mujoco.MjData(model)
    expected = []
    for data.mocap_pos[0] in QUERIES:
        mujoco.mj_kinematics(model, data)
        expected.append(0.01 + min(mujoco.mj_geomDistance(model, data, 3, geom, 1, None) for geom in range(3)))
    actual = kernels.compute_distance_field(build_world(robot, OBSTACLES).obstacles, QUERIES, 1.0)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_point_cloud_distances_are_tight_lower_bounds(robot):
    points = trimesh.creation.icosphere(2, 0.1).sample(20_000, seed=0) + 0.2
    obstacles = build_world(robot, [cloud("ball", points)]).obstacles
    errors = kernels.compute_distance_field(obstacles, QUERIES, 1.0) - cdist(QUERIES, points).min(1)
    assert -0.006 < errors.min() <= errors.max() <= 1e-9


def test_obstacle_distance_is_the_minimum_over_all_spheres(robot):
    world = build_world(robot, OBSTACLES)
    joints = robot.sample_configurations(np.random.default_rng(0), 200)
    arm = world.arm
    bodies = arm.links[:, 0].repeat(arm.links[:, 2] - arm.links[:, 1])
    poses = robot.compute_body_poses(joints)[:, bodies, :3]
    centers = np.einsum("nsij,sj->nsi", poses, np.c_[arm.spheres[:, :3], np.ones(len(bodies))])
    center_distances = kernels.compute_distance_field(world.obstacles, centers.reshape(-1, 3).copy(), 1.0)
    expected = (center_distances.reshape(200, -1) - arm.spheres[:, 3]).min(1).clip(max=0.05)
    np.testing.assert_allclose(world.compute_distances(joints, 0.05)[0], expected, atol=1e-9)


def test_penetration_gradient_matches_finite_differences(robot):
    world = build_world(robot, OBSTACLES)
    joints = robot.sample_configurations(np.random.default_rng(0), 200)
    costs, gradients, _ = kernels.compute_penetration(world.arm, world.obstacles, joints, 0.02, 0.02)
    assert (costs > 0).mean() > 0.3
    for axis, step in enumerate(1e-7 * np.eye(5)):
        differences = kernels.compute_penetration(world.arm, world.obstacles, joints + step, 0.02, 0.02)[0] - costs
        np.testing.assert_allclose(differences / 1e-7, gradients[:, axis], atol=1e-4)


def test_continuous_check_matches_dense_sampling_for_a_thin_obstacle(robot):
    world = build_world(robot, [cylinder("wire", 1, 1e-4, [0.25, 0, 0.3])])
    results = []
    for endpoints in robot.sample_configurations(np.random.default_rng(0), 120).reshape(-1, 2, 5):
        min_distance = np.min(world.compute_distances(np.linspace(*endpoints, 2000), 0.01))
        results.append(world.is_path_clear(endpoints))
        assert results[-1] == (min_distance > 0) or 0 < min_distance < 1e-3
    assert 0.2 < np.mean(results) < 0.8


@pytest.mark.parametrize(
    "mesh",
    [trimesh.creation.box([0.2, 0.06, 0.09]), trimesh.creation.capsule(0.3, 0.04), trimesh.creation.box([0.1, 0.1, 0])],
)
def test_fitted_spheres_contain_the_surface_tightly(mesh):
    spheres = fit_spheres(mesh.vertices)
    assert (cdist(mesh.sample(5000, seed=0), spheres[:, :3]) - spheres[:, 3]).min(1).max() <= 1e-9
    assert (np.abs(spheres[:, :3]) + spheres[:, 3:] - mesh.bounds[1]).max() < 0.025
