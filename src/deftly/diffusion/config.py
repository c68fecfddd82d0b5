"""The options of `deftly.diffusion`, and the table of valid combinations. Needs no torch."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from deftly.diffusion.sampler_configs import SamplerConfig
from deftly.errors import require, require_choice, require_range
from deftly.registry import create_component, get_component_class, get_component_name

MAX_SAMPLING_STEPS = 1000


class ProcessSpec(NamedTuple):
    """What one value of `process` means, and which options it admits. The first of each tuple is the default."""

    schedule: str
    loss: str
    predictions: tuple[str, ...]
    samplers: tuple[str, ...]
    grids: tuple[str, ...] = ("uniform", "karras")
    steps: int = 8
    has_fixed_steps: bool = False
    source: str = "gaussian"


_ODE_SAMPLERS = ("dpm++", "euler", "heun")
_ALL_SAMPLERS = (*_ODE_SAMPLERS, "ddim", "ddpm")
_DDPM_SAMPLERS = ("ddim", "ddpm", *_ODE_SAMPLERS)
_EDM_SAMPLERS = ("heun", "euler", "dpm++", "ddim", "ddpm", "langevin")
_FLOW_PREDICTIONS = ("velocity", "clean")
_DDPM_PREDICTIONS = ("velocity", "noise", "clean")

PROCESSES = {
    "flow": ProcessSpec("flow", "denoising", _FLOW_PREDICTIONS, _ALL_SAMPLERS),
    "flow2": ProcessSpec("flow", "second-order", _FLOW_PREDICTIONS, _ALL_SAMPLERS),
    "shortcut": ProcessSpec("flow", "shortcut", ("velocity",), ("euler",), ("uniform",), steps=2),
    "bridge": ProcessSpec(
        "flow", "denoising", ("clean", "velocity"), ("euler", "heun"), ("uniform",), 4, source="mixture"
    ),
    "ddpm": ProcessSpec("cosine", "denoising", _DDPM_PREDICTIONS, _DDPM_SAMPLERS),
    "ddpm-linear": ProcessSpec("linear", "denoising", _DDPM_PREDICTIONS, _DDPM_SAMPLERS),
    "iddpm": ProcessSpec("cosine", "hybrid", _DDPM_PREDICTIONS, ("ddpm", "ddim", *_ODE_SAMPLERS)),
    "smld": ProcessSpec("smld", "denoising", ("velocity", "noise"), (*_ALL_SAMPLERS, "langevin")),
    "edm": ProcessSpec("edm", "denoising", ("velocity",), _EDM_SAMPLERS, ("karras", "uniform")),
    "regression": ProcessSpec("flow", "regression", ("clean",), ("euler",), ("uniform",), 1, True, source="zero"),
}
CURVED_SPACE_SAMPLERS = ("euler", "heun")
DISTILLATION_METHODS = ("direct", "progressive", "consistency")
_BUILT_IN_SAMPLERS = (*_EDM_SAMPLERS, "consistency")
_PROCESS_BOUND_LOSSES = ("shortcut", "hybrid", "regression")
"""Each changes the network's inputs or outputs, so it goes only with its own process."""


@dataclass(frozen=True)
class DiffusionConfig:
    """The diffusion process and its loss."""

    process: str = "flow"
    """flow, flow2, shortcut, bridge, ddpm, ddpm-linear, iddpm, smld, edm, or the baseline regression."""
    prediction: str | None = None
    """The network's output: velocity, noise or clean. Default: the best for the process."""
    condition_dropout: float = 0.0
    """The fraction of examples that train without their observation, or only without their instruction or goal
    if they have one. --guidance needs it."""
    loss: str | None = None
    """A registered loss, as NAME or NAME(OPTION=VALUE). Default: that of the process."""

    def __post_init__(self) -> None:
        require_choice("process", self.process, PROCESSES)
        require_range("condition_dropout", self.condition_dropout, 0, 0.9)
        self.get_prediction()
        default_loss = self.process_spec.loss
        loss = get_component_name(self.loss or default_loss)
        require(
            loss == default_loss or {loss, default_loss}.isdisjoint(_PROCESS_BOUND_LOSSES),
            f"The loss {loss!r} is not valid with {self.label}, whose loss is {default_loss!r}.",
        )

    @property
    def process_spec(self) -> ProcessSpec:
        return PROCESSES[self.process]

    @property
    def label(self) -> str:
        return f"the process {self.process!r}"

    @property
    def has_score(self) -> bool:
        """Whether estimates give the score of a Gaussian path, as gradient guidance and likelihoods assume."""
        return self.process_spec.source == "gaussian" and self.process_spec.loss != "shortcut"

    def get_prediction(self) -> str:
        return self.select_option("prediction", self.prediction, self.process_spec.predictions)

    def select_option(self, name: str, value: str | None, choices: tuple[str, ...]) -> str:
        """Return `value`, or the first of `choices` for None. Raises `InputError` for any other value."""
        require(
            value is None or get_component_name(value) in choices,
            f"The {name} {value!r} is not valid with {self.label}. Choose from: {', '.join(choices)}.",
        )
        return value or choices[0]


@dataclass(frozen=True)
class ModelConfig(DiffusionConfig):
    """The process of a trained model. The output of a distilled one leads directly to a sample."""

    distilled: str | None = None
    """One of `DISTILLATION_METHODS`, or None for a model that was trained on data."""

    @property
    def process_spec(self) -> ProcessSpec:
        spec = super().process_spec
        if self.distilled is None:
            return spec
        is_multistep = self.distilled == "consistency"
        samplers = ("consistency",) if is_multistep else ("euler",)
        return spec._replace(samplers=samplers, grids=spec.grids[:1], steps=1, has_fixed_steps=not is_multistep)

    @property
    def label(self) -> str:
        return f"a {self.distilled} student" if self.distilled else super().label

    @property
    def has_score(self) -> bool:
        return self.distilled is None and super().has_score


class SamplingPlan(NamedTuple):
    """A `SamplingConfig` with the defaults of the process filled in."""

    sampler: str
    steps: int
    grid: str
    is_stochastic: bool
    sampler_config: SamplerConfig
    noise_scale: float


@dataclass(frozen=True)
class SamplingConfig:
    """Sampling. These options can change without retraining; their defaults depend on the process."""

    sampler: str | None = None
    """euler, ddim, ddpm, dpm++, heun, langevin, or a registered one."""
    sampling_steps: int | None = None
    """The number of denoising steps."""
    grid: str | None = None
    """The spacing of the steps in time: uniform or karras."""
    eta: float = 0.0
    """The noise that each ddim step adds, from 0 (none) to 1 (as ddpm)."""
    noise_scale: float | None = None
    """Scales the sampling noise. Below 1, samples are more typical, and rare modes become rarer. Default: 0.5
    for behavior cloning with the process flow, and otherwise 1."""
    guidance: float = 1.0
    """The classifier-free guidance scale. 1 is none; more follows the observation more strictly."""

    def __post_init__(self) -> None:
        if self.sampling_steps is not None:
            require_range("sampling_steps", self.sampling_steps, 1, MAX_SAMPLING_STEPS)
        require_range("eta", self.eta, 0, 1)
        require_range("noise_scale", self.noise_scale or 0, 0, 2)
        require_range("guidance", self.guidance, 0, 20)


@cache
def resolve_sampling(sampling: SamplingConfig, diffusion: DiffusionConfig) -> SamplingPlan:
    """Fill in the defaults of `sampling`. Raises `InputError` for an option that is not valid with `diffusion`."""
    spec = diffusion.process_spec
    name = get_component_name(sampling.sampler or spec.samplers[0])
    sampler_class = get_component_class("sampler", name)
    is_third_party = name not in _BUILT_IN_SAMPLERS and diffusion.has_score
    sampler = diffusion.select_option("sampler", sampling.sampler, (name,) if is_third_party else spec.samplers)
    grid = diffusion.select_option("grid", sampling.grid, spec.grids)
    steps = sampling.sampling_steps or getattr(sampler_class, "default_step_count", spec.steps)
    require(steps == spec.steps or not spec.has_fixed_steps, f"With {diffusion.label}, sampling_steps must be 1.")
    require(sampling.eta == 0 or sampler == "ddim", f"eta applies to the sampler 'ddim', not to {sampler!r}.")
    require(
        sampling.guidance == 1 or diffusion.condition_dropout > 0,
        "guidance needs a model that was trained with --condition-dropout, such as 0.1.",
    )
    config = create_component("sampler", sampler, **({"eta": sampling.eta} if sampling.eta else {}))
    is_stochastic = hasattr(config, "adds_noise") and config.adds_noise(steps)
    noise_scale = 1.0 if sampling.noise_scale is None else sampling.noise_scale
    return SamplingPlan(sampler, steps, grid, is_stochastic, config, noise_scale)
