"""Parser for MoveIt's joint_limits.yaml."""

from dataclasses import dataclass, field
from typing import NamedTuple

from deftly.errors import require
from deftly.files import StrPath
from deftly.grasping.fields import validate_fields
from deftly.planning.messages import Message, locate_errors, parse_scaling_factor, read_message
from deftly.planning.scenes import parse_numbers

LIMIT_FLAGS = {
    "min_position": "has_position_limits",
    "max_position": "has_position_limits",
    "max_velocity": "has_velocity_limits",
    "max_acceleration": "has_acceleration_limits",
    "max_deceleration": "has_deceleration_limits",
    "max_jerk": "has_jerk_limits",
    "max_effort": "has_effort_limits",
}
SCALING_KEYS = ("default_velocity_scaling_factor", "default_acceleration_scaling_factor")


class Scaling(NamedTuple):
    """Fractions of the joint limits."""

    velocity: float = 1.0
    acceleration: float = 1.0


@dataclass(frozen=True)
class LimitsFile:
    joints: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each joint's enabled limits, in radians or meters, and seconds. `max_deceleration` is a magnitude."""
    scaling: Scaling = Scaling()


def read_limits(path: StrPath) -> LimitsFile:
    """Read the file at `path`. Raise `InputError` for an unknown key, or a limit that plans cannot enforce."""
    message_type = "list of joint limits"
    message = read_message(path, message_type)
    with locate_errors(path, message_type):
        validate_fields(message, "The file", " ".join(["joint_limits", *SCALING_KEYS]))
        return LimitsFile(
            {name: _parse_joint_limits(name, fields) for name, fields in (message.get("joint_limits") or {}).items()},
            Scaling(*(parse_scaling_factor(message, key) or 1.0 for key in SCALING_KEYS)),
        )


def _parse_joint_limits(name: str, fields: Message) -> dict[str, float]:
    flags = dict.fromkeys(LIMIT_FLAGS.values())
    fields = validate_fields(
        fields, f"The joint {name}", " ".join([*LIMIT_FLAGS, *flags]), "angle_wraparound has_soft_limits"
    )
    limits = {
        key: float(parse_numbers(fields[key], 1, f"{key} of {name}")[0])
        for key, flag in LIMIT_FLAGS.items()
        if key in fields and fields.get(flag, True)
    }
    for flag in flags:
        require(isinstance(fields.get(flag, False), int), f"{flag} of {name} must be true or false.")
    for key in ("max_jerk", "max_effort"):
        require(
            key not in limits,
            f"The joint {name} has {key}, which plans do not enforce. To omit it, set {LIMIT_FLAGS[key]}: false.",
        )
    for key in ("max_acceleration", "max_deceleration", "max_jerk"):  # the URDF supplies the others
        flag = LIMIT_FLAGS[key]
        require(key in limits or not fields.get(flag), f"The joint {name} sets {flag}, but has no {key}.")
    if "max_deceleration" in limits:  # MoveIt's Pilz planner writes it as a negative number
        limits["max_deceleration"] = abs(limits["max_deceleration"])
    for key in ("max_velocity", "max_acceleration", "max_deceleration"):
        require(limits.get(key, 1) > 0, f"{key} of {name} must be positive, not {limits.get(key)}.")
    return limits
