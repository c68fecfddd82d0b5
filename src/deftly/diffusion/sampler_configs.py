"""The built-in samplers as components. Needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from deftly.registry import register_component

if TYPE_CHECKING:
    from deftly.diffusion.samplers import Sampler


class SamplerConfig(Protocol):
    """A component of the kind ``sampler``. One whose steps add noise also defines ``adds_noise(step_count)``."""

    def build_sampler(self) -> "Sampler": ...


@register_component("sampler", "ddim")
@dataclass(frozen=True)
class DDIMConfig:
    eta: float = 0.0

    def adds_noise(self, step_count: int) -> bool:
        return self.eta > 0

    def build_sampler(self) -> "Sampler":
        from deftly.diffusion.samplers import DDIM

        return DDIM(self.eta)


@register_component("sampler", "euler")
@dataclass(frozen=True)
class EulerConfig:
    def build_sampler(self) -> "Sampler":
        return DDIMConfig(eta=0.0).build_sampler()


@register_component("sampler", "ddpm")
@dataclass(frozen=True)
class DDPMConfig:
    def adds_noise(self, step_count: int) -> bool:
        return True

    def build_sampler(self) -> "Sampler":
        return DDIMConfig(eta=1.0).build_sampler()


@register_component("sampler", "dpm++")
@dataclass(frozen=True)
class DPMSolverConfig:
    def build_sampler(self) -> "Sampler":
        from deftly.diffusion.samplers import DPMSolver

        return DPMSolver()


@register_component("sampler", "heun")
@dataclass(frozen=True)
class HeunConfig:
    def build_sampler(self) -> "Sampler":
        from deftly.diffusion.samplers import Heun

        return Heun()


@register_component("sampler", "langevin")
@dataclass(frozen=True)
class LangevinConfig:
    default_step_count = 32

    def adds_noise(self, step_count: int) -> bool:
        return True

    def build_sampler(self) -> "Sampler":
        from deftly.diffusion.samplers import Langevin

        return Langevin()


@register_component("sampler", "consistency")
@dataclass(frozen=True)
class ConsistencyConfig:
    def adds_noise(self, step_count: int) -> bool:
        return step_count > 1

    def build_sampler(self) -> "Sampler":
        from deftly.diffusion.samplers import Consistency

        return Consistency()
