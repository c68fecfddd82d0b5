"""Training state and final weights, each as one safetensors file that is written atomically."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from deftly.errors import InputError, require
from deftly.files import write_bytes
from deftly.runs.manifest import FORMAT_VERSION
from deftly.runs.weight_migrations import get_under, migrate_checkpoint, migrate_weights

Tensors = dict[str, Tensor]
PROGRESS_KEY = "progress"
VERSION_KEY = "format_version"


class Checkpoint(NamedTuple):
    tensors: Tensors
    progress: str
    """As JSON."""


def _write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(tensors, metadata | {VERSION_KEY: str(FORMAT_VERSION)}))


def _read_tensors(path: Path, model: nn.Module) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors under their current keys, and the metadata.

    Modules outside a policy list their renamed attributes in a class variable `v1_weight_names`.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    version = metadata.get(VERSION_KEY, "1")
    require(version in ("1", str(FORMAT_VERSION)), f"{path} has format version {version}. Upgrade deftly.")
    if version == "1":
        names = {old: new for module in model.modules() for old, new in getattr(module, "v1_weight_names", {}).items()}
        tensors = (migrate_checkpoint if PROGRESS_KEY in metadata else migrate_weights)(tensors, names)
    return tensors, metadata


def _load_state(path: Path, model: nn.Module, tensors: Tensors) -> None:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model in run.json: {str(error)[:300]}") from None


def save_weights(path: Path, model: nn.Module) -> None:
    _write_tensors(path, model.state_dict(), {})


def load_weights(path: Path, model: nn.Module) -> None:
    """Load final weights into `model`, or the EMA weights of a checkpoint."""
    tensors, metadata = _read_tensors(path, model)
    if PROGRESS_KEY in metadata:
        tensors = get_under("ema/policy.", tensors) or get_under("ema/", tensors)
    _load_state(path, model, tensors)


def copy_checkpoint(
    model: nn.Module, ema_model: nn.Module, optimizers: list[Optimizer], progress: dict[str, Any]
) -> Checkpoint:
    """Return a copy of the training state on the CPU."""
    tensors = model.state_dict(prefix="model/") | ema_model.state_dict(prefix="ema/")
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer{optimizer_index}/{index}/{name}": value for name, value in state.items()}
    return Checkpoint({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, json.dumps(progress))


class CheckpointWriter(ThreadPoolExecutor):
    """Writes one checkpoint at a time, in the background. A failure is raised by the next write, or on exit."""

    def __init__(self, path: Path) -> None:
        super().__init__(1)
        self.path = path
        self.write_seconds = 0.0
        self._pending: Future[None] | None = None

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        def write_file() -> None:
            start_time = time.monotonic()
            _write_tensors(self.path, checkpoint.tensors, {PROGRESS_KEY: checkpoint.progress})
            self.write_seconds = time.monotonic() - start_time

        self.wait_for_write()
        self._pending = self.submit(write_file)

    def wait_for_write(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.wait_for_write()


def load_checkpoint(path: Path, model: nn.Module, ema_model: nn.Module, optimizers: list[Optimizer]) -> Any:
    """Restore the models and optimizers in place, and return the `progress` that was saved."""
    tensors, metadata = _read_tensors(path, model)
    _load_state(path, model, get_under("model/", tensors))
    _load_state(path, ema_model, get_under("ema/", tensors))
    for optimizer_index, optimizer in enumerate(optimizers):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, Tensors] = {}
        for key, value in get_under(f"optimizer{optimizer_index}/", tensors).items():
            index, name = key.split("/")
            parameter = parameters[int(index)]
            # Fused optimizers assume that a state tensor has the memory layout of its parameter.
            tensor = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
            state.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return json.loads(metadata[PROGRESS_KEY])
