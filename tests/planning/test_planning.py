"""The planner: trajectories against a dense collision check, guidance, costs, the fallback, and infeasible problems."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import trimesh
from scipy.interpolate import BPoly
from scipy.spatial.distance import cdist

from deftly.errors import InputError
from deftly.geometry import splines
from deftly.planning import Planner, Pose, Problem, box, cloud, cylinder, load_robot, sphere, upright
from deftly.planning import planner as planner_module
from deftly.planning.refinement import Refiner
from deftly.planning.scenes import compute_quaternion, transform_points
from deftly.planning.world import World
from panda import READY, write_urdf
from planning_problems import GOAL, SPHERE_PROBLEM, START, TABLE, WALL, WALL_PROBLEM, measure_clearance


@pytest.fixture(scope="module")
def urdf(tmp_path_factory):
    return write_urdf(tmp_path_factory.mktemp("robot"))


@pytest.fixture(scope="module")
def planner(urdf):
    return Planner.pretrained(urdf)


def interpolate_quintic(trajectory):
    """Return dense positions, velocities and accelerations, as a controller interpolates them from the points."""
    states = np.stack([trajectory.positions, trajectory.velocities, trajectory.accelerations], 1)
    curves = [BPoly.from_derivatives(trajectory.times, joint_states) for joint_states in np.moveaxis(states, 2, 0)]
    times = np.linspace(0, trajectory.times[-1], 6000)
    return [np.stack([curve(times, order) for curve in curves], 1) for order in range(3)]


def sample_without_and_with_guidance(planner, problem):
    """Return the world, and 64 unguided and 64 guided splines from the same noise. The guide is that of `plan`."""
    with mock.patch.object(planner, "sample", wraps=planner.sample) as sample:
        planner.plan(problem, fallback=False)
    world, goal, _, guide = sample.call_args.args
    noise = np.random.default_rng(0).standard_normal((64, 14, 7))
    return world, planner.sample(world, goal, noise), planner.sample(world, goal, noise, guide)


@pytest.mark.parametrize("speed", [None, 1.0])
def test_interpolated_trajectory_keeps_clearance_and_limits(planner, speed):
    plan = planner.plan(WALL_PROBLEM, fallback=False, speed=speed, clearance=0.02)
    robot = planner.robot
    world = World(robot, WALL_PROBLEM)
    assert plan.planner == "diffusion"
    assert not world.is_path_clear(np.array([START, GOAL]))
    np.testing.assert_array_equal(plan.path[[0, -1]], [START, GOAL])
    positions, velocities, accelerations = interpolate_quintic(plan.trajectory)
    assert world.compute_distances(positions, 0.1)[0].min() >= 0.02
    limit_fraction = np.abs([velocities / robot.max_velocity, accelerations / robot.max_acceleration]).max()
    assert 0.9 < limit_fraction / (speed or 0.25) <= 1
    assert not plan.trajectory.velocities[[0, -1]].any()


def test_guidance_makes_colliding_samples_collision_free(planner):
    world, unguided, guided = sample_without_and_with_guidance(planner, SPHERE_PROBLEM)
    basis = splines.compute_basis(16, 100)
    assert np.mean([world.is_path_clear(path) for path in basis @ unguided]) < 0.2
    assert np.mean([world.is_path_clear(path) for path in basis @ guided]) > 0.8


def test_guidance_reduces_penetration_of_a_large_obstacle(planner):
    world, unguided, guided = sample_without_and_with_guidance(planner, WALL_PROBLEM)
    refiner = Refiner(world, 0.0, 100)
    assert refiner.compute_cost_terms(guided)[0].mean() < 0.8 * refiner.compute_cost_terms(unguided)[0].mean()


def test_plans_are_reproducible_and_alternatives_are_distinct(planner):
    plan = planner.plan(SPHERE_PROBLEM, count=2, seed=3)
    np.testing.assert_array_equal(plan.path, planner.plan(SPHERE_PROBLEM, count=2, seed=3).path)
    assert cdist(plan.path, plan.alternatives[0].path).min(1).max() > 0.1
    assert measure_clearance(planner.robot, SPHERE_PROBLEM, plan.alternatives[0]) >= 0.005


def test_held_shape_avoids_a_point_cloud_and_reaches_a_pose_goal(planner):
    robot = planner.robot
    held = [("panda_hand", cylinder("rod", 0.12, 0.01, [0, 0, 0.16]))]
    target = robot.compute_link_poses(GOAL)
    points = trimesh.creation.box([0.4, 0.02, 0.45]).sample(30_000, seed=0) + WALL.frame[:3, 3]
    plan = planner.plan(Problem(START, Pose(target[:3, 3], compute_quaternion(target)), [cloud("wall", points)], held))
    poses = robot.compute_link_poses(plan.path)
    np.testing.assert_allclose(poses[-1], target, atol=1e-4)
    rod_axis = np.linspace([0, 0, 0.1], [0, 0, 0.22], 9)
    assert min(cdist(transform_points(pose, rod_axis), points).min() for pose in poses) > 0.015


def test_upright_cost_limits_tilt(planner):
    def measure_tilt(plan):
        return np.degrees(np.arccos(-planner.robot.compute_link_poses(plan.path)[:, 2, 2].max()))

    assert measure_tilt(planner.plan(WALL_PROBLEM, costs=[upright([0, 0, -1], 3)])) <= 3
    assert measure_tilt(planner.plan(WALL_PROBLEM)) > 3
    with pytest.raises(InputError, match="start violates the limit of 'upright'"):
        planner.plan(WALL_PROBLEM, costs=[upright([1, 0, 0])])


def test_path_regains_clearance_that_its_start_lacks(planner):
    height = World(planner.robot, Problem(START, GOAL, [TABLE])).compute_distances(START[None], 1.0)[0][0]
    problem = Problem(START, READY, [box("stand", [0.3, 0.3, 0.04], [0.45, 0.45, height - 0.021])])
    plan = planner.plan(problem, clearance=0.01)
    assert 0 < measure_clearance(planner.robot, problem, plan) <= 0.00101
    distant_waypoints = plan.path[np.linalg.norm(plan.path - START, axis=1) > 0.5]
    assert World(planner.robot, problem).compute_distances(distant_waypoints, 0.1)[0].min() >= 0.01


@pytest.mark.parametrize("smoothing_succeeds", [True, False])
def test_fallback_solves_and_is_reported(planner, monkeypatch, smoothing_succeeds):
    monkeypatch.setattr(planner_module, "SAMPLING_ROUNDS", ())
    if not smoothing_succeeds:
        monkeypatch.setattr(
            planner_module, "_repair_spline", lambda *_: splines.compute_line_control_points(START, GOAL, 16)
        )
    assert "fallback is disabled" in planner.plan(WALL_PROBLEM, fallback=False).reason
    plan = planner.plan(WALL_PROBLEM)
    assert plan.planner == "rrt-connect"
    assert measure_clearance(planner.robot, WALL_PROBLEM, plan) >= 0.005


def test_unsolvable_problem_returns_an_empty_plan(urdf):
    robot = load_robot(urdf)
    # Only the first joint can move, which sweeps the arm through the wall.
    robot.lower[1:] = START[1:] - 0.01
    robot.upper[1:] = START[1:] + 0.01
    plan = Planner.pretrained(robot).plan(WALL_PROBLEM, timeout=0.1)
    assert (plan.solved, len(plan.path), plan.to_dict()["points"]) == (False, 0, [])


def test_goal_at_the_start_returns_a_stationary_plan(planner):
    np.testing.assert_allclose(planner.plan(Problem(START, START)).path - START, 0, atol=1e-6)


def test_nan_weights_trigger_the_fallback(urdf):
    planner = Planner.pretrained(urdf)
    planner.prior.scale.fill_(np.nan)
    assert planner.plan(WALL_PROBLEM).planner == "rrt-connect"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"goal": START * [0, 1, 1, 1, 1, 1, 1]}, "The goal is in collision: .* penetrates the obstacle 'wall'"),
        ({"obstacles": [sphere("ball", 0.1, [0, 0, 0.4])]}, "The start is in collision: link2 .* 'ball'"),
        ({"start": {"elbow": 1}}, "unknown joint 'elbow'"),
        ({"goal": {"joint1": 1}}, "no value for joint2"),
        ({"goal": np.degrees(GOAL)}, "joint1 at -45.84, outside"),
        ({"goal": GOAL * np.nan}, "finite"),
        ({"goal": Pose([3, 0, 0], [0, 0, 0, 1])}, "No IK solution"),
        ({"goal": Pose([0.6, 0, 0.2], [1, 0, 0, 0])}, "Every IK solution .* 'wall'"),
        ({"held": [("claw", WALL)]}, "claw"),
    ],
    ids=range(9),
)
def test_infeasible_problem_raises_an_error_that_names_the_cause(planner, changes, message):
    with pytest.raises(InputError, match=message):
        planner.plan(replace(WALL_PROBLEM, **changes))


@pytest.mark.realdata
@pytest.mark.parametrize("name", ["panda", "panda_spherized"])
def test_real_panda_plans_with_fitted_and_supplied_spheres(demos_directory, name):
    planner = Planner.pretrained(demos_directory.parent / f"planning/panda/{name}.urdf")
    assert measure_clearance(planner.robot, WALL_PROBLEM, planner.plan(WALL_PROBLEM, fallback=False)) >= 0.005
