"""Simulators behind the Gymnasium interface, and the rollout loop."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deftly.envs.task import EnvConfig, Task

__all__ = ["EnvConfig", "Task"]


def __getattr__(name: str) -> Any:
    """Import the exports lazily, because `workers` and `shards` do not need Gymnasium."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from deftly.envs import task

    return getattr(task, name)
