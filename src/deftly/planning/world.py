"""Collision and distance queries for a robot among obstacles."""

import itertools
from collections.abc import Mapping

import numpy as np

from deftly.errors import InputError, require, require_choice
from deftly.planning import kernels
from deftly.planning.robot import CollisionOverrides, Robot
from deftly.planning.scenes import Pose, Problem, build_pose, parse_numbers
from deftly.specs import Array

ENDPOINT_SLACK = 0.001
"""How much closer to an obstacle a path may come than an endpoint that lacks the clearance, in meters."""
IK_BATCH_SIZE = 16
IK_BATCH_COUNT = 12
GOAL_TOLERANCE = 1e-4
"""Between the start and the goal of a joint outside the group, in radians or meters."""


def _validate_robot(robot: Robot, problem: Problem) -> None:
    """Raise `InputError` if `problem` is for another robot, planning frame or group."""
    require(
        problem.robot_name in (None, robot.name),
        f"The scene's robot_model_name is {problem.robot_name!r}, but the URDF's robot is {robot.name!r}.",
    )
    if problem.planning_frame in robot.spheres:
        body, offset = robot.mount(problem.planning_frame)
        require(
            body == 0 and np.allclose(offset, np.eye(4)),
            f"The planning frame in fixed_frame_transforms is {problem.planning_frame!r}, "
            f"but the URDF's root link is {robot.base!r}.",
        )
    if problem.group is not None:
        require(
            robot.srdf.path,
            f"The request's group_name is {problem.group!r}, but there is no SRDF. Pass --srdf, or remove group_name.",
        )
        require_choice("group_name", problem.group, robot.srdf.groups)
        require(
            robot.srdf.resolve_arm(problem.group)[1] == robot.active_joints,
            f"The request's group_name is {problem.group!r}, but the robot's arm is {', '.join(robot.names)}. "
            f"Pass --group {problem.group}, or in Python group={problem.group!r}.",
        )


def _validate_goal_joints(robot: Robot, problem: Problem) -> None:
    """Raise `InputError` if the goal would move a joint outside the group."""
    if not isinstance(problem.goal, Mapping):
        return
    start = robot.locked_values | (dict(problem.start) if isinstance(problem.start, Mapping) else {})
    for name, value in problem.goal.items():
        if name in robot.names:
            continue
        if name not in start:
            require_choice("joint in the goal", name, [joint.name for joint in robot.joints])
        position = parse_numbers(value, 1, f"The goal's {name}")[0]
        require(
            name in start and abs(position - float(start[name])) <= GOAL_TOLERANCE,
            f"The goal sets {name} to {position:g}, but the plan moves only {', '.join(robot.names)}. "
            "Remove it from the goal, or give it the same value in the start.",
        )


def _find_overrides(robot: Robot, problem: Problem) -> CollisionOverrides:
    """Return the pairs of links and held shapes for which the scene's collision matrix differs from the SRDF."""
    matrix = problem.collision_matrix
    if not (matrix.entries or matrix.defaults):
        return frozenset()
    names = [link for link, spheres in robot.spheres.items() if len(spheres)]
    names += [shape.name for _, shape in problem.held]
    return frozenset(
        (frozenset(pair), is_allowed)
        for pair in itertools.combinations(names, 2)
        if (is_allowed := matrix.get_entry(*pair)) is not None
        and (robot.srdf.path is None or is_allowed != (frozenset(pair) in robot.srdf.disabled_pairs))
    )


class World:
    """The robot at the start of `problem`, and the obstacles within its reach.

    With `validate`, a start in collision or a problem for another robot raises `InputError`. The base cannot move, so
    later queries ignore its collisions with obstacles.
    """

    def __init__(self, robot: Robot, problem: Problem, validate: bool = True) -> None:
        if validate:
            _validate_robot(robot, problem)
        self.start, locked_values = robot.resolve_joint_values(problem.start, "The start")
        self.robot = robot.lock_joints(locked_values)
        """With the joints outside the group locked at their start values. All of this world's kinematics use it."""
        self.arm, self.link_names, _ = self.robot.build(problem.held, _find_overrides(robot, problem))
        empty_arrays = (np.zeros((0, 16)), np.zeros(0, int), np.zeros((0, 3)))
        arrays = [empty_arrays, *(shape.kernel_arrays for shape in problem.obstacles)]
        shapes, counts, points = map(np.concatenate, zip(*arrays, strict=True))
        row_shapes = [shape for shape in problem.obstacles for _ in shape.kernel_arrays[1]]
        kinds = np.stack(
            [np.array([shape.kind for shape in row_shapes], int), counts.cumsum() - counts, counts.cumsum()], 1
        )
        center_distances = np.linalg.norm(shapes[:, 3:12:4] - self.arm.origins[0, :, 3], axis=1)
        distances = center_distances - np.linalg.norm(shapes[:, 12:15], axis=1) - shapes[:, 15]
        rows = (
            np.arange(len(distances))
            if self.arm.is_prismatic[0]
            else np.flatnonzero(distances < self.arm.lever_arms.max() + self.arm.bounding_spheres[:, 3].max() + 0.5)
        )
        self.obstacle_names = [row_shapes[row].name for row in rows]
        allowed = np.zeros((len(self.link_names), len(rows)), bool)
        for link, obstacle in problem.allowed:
            require_choice("link or held shape", link, [*robot.spheres, *self.link_names])
            require_choice("obstacle", obstacle, dict.fromkeys(shape.name for shape in problem.obstacles))
            obstacle_mask = np.array([name == obstacle for name in self.obstacle_names], bool)
            allowed |= np.outer([name == link for name in self.link_names], obstacle_mask)
        if problem.collision_matrix.defaults:
            for name in set(self.obstacle_names):
                link_mask = [problem.collision_matrix.get_entry(link, name) is True for link in self.link_names]
                allowed |= np.outer(link_mask, np.equal(self.obstacle_names, name))
        self.obstacles = kernels.Obstacles(shapes[rows], kinds[rows], points, allowed)
        if validate:
            unset = self.robot.find_unset_joints()
            require(
                not unset,
                f"The start has no value for {', '.join(unset)}. Joints outside the group do not move, but the "
                "collision check depends on their positions. Specify the start by joint name, and include them.",
            )
            self.require_collision_free(self.start, "The start")
        allowed[self.arm.links[:, 0] == 0] = True

    def require_collision_free(self, q: Array, label: str) -> None:
        """Raise an `InputError` that names `label` and the deepest contact, if `q` ``(n,)`` is in collision."""
        margin = 2 * kernels.CONTACT_TOLERANCE
        link, other, distance = kernels.compute_link_distances(self.arm, self.obstacles, q[None], margin)[1][0]
        if distance < margin:
            other_name = (
                f"the obstacle {self.obstacle_names[int(other)]!r}" if other >= 0 else self.link_names[-1 - int(other)]
            )
            raise InputError(
                f"{label} is in collision: {self.link_names[int(link)]} penetrates {other_name} "
                f"by {abs(1000 * distance):.1f} mm."
            )

    def compute_distances(self, joints: Array, max_distance: float) -> tuple[Array, Array]:
        """Compute signed distances in meters, up to `max_distance`, for the configurations `joints` ``(N, n)``.

        Returns:
            The minimum distances ``(N,)`` from obstacles, and those ``(N,)`` between links.
        """
        distances = kernels.compute_link_distances(
            self.arm, self.obstacles, np.ascontiguousarray(joints), max_distance
        )[0]
        link_count = len(self.link_names)
        return distances[:, :link_count].min(1, initial=max_distance), distances[:, link_count:].min(
            1, initial=max_distance
        )

    def compute_endpoint_clearances(self, endpoints: Array, clearance: float) -> Array:
        """Return the clearances ``(2,)`` that a path must have at its `endpoints` ``(2, n)``: at most `clearance`."""
        distances = self.compute_distances(endpoints, clearance + 2 * ENDPOINT_SLACK)[0]
        return np.maximum(distances - ENDPOINT_SLACK, distances / 4).clip(max=clearance)

    def is_path_clear(self, path: Array, clearance: float = 0.0, paddings: Array | None = None) -> bool:
        """Return whether the continuous collision check proves the polyline `path` ``(K, n)`` collision-free.

        Args:
            clearance: The required distance from obstacles in meters, reduced near an endpoint that has less.
            paddings: An additional distance for each segment, in meters.
        """
        endpoints = path[[0, -1]]
        paddings = np.zeros(len(path)) if paddings is None else paddings
        if not (np.isfinite(path).all() and np.isfinite(paddings).all()):
            return False
        endpoint_clearances = self.compute_endpoint_clearances(endpoints, clearance)
        return kernels.is_path_clear(
            self.arm, self.obstacles, np.ascontiguousarray(path), paddings, endpoints, endpoint_clearances, clearance
        )

    def solve_ik(self, target: Array, link: str | None, seeds: Array) -> Array:
        """Return the collision-free solutions ``(K, n)`` of `Robot.solve_ik`, nearest to the start first."""
        solutions = self.robot.solve_ik(target, seeds, link)
        solutions = solutions[np.minimum(*self.compute_distances(solutions, 0.01)) > 10 * kernels.CONTACT_TOLERANCE]
        return solutions[np.linalg.norm(solutions - self.start, axis=1).argsort()]

    def resolve_goals(self, problem: Problem, rng: np.random.Generator) -> Array:
        """Return ``(K, n)`` configurations that satisfy `problem.goal`, nearest to the start first.

        Raises:
            InputError: The goal is malformed, unreachable or in collision.
        """
        if not isinstance(goal := problem.goal, Pose):
            _validate_goal_joints(self.robot, problem)
            if isinstance(goal, Mapping):
                goal = {name: value for name, value in goal.items() if name in self.robot.names}
            q = self.robot.resolve_joint_values(goal, "The goal")[0]
            self.require_collision_free(q, "The goal")
            return q[None]
        target = build_pose(goal.position, goal.orientation, "the goal")
        seeds = np.r_[self.start[None], self.robot.sample_configurations(rng, IK_BATCH_SIZE * IK_BATCH_COUNT - 1)]
        for seed_batch in np.split(seeds, IK_BATCH_COUNT):
            if len(solutions := self.solve_ik(target, goal.link, seed_batch)):
                return solutions
        for q in self.robot.solve_ik(target, seeds, goal.link):
            self.require_collision_free(q, "Every IK solution for the goal")
        raise InputError(f"No IK solution within the joint limits puts {goal.link or self.robot.tip} at the goal.")
