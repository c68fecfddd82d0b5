"""Infers action kinds from a naming convention or a robot type, never from values."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from deftly.data.action_metadata import are_placeholder_names
from deftly.specs import ActionDim, ActionKind
from deftly_runtime.kinds import find_kind_by_name


class PositionControlledRobot(NamedTuple):
    robot_type: str
    """A pattern for LeRobot's `robot_type`."""
    joint_name: str
    """A pattern for the name of each of its joints."""
    joint_count: int | None
    """The action's size, which identifies joint targets where the dimensions have no names."""


_ARM_JOINT = r"(main_|left_|right_)?(shoulder_pan|shoulder_lift|elbow_flex|wrist_flex|wrist_roll|gripper)"
POSITION_CONTROLLED_ROBOTS = (
    PositionControlledRobot(r"(so|so-?10[01]|koch|moss|omx)(_follower)?", _ARM_JOINT, 6),
    PositionControlledRobot(r"bi_(so|so-?10[01])_follower|(so-?10[01]|koch)_bimanual", _ARM_JOINT, 12),
    PositionControlledRobot(
        r"aloha(-stationary)?",
        r"(left|right)_(waist|shoulder|elbow|forearm_roll|wrist_angle|wrist_rotate|gripper)",
        None,
    ),
    PositionControlledRobot(
        r"unitree_(g1|h1|z1)\w*", r"k(Left|Right)?(Shoulder|Elbow|Wrist|Hand|Gripper|Waist)\w*", None
    ),
)


def find_action_kinds(names: Sequence[str], robot_type: str | None) -> list[ActionKind]:
    """Return the kind of each action dimension in `names`.

    `robot_type` applies only if every dimension is one of that robot's joints, because the same arm is also recorded
    with end-effector deltas, or on a wheeled base.
    """
    kinds = [find_kind_by_name(name) for name in names]
    for robot in POSITION_CONTROLLED_ROBOTS:
        if re.fullmatch(robot.robot_type, robot_type or "", re.IGNORECASE):
            has_joint_names = set(kinds) == {"unknown"} and all(re.fullmatch(robot.joint_name, name) for name in names)
            if has_joint_names or (are_placeholder_names(names) and len(names) == robot.joint_count):
                return ["position"] * len(names)
    return kinds


def list_rate_dims(dims: Sequence[ActionDim]) -> list[int]:
    """Return the indices of the delta and velocity dimensions."""
    return [index for index, dim in enumerate(dims) if dim.is_rate]
