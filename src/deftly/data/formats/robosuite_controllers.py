"""Action kinds that follow from the controller configuration in a robosuite or robomimic file."""

from typing import Any

from deftly.specs import ActionKind

_ARM_SIZES = {"OSC_POSE": 6, "OSC_POSITION": 3, "IK_POSE": 6}


def _find_robot_kinds(config: dict[str, Any], size: int) -> list[ActionKind] | None:
    """Return the kinds of one single-arm robot's `size` action dimensions: the arm's, then the gripper's."""
    parts = config.get("body_parts", {})  # robosuite 1.5 nests the arm's controller
    arm = parts.get("arms", parts).get("right", config)
    if arm.get("impedance_mode", "fixed") != "fixed":  # gains precede the command
        return None
    controller = arm.get("type")
    gripper_kind: ActionKind = "position"  # +1 closes and -1 opens, so repeating the command holds it
    if controller == "JOINT_VELOCITY" and size == 8:  # 7 is ambiguous: six joints and a gripper, or seven joints
        joint_kind: ActionKind = "velocity"
        return [joint_kind] * 7 + [gripper_kind]
    input_type = arm.get("input_type") or {True: "delta", False: "absolute"}.get(arm.get("control_delta", ""))
    if controller not in _ARM_SIZES or input_type not in ("delta", "absolute"):
        return None
    arm_kind: ActionKind = "delta" if input_type == "delta" else "position"
    gripper_size = size - _ARM_SIZES[controller]
    return [arm_kind] * _ARM_SIZES[controller] + [gripper_kind] * gripper_size if gripper_size in (0, 1) else None


def find_controller_kinds(env_kwargs: Any, action_size: int) -> list[ActionKind] | None:
    """Return each action dimension's kind, or None unless the controllers account for exactly `action_size`.

    Args:
        env_kwargs: The arguments of ``robosuite.make``, with ``robots`` and ``controller_configs``.
        action_size: The number of action dimensions.
    """
    try:
        configs = env_kwargs["controller_configs"]
        robots = env_kwargs.get("robots")
        if not isinstance(configs, list):
            configs = [configs] * (len(robots) if isinstance(robots, list) else 1)
        robot_kinds = [_find_robot_kinds(config, action_size // len(configs)) for config in configs]
    except (KeyError, TypeError, AttributeError):  # not robosuite's structure
        return None
    kinds = [kind for part in robot_kinds for kind in part or ()]
    return kinds if len(kinds) == action_size else None
