"""Writes a plan as JSON, and as an HTML report that animates it."""

from pathlib import Path

import numpy as np

from deftly.files import write_json
from deftly.planning.kernels import CYLINDER, POINTS
from deftly.planning.planner import Plan
from deftly.planning.robot import Robot
from deftly.planning.scenes import Problem, Shape, transform_points
from deftly.planning.world import World
from deftly.reports.outputs import get_output_paths
from deftly.reports.page import Section, write_page
from deftly.reports.scene import Scene
from deftly.specs import Array

ANIMATION_FRAME_COUNT = 60
MAX_DRAWN_POINTS = 6000
OBSTACLE_COLOR = (0.55, 0.55, 0.55)
PLAN_COLOR = (0.0, 0.75, 0.2)
ALTERNATIVE_COLOR = (1.0, 0.55, 0.0)


def _compute_wireframe(shape: Shape) -> Array:
    """Return the ``(N, 2, 3)`` line segments of a box, a cylinder or a sphere."""
    if shape.kind == CYLINDER:
        return shape.compute_hull_points()[
            [edge for index in range(32) for edge in ((index, (index + 2) % 32), (index, index ^ 1))]
        ]
    if shape.radius:
        angles = np.linspace(0, 2 * np.pi, 25)
        circle = shape.radius * np.c_[np.cos(angles), np.sin(angles), 0 * angles]
        return np.concatenate(
            [_split_polyline(transform_points(shape.frame, np.roll(circle, axis, 1))) for axis in range(3)]
        )
    return shape.compute_hull_points()[
        [(index, index | bit) for index in range(8) for bit in (1, 2, 4) if not index & bit]
    ]


def _split_polyline(polyline: Array) -> Array:
    return np.stack([polyline[:-1], polyline[1:]], 1)


def format_plan_rows(plan: Plan) -> list[tuple[str, str]]:
    if plan.trajectory is None:
        return [("No plan", str(plan.reason))]
    return [
        ("Planner", f"{plan.planner}, in {1000 * plan.seconds:.0f} ms"),
        ("Motion", f"{plan.length:.2f} rad in {plan.trajectory.times[-1]:.2f} s"),
        ("Clearance", f"{1000 * plan.clearance:g} mm, except near an endpoint that has less"),
        *([("Alternatives", str(len(plan.alternatives)))] if plan.alternatives else []),
    ]


def write_plan(plan: Plan, robot: Robot, problem: Problem, output_directory: Path) -> dict[str, str]:
    """Write plan.json and plan.html, and return their paths under the keys `file` and `report`."""
    paths = get_output_paths("plan", output_directory)
    write_json(paths["file"], plan.to_dict())
    world = World(robot, problem)
    trajectory = plan.trajectory
    duration = trajectory.times[-1] if trajectory else 1.0
    joints = trajectory.at(np.linspace(0, duration, ANIMATION_FRAME_COUNT)) if trajectory else world.start[None]
    spheres = world.arm.spheres
    links = world.arm.links
    poses = world.robot.compute_body_poses(joints)[:, links[:, 0].repeat(links[:, 2] - links[:, 1]), :3]
    centers = (poses[..., :3] * spheres[:, None, :3]).sum(-1) + poses[..., 3]
    line_groups = [(np.zeros((0, 2, 3)), OBSTACLE_COLOR)]
    line_groups += [(_compute_wireframe(shape), OBSTACLE_COLOR) for shape in problem.obstacles if shape.kind != POINTS]
    for solution in [*plan.alternatives, plan] if trajectory else ():
        tip_path = world.robot.compute_link_poses(solution.path[::3])[:, :3, 3]
        line_groups.append((_split_polyline(tip_path), PLAN_COLOR if solution is plan else ALTERNATIVE_COLOR))
    points = np.random.default_rng(0).permutation(world.obstacles.points)[:MAX_DRAWN_POINTS]
    scene = Scene(
        points,
        np.tile(OBSTACLE_COLOR, (len(points), 1)),
        np.concatenate([lines for lines, _ in line_groups]),
        np.concatenate([np.tile(color, (len(lines), 1)) for lines, color in line_groups]),
        centers,
        spheres[:, 3],
        duration,
    )
    legend = "Drag to rotate, and scroll to zoom. The arm is drawn as its collision spheres; the tip's path is green."
    sections = [Section("Motion", [legend], scene=scene.to_json()), Section("Plan", table=format_plan_rows(plan))]
    write_page(paths["report"], "deftly plan", sections)
    return {name: str(path) for name, path in paths.items()}
