"""Broadcasts a JSON value between the processes of a launcher. A single process needs no torch for it."""

import json
from typing import Any

import msgspec

from deftly.devices import get_world_size


def broadcast_object(value: Any) -> Any:
    """Broadcast JSON-serializable `value` from rank 0 and return it. Every rank must call it."""
    message = msgspec.json.encode(value)
    if get_world_size() > 1:
        from deftly.training.distributed import DistributedContext

        message = DistributedContext().broadcast_bytes(message)
    return json.loads(message)
