"""Registers an encoder, a backbone, a loss and an environment with deftly.

Commands that need no torch import this module too, so each component imports its implementation only when it is built.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import deftly

if TYPE_CHECKING:
    from torch import Tensor, nn

    from deftly.diffusion import DiffusionBatch, DiffusionModel


@deftly.register_component("encoder", "batchnorm-cnn")
@dataclass(frozen=True)
class BatchNormCNNConfig:
    channels: int = 32
    """The size of each token."""

    modalities = ("image", "depth")

    def build_module(self, shape: deftly.EncoderShape) -> "nn.Module":
        from deftly_example_plugin.networks import BatchNormCNN

        return BatchNormCNN(shape.input_shape[0], self.channels)


@deftly.register_component("backbone", "attention-mixer")
@dataclass(frozen=True)
class AttentionMixerConfig:
    head_count: int = 2
    """The number of attention heads, which must divide --width."""

    default_width = 32
    default_depth = 2
    attends_to_tokens = True

    def validate_size(self, width: int, depth: int) -> None:
        if self.head_count < 1 or width % self.head_count:
            raise deftly.InputError(f"head_count must be a positive divisor of width {width}, not {self.head_count}.")

    def build_module(self, shape: deftly.BackboneShape) -> "nn.Module":
        from deftly_example_plugin.networks import AttentionMixer

        return AttentionMixer(shape, self.head_count)


@deftly.register_component("loss", "huber")
@dataclass(frozen=True)
class HuberLoss:
    delta: float = 1.0
    """The size of the residual at which the loss changes from quadratic to linear."""

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise deftly.InputError(f"delta must be positive, not {self.delta}.")

    def compute_loss(self, model: "DiffusionModel", batch: "DiffusionBatch") -> "Tensor":
        error = model.compute_error(batch).abs()
        quadratic = error.clamp(max=self.delta)
        return (quadratic * (error - quadratic / 2)).mean(-1)


@deftly.register_component("env", "beacon")
@dataclass(frozen=True)
class BeaconConfig:
    tolerance: float = 0.1
    """The distance from the beacon, in meters, that counts as success."""

    def build_task(self, name: str) -> "deftly.Task":
        from deftly_example_plugin import environment

        if name:
            raise deftly.InputError(f"beacon has no task {name!r}. Write beacon or beacon(tolerance=METERS).")
        return deftly.Task(
            "beacon",
            lambda render: environment.BeaconEnv(self.tolerance),
            rate=10.0,
            actions=(deftly.ActionDim("dx", "m", "delta"), deftly.ActionDim("dy", "m", "delta")),
            build_expert=lambda: environment.compute_expert_action,
            render_shapes={"camera": (32, 32, 3)},
        )
