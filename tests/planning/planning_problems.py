"""Planning problems for the Panda, and dense checks of their solutions."""

import numpy as np
import yaml

from deftly.planning import Problem, box, sphere
from deftly.planning.world import World

START = np.array([0.8, 0.3, 0, -2.2, 0, 2.5, 0.785])
GOAL = np.array([-0.8, 0.3, 0, -2.2, 0, 2.5, 0.785])
TABLE = box("table", [1, 2, 0.04], [0.7, 0, -0.02])
WALL = box("wall", [0.4, 0.02, 0.45], [0.6, 0, 0.225])
WALL_PROBLEM = Problem(START, GOAL, [TABLE, WALL])
SPHERE_PROBLEM = Problem(START, GOAL, [sphere("ball", 0.08, [0.56, 0, 0.27])])


def measure_clearance(robot, problem, plan):
    """Return the minimum obstacle distance over 6,000 samples of `plan`. Assert that there is no self-collision."""
    joints = plan.trajectory.at(np.linspace(0, plan.trajectory.times[-1], 6000))
    obstacle_distances, self_distances = World(robot, problem).compute_distances(joints, 0.1)
    assert self_distances.min() > 0
    return obstacle_distances.min()


def write_problem_files(directory, wall_fields=None, world_fields=None):
    """Write the motion from START to GOAL around WALL as MoveIt YAML. Return the paths of the scene and the request."""
    names = [f"joint{number}" for number in range(1, 8)]
    wall = {
        "id": "<b>wall",
        "pose": {"position": {"x": 1.6, "y": 0, "z": 0}},
        "primitives": [{"type": 1, "dimensions": [0.4, 0.02, 0.45]}],
        "primitive_poses": [{"position": [0, 0, 0.225]}],
        **(wall_fields or {}),
    }
    state = {"multi_dof_joint_state": {"transforms": [{"translation": [1, 0, 0], "rotation": [0, 0, 0, 1]}]}}
    goal = [{"joint_name": name, "position": value} for name, value in zip(names, GOAL.tolist(), strict=True)][::-1]
    request = {
        "start_state": {"joint_state": {"name": names, "position": START.tolist()}},
        "goal_constraints": [{"joint_constraints": goal}],
    }
    scene = {"robot_state": state, "world": {"collision_objects": [wall], **(world_fields or {})}}
    for name, message in (("scene", scene), ("request", request)):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(message) + "---\n", "utf-8-sig", newline="\r\n")
    return directory / "scene.yaml", directory / "request.yaml"
