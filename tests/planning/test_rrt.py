"""RRT-Connect: valid paths, iteration limits, and results that depend only on the seed."""

import itertools

import numpy as np
import pytest

from deftly.planning import Planner, Problem, cylinder, load_robot
from deftly.planning import planner as planner_module
from deftly.planning.rrt import rrt_connect
from deftly.planning.world import World
from panda import write_urdf
from planning_problems import GOAL, START, WALL_PROBLEM


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return load_robot(write_urdf(tmp_path_factory.mktemp("robot")))


def compute_length(path):
    return np.linalg.norm(np.diff(path, axis=0), axis=1).sum()


@pytest.mark.parametrize("seed", range(4))
def test_path_keeps_clearance_and_joint_limits(robot, seed):
    world = World(robot, Problem(START, GOAL, [*WALL_PROBLEM.obstacles, cylinder("wire", 2, 1e-4, [0.45, 0, 0.5])]))
    path = rrt_connect(world, GOAL, np.random.default_rng(seed), 20_000, clearance=0.01)
    np.testing.assert_array_equal(path[[0, -1]], [START, GOAL])
    assert ((robot.lower <= path) & (path <= robot.upper)).all()
    dense_path = np.concatenate([np.linspace(start, end, 1000) for start, end in itertools.pairwise(path)])
    obstacle_distances, self_distances = world.compute_distances(dense_path, 0.1)
    assert obstacle_distances.min() >= 0.01
    assert self_distances.min() > 0


def test_shortcuts_reduce_path_length(robot):
    world = World(robot, WALL_PROBLEM)
    original, shortened = (
        rrt_connect(world, GOAL, np.random.default_rng(0), 20_000, shortcut_count=count) for count in (0, 100)
    )
    assert compute_length(shortened) < compute_length(original)


def test_fallback_plan_depends_only_on_seed(robot, monkeypatch):
    monkeypatch.setattr(planner_module, "SAMPLING_ROUNDS", ())
    expected = Planner(robot).plan(WALL_PROBLEM, seed=1)
    assert expected.planner == "rrt-connect"
    assert Planner(robot).plan(WALL_PROBLEM, seed=1, timeout=3000).trajectory.to_dict() == expected.trajectory.to_dict()
    assert Planner(robot).plan(WALL_PROBLEM, seed=2).trajectory.to_dict() != expected.trajectory.to_dict()


def test_unsolvable_search_reports_its_limit(tmp_path):
    robot = load_robot(write_urdf(tmp_path))
    robot.lower[1:] = START[1:] - 0.01
    robot.upper[1:] = START[1:] + 0.01
    assert rrt_connect(World(robot, WALL_PROBLEM), GOAL, np.random.default_rng(0), 10**5, deadline=0) is None
    assert "max_iterations=300" in Planner(robot).plan(WALL_PROBLEM, max_iterations=300).reason
