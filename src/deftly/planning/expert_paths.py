"""Training data for the prior: randomized problems, and short collision-free splines that solve them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from deftly.errors import InputError
from deftly.geometry import splines
from deftly.planning import scenes
from deftly.planning.features import CONTROL_POINT_COUNT, compute_features, is_reversed
from deftly.planning.refinement import Refiner
from deftly.planning.robot import Robot
from deftly.planning.rrt import rrt_connect
from deftly.planning.scenes import Problem, Shape
from deftly.planning.world import World
from deftly.specs import Array

RANDOM_SCENE_FRACTION = 0.2
"""The fraction of examples in random scenes, if the user supplies problems."""
REFINEMENT_MARGIN = 0.03
CLEARANCE = 0.005
NEAR_OBSTACLE_DISTANCE = 0.08
"""As a fraction of the arm's reach."""
REUSED_PATH_COUNT = 2
SEARCH_COUNT = 3
MAX_ITERATIONS = 20_000
"""Of one RRT-Connect search. There is no time limit, so the data does not depend on the machine's load."""


def _sample_transform(rng: np.random.Generator, position_std: float, rotation_std: Sequence[float]) -> Array:
    """Return a random ``(4, 4)`` transform. The standard deviations are in meters, and in radians per axis."""
    return scenes.build_pose(
        rng.normal(0, position_std, 3), Rotation.from_rotvec(rng.normal(0, rotation_std)).as_quat()
    )


def _transform_endpoint(world: World, q: Array, scene_transform: Array, rng: np.random.Generator) -> Array | None:
    """Return a configuration with about the tip pose of `q` relative to the scene, often on another IK branch."""
    robot = world.robot
    target = scene_transform @ robot.compute_link_poses(q) @ _sample_transform(rng, 0.008 * robot.reach, [0.06] * 3)
    seeds = (
        robot.sample_configurations(rng, 8)
        if rng.random() < 0.7
        else rng.normal(q, 0.3, (3, len(q))).clip(robot.lower, robot.upper)
    )
    solutions = (
        world.solve_ik(target, None, seeds)
        if len(q) >= 6
        else rng.normal(q, 0.15, (1, len(q))).clip(robot.lower, robot.upper)
    )
    return rng.permutation(solutions)[0] if len(solutions) else None


def perturb_problem(robot: Robot, problem: Problem, rng: np.random.Generator) -> Problem | None:
    """Transform the scene rigidly, and jitter each obstacle. Endpoints near obstacles move with the scene.

    Returns:
        The new problem, or None if an endpoint has no collision-free IK solution.
    """
    original_world = World(robot, problem)
    reach = robot.reach
    goal = original_world.resolve_goals(problem, rng)[0]
    scene_transform = _sample_transform(rng, 0.05 * reach, [0.01, 0.01, 0.3])
    jitters = np.zeros((len(problem.obstacles), 4, 4))
    jitters[:, :3, 3] = rng.normal(0, 0.003 * reach, (len(jitters), 3))
    obstacles = [
        shape.apply_transform(scene_transform + jitter)
        for shape, jitter in zip(problem.obstacles, jitters, strict=True)
    ]
    world = World(robot, replace(problem, obstacles=obstacles), validate=False)
    near_distance = NEAR_OBSTACLE_DISTANCE * reach
    endpoints = []
    for q in (original_world.start, goal):
        if original_world.compute_distances(q[None], near_distance)[0][0] < near_distance * 0.7:
            endpoints.append(_transform_endpoint(world, q, scene_transform, rng))
        else:
            endpoints.append(rng.normal(q, rng.choice([0, 0.1, 0.6], p=[0.6, 0.2, 0.2])).clip(robot.lower, robot.upper))
    if endpoints[0] is None or endpoints[1] is None:
        return None
    return replace(problem.replace_start(robot.names, endpoints[0]), goal=endpoints[1], obstacles=obstacles)


def sample_random_problem(robot: Robot, rng: np.random.Generator) -> Problem:
    """Return a problem with random boxes and cylinders, mostly around the goal, and often a table."""
    reach = robot.reach
    endpoints = robot.sample_configurations(rng, 2)
    tip_positions = robot.compute_link_poses(endpoints)[:, :3, 3]
    shapes: list[Shape] = []
    if rng.random() < 0.5:
        shapes.append(scenes.box("table", [3 * reach, 3 * reach, 0.04], [0, 0, -reach * rng.uniform(0.08, 0.3)]))
    for index in range(rng.integers(3, 14)):
        sizes = reach * np.exp(rng.uniform(np.log(0.02), np.log(0.7), 3))
        center = rng.normal(tip_positions[int(rng.random() < 0.7)] * rng.uniform(0.7, 1.2), 0.2 * reach)
        orientation = Rotation.from_rotvec(rng.normal(0, [rng.choice([0, 1], p=[0.8, 0.2])] * 2 + [2])).as_quat()
        name = f"obstacle {index}"
        shape = (
            scenes.box(name, sizes, center, orientation)
            if rng.random() < 0.75
            else scenes.cylinder(name, sizes[0], sizes[1] / 5, center, orientation)
        )
        world = World(robot, Problem(endpoints[0], endpoints[1], [shape]), validate=False)
        if world.compute_distances(endpoints, 0.01)[0].min() >= 0.01:
            shapes.append(shape)
    return Problem(endpoints[0], endpoints[1], shapes)


def _generate_initial_splines(
    world: World, goal: Array, solutions: Sequence[Array], rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the straight line; then the `solutions` with the nearest endpoints, warped; then RRT-Connect paths."""
    start = world.start
    yield splines.compute_line_control_points(start, goal, CONTROL_POINT_COUNT)
    if solutions:
        library = np.array(solutions)
        library = np.r_[library, library[:, ::-1]]
        errors = np.array([start, goal]) - library[:, [0, -1]]
        for row in np.square(errors).sum((1, 2)).argsort()[:REUSED_PATH_COUNT]:
            warped = library[row] + splines.compute_line_control_points(
                errors[row, 0], errors[row, 1], CONTROL_POINT_COUNT
            )
            yield np.r_[start[None], warped[1:-1], goal[None]]
    for _ in range(SEARCH_COUNT):
        if (path := rrt_connect(world, goal, rng, MAX_ITERATIONS, clearance=2 * CLEARANCE)) is None:
            return
        yield splines.fit_control_points(path, CONTROL_POINT_COUNT)


def find_expert_path(
    world: World, goal: Array, rng: np.random.Generator, solutions: Sequence[Array] = ()
) -> Array | None:
    """Return the lowest-cost collision-free spline ``(C, n)`` from several initializations, or None.

    The path length that ends the search grows with each attempt. `solutions` are splines from similar scenes.
    """
    refiner = Refiner(world, REFINEMENT_MARGIN, 56)
    best = None
    best_cost = np.inf
    for attempt, initial_spline in enumerate(_generate_initial_splines(world, goal, solutions, rng)):
        batch, _ = refiner.optimize_splines(initial_spline[None], 2, energy_weight=0)
        (control_points,), (cost,) = refiner.optimize_splines(batch, 12)
        if cost < best_cost and world.is_path_clear(
            splines.compute_basis(CONTROL_POINT_COUNT, 80) @ control_points, CLEARANCE
        ):
            best = control_points
            best_cost = cost
        max_energy = (1.25 + 0.25 * attempt) * np.square(goal - world.start).sum() / 2
        if best is not None and refiner.compute_energy(best[None])[0] < max_energy:
            break
    return best


@dataclass(frozen=True)
class ExpertPathGenerator:
    robot: Robot
    problems: Sequence[Problem]
    seed: int

    def __call__(self, indices: range) -> dict[str, Array]:
        """Return `features` and `controls` ``(N, C, n)``: control points that end at the more constrained endpoint."""
        features = []
        paths = []
        solution_cache: dict[tuple[str, ...], list[Array]] = {}
        for index in indices:
            world, control_points = self._generate_example(index, solution_cache)
            features.append(compute_features(world, control_points[0], control_points[-1]))
            paths.append(control_points)
        return {"features": np.array(features, np.float16), "controls": np.array(paths, np.float32)}

    def _generate_example(self, index: int, solution_cache: dict[tuple[str, ...], list[Array]]) -> tuple[World, Array]:
        """Return a world and its spline. `solution_cache` collects the splines by their scenes' obstacle names."""
        rng = np.random.default_rng([self.seed, index])
        for attempt in range(1000):
            if attempt % 30 == 0:  # without many attempts per template, hard problems would be underrepresented
                template = (
                    self.problems[int(rng.integers(len(self.problems)))]
                    if self.problems and rng.random() > RANDOM_SCENE_FRACTION
                    else None
                )
            problem = perturb_problem(self.robot, template, rng) if template else sample_random_problem(self.robot, rng)
            if problem is None:
                continue
            world = World(self.robot, problem, validate=False)
            goal = np.asarray(problem.goal)
            solutions = (
                solution_cache.setdefault(tuple(sorted(shape.name for shape in template.obstacles)), [])
                if template
                else []
            )
            is_valid = np.min(world.compute_distances(np.array([world.start, goal]), 0.01)) > 0.002
            if is_valid and (control_points := find_expert_path(world, goal, rng, solutions)) is not None:
                solutions.append(control_points)
                return world, control_points[::-1] if is_reversed(world, world.start, goal) else control_points
        raise InputError("None of 1,000 problems could be solved. Check the robot's collision shapes and its SRDF.")
