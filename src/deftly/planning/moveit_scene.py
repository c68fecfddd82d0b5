"""Parses a MoveIt PlanningScene."""

from dataclasses import dataclass

import numpy as np

from deftly.errors import require
from deftly.grasping.fields import validate_fields
from deftly.planning.messages import Message, parse_frame_id, parse_pose
from deftly.planning.moveit_objects import RobotState, parse_robot_state
from deftly.planning.scenes import CollisionMatrix
from deftly.specs import Array

SCENE_KEYS = (
    "name robot_state robot_model_name fixed_frame_transforms allowed_collision_matrix link_padding link_scale "
    "object_colors world"
)


@dataclass(frozen=True)
class PlanningScene:
    robot_name: str | None
    planning_frame: str | None
    frames: dict[str, Array]
    """``(4, 4)`` poses of the fixed frames in the planning frame, in meters."""
    state: RobotState
    collision_matrix: CollisionMatrix
    collision_objects: list[Message]
    """Unparsed, because their poses depend on the base pose, which a request can change."""


def parse_scene(message: Message, base_link: str) -> PlanningScene:
    """Parse `message` for a robot whose root link is `base_link`, or an empty string if that is unknown."""
    validate_fields(
        message, "The scene", SCENE_KEYS, "is_diff", "A diff omits obstacles. Save the full scene, with is_diff: false."
    )
    world = validate_fields(message["world"], "The world", "collision_objects octomap")
    octomap = validate_fields(world.get("octomap"), "The octomap", "header origin octomap")
    validate_fields(
        octomap.get("octomap"), "The octomap", "header binary id resolution", "data", "Pass a point cloud instead."
    )
    for key, field, neutral in (("link_padding", "padding", 0), ("link_scale", "scale", 1)):
        for entry in message.get(key) or ():
            validate_fields(entry, f"An entry of {key}", f"link_name {field}")
            require(
                float(entry[field]) == neutral,
                f"{key} is {entry[field]} for {entry.get('link_name')}, which is not supported. Use --clearance.",
            )
    planning_frame, frames = _parse_fixed_frames(message.get("fixed_frame_transforms") or [], base_link)
    return PlanningScene(
        str(message.get("robot_model_name") or "") or None,
        planning_frame,
        frames,
        parse_robot_state(message.get("robot_state"), "robot_state", frames),
        _parse_collision_matrix(message.get("allowed_collision_matrix")),
        world.get("collision_objects") or [],
    )


def _parse_fixed_frames(messages: list[Message], base_link: str) -> tuple[str | None, dict[str, Array]]:
    """Return the planning frame's name, and each frame's ``(4, 4)`` pose in it.

    MoveIt reverses tf's convention: `header.frame_id` names the fixed frame, and `child_frame_id` the planning frame.
    """
    convention = "MoveIt names the fixed frame in header.frame_id, and the planning frame in child_frame_id."
    frames: dict[str, Array] = {}
    planning_frame = None
    for message in messages:
        label = "an entry of fixed_frame_transforms"
        validate_fields(message, label.capitalize(), "header child_frame_id transform")
        child = str(message["child_frame_id"]).removeprefix("/")
        name = parse_frame_id(message, label) or child
        pose = parse_pose(message["transform"], f"the frame {name!r}")
        require(
            planning_frame in (None, child),
            f"fixed_frame_transforms has both {planning_frame!r} and {child!r} as child_frame_id. {convention}",
        )
        require(
            name != child or np.allclose(pose, np.eye(4)),
            f"fixed_frame_transforms displaces the planning frame {child!r} from itself. {convention}",
        )
        require(np.allclose(frames.setdefault(name, pose), pose), f"fixed_frame_transforms gives {name!r} two poses.")
        planning_frame = child
    if planning_frame is not None:
        require(
            planning_frame in ("world", base_link, *frames),
            f"fixed_frame_transforms has the child_frame_id {planning_frame!r}, which is neither 'world', "
            f"the robot's root link, nor a frame with its own entry. {convention}",
        )
    return planning_frame, dict.fromkeys(("", "world", planning_frame or ""), np.eye(4)) | frames


def _parse_collision_matrix(message: Message | None) -> CollisionMatrix:
    label = "allowed_collision_matrix"
    fields = validate_fields(message, label, "entry_names entry_values default_entry_names default_entry_values")
    names = list(map(str, fields.get("entry_names") or ()))
    rows = fields.get("entry_values") or ()
    require(len(rows) == len(names), f"{label} has {len(names)} entry_names and {len(rows)} entry_values.")
    entries: dict[frozenset[str], bool] = {}
    for name, row in zip(names, rows, strict=True):
        values = validate_fields(row, f"A row of {label}", "enabled")["enabled"] if isinstance(row, dict) else row
        for other, is_allowed in _parse_flags(names, values, f"The row {name!r} of {label}").items():
            require(
                entries.setdefault(frozenset((name, other)), is_allowed) == is_allowed,
                f"{label} is not symmetric for {name!r} and {other!r}.",
            )
    default_names = list(map(str, fields.get("default_entry_names") or ()))
    defaults = _parse_flags(default_names, fields.get("default_entry_values") or [], "default_entry_values")
    return CollisionMatrix(entries, defaults)


def _parse_flags(names: list[str], values: list[bool], label: str) -> dict[str, bool]:
    require(
        len(values) == len(names) and all(value in (True, False) for value in values),
        f"{label} must have {len(names)} values, each true or false.",
    )
    return dict(zip(names, map(bool, values), strict=True))
