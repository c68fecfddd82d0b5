"""Data parallelism under torchrun or ``accelerate launch``.

Only rank 0 accesses the run directory, so the machines need no shared disk. Nothing that they exchange is pickled.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, distributed

from deftly.devices import get_world_size, resolve_device
from deftly.errors import require


class DistributedContext:
    """This process's device and rank, and collective operations. In a single process they do nothing."""

    def __init__(self, device: str | None = None) -> None:
        self.device = torch.device(resolve_device(device))
        self.rank = 0
        self.world_size = 1
        if get_world_size() > 1:
            from accelerate import PartialState  # slow to import

            require(self.device.index is None, f"The launcher assigns the devices, so give {self.device.type!r} alone.")
            state = PartialState(cpu=self.device.type == "cpu")
            self.device = state.device
            self.rank = state.process_index
            self.world_size = state.num_processes

    def broadcast_bytes(self, message: bytes) -> bytes:
        """Return rank 0's `message`. Every rank must call it."""
        if self.world_size == 1:
            return message
        length = torch.tensor([len(message)], device=self.device)
        distributed.broadcast(length, 0)
        content = bytearray(int(length)) if self.rank else bytearray(message)
        values = torch.frombuffer(content + b"\0", dtype=torch.uint8).to(self.device)  # it takes no empty buffer
        distributed.broadcast(values, 0)
        return values.cpu().numpy().tobytes()[:-1]

    @contextmanager
    def broadcast_file(self, path: Path) -> Iterator[Path | None]:
        """Yield rank 0's file at `path`, or a temporary copy of it. Yield None if rank 0 has none."""
        if self.world_size == 1:
            yield path if path.exists() else None
            return
        content = self.broadcast_bytes(path.read_bytes() if not self.rank and path.exists() else b"")
        with tempfile.TemporaryDirectory() as directory:
            (copy := Path(directory) / path.name).write_bytes(content)
            yield copy if content else None

    def average_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one all-reduce."""
        if self.world_size > 1:
            flattened = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flattened)
            for tensor, total in zip(tensors, flattened.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape) / self.world_size)
