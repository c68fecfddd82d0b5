"""Combines a MoveIt MotionPlanRequest with its PlanningScene. Every field is honored, or refused by name."""

from dataclasses import replace

import numpy as np

from deftly.errors import require
from deftly.files import StrPath
from deftly.grasping.fields import validate_fields
from deftly.planning import scenes
from deftly.planning.messages import (
    Message,
    get_frame_pose,
    locate_errors,
    parse_joint_values,
    parse_pose,
    parse_scaling_factor,
    parse_vector,
    read_message,
)
from deftly.planning.moveit_objects import parse_collision_objects, parse_primitive, parse_robot_state, require_at_rest
from deftly.planning.moveit_scene import parse_scene
from deftly.planning.scenes import JointValues, Pose, Problem
from deftly.specs import Array

REQUEST_KEYS = (
    "start_state goal_constraints group_name allowed_planning_time max_velocity_scaling_factor "
    "max_acceleration_scaling_factor workspace_parameters pipeline_id planner_id num_planning_attempts "
    "cartesian_speed_limited_link cartesian_speed_end_effector_link path_constraints trajectory_constraints"
)
CARTESIAN_KEYS = "position_constraints orientation_constraints visibility_constraints"
ORIENTATION_KEYS = (
    "header link_name orientation absolute_x_axis_tolerance absolute_y_axis_tolerance absolute_z_axis_tolerance "
    "parameterization weight"
)
PILZ_PLANNERS = ("PTP", "LIN", "CIRC", "POLYLINE")
"""Values of `planner_id` that prescribe the shape of the path, and not only a search algorithm."""


def load_problem(scene: StrPath, request: StrPath, base_link: str = "") -> Problem:
    """Read a problem from MoveIt's messages in YAML.

    Args:
        scene: A PlanningScene. Its `robot_state` supplies the values that the request's `start_state` omits.
        request: A MotionPlanRequest.
        base_link: The URDF's root link. It is needed only if the files use it as a frame.

    Returns:
        The problem, in meters in the frame of the root link.

    Raises:
        InputError: A field is unknown, malformed, or has a value that plans cannot honor.
    """
    scene_message = read_message(scene, "scene")
    message = read_message(request, "request")
    with locate_errors(scene, "scene"):
        planning_scene = parse_scene(scene_message, base_link)
    scene_state = planning_scene.state
    with locate_errors(request, "request"):
        _validate_request(message)
        state = parse_robot_state(message.get("start_state"), "start_state", planning_scene.frames)
        require_at_rest(state.velocities, "start_state")
        detached = [name for name in scene_state.attachments if name not in state.attachments]
        require(
            not detached or (message.get("start_state") or {}).get("is_diff", True),
            f"start_state has is_diff: false, but omits the scene's attached objects {', '.join(detached)}. "
            "Set is_diff: true, or remove them from the scene.",
        )
    attachments = scene_state.attachments | state.attachments
    with locate_errors(scene, "scene"):
        velocities = {name: value for name, value in scene_state.velocities.items() if name not in state.velocities}
        require_at_rest(velocities, "robot_state")
        base_pose = next((pose for pose in (state.base_pose, scene_state.base_pose) if pose is not None), np.eye(4))
        frames = {name: np.linalg.solve(base_pose, pose) for name, pose in planning_scene.frames.items()}
        require(
            not base_link or np.allclose(frames.setdefault(base_link, np.eye(4)), np.eye(4), atol=1e-6),
            f"fixed_frame_transforms and multi_dof_joint_state give different poses for the root link {base_link!r}.",
        )
        objects = parse_collision_objects(planning_scene.collision_objects, frames)
    objects = {name: shapes for name, shapes in objects.items() if name not in attachments}  # attaching moves an object
    matrix = planning_scene.collision_matrix
    allowed = sorted(
        (link, obstacle)
        for pair, is_allowed in matrix.entries.items()
        for obstacle in pair & objects.keys()
        for link in pair - objects.keys()
        if is_allowed
    )
    touch_pairs = {
        frozenset((name, link)): True for name, attachment in attachments.items() for link in attachment.touch_links
    }
    with locate_errors(request, "request"):
        goals = [_parse_goal(goal, frames) for goal in message["goal_constraints"]]
        require(goals, "goal_constraints is empty.")
        return Problem(
            start=scene_state.positions | state.positions,
            goal=goals[0],  # they are alternatives, so reaching any one satisfies the request
            obstacles=[shape for shapes in objects.values() for shape in shapes],
            held=[(attachment.link, shape) for attachment in attachments.values() for shape in attachment.shapes],
            allowed=allowed,
            speed=parse_scaling_factor(message, "max_velocity_scaling_factor"),
            acceleration_scale=parse_scaling_factor(message, "max_acceleration_scaling_factor"),
            timeout=float(message.get("allowed_planning_time") or 0) or None,
            group=str(message.get("group_name") or "") or None,
            robot_name=planning_scene.robot_name,
            planning_frame=planning_scene.planning_frame,
            collision_matrix=replace(matrix, entries={**matrix.entries, **touch_pairs}),
        )


def _validate_request(message: Message) -> None:
    validate_fields(message, "The request", REQUEST_KEYS, "max_cartesian_speed reference_trajectories smoothness_level")
    hint = "In Python, pass costs= to Planner.plan."
    validate_fields(
        message.get("path_constraints") or None,
        "path_constraints",
        "",
        f"name joint_constraints {CARTESIAN_KEYS}",
        hint,
    )
    validate_fields(message.get("trajectory_constraints") or None, "trajectory_constraints", "", "constraints", hint)
    # In MoveIt the workspace bounds only a planar or floating joint, which no group here has.
    validate_fields(message.get("workspace_parameters"), "workspace_parameters", "header min_corner max_corner")
    require(
        message.get("planner_id") not in PILZ_PLANNERS,
        f"planner_id {message.get('planner_id')!r} prescribes the shape of the path, which is not supported.",
    )


def _parse_goal(message: Message, frames: dict[str, Array]) -> JointValues | Pose:
    """Return the center of a goal region. It satisfies any tolerance, so tolerances and weights have no effect."""
    if constraints := message.get("joint_constraints"):
        validate_fields(message, "A joint goal", "name joint_constraints", CARTESIAN_KEYS)
        for constraint in constraints:
            validate_fields(
                constraint, "A joint constraint", "joint_name position tolerance_above tolerance_below weight"
            )
        names = [constraint["joint_name"] for constraint in constraints]
        return parse_joint_values(names, [constraint["position"] for constraint in constraints], "The goal")
    pose_keys = "name position_constraints orientation_constraints"
    validate_fields(message, "The goal", pose_keys, "joint_constraints visibility_constraints")
    positions = message.get("position_constraints") or []
    orientations = message.get("orientation_constraints") or []
    require(
        len(positions) == len(orientations) == 1,
        f"The goal has {len(positions)} position_constraints and {len(orientations)} orientation_constraints. "
        "Specify one of each, or joint_constraints.",
    )
    return _parse_pose_goal(positions[0], orientations[0], frames)


def _parse_pose_goal(position: Message, orientation: Message, frames: dict[str, Array]) -> Pose:
    validate_fields(
        position, "The position constraint", "header link_name target_point_offset constraint_region weight"
    )
    validate_fields(orientation, "The orientation constraint", ORIENTATION_KEYS)
    link = position["link_name"]
    require(link == orientation["link_name"], "The goal's position and orientation are for different links.")
    region = validate_fields(
        position["constraint_region"], "constraint_region", "primitives primitive_poses", "meshes mesh_poses"
    )
    for primitive in region.get("primitives") or ():
        parse_primitive(primitive, "constraint_region")
    quaternion = parse_vector(orientation["orientation"], "xyzw", "The orientation of the goal")
    rotation = get_frame_pose(orientation, frames, "the goal") @ scenes.build_pose(
        orientation=quaternion, label="the goal"
    )
    center = get_frame_pose(position, frames, "the goal") @ parse_pose(region["primitive_poses"][0], "the goal")
    offset = parse_vector(position.get("target_point_offset") or scenes.ORIGIN, "xyz", "target_point_offset")
    return Pose(center[:3, 3] - rotation[:3, :3] @ offset, scenes.compute_quaternion(rotation), link)
