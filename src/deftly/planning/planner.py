"""The planner: it samples splines, refines them, and returns only those that pass the continuous collision check."""

import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from deftly.errors import require, require_range
from deftly.files import StrPath
from deftly.geometry import splines
from deftly.options import convert_value
from deftly.planning import kernels
from deftly.planning.features import CONTROL_POINT_COUNT, compute_features, is_reversed
from deftly.planning.prior import RUN_KIND, Prior, PriorConfig
from deftly.planning.refinement import Cost, Refiner
from deftly.planning.robot import Robot
from deftly.planning.rrt import rrt_connect
from deftly.planning.scenes import Problem
from deftly.planning.time_parameterization import Trajectory, is_trajectory_valid, parameterize_time
from deftly.planning.urdf import load_robot
from deftly.planning.world import World
from deftly.runs.checkpoint import load_weights
from deftly.runs.directory import RunDirectory
from deftly.specs import Array

DEFAULT_CLEARANCE = 0.005
SAMPLING_ROUNDS = ((8, 1), (16, 3), (16, 4), (32, 8), (32, 8), (64, 16))
"""The number of samples, and the number of them to refine. A round runs only if more plans are needed."""
MAX_NOISE_SCALE = 3.0
"""The noise scale rises from 1 to this within a round: its first samples are typical, and its last ones explore."""
GUIDANCE_MARGIN = 0.02
"""Added to the clearance in the collision cost, in meters. So is `REFINEMENT_MARGIN`."""
REFINEMENT_MARGIN = 0.012
MIN_PLAN_DISTANCE = 0.25
"""Two plans are distinct if a pair of their control points is this far apart, in radians."""
MAX_GOALS = 4
DEFAULT_TIMEOUT = 10.0
MAX_TIMEOUT = 3600
FIRST_SEARCH_ITERATIONS = 16_384
"""RRT-Connect restarts after this many iterations. The limit doubles with each pass over the goals."""
MAX_SEARCH_ITERATIONS = 262_144
PANDA_RUN = Path(__file__).with_name("panda")


@dataclass(frozen=True)
class Plan:
    """The result of `Planner.plan`."""

    trajectory: Trajectory | None
    """None if unsolved."""
    planner: str | None = None
    """The method that found the plan: diffusion, straight-lines or rrt-connect."""
    clearance: float = 0.0
    """The distance from obstacles in meters that the plan keeps, except near an endpoint that has less."""
    seconds: float = 0.0
    """The planning time."""
    reason: str | None = None
    """The cause of the failure, if unsolved."""
    alternatives: list["Plan"] = field(default_factory=list)
    """Other distinct plans, in order of increasing cost."""

    @property
    def solved(self) -> bool:
        return self.trajectory is not None

    @property
    def path(self) -> Array:
        """``(K, n)`` joint waypoints, which are also collision-free under linear interpolation. Empty if unsolved."""
        return np.zeros((0, 0)) if self.trajectory is None else self.trajectory.positions

    @property
    def length(self) -> float:
        """The Euclidean length of `path` in joint space."""
        return float(np.linalg.norm(np.diff(self.path, axis=0), axis=1).sum())

    def to_dict(self) -> dict[str, Any]:
        """Return the content of plan.json: the plan's fields, and those of a ROS 2 JointTrajectory."""
        return {
            "version": 1,
            "solved": self.solved,
            "planner": self.planner,
            "reason": self.reason,
            "clearance": self.clearance,
            "length": self.length,
            "seconds": self.seconds,
            **(self.trajectory.to_dict() if self.trajectory else {"joint_names": [], "points": []}),
            "alternatives": [alternative.to_dict() for alternative in self.alternatives],
        }


class Planner:
    """A motion planner for `robot`. Without a `prior`, its initial paths are randomly perturbed straight lines."""

    def __init__(self, robot: Robot, prior: Prior | None = None) -> None:
        self.robot = robot
        self.prior = prior

    @classmethod
    def pretrained(cls, urdf: StrPath | Robot, srdf: StrPath | None = None, **options: Any) -> Self:
        """Return a planner with the packaged prior for the Franka Panda. Arguments and errors are those of `load`."""
        return cls.load(PANDA_RUN, urdf, srdf, **options)

    @classmethod
    def default(cls, robot: Robot) -> Self:
        """Return a planner with the packaged prior if `robot` is a Panda, and otherwise one without a prior."""
        return cls.pretrained(robot) if _read_config(RunDirectory(PANDA_RUN)).is_compatible(robot) else cls(robot)

    @classmethod
    def load(cls, run: StrPath, urdf: StrPath | Robot, srdf: StrPath | None = None, **options: Any) -> Self:
        """Load a trained prior.

        Args:
            run: A run directory that `train_planner` wrote for this arm.
            urdf: The URDF file, or the result of `load_robot`.
            srdf: The SRDF file. Default: the matching one in the directory of `urdf`.
            **options: Other keywords of `load_robot`.

        Returns:
            A planner with that prior.

        Raises:
            InputError: `run` is not a finished planner run, or was trained for other kinematics.
        """
        robot = urdf if isinstance(urdf, Robot) else load_robot(urdf, srdf, **options)
        run_directory = RunDirectory(run)
        config = _read_config(run_directory)
        require(
            config.is_compatible(robot),
            f"The prior was trained for another arm ({', '.join(config.joints)}). "
            "Select those joints with --group, train a prior with train-planner, "
            "or plan without one: --model none, or Planner(load_robot(urdf)).",
        )
        prior = Prior(config)
        load_weights(run_directory.weights, prior)
        return cls(robot, prior.eval())

    def plan(
        self,
        problem: Problem,
        *,
        fallback: bool = True,
        count: int = 1,
        clearance: float = DEFAULT_CLEARANCE,
        speed: float | None = None,
        costs: Sequence[Cost] = (),
        timeout: float | None = None,
        max_iterations: int | None = None,
        seed: int = 0,
    ) -> Plan:
        """Plan a collision-free trajectory.

        Args:
            problem: The start, the goal and the scene.
            fallback: Whether to run RRT-Connect if no refined sample is valid.
            count: The number of distinct plans to search for. The best one has the others as `alternatives`.
            clearance: The minimum distance from obstacles, in meters.
            speed: The fraction of the velocity and acceleration limits to use. Default: the problem's, or 0.25.
            costs: Additional costs for guidance and refinement. Their limits are enforced.
            timeout: The time limit of RRT-Connect, in seconds. Default: the problem's, or 10. It can cause a failure,
                but never a different plan.
            max_iterations: The maximum number of RRT-Connect samples. Default: unlimited.
            seed: With the other arguments, it determines the plan.

        Returns:
            The plan. If it is not `solved`, its `reason` gives the cause.

        Raises:
            InputError: An argument is out of range, or the start or the goal is infeasible.
        """
        scaling = self.robot.resolve_scaling(speed, problem)
        timeout = next(seconds for seconds in (timeout, problem.timeout, DEFAULT_TIMEOUT) if seconds is not None)
        require_range("count", count, 1, 32)
        require_range("clearance", clearance, 0, 0.5)
        require_range("timeout", timeout, 0.001, MAX_TIMEOUT)
        if max_iterations is not None:
            require_range("max_iterations", max_iterations, 1, 10**9)
        require_range("seed", seed, 0, 2**32 - 1)
        start_time = time.perf_counter()
        rng = np.random.default_rng(seed)
        world = World(self.robot, problem)
        goals = world.resolve_goals(problem, rng)[:MAX_GOALS]
        for cost in costs:
            require(
                cost.is_satisfied(world.robot, world.start[None]), f"The start violates the limit of {cost.name!r}."
            )
            goals = goals[[cost.is_satisfied(world.robot, goal[None]) for goal in goals]]
            require(len(goals), f"The goal violates the limit of {cost.name!r}.")
        refiner = Refiner(world, clearance + REFINEMENT_MARGIN, 4 * CONTROL_POINT_COUNT, costs)
        solutions: list[tuple[float, Array, Trajectory]] = []

        def add_solution(control_points: Array) -> bool:
            """Append the spline to `solutions` if it is valid and distinct. Return whether it was appended."""
            resampled = control_points
            if count > 1:
                curve = splines.compute_basis(len(control_points), 100) @ control_points
                resampled = splines.fit_control_points(curve, CONTROL_POINT_COUNT)
            if any(np.linalg.norm(resampled - other, axis=1).max() < MIN_PLAN_DISTANCE for _, other, _ in solutions):
                return False
            trajectory = parameterize_time(self.robot, control_points, scaling)
            is_valid = is_trajectory_valid(world, trajectory, clearance) and all(
                cost.is_satisfied(world.robot, trajectory.positions) for cost in costs
            )
            if is_valid:
                batch = control_points[None]
                total_cost = refiner.compute_energy(batch)[0] + refiner.compute_cost_terms(batch)[0][0]
                solutions.append((total_cost, resampled, trajectory))
            return is_valid

        method = "straight-lines" if self.prior is None else "diffusion"
        for candidates in self._generate_candidates(refiner, goals, count, rng):
            refined, total_costs = refiner.optimize_splines(candidates, 7)
            for control_points in refined[total_costs.argsort()]:
                if len(solutions) < count and not add_solution(control_points):
                    add_solution(_repair_spline(refiner, control_points))
            if len(solutions) == count:
                break
        reason = "No collision-free path was found, and the fallback is disabled."
        if fallback and not solutions:
            method = "rrt-connect"
            deadline = time.monotonic() + timeout
            any(map(add_solution, _search_paths(refiner, goals, clearance, rng, deadline, max_iterations)))
            limit_name = f"timeout={timeout:g} s" if time.monotonic() > deadline else f"{max_iterations=}"
            reason = f"No collision-free path was found within {limit_name}."
        seconds = time.perf_counter() - start_time
        if not solutions:
            return Plan(None, None, clearance, seconds, reason)
        best, *others = (trajectory for _, _, trajectory in sorted(solutions, key=lambda solution: solution[0]))
        alternatives = [Plan(trajectory, method, clearance, seconds) for trajectory in others]
        return Plan(best, method, clearance, seconds, None, alternatives)

    def sample(self, world: World, goal: Array, noise: Array, guide: Refiner | None = None) -> Array:
        """Sample splines, without refinement or a collision check.

        Args:
            world: The robot, its start and the obstacles.
            goal: ``(n,)`` joint values, in radians or meters.
            noise: ``(S, 14, n)`` standard normal values, for the inner control points.
            guide: Its costs guide the later denoising steps. It has no effect without a prior.

        Returns:
            ``(S, 16, n)`` control points.
        """
        if self.prior is None:
            line = splines.compute_line_control_points(world.start, goal, CONTROL_POINT_COUNT)
            control_points = np.tile(line, (len(noise), 1, 1))
            sine_basis = np.sin(np.pi * np.outer(np.linspace(0, 1, CONTROL_POINT_COUNT)[1:-1], [1, 2, 3])) / [1, 2, 3]
            joint_ranges = (self.robot.upper - self.robot.lower).clip(max=6)
            control_points[1:, 1:-1] += sine_basis @ noise[1:, :3] * joint_ranges / 16
            return control_points

        noise = noise * np.linspace(1, MAX_NOISE_SCALE, len(noise))[:, None, None]
        direction = -1 if is_reversed(world, world.start, goal) else 1
        first, last = np.array([world.start, goal])[::direction]
        line = splines.compute_line_control_points(first, last, CONTROL_POINT_COUNT)
        features = compute_features(world, first, last)
        control_points = self.prior.sample_splines(
            features, line, noise, None if guide is None else guide.apply_guidance
        )
        return control_points[:, ::direction].copy()

    def _generate_candidates(
        self, refiner: Refiner, goals: Array, count: int, rng: np.random.Generator
    ) -> Iterator[Array]:
        """Yield the lowest-cost samples ``(S, C, n)`` for each round and goal."""
        guide = Refiner(refiner.world, refiner.margin - REFINEMENT_MARGIN + GUIDANCE_MARGIN, 40, refiner.costs)
        for sample_count, refined_count in SAMPLING_ROUNDS[count > 1 :]:
            for goal in goals:
                noise = rng.standard_normal((sample_count, CONTROL_POINT_COUNT - 2, len(goal)))
                samples = self.sample(refiner.world, goal, noise, guide)
                samples = samples[np.isfinite(samples).all((1, 2))]
                if len(samples):
                    total_costs = guide.compute_cost_terms(samples)[0] + guide.compute_energy(samples)
                    yield samples[total_costs.argsort()[: refined_count * count]]


def _read_config(run: RunDirectory) -> PriorConfig:
    return convert_value(run.read_finished_model(RUN_KIND), PriorConfig, str(run.manifest))


def _repair_spline(refiner: Refiner, control_points: Array) -> Array:
    """Refine `control_points` ``(C, n)`` with denser cost samples, trading path length for clearance."""
    dense_refiner = Refiner(refiner.world, refiner.margin, 8 * len(control_points), refiner.costs)
    return dense_refiner.optimize_splines(control_points[None], 6, energy_weight=0.1)[0][0]


def _search_paths(
    refiner: Refiner,
    goals: Array,
    clearance: float,
    rng: np.random.Generator,
    deadline: float,
    max_iterations: int | None,
) -> Iterator[Array]:
    """Yield splines ``(C, n)`` for each RRT-Connect path: two smoothed ones, then one that stops at each waypoint.

    The sequence depends only on `rng`. `deadline`, a `time.monotonic` value, and `max_iterations` truncate it.
    """
    world = refiner.world
    remaining_iterations = max_iterations or sys.maxsize
    for index, goal in enumerate(itertools.cycle(goals)):
        if remaining_iterations == 0 or time.monotonic() > deadline:
            return
        restart_limit = FIRST_SEARCH_ITERATIONS << index // len(goals)
        iteration_count = min(restart_limit, MAX_SEARCH_ITERATIONS, remaining_iterations)
        remaining_iterations -= iteration_count
        endpoints = np.array([world.start, goal])
        obstacle_distances, self_distances = world.compute_distances(endpoints, clearance + 0.01)
        obstacle_slack = (obstacle_distances - world.compute_endpoint_clearances(endpoints, clearance)).min()
        padding = min(3e-4, (min(self_distances.min(), obstacle_slack) - kernels.CONTACT_TOLERANCE) / 2)
        path = rrt_connect(world, goal, rng, iteration_count, clearance=clearance, padding=padding, deadline=deadline)
        if path is not None:
            for control_point_count in (CONTROL_POINT_COUNT, 3 * CONTROL_POINT_COUNT):
                dense_refiner = Refiner(world, refiner.margin, 5 * control_point_count, refiner.costs)
                batch = splines.fit_control_points(path, control_point_count)[None]
                batch, _ = dense_refiner.optimize_splines(batch, 4, energy_weight=0)
                batch, _ = dense_refiner.optimize_splines(batch, 25)
                yield _repair_spline(dense_refiner, batch[0])
            yield path.repeat(3, 0)
