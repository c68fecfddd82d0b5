"""The motion planning commands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from deftly.cli.base import Command, CommandOutput, NoResultError
from deftly.errors import require

if TYPE_CHECKING:
    from deftly.planning.robot import Robot
    from deftly.planning.scenes import Problem


@dataclass(frozen=True, kw_only=True)
class _RobotCommand(Command):
    robot: Path
    """The robot's URDF file."""
    srdf: Path | None = None
    """The robot's SRDF file. Default: the matching one in the directory of the URDF."""
    group: str | None = None
    """The SRDF group to plan for. Default: the request's group_name, or the first group."""
    seed: int = 0
    """The random seed."""

    def _select_group(self, robot: "Robot", problems: Sequence["Problem"]) -> "Robot":
        """Return `robot` with the group that the requests name, unless --group is given."""
        groups = sorted({problem.group for problem in problems if problem.group and problem.group in robot.srdf.groups})
        if self.group is not None or not groups:
            return robot
        require(len(groups) == 1, f"The requests have several values of group_name: {groups}. Pass --group.")
        return robot.select_group(groups[0])


@dataclass(frozen=True, kw_only=True)
class Plan(_RobotCommand):
    scene: Path
    """A MoveIt PlanningScene, as YAML."""
    request: Path
    """A MoveIt MotionPlanRequest, as YAML."""
    cloud: Path | None = None
    """A point cloud of additional obstacles (PLY, PCD, npy), in meters, in the frame of the robot's root link."""
    out: Path = Path("runs/plan")
    """The output directory for plan.json and plan.html."""
    model: str | None = None
    """A run from train-planner, or none to initialize with straight lines. Default: the packaged prior for a Panda."""
    limits: Path | None = None
    """MoveIt's joint_limits.yaml. Without it, accelerations are limited to 2 rad/s²."""
    speed: float | None = None
    """The fraction of the velocity and acceleration limits to use. Default: the request's, or at most 0.25."""
    clearance: float = 0.005
    """The minimum distance from obstacles, in meters."""
    count: int = 1
    """The number of distinct plans to search for."""
    fallback: bool = True
    """Run RRT-Connect if no refined sample is valid."""
    timeout: float | None = None
    """The time limit of RRT-Connect, in seconds. Default: the request's allowed_planning_time, or 10."""

    def __call__(self) -> CommandOutput:
        with self.guard_outputs("plan", self.out):
            return self._run_plan()

    def _run_plan(self) -> CommandOutput:
        from deftly import planning
        from deftly.grasping.grasper import MAX_POINTS
        from deftly.grasping.inputs import load_observation
        from deftly.planning.visualization import format_plan_rows, write_plan

        robot = planning.load_robot(self.robot, self.srdf, self.group, self.limits)
        problem = planning.load_problem(self.scene, self.request, robot.base)
        robot = self._select_group(robot, [problem])
        if self.cloud is not None:
            # Every point is an obstacle, so the cloud is not subsampled.
            observation = load_observation(self.cloud, None, None, None, None, MAX_POINTS)
            require(
                not observation.is_mesh,
                f"{self.cloud} is a mesh, which is not supported as an obstacle. Pass a point cloud.",
            )
            cloud = planning.cloud(self.cloud.name, observation.points)
            problem = replace(problem, obstacles=[*problem.obstacles, cloud])
        if self.model is None:
            planner = planning.Planner.default(robot)
        else:
            planner = planning.Planner(robot) if self.model == "none" else planning.Planner.load(self.model, robot)
        options = {name: getattr(self, name) for name in ("fallback", "count", "clearance", "speed", "timeout", "seed")}
        plan = planner.plan(problem, **options)
        if not plan.solved:
            raise NoResultError(f"No plan. {plan.reason}", plan.to_dict())
        paths = write_plan(plan, robot, problem, self.out)
        return plan.to_dict() | paths, [
            *format_plan_rows(plan),
            *((name.capitalize(), path) for name, path in paths.items()),
        ]


@dataclass(frozen=True, kw_only=True)
class TrainPlanner(_RobotCommand):
    out: Path
    """The run directory."""
    problems: tuple[Path, ...] = ()
    """Files named request*.yaml, each beside its scene*.yaml, or directories of them. Default: random scenes."""
    paths: int | None = None
    """The number of expert paths to generate from perturbed problems. Default: 30000."""
    steps: int | None = None
    """The number of optimizer steps. Default: 10000."""

    def __call__(self) -> CommandOutput:
        from deftly import planning

        robot = planning.load_robot(self.robot, self.srdf, self.group)
        files = [
            file
            for path in self.problems
            for file in (sorted(path.rglob("request*.y*ml")) if path.is_dir() else [path])
        ]
        require(files or not self.problems, "--problems contains no file named request*.yaml.")
        problems = [
            planning.load_problem(file.with_name(file.name.replace("request", "scene", 1)), file, robot.base)
            for file in files
        ]
        robot = self._select_group(robot, problems)
        options = {name: value for name, value in self.get_arguments().items() if name in ("paths", "steps", "seed")}
        run = str(planning.train_planner(robot, self.out, problems, **options))
        return {"run": run}, [("Run", run)]
