"""Parses MoveIt's collision objects and robot states."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from deftly.errors import require, require_choice
from deftly.grasping.fields import validate_fields
from deftly.planning import scenes
from deftly.planning.messages import Message, get_frame_pose, parse_frame_id, parse_joint_values, parse_pose
from deftly.planning.scenes import Shape
from deftly.specs import Array

PRIMITIVES = {"1": "box", "2": "sphere", "3": "cylinder", "4": "cone", "5": "prism"}
DIMENSION_COUNTS = {"box": 3, "cylinder": 2, "sphere": 1}
OPERATIONS = ("ADD", "REMOVE", "APPEND", "MOVE")
OBJECT_KEYS = "id header pose type operation primitives primitive_poses subframe_names subframe_poses"
ATTACHMENT_KEYS = "link_name object touch_links weight detach_posture"
REST_VELOCITY = 0.01
"""The maximum speed of a joint at rest, in radians or meters per second. Measured states have this much noise."""


class Attachment(NamedTuple):
    link: str
    shapes: list[Shape]
    """In the frame of `link`."""
    touch_links: list[str]


@dataclass(frozen=True)
class RobotState:
    positions: dict[str, float]
    """By joint name, in radians or meters."""
    velocities: dict[str, float]
    base_pose: Array | None
    """``(4, 4)``: the root link in the planning frame, if the state has a virtual joint."""
    attachments: dict[str, Attachment]
    """By object id."""


def parse_primitive(message: Message, name: str) -> tuple[str, Any]:
    """Return the lower-case type and the dimensions of a SolidPrimitive."""
    validate_fields(message, f"A primitive of {name!r}", "type dimensions", "polygon")
    return PRIMITIVES.get(str(message["type"]), str(message["type"]).lower()), message["dimensions"]


def _parse_operation(message: Message) -> str:
    """Validate the keys of a CollisionObject, and return the name of its operation. ROS 2 prints it as a raw byte."""
    label = f"The object {message.get('id')!r}"
    validate_fields(message, label, OBJECT_KEYS, "meshes mesh_poses planes plane_poses", "Use primitives or a cloud.")
    value = message.get("operation") or 0
    text = value.decode() if isinstance(value, bytes) else str(value)
    names = {key: name for code, name in enumerate(OPERATIONS) for key in (str(code), chr(code))}
    operation = names.get(text, text.upper())
    require_choice(f"operation of {message.get('id')!r}:", operation, OPERATIONS)
    return operation


def _parse_shapes(message: Message, frames: dict[str, Array]) -> list[Shape]:
    name = str(message["id"])
    frame = get_frame_pose(message, frames, repr(name)) @ parse_pose(message.get("pose"), repr(name))
    primitives = message["primitives"]
    poses = message["primitive_poses"]
    require(0 < len(primitives) == len(poses), f"{name!r} has {len(primitives)} primitives and {len(poses)} poses.")
    shapes = []
    for primitive, pose in zip(primitives, poses, strict=True):
        kind, dimensions = parse_primitive(primitive, name)
        require(kind in DIMENSION_COUNTS, f"{name!r} is a {kind}. Use boxes, cylinders and spheres.")
        sizes = scenes.parse_numbers(dimensions, DIMENSION_COUNTS[kind], f"The dimensions of {name!r}")
        shape = getattr(scenes, kind)(name, *([sizes] if kind == "box" else sizes))
        shapes.append(shape.apply_transform(frame @ parse_pose(pose, repr(name))))
    return shapes


def parse_collision_objects(messages: list[Message], frames: dict[str, Array]) -> dict[str, list[Shape]]:
    """Apply each CollisionObject in order. Return the shapes by id, in the frame that `frames` are given in."""
    objects: dict[str, list[Shape]] = {}
    for message in messages:
        operation = _parse_operation(message)
        name = str(message["id"])
        if operation == "REMOVE":  # an empty id removes every object
            objects = {key: shapes for key, shapes in objects.items() if name not in (key, "")}
            continue
        require(operation != "MOVE", f"The object {name!r} has the operation MOVE. Add it at its final pose instead.")
        require(
            name not in objects,
            f"The operation {operation} repeats the id {name!r}. List each object once, with all its primitives.",
        )
        objects[name] = _parse_shapes(message, frames)
    return objects


def _parse_attachments(messages: list[Message]) -> dict[str, Attachment]:
    attachments = {}
    for message in messages:
        if "object" in message:
            body = validate_fields(message, "An attached object", ATTACHMENT_KEYS)["object"]
        else:  # Robowflex writes the object's fields inline
            body = {key: value for key, value in message.items() if key not in ATTACHMENT_KEYS.split()}
        operation = _parse_operation(body)
        name = str(body["id"])
        require(
            operation == "ADD", f"The attached object {name!r} has the operation {operation}. Only ADD is supported."
        )
        require(name not in attachments, f"attached_collision_objects repeats the id {name!r}.")
        link = str(message["link_name"])
        touch_links = message.get("touch_links") or []
        require(isinstance(touch_links, list), f"touch_links of {name!r} must be a list.")
        shapes = _parse_shapes(body, {"": np.eye(4), link: np.eye(4)})
        attachments[name] = Attachment(link, shapes, list(map(str, touch_links)))
    return attachments


def _parse_base_pose(message: Message | None, label: str, frames: dict[str, Array]) -> Array | None:
    fields = validate_fields(message, label, "header joint_names transforms twist wrench")
    for twist in fields.get("twist") or ():
        validate_fields(twist, f"The twist in {label}", "", "linear angular", "The base must be at rest.")
    transforms = fields.get("transforms") or ()
    require(len(transforms) <= 1, f"{label} has {len(transforms)} transforms. Only one virtual joint is supported.")
    if not transforms:
        return None
    return get_frame_pose(fields, frames, label) @ parse_pose(transforms[0], "the robot's base")


def parse_robot_state(message: Message | None, label: str, frames: dict[str, Array]) -> RobotState:
    """Parse the RobotState in the field `label`. `frames` holds ``(4, 4)`` poses in the planning frame."""
    fields = validate_fields(message, label, "joint_state multi_dof_joint_state attached_collision_objects is_diff")
    joints = validate_fields(fields.get("joint_state"), f"{label}.joint_state", "header name position velocity effort")
    parse_frame_id(joints, f"{label}.joint_state")
    names = joints.get("name") or []
    positions = parse_joint_values(names, joints.get("position") or [], f"{label}.joint_state.position")
    # Drivers report NaN for a velocity that they do not measure.
    velocities = np.nan_to_num(np.array(joints.get("velocity") or [0] * len(names), float)).tolist()
    return RobotState(
        positions,
        parse_joint_values(names, velocities, f"{label}.joint_state.velocity"),
        _parse_base_pose(fields.get("multi_dof_joint_state"), f"{label}.multi_dof_joint_state", frames),
        _parse_attachments(fields.get("attached_collision_objects") or []),
    )


def require_at_rest(velocities: dict[str, float], label: str) -> None:
    """Raise `InputError` if a joint moves: a trajectory starts from rest, and the other joints are static obstacles."""
    for name, velocity in velocities.items():
        require(
            abs(velocity) <= REST_VELOCITY,
            f"{label}.joint_state.velocity is {velocity:g} for {name}, but plans start at rest "
            f"(at most {REST_VELOCITY:g}). Stop the robot first.",
        )
