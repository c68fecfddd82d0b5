"""`plan_pick`: straight reach and lift motions, and objects that cannot be picked."""

import numpy as np
import pytest
import trimesh

from deftly.planning import Planner, box, plan_pick
from panda import READY, write_urdf
from planning_problems import TABLE, WALL

POINTS = trimesh.creation.box([0.04, 0.1, 0.1]).sample(3000, seed=0) + np.array([0.5, 0.25, 0.05])


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return Planner.pretrained(write_urdf(tmp_path_factory.mktemp("robot")))


def test_reach_follows_the_approach_axis_and_lift_is_vertical(planner):
    pick = plan_pick(planner, POINTS, READY, [TABLE, WALL])
    np.testing.assert_allclose(pick.approach.positions[-1], pick.reach.positions[0])
    reach_offsets, lift_offsets = (
        planner.robot.compute_link_poses(trajectory.positions)[:, :3, 3] - pick.grasp[:3, 3]
        for trajectory in (pick.reach, pick.lift)
    )
    assert np.abs(np.cross(reach_offsets, pick.grasp[:3, 2])).max() < 1e-3
    np.testing.assert_allclose(lift_offsets[[0, -1]], [[0, 0, 0], [0, 0, 0.15]], atol=1e-3)


def test_unreachable_object_is_reported(planner):
    assert "reached" in plan_pick(planner, POINTS + np.array([2, 0, 0]), READY).reason


def test_obstacle_above_the_object_prevents_the_pick(planner):
    shelf = box("shelf", [0.06, 0.12, 0.01], [0.5, 0.25, 0.2])
    assert not plan_pick(planner, POINTS, READY, [TABLE, shelf]).solved
