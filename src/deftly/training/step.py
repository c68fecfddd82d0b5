"""One optimizer step, as a function of device tensors that never waits for the device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from deftly.errors import require
from deftly.randomness import DistributedGenerator, GlobalGenerator
from deftly.training.compilation import MIN_COMPILED_STEPS, can_compile
from deftly.training.config import TrainingConfig
from deftly.training.distributed import DistributedContext
from deftly.training.interfaces import Batch, BatchSource, LossOutput, move_source
from deftly.training.optimizers import build_optimizers
from deftly.training.replay import ReplayedFunction

BatchSampler = Callable[[int, torch.Generator], Batch]
"""`BatchSource.sample_batch` as a function."""


class StepOutput(NamedTuple):
    loss_and_gradient_norm: Tensor
    """``(2,)``."""
    metrics: Mapping[str, Tensor]


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve ``auto`` to bfloat16 only where it is native: emulated, it is many times slower than float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def _send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory is asynchronous, so the next batch is gathered while the GPU computes."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class TrainingStep:
    """Samples a batch from `source`, and updates `model`. Its randomness depends only on the seed and the step."""

    def __init__(
        self, model: Any, source: BatchSource | BatchSampler, config: TrainingConfig, distributed: DistributedContext
    ) -> None:
        device = distributed.device
        step_count, batch_size = config.get_steps_and_batch_size()
        self.config = config
        self.distributed = distributed
        self.micro_batch_count = config.gradient_accumulation or 1
        self.micro_batch_size, remainder = divmod(batch_size, distributed.world_size * self.micro_batch_count)
        require(
            not remainder,
            f"batch_size ({batch_size}) must be a multiple of the number of processes ({distributed.world_size}) "
            f"times gradient_accumulation ({self.micro_batch_count}).",
        )
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        require(self.parameters, "The model has no parameter that requires a gradient.")
        self.dtype = select_dtype(config.precision, device)
        self.optimizers, self.peak_learning_rate = build_optimizers(model, config, self.dtype)
        self.is_replayable: bool = getattr(model, "is_replayable", False)
        self.host_generator = DistributedGenerator()
        self.host_generator.rank = distributed.rank
        self.host_generator.world_size = distributed.world_size
        self.generator: torch.Generator = self.host_generator
        if self.is_replayable and device.type != "cpu":
            self.generator = GlobalGenerator()
            self.generator.device = device
        resident_source = move_source(source, device) if self.is_replayable else None
        self.source_generator = self.host_generator if resident_source is None else self.generator
        source = source if resident_source is None else resident_source
        self.sample_batch = source if callable(source) else source.sample_batch
        self.compute_loss = model.compute_loss
        if self.is_replayable and can_compile(device) and step_count >= MIN_COMPILED_STEPS:
            self.compute_loss = torch.compile(model.compute_loss, dynamic=False)
        self.uses_graph = self.is_replayable and device.type == "cuda" and distributed.world_size == 1
        self.update = ReplayedFunction(self._update_weights, device) if self.uses_graph else self._update_weights

    def __call__(self, step: int, learning_rate: float) -> StepOutput:
        device = self.distributed.device
        seeds = np.random.SeedSequence([self.config.seed, step]).generate_state(2).tolist()
        self.generator.manual_seed(seeds[0] + self.distributed.rank)
        self.host_generator.manual_seed(seeds[0])
        # Layers such as dropout draw from the global generators.
        torch.default_generator.manual_seed(seeds[1] + self.distributed.rank)
        if device.type in ("cuda", "mps"):
            torch.get_device_module(device).manual_seed(seeds[1] + self.distributed.rank)
        self._set_learning_rate(learning_rate)
        batches = [
            self.sample_batch(self.micro_batch_size, self.source_generator) for _ in range(self.micro_batch_count)
        ]
        if device.type != "cpu":
            batches = pytree.tree_map_only(Tensor, lambda tensor: _send_to_device(tensor, device), batches)
        return self.update(batches)

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            rate = learning_rate * group.get("learning_rate_factor", 1)
            if not self.uses_graph:
                group["lr"] = rate
            elif isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:  # a graph would keep the number that it was captured with
                group |= {"lr": torch.full((), rate, device=self.distributed.device), "capturable": True}

    def _update_weights(self, batches: Sequence[Batch]) -> StepOutput:
        for parameter in self.parameters:
            parameter.grad = None
        losses = []
        autocast = partial(torch.autocast, self.distributed.device.type, self.dtype, cache_enabled=not self.uses_graph)
        for batch in batches:
            with nullcontext() if self.dtype == torch.float32 else autocast():
                output = self.compute_loss(batch, self.generator)
            loss, metrics = output if isinstance(output, LossOutput) else LossOutput(output, {})
            (loss / len(batches)).backward()
            losses.append(loss.detach().float())
        loss = torch.stack(losses).mean()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        self.distributed.average_tensors([loss, *gradients])
        gradient_norm = nn.utils.get_total_norm(gradients)
        torch._foreach_div_(gradients, gradient_norm.clamp(min=1))
        for optimizer in self.optimizers:
            optimizer.step()
        return StepOutput(torch.stack([loss, gradient_norm]), {name: value.detach() for name, value in metrics.items()})
