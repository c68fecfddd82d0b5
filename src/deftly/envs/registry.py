"""Resolves environment specifiers to tasks: registered components first, then Gymnasium ids."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import gymnasium
from gymnasium.envs.registration import EnvSpec

from deftly.envs import metaworld, ogbench, pusht, robosuite, so101  # noqa: F401  (registers the built-in components)
from deftly.envs.instructions import MT10_INSTRUCTIONS
from deftly.envs.shifts import parse_shifts
from deftly.envs.task import EnvConfig, Task
from deftly.errors import InputError, require, require_extra
from deftly.registry import create_component, list_components, load_plugins

DEFAULT_MAX_EPISODE_STEPS = 1000
_DP3_TASKS = "dial-turn lever-pull handle-pull hammer peg-insert-side bin-picking assembly disassemble"
SUITES = {
    "metaworld/MT10": [f"metaworld/{name}" for name in MT10_INSTRUCTIONS],
    "metaworld/DP3": [f"metaworld/{name}-v3" for name in _DP3_TASKS.split()],
}
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
"""A string literal, or else one character."""


def _split_outside_options(specifier: str, separator: str) -> list[str]:
    """Split `specifier` at each `separator` that is outside parentheses and string literals."""
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(specifier):
        depth += (token == "(") - (token == ")")
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def is_suite(env: str) -> bool:
    """Return whether `env` is a key of `SUITES` or a comma-separated list. Commas between options do not count."""
    return env in SUITES or len(_split_outside_options(env, ",")) > 1


def find_tasks(env: str | Task) -> list[Task]:
    """Return the tasks of `env`: one task as for `find_task`, a key of `SUITES`, or a comma-separated list of these."""
    if isinstance(env, Task):
        return [env]
    specifiers = map(str.strip, _split_outside_options(env, ","))
    return [find_task(name) for specifier in specifiers for name in SUITES.get(specifier, [specifier])]


def find_task(env: str | Task) -> Task:
    """Return the task that `env` specifies.

    Args:
        env: A `Task`; a registered `EnvConfig` as ``FAMILY[(OPTION=VALUE, ...)][/NAME]``; or a Gymnasium id, optionally
            as ``module:id``.

    Raises:
        InputError: If `env` is a suite, is unknown, has an invalid option, or requires an extra that is not installed.
    """
    if isinstance(env, Task):
        return env
    require(not is_suite(env), f"{env} specifies several tasks, but only one is supported here. Specify one of them.")
    family, *name_parts = _split_outside_options(env, "/")
    # A built-in name does not import the plugins, which may be slow.
    if "(" in family or family in list_components("env", include_plugins=False) or family in list_components("env"):
        config: EnvConfig = create_component("env", family)
        return replace(config.build_task("/".join(name_parts)), name=env)
    return _build_gymnasium_task(env)


def shift_task(task: Task, shifts: Sequence[str]) -> Task:
    """Return `task` with all of `shifts` applied to each episode.

    Raises:
        InputError: If a shift is unknown, or `task` supports none.
    """
    if not parse_shifts(shifts):
        return task
    if task.build_shifted_env is None:
        raise InputError(f"{task.name} does not support --shift. The SO-101 and Meta-World tasks do.")
    return replace(task, build_env=partial(task.build_shifted_env, tuple(shifts)))


def _build_gymnasium_task(env_id: str) -> Task:
    if env_id.startswith(("Adroit", "FrankaKitchen", "Fetch")):
        require_extra("gymnasium_robotics", "robotics")
        import gymnasium_robotics  # noqa: F401  (registers the ids)
    try:
        with gymnasium.make(env_id) as env:
            spec = env.spec
            step_seconds = getattr(env.unwrapped, "dt", None)
    except (gymnasium.error.Error, ImportError) as error:
        message = (
            f"Cannot create the environment {env_id!r}: {error} Specify a Gymnasium id, "
            f"or FAMILY or FAMILY/NAME with a registered family: {', '.join(list_components('env'))}. "
            "If a plugin provides the environment, install or import it."
        )
        raise InputError(" ".join([message, *load_plugins()])) from None
    assert spec is not None
    return Task(env_id, partial(_build_gymnasium_env, spec), rate=round(1 / step_seconds, 6) if step_seconds else None)


def _build_gymnasium_env(spec: EnvSpec, render: bool) -> gymnasium.Env:
    # Takes the spec and not the id, because a worker has not run the code that registered the id.
    options = {"render_mode": "rgb_array"} if render else {}
    env = gymnasium.make(spec, disable_env_checker=True, **options)  # type: ignore[arg-type]
    return env if spec.max_episode_steps else gymnasium.wrappers.TimeLimit(env, DEFAULT_MAX_EPISODE_STEPS)
