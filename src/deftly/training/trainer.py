"""The trainer that every model uses.

A step's randomness depends only on the seed and the step index. There is thus no generator state to save, and a
resumed run reproduces an uninterrupted one bit for bit.
"""

import copy
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deftly.console import log_message, track_progress
from deftly.errors import InputError, NonFiniteError, require
from deftly.files import StrPath, write_json
from deftly.runs.checkpoint import (
    Checkpoint,
    CheckpointWriter,
    copy_checkpoint,
    load_checkpoint,
    load_weights,
    save_weights,
)
from deftly.runs.directory import RunDirectory
from deftly.training.callbacks import Callback, TensorBoardCallback
from deftly.training.config import CHECKPOINT_SECONDS, TrainingConfig
from deftly.training.distributed import DistributedContext
from deftly.training.interfaces import Algorithm, BatchSource
from deftly.training.interfaces import Batch as Batch
from deftly.training.memory import retain_allocated_memory
from deftly.training.metrics import Row
from deftly.training.step import BatchSampler, TrainingStep

EMA_INTERVAL = 4
LOG_POINT_COUNT = 200
WARMUP_STEPS = 100
DIVERGENCE_FACTOR = 100.0
"""A loss this many times its first value has diverged, even while it is finite."""
CHEAP_CHECKPOINT_SECONDS = 0.5
"""The interval between checkpoints grows in proportion to the time that one takes beyond this."""


@dataclass
class Progress:
    """The part of a checkpoint that is not tensors. The field names are stored."""

    step: int = 0
    seconds: float = 0.0
    loss_limit: float | None = None
    unlogged: list[float] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, then a cosine decay to zero."""
    warmup = (step + 1) / min(WARMUP_STEPS, max(step_count // 10, 1))
    return min(warmup, (1 + math.cos(math.pi * step / step_count)) / 2)


class Trainer:
    """Minimizes ``model.compute_loss(batch, generator)``, with EMA, checkpoints, exact resume and data parallelism.

    Args:
        model: A module whose `compute_loss` returns a scalar or a `LossOutput`, such as one from `load_model`.
        source: Where batches come from, such as a `WindowDataset`.
        output_directory: For checkpoints, logs and the final weights. A checkpoint in it is resumed.
        config: The optimization options.
        callbacks: Hooks into the loop.
        checkpoint_seconds: The interval between checkpoints. It has no effect on the weights.
        device: Such as ``cpu``, ``cuda:1`` or ``mps``. Default: a GPU if there is one.
    """

    def __init__(
        self,
        model: nn.Module,
        source: BatchSource | BatchSampler,
        output_directory: StrPath,
        config: TrainingConfig = TrainingConfig(),  # noqa: B008
        *,
        callbacks: Sequence[Callback] = (),
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        device: str | None = None,
    ) -> None:
        self.run = RunDirectory(output_directory)
        require(not self.run.is_finished, f"{self.run.weights} exists. Choose another output directory.")
        self.config = config
        self.checkpoint_seconds = checkpoint_seconds
        self.step_count = config.get_steps_and_batch_size()[0]
        self.distributed = DistributedContext(device)
        self.callbacks = [*([TensorBoardCallback()] if self.distributed.rank == 0 else []), *callbacks]
        self.progress = Progress()
        self.should_stop = False
        self.model: Any = model.to(self.distributed.device).train()
        for module in model.modules():  # a frozen module must not update its BatchNorm statistics either
            if (flags := [parameter.requires_grad for parameter in module.parameters()]) and not any(flags):
                module.eval()
        self.ema_model: Any = copy.deepcopy(model).requires_grad_(False).eval()
        self._take_step = TrainingStep(model, source, config, self.distributed)
        self.optimizers = self._take_step.optimizers
        pairs = zip(model.parameters(), self.ema_model.parameters(), strict=True)
        self._ema_parameters: list[Tensor] = [average for parameter, average in pairs if parameter.requires_grad]
        self._unread_outputs: list[Tensor] = []
        self._metrics: Mapping[str, Tensor] = {}
        self._checkpoint_writer = CheckpointWriter(self.run.checkpoint)

    @property
    def step(self) -> int:
        """The number of completed optimizer steps."""
        return self.progress.step

    def fit(self) -> nn.Module:
        """Train to the last step, write the final weights, and return the EMA model on the CPU.

        For an `Algorithm`, its policy is written and returned.

        Raises:
            NonFiniteError: If the loss diverges. The last good checkpoint is kept.
            InputError: If the GPU runs out of memory.
        """
        self._prepare_training()
        start_time = self._checkpoint_time - self.progress.seconds
        with ExitStack() as stack:
            stack.enter_context(self._checkpoint_writer)
            stack.enter_context(retain_allocated_memory())
            if self.distributed.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.distributed.device))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            update_progress = stack.enter_context(track_progress("Training", self.step_count, self.step))
            for callback in self.callbacks:
                callback.on_train_start(self)
                stack.callback(callback.on_train_end, self)
            while self.step < self.step_count:
                for callback in self.callbacks:
                    callback.on_step_start(self)
                if self.should_stop:
                    break
                loss = self._train_step()
                self.progress.seconds = time.monotonic() - start_time
                for callback in self.callbacks:
                    callback.on_step_end(self, loss)
                history = self.progress.history
                update_progress(self.step, f"loss {history[-1]['loss']:.4f}" if history else "")
            self._read_losses()
        return self._finish_training()

    def _prepare_training(self) -> None:
        with self.distributed.broadcast_file(self.run.checkpoint) as checkpoint:
            if checkpoint is not None:
                self.progress = Progress(**load_checkpoint(checkpoint, self.model, self.ema_model, self.optimizers))
                log_message(f"Resuming from step {self.step}.")
        if isinstance(self.model, Algorithm):
            self.model.set_target_network(self.ema_model)
            self.model.step_count = self.step_count
        self._checkpoint_time = time.monotonic()

    def _train_step(self) -> Tensor:
        checkpoint = self._copy_checkpoint_if_due()
        if isinstance(self.model, Algorithm):
            self.model.step = self.step
        learning_rate = self._take_step.peak_learning_rate * compute_learning_rate_factor(self.step, self.step_count)
        try:
            output, self._metrics = self._take_step(self.step, learning_rate)
        except NonFiniteError as error:
            raise self._create_divergence_error(f"{error}, at step {self.step}") from None
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.distributed.device} ran out of memory. Start a new run with --gradient-accumulation 4, or "
                "with a lower --batch-size, --image-size, --cloud-points or --width."
            ) from error
        self._unread_outputs.append(output := output.clone())
        if (self.step_count - 1 - self.step) % EMA_INTERVAL == 0:  # counted from the end, to include the last step
            self._update_ema()
        self.progress.step += 1
        is_logged = self.step % max(self.step_count // LOG_POINT_COUNT, 1) == 0 or self.step == self.step_count
        if is_logged or checkpoint or not self._take_step.is_replayable:
            self._read_losses()
        if checkpoint:  # only now, since its weights have given a valid loss
            self._checkpoint_writer.write_checkpoint(checkpoint)
        if is_logged:
            values = {name: float(value) for name, value in {"gradient_norm": output[1], **self._metrics}.items()}
            row = self._append_history({"learning_rate": learning_rate} | values)
            for callback in self.callbacks:
                callback.on_log(self, row)
        return output[0]

    def _read_losses(self) -> None:
        """Wait for the device, and record the losses since the last call. Raise `NonFiniteError` for a diverged one."""
        progress = self.progress
        outputs = torch.stack(self._unread_outputs).tolist() if self._unread_outputs else []
        self._unread_outputs = []
        for step, (loss, gradient_norm) in enumerate(outputs, self.step - len(outputs)):
            progress.loss_limit = progress.loss_limit or DIVERGENCE_FACTOR * max(abs(loss), 1.0)
            if not (loss <= progress.loss_limit and math.isfinite(loss + gradient_norm)):
                terms = "".join(f"{name} {value}, " for name, value in self._metrics.items() if not value.isfinite())
                evidence = f"{terms}loss {loss:.3g}, gradient norm {gradient_norm:.3g} at step {step}"
                raise self._create_divergence_error(evidence)
            progress.unlogged.append(loss)

    def _copy_checkpoint_if_due(self) -> Checkpoint | None:
        cost_factor = max(self._checkpoint_writer.write_seconds / CHEAP_CHECKPOINT_SECONDS, 1)
        if self.distributed.rank or time.monotonic() - self._checkpoint_time < self.checkpoint_seconds * cost_factor:
            return None
        self._read_losses()
        self._checkpoint_time = time.monotonic()
        return copy_checkpoint(self.model, self.ema_model, self.optimizers, asdict(self.progress))

    @torch.no_grad()
    def _update_ema(self) -> None:
        decay = min(self.config.ema_decay, self.step / (self.step + 10)) ** EMA_INTERVAL
        torch._foreach_lerp_(self._ema_parameters, self._take_step.parameters, 1 - decay)
        if buffers := list(self.model.buffers()):  # such as BatchNorm's running statistics, which are averages already
            torch._foreach_copy_(list(self.ema_model.buffers()), buffers)

    def _append_history(self, metrics: Mapping[str, float]) -> Row:
        row = {"step": self.step, "wall_time": time.time(), "loss": float(np.mean(self.progress.unlogged))}
        row |= {name: value for name, value in metrics.items() if name not in row and math.isfinite(value)}
        self.progress.history.append(row)
        self.progress.unlogged = []
        return row

    def _finish_training(self) -> nn.Module:
        if self.progress.unlogged:  # a callback stopped training
            self._append_history({})
        if not all(parameter.isfinite().all() for parameter in self._ema_parameters):
            raise self._create_divergence_error("non-finite weights after the last step")
        result = self.ema_model.policy if isinstance(self.ema_model, Algorithm) else self.ema_model
        if self.distributed.rank == 0:
            parameter_count = sum(parameter.numel() for parameter in result.parameters())
            summary = {"seconds": self.progress.seconds, "parameters": parameter_count}
            write_json(self.run.metrics, summary | {"history": self.progress.history})
            save_weights(self.run.weights, result)
            shutil.rmtree(self.run.checkpoint.parent, ignore_errors=True)
        return result.cpu()

    def _create_divergence_error(self, evidence: str) -> NonFiniteError:
        self._checkpoint_writer.wait_for_write()
        checkpoint = self.run.checkpoint
        hint = f" The last good checkpoint is kept in {checkpoint}." if checkpoint.exists() else ""
        return NonFiniteError(f"Training diverged: {evidence}.{hint} Start a new run with a lower --learning-rate.")


def train_model(model: nn.Module, sample_batch: BatchSampler, config: TrainingConfig, run: RunDirectory) -> None:
    """Train `model` into `run`, from its checkpoint if it has one."""
    Trainer(model, sample_batch, run.path, config).fit()


def train_or_load_model(
    model: nn.Module, sample_batch: BatchSampler, config: TrainingConfig, run: RunDirectory
) -> None:
    """Leave `model` on the CPU with the final weights of `run`, which are first trained unless they exist."""
    if not run.is_finished:
        train_model(model, sample_batch, config, run)
    load_weights(run.weights, model.cpu().eval())
