"""Observations that a simulator renders only on request."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from deftly.data.selectors import Selector, parse_selector
from deftly.envs.task import Task
from deftly.errors import require, require_choice

MAX_RENDER_SIZE = 4096


@dataclass(frozen=True)
class RenderConfig:
    """The observations to render in a rollout. It is false if there are none."""

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    history_length: int | None = None
    """The number of most recent frames that the actor reads. None renders and keeps every frame."""
    goals: Mapping[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    """The camera and shape of each goal image, which shows the expert's final state from the same initial state."""

    def __bool__(self) -> bool:
        return bool(self.shapes or self.goals)


NO_RENDERING = RenderConfig()


def can_render(task: Task, key: str, shape: tuple[int, ...]) -> bool:
    """Return whether `task` renders `key`, and `shape` has a rank and a channel count that it supports."""
    default_shape = task.render_shapes.get(key, ())
    is_point_cloud = len(default_shape) == 2 and default_shape[1] == 3
    return len(shape) == len(default_shape) > 0 and (
        shape[1] in (3, 6) if is_point_cloud else shape[2:] == default_shape[2:]
    )


def select_observations(task: Task, specifiers: Sequence[str]) -> tuple[list[Selector], RenderConfig]:
    """Parse specifiers such as ``agent_pos``, ``tip=state[0:3]``, ``corner:480x640`` and ``points:1024``.

    Returns:
        One selector per specifier, and what must be rendered for them. No specifiers select the task's default.

    Raises:
        InputError: If `task` has no such observation, or cannot render it in that shape.
    """
    step_shapes = task.get_observation_shapes()
    selectors = []
    shapes = {}
    for specifier in specifiers or task.default_observations or step_shapes:
        key, _, size = specifier.partition(":")
        if key in task.render_shapes:
            require(re.fullmatch(r"(\d+(x\d+)?)?", size), f"Cannot parse {specifier!r}. Write NAME:HEIGHTxWIDTH.")
            leading_dims = tuple(int(length) for length in size.split("x") if length)
            shape = shapes[key] = (*leading_dims, *task.render_shapes[key][len(leading_dims) :])
            require(
                can_render(task, key, shape) and 16 <= shape[0] <= MAX_RENDER_SIZE and 3 <= shape[1] <= MAX_RENDER_SIZE,
                f"Cannot render {key!r} in the shape {shape}. Its default shape is {task.render_shapes[key]}.",
            )
            selectors.append(Selector(key, key, shape))
        else:
            aliases = task.observation_aliases
            if "[" not in specifier:
                names = [
                    name for name, target in aliases.items() if "." not in name and target not in task.render_shapes
                ]
                require_choice("observation", specifier, [*step_shapes, *names, *task.render_shapes])
            resolved = f"{specifier}={aliases[specifier]}" if specifier in aliases else specifier
            selectors.append(parse_selector(resolved, step_shapes))
    return selectors, RenderConfig(shapes)
