"""Symmetries of a task, each of which gives a second copy of every demonstration.

A symmetry is a list of assignments, whose right sides are all evaluated on the original values:
``state[0,1] = 512 - state[1,0]; action[0] = -action[0]``. Swaps, sign changes and offsets cover
reflections and 90° rotations of points, angles, quaternions and left-right pairs of joints.
A camera is assigned one of `FLIPS` of itself, as in ``img = flip_x(img)``, or itself.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from deftly.data.selectors import parse_selector
from deftly.errors import InputError, require
from deftly.specs import Array

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RIGHT_SIDE = re.compile(
    rf"\s*(?:(?P<negative>-)?\s*(?:(?P<offset>{_NUMBER})|pi(?:\s*/\s*(?P<divisor>[1-9]\d*))?)\s*(?P<operator>[-+])"
    r"|(?P<sign>[-+]))?(?P<source>.+)",
    re.DOTALL,
)
FLIPS: dict[str, Callable[[Array], Array]] = {
    "flip_x": lambda images: images[..., ::-1, :],
    "flip_y": lambda images: images[..., ::-1, :, :],
    "transpose": lambda images: images.swapaxes(-3, -2),
    "antitranspose": lambda images: images[..., ::-1, ::-1, :].swapaxes(-3, -2),
}
"""Transformations of images ``(..., H, W, C)``."""


def split_symmetry(text: str, sensors: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Return the vector assignments of `text`, and each sensor's key in `FLIPS`, which is empty for the identity.

    Raises:
        InputError: If one of `sensors` has no assignment, or an invalid one.
    """
    vector_assignments = []
    flips = {}
    for assignment in text.split(";"):
        left, _, right = ("".join(part.split()) for part in assignment.partition("="))
        if left in sensors:
            choices = {left: ""} | {f"{name}({left})": name for name in FLIPS}
            require(right in choices, f"Cannot parse {assignment!r}. Write {left} = one of: {', '.join(choices)}.")
            flips[left] = choices[right]
        else:
            vector_assignments.append(assignment)
    for name in sensors:
        require(name in flips, f"The symmetry {text!r} must assign {name}, as in {name} = flip_x({name}).")
    return ";".join(vector_assignments), flips


def apply_symmetry(text: str, features: Mapping[str, Array]) -> dict[str, Array]:
    """Apply the symmetry `text` to a copy of `features`, ``{key: (N, ...)}``. Unassigned dimensions are unchanged.

    Raises:
        InputError: If `text` is malformed or not invertible.
    """
    shapes = {key: values.shape[1:] for key, values in features.items()}
    result = {key: values.reshape(len(values), -1).copy() for key, values in features.items()}
    assigned_dims: list[tuple[str, int]] = []
    source_dims: list[tuple[str, int]] = []
    for assignment in filter(str.strip, text.split(";")):
        left, _, right = assignment.partition("=")
        match = _RIGHT_SIDE.fullmatch(right)
        if match is None:
            raise InputError(f"Cannot parse {assignment!r}. Write, for example, state[0] = 512 - state[1].")
        target = parse_selector(left, shapes)
        source = parse_selector(match["source"], shapes)
        require(len(target.indices) == len(source.indices), f"The sides of {assignment!r} differ in size.")
        offset = 0.0
        if match["operator"]:
            offset = float(match["offset"] or math.pi / float(match["divisor"] or 1))
            offset *= -1 if match["negative"] else 1
        sign = -1 if "-" in (match["operator"], match["sign"]) else 1
        values = source.select_values(features[source.key]).reshape(len(result[source.key]), -1)
        result[target.key][:, list(target.indices)] = offset + sign * values
        assigned_dims += [(target.key, dim) for dim in target.indices]
        source_dims += [(source.key, dim) for dim in source.indices]
    require(
        assigned_dims
        and len(set(assigned_dims)) == len(assigned_dims)
        and sorted(assigned_dims) == sorted(source_dims),
        f"The symmetry {text!r} is not invertible: each dimension that it reads must be assigned exactly once.",
    )
    return {key: values.reshape(features[key].shape) for key, values in result.items()}
