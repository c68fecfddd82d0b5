"""Plans the approach, reach and lift for an object's point cloud. The grasp is selected jointly with its motion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from deftly.errors import require
from deftly.geometry import splines
from deftly.grasping.grasper import Grasper, validate_points
from deftly.planning import kernels, scenes
from deftly.planning.planner import MAX_TIMEOUT, Plan, Planner
from deftly.planning.robot import Robot
from deftly.planning.scenes import JointValues, Problem, Shape
from deftly.planning.time_parameterization import Trajectory, is_trajectory_valid, parameterize_time
from deftly.planning.world import World
from deftly.specs import Array

PANDA_HAND = ("panda_hand", scenes.build_pose(orientation=[0, 0, 0.5**0.5, 0.5**0.5]))
TARGET_NAME = "the object"
GRASP_COUNT = 40
IK_SEED_COUNT = 6
CARTESIAN_WAYPOINT_COUNT = 12
MAX_APPROACH_ATTEMPTS = 4
MAX_ITERATIONS = 50_000
"""Of RRT-Connect, per grasp. With a short timeout instead, the machine's load would decide which grasp is selected."""
PREGRASP_DISTANCE = 0.1
MAX_JOINT_STEP = 0.25
"""Between consecutive waypoints of a Cartesian path, in radians or meters."""
TRAVEL_PENALTY = 0.02
"""Subtracted from a grasp's success probability, per radian of distance from the start."""


@dataclass(frozen=True)
class Pick:
    """The result of `plan_pick`. Execute `approach` and `reach` with the gripper open, close it, and execute `lift`."""

    approach: Trajectory | None = None
    """From the start to the pregrasp pose."""
    reach: Trajectory | None = None
    """A straight line from the pregrasp pose to the grasp."""
    lift: Trajectory | None = None
    grasp: Array | None = None
    """``(4, 4)``: the pose of ACRONYM's gripper frame in the frame of the robot's root link."""
    score: float = 0.0
    """The grasp's predicted success probability."""
    reason: str | None = None
    """The cause of the failure, if unsolved."""

    @property
    def solved(self) -> bool:
        return self.lift is not None


def plan_pick(
    planner: Planner,
    points: ArrayLike,
    start: JointValues,
    obstacles: Sequence[Shape] = (),
    *,
    allowed: Sequence[tuple[str, str]] = (),
    grasper: Grasper | None = None,
    hand: tuple[str, Array] = PANDA_HAND,
    lift: ArrayLike = (0, 0, 0.15),
    speed: float | None = None,
    seed: int = 0,
) -> Pick:
    """Select a grasp of an object, and plan the motions that execute it.

    Args:
        planner: Plans the approach.
        points: ``(N, 3)`` points of the object, in meters in the frame of the robot's root link.
        start: The initial joint values, as in `Problem`.
        obstacles: The scene, without the object.
        allowed: Pairs of a link and an obstacle that it may collide with.
        grasper: Generates the grasps. Default: `Grasper.pretrained()`.
        hand: A link, and the ``(4, 4)`` pose of ACRONYM's gripper frame in it. Default: the Panda's.
        lift: ``(3,)`` translation of the object after the grasp, in meters in the frame of the root link.
        speed: The fraction of the velocity and acceleration limits to use. Default: as in `Planner.plan`.
        seed: Seeds grasp generation, inverse kinematics and planning.

    Returns:
        The trajectories and the grasp. If the pick is not `solved`, its `reason` gives the cause.

    Raises:
        InputError: An argument is invalid, or `start` is in collision.
    """
    robot = planner.robot
    grasper = grasper or Grasper.pretrained()
    rng = np.random.default_rng(seed)
    link, gripper_offset = hand
    points = validate_points(points)
    lift_translation = scenes.parse_numbers(lift, 3, "lift")
    lift_distance = np.linalg.norm(lift_translation)
    require(0.01 <= lift_distance <= 1, f"The norm of lift must be between 0.01 and 1 m, not {lift_distance:g}.")
    hand_body = robot.mount(link)[0]
    problem = Problem(start, start, [*obstacles, scenes.cloud(TARGET_NAME, points)], allowed=allowed)
    scaling = robot.resolve_scaling(speed, problem)
    # The grasper checks the hand against the object, with more accurate geometry than the spheres.
    hand_contacts = [(name, TARGET_NAME) for name in robot.spheres if robot.mount(name)[0] == hand_body]
    approach_world = World(robot, problem)
    grasp_world = World(robot, replace(problem, allowed=[*allowed, *hand_contacts]))
    obstacle_points = _sample_obstacle_points(World(robot, replace(problem, obstacles=obstacles)), points)
    grasps = grasper.generate(points, GRASP_COUNT, obstacles=obstacle_points, seed=seed)
    if grasps.reason:
        return Pick(reason=grasps.reason)
    candidates = []
    for score, pose in zip(grasps.scores, grasps.poses, strict=True):
        for symmetric_pose in (pose, pose * [-1, -1, 1, 1]):
            seeds = np.r_[grasp_world.start[None], robot.sample_configurations(rng, IK_SEED_COUNT)]
            for q in grasp_world.solve_ik(symmetric_pose @ np.linalg.inv(gripper_offset), link, seeds)[:2]:
                cost = TRAVEL_PENALTY * np.linalg.norm(q - grasp_world.start) - score
                candidates.append((cost, float(score), symmetric_pose, q))

    def generate_picks() -> Iterator[tuple[Plan, Pick]]:
        """For each candidate with a valid reach and lift, best first, yield the approach plan and the pick."""
        for _, score, pose, q in sorted(candidates, key=lambda candidate: candidate[0]):
            retreat_spline = _plan_cartesian_path(grasp_world, link, q, -PREGRASP_DISTANCE * pose[:3, 2])
            if (
                retreat_spline is None
                or approach_world.compute_distances(retreat_spline[-1:], 0.01)[0][0] < 0.002
                or (lift_spline := _plan_cartesian_path(grasp_world, link, q, lift_translation)) is None
            ):
                continue
            reach_trajectory = parameterize_time(robot, retreat_spline[::-1].copy(), scaling)
            lift_trajectory = parameterize_time(robot, lift_spline, scaling)
            if not (
                is_trajectory_valid(grasp_world, reach_trajectory, 0)
                and _is_lift_valid(grasp_world.robot, problem, link, lift_trajectory)
            ):
                continue
            approach = replace(problem, goal=retreat_spline[-1])
            plan = planner.plan(approach, speed=speed, timeout=MAX_TIMEOUT, max_iterations=MAX_ITERATIONS, seed=seed)
            yield plan, Pick(plan.trajectory, reach_trajectory, lift_trajectory, pose, score)

    for _, (plan, pick) in zip(range(MAX_APPROACH_ATTEMPTS), generate_picks(), strict=False):
        if plan.solved:
            return pick
    return Pick(
        reason=f"None of {len(grasps)} grasps can be reached"
        + (" and lifted on a collision-free path." if candidates else " by the arm.")
    )


def _sample_obstacle_points(world: World, object_points: Array, spacing: float = 0.008) -> Array:
    """Return ``(N, 3)``: grid nodes around the object, projected onto the primitives; and the points of all clouds."""
    lower, upper = np.quantile(object_points, [0.01, 0.99], axis=0)
    half_extents = np.minimum((upper - lower) / 2 + 0.16, 0.4)
    axes = [np.arange(-extent, extent, spacing) for extent in half_extents]
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3) + (lower + upper) / 2
    shapes, kinds, cloud_points, allowed = world.obstacles
    is_primitive = kinds[:, 0] != kernels.POINTS
    primitives = kernels.Obstacles(shapes[is_primitive], kinds[is_primitive], cloud_points, allowed)
    compute_field = partial(kernels.compute_distance_field, primitives, max_distance=spacing)
    nodes = grid[np.abs(compute_field(grid)) <= 0.6 * spacing]
    normals = np.stack([compute_field(nodes + delta) - compute_field(nodes) for delta in 1e-6 * np.eye(3)], 1) / 1e-6
    return np.r_[nodes - compute_field(nodes)[:, None] * normals, cloud_points]


def _plan_cartesian_path(world: World, link: str, q: Array, translation: Array) -> Array | None:
    """Return a spline ``(8, n)`` from `q` that moves `link` by `translation` without rotation, or None if IK fails."""
    path = [q]
    target = world.robot.compute_link_poses(q, link)
    for _ in range(CARTESIAN_WAYPOINT_COUNT):
        target[:3, 3] += translation / CARTESIAN_WAYPOINT_COUNT
        solutions = world.robot.solve_ik(target, path[-1][None], link)
        if not len(solutions) or np.abs(solutions[0] - path[-1]).max() > MAX_JOINT_STEP:
            return None
        path.append(solutions[0])
    return splines.fit_control_points(np.array(path), 8)


def _is_lift_valid(robot: Robot, problem: Problem, link: str, trajectory: Trajectory) -> bool:
    """Return whether `trajectory` is collision-free with the last obstacle of `problem` attached to `link`.

    The object may keep its initial contacts, but not penetrate them.
    """
    q = trajectory.positions[0]
    *obstacles, target = problem.obstacles
    problem = replace(problem.replace_start(robot.names, q), obstacles=obstacles)
    world = World(robot, problem, validate=False)
    hand_poses = robot.compute_link_poses(trajectory.positions[::10], link)
    root_to_hand = np.linalg.inv(hand_poses[0])
    held_points = scenes.transform_points(root_to_hand, target.kernel_arrays[2])
    distances = np.array(
        [
            kernels.compute_distance_field(world.obstacles, scenes.transform_points(pose, held_points), 0.01)
            for pose in hand_poses
        ]
    )
    if (distances < np.minimum(distances[0], 0.008) - 0.005).any():
        return False
    problem = replace(problem, held=[(link, target.apply_transform(root_to_hand))])
    lift_world = World(robot, problem, validate=False)
    contact_names = [
        shape.name
        for shape in obstacles
        if World(robot, replace(problem, obstacles=[shape]), validate=False).compute_distances(q[None], 0.002)[0][0]
        < 0.002
    ]
    lift_world.obstacles.allowed[-1] |= np.isin(lift_world.obstacle_names, contact_names)
    return is_trajectory_valid(lift_world, trajectory, 0)
