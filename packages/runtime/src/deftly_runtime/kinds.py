"""Action kinds, which decide how a motor is stopped. They come from names or from the user, never from values."""

import re
from collections.abc import Sequence
from dataclasses import replace

from deftly_runtime.errors import require, require_choice
from deftly_runtime.specs import ActionDim, ActionKind

KINDS = ("position", "delta", "velocity")
_SUFFIXES: dict[str, ActionKind] = {
    **dict.fromkeys(("pos", "position", "positions", "qpos"), "position"),
    **dict.fromkeys(("vel", "velocity", "velocities", "qvel"), "velocity"),
}
_LEROBOT_POSITIONS = re.compile(r".+\.q|(\w+_)?ee\.w?[xyz]")
"""Unitree's joint targets, and the end-effector pose of LeRobot's kinematics processors."""
_CONTRADICTING_WORDS = {"d", "rel", "relative", "offset", "diff", "change", "increment", "step", "residual", "error"}
_CONTRADICTING_WORDS |= {"max", "min", "limit", "gain"}


def find_kind_by_name(name: str) -> ActionKind:
    """Return the kind that `name` implies: ``elbow.pos``, ``wheel_vel``, ``joint_velocity[2]``, ``delta_x``."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower())
    if _CONTRADICTING_WORDS.intersection(words):
        return "unknown"
    named_kinds = {_SUFFIXES[word] for word in words if word in _SUFFIXES}
    if "delta" in words:
        return "unknown" if "velocity" in named_kinds else "delta"
    if _LEROBOT_POSITIONS.fullmatch(name):
        return "position"
    if len(words) > 1 and words[-1] in ("x", "y", "z"):
        words.pop()
    return _SUFFIXES.get(words[-1], "unknown") if len(named_kinds) == 1 else "unknown"


def apply_kinds(dims: Sequence[ActionDim], kinds: str | Sequence[str] | None) -> tuple[ActionDim, ...]:
    """Return `dims` with the user's `kinds`.

    Args:
        kinds: One per dimension, or one for all dimensions. None changes nothing.

    Raises:
        InputError: The count or a kind is invalid, or a single kind contradicts a declared one.
    """
    new_kinds = [kinds] if isinstance(kinds, str) else [] if kinds is None else list(kinds)
    names = ", ".join(dim.name for dim in dims)
    require(
        len(new_kinds) in (0, 1, len(dims)),
        f"--action-kinds has {len(new_kinds)} entries for {len(dims)} dimensions. "
        f"Pass one, or one for each of {names}.",
    )
    for kind in new_kinds:
        require_choice("action kind", kind, (*KINDS, "unknown"))
    if len(new_kinds) == 1 < len(dims):
        for dim in dims:
            require(
                dim.kind in ("unknown", new_kinds[0]),
                f"{dim.name} is declared as a {dim.kind}, so the one kind {new_kinds[0]!r} cannot apply to all "
                f"dimensions. Pass one kind for each of {names}.",
            )
        new_kinds *= len(dims)
    if not new_kinds:
        return tuple(dims)
    return tuple(replace(dim, kind=kind) for dim, kind in zip(dims, new_kinds, strict=True))  # type: ignore[arg-type]


def discard_inferred_kinds(dims: Sequence[ActionDim], may_be_inferred: Sequence[bool]) -> tuple[ActionDim, ...]:
    """Release 0.1.0 stored the kind ``position`` for any dimension that a state tracked. Only a name confirms it."""
    return tuple(
        replace(dim, kind=find_kind_by_name(dim.name)) if is_inferred and dim.kind == "position" else dim
        for dim, is_inferred in zip(dims, may_be_inferred, strict=True)
    )
