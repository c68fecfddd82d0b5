"""The available cores and accelerators, and this process's role in distributed training."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from deftly.errors import require
from deftly_runtime.cores import get_usable_core_count as get_usable_core_count

_selected_device = ContextVar[str | None]("device", default=None)


def get_world_size() -> int:
    """Return the number of processes that a launcher such as torchrun started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this process has rank 0, and so writes files and logs messages."""
    return get_world_size() == 1 or os.environ.get("RANK", "0") == "0"


def get_accelerator() -> str:
    """Return the type of this machine's best device: cuda, mps or cpu. ``ACCELERATE_USE_CPU=1`` forces the CPU."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    force_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return "cpu" if device is None or force_cpu else device.type


def resolve_device(name: str | None = None) -> str:
    """Return `name`, or else the device of `use_device`, or else `get_accelerator`.

    Raises:
        InputError: If this machine has no such device.
    """
    name = _selected_device.get() if name is None else name
    if name is None or name == "cpu":
        return name or get_accelerator()
    import torch

    accelerator = get_accelerator()
    count = 0 if accelerator == "cpu" else torch.accelerator.device_count()
    names = [*dict.fromkeys(["cpu", accelerator]), *(f"{accelerator}:{index}" for index in range(count))]
    require(name in names, f"There is no device {name!r} here, only {', '.join(names)}.")
    return name


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Make `name` the device on which this thread trains and preprocesses. None changes nothing."""
    token = _selected_device.set(_selected_device.get() if name is None else resolve_device(name))
    try:
        yield
    finally:
        _selected_device.reset(token)
