"""A LeRobot checkpoint as a `PolicyModel`: its networks and its schedule, in deftly's sampling loop."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from deftly.diffusion.guides import clip_estimate
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.samplers import DDIM
from deftly.diffusion.schedules import VariancePreserving
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Estimate, NoiseLevel
from deftly.errors import InputError
from deftly.geometry.spaces import Euclidean
from deftly.hub import WEIGHTS_FILENAME
from deftly.models.initialization import seed_initialization
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import ActionCodec, DenoisingProblem, Guide
from deftly.policies.external_configs import LeRobotPolicyConfig
from deftly.policies.lerobot.checkpoint import ACTION, Checkpoint, LeRobotConfig
from deftly.policies.lerobot.networks import CameraEncoder, StateDictView, UNet, build_film_conditioning
from deftly.randomness import sample_integers, sample_normal
from deftly.training.interfaces import Batch
from deftly.transforms.normalization import Normalizer


def _build_process(config: LeRobotConfig) -> VariancePreserving:
    if config.beta_schedule == "squaredcos_cap_v2":
        return VariancePreserving.cosine(config.num_train_timesteps)
    power = 2 if config.beta_schedule == "scaled_linear" else 1
    endpoints = (config.beta_start ** (1 / power), config.beta_end ** (1 / power))
    return VariancePreserving(torch.linspace(*endpoints, config.num_train_timesteps, dtype=torch.float64) ** power)


class _FeatureNormalizer(Normalizer):
    """LeRobot divides a constant's drift by 1e-8. Here a constant always has the value that it had in training."""

    def __init__(self, checkpoint: Checkpoint, key: str) -> None:
        center, scale = map(torch.from_numpy, checkpoint.get_normalization(key))
        super().__init__(len(center))
        self.mean = center
        self.scale = scale
        self.gain = torch.where(scale > 0, 1 / scale, 0)
        self.maps_range = checkpoint.get_mode(key) != "MEAN_STD"

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values) - (self.gain == 0).float() * self.maps_range  # a constant range mapped to -1


class LeRobotPolicy(PolicyModel):
    """The U-Net's conditioning on each sampling step is precomputed, so it is defined at those steps only."""

    no_density_reason = "it clips every estimate, which is not invertible, and also generates past actions"
    step_conditioning: Tensor

    def __init__(self, config: LeRobotPolicyConfig) -> None:
        super().__init__(config)
        checkpoint = Checkpoint(config.path, **config.get_options())
        settings = self.settings = checkpoint.config
        self.input_names = checkpoint.input_names
        process = _build_process(settings)
        is_ancestral = settings.noise_scheduler_type == "DDPM"
        steps = torch.arange(settings.steps).flip(0) * (settings.num_train_timesteps // settings.steps)
        levels = process.get_levels(torch.cat([steps + 1, torch.zeros(1)]).double() / settings.num_train_timesteps)
        self.solver = Solver(Euclidean(len(self.spec.actions)), DDIM(float(is_ancestral)), levels, is_ancestral)
        self.parameterization = Parameterization(process, "noise" if settings.prediction_type == "epsilon" else "clean")
        self.normalizers = nn.ModuleList(_FeatureNormalizer(checkpoint, key) for key in settings.keys)
        self.action_normalizer = _FeatureNormalizer(checkpoint, ACTION)
        tensors = safetensors.torch.load_file(checkpoint.path / WEIGHTS_FILENAME)
        weights = StateDictView(
            {name.replace("_orig_mod.", ""): tensors.pop(name) for name in list(tensors)}, "diffusion."
        )
        try:
            with seed_initialization(0), torch.no_grad():
                self.unet = UNet(weights / "unet", settings)
                step_conditioning, self.film = build_film_conditioning(self.unet, weights / "unet", settings, steps)
                self.register_buffer("step_conditioning", step_conditioning, persistent=False)
                encoder = weights / "rgb_encoder"
                self.cameras = nn.ModuleList(
                    CameraEncoder(part, settings) for part in encoder.list_children() or [encoder] * bool(encoder)
                )
                example = {
                    name: torch.ones(1, self.spec.n_obs, *shape) for name, shape in self.spec.observations.items()
                }
                self._feature_dim = self.eval().compute_features(example).shape[1]
                self.condition_on(example).denoiser(torch.ones(self.spec.noise_shape(1)[-3:]), *levels[:2])
        except (KeyError, RuntimeError, IndexError) as error:
            raise InputError(f"The weights in {checkpoint.path} do not fit its config.json: {error!r:.200}") from None

    @property
    def feature_dim(self) -> int:
        return self._feature_dim

    def get_backbone(self) -> nn.Module:
        return self.unet

    def list_tunable_modules(self) -> list[nn.Module]:
        return [self.unet, self.film]

    def compute_features(self, observation: Observation) -> Tensor:
        settings = self.settings
        features = []
        for key, normalizer in zip(settings.keys, self.normalizers, strict=True):
            history = observation[self.input_names[key]][:, -settings.n_obs_steps :]
            if key in settings.cameras:
                camera = self.cameras[settings.cameras.index(key) % len(self.cameras)]
                images = normalizer(history.flatten(0, 1).float() / 255).permute(0, 3, 1, 2)
                features.append(camera(images).unflatten(0, (-1, settings.n_obs_steps)))
            else:
                features.append(normalizer(history))
        return torch.cat(features, -1).flatten(1)

    def _encode_actions(self, actions: Tensor) -> Tensor:
        """The steps before the chunk repeat its first action."""
        return self.action_normalizer(torch.cat([*[actions[:, :1]] * self.spec.past_action_count, actions], 1))

    def condition_on(self, observation: Observation) -> DenoisingProblem:
        conditioning = self.film(self.compute_features(observation))
        past_count = self.spec.past_action_count

        def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
            output = self.unet(x, conditioning + self.step_conditioning[self.solver.levels.index(current_level)])
            return self.parameterization.compute_estimate(x, output, current_level)

        def decode(sample: Tensor) -> Tensor:
            return self.action_normalizer.denormalize(sample)[:, past_count:]

        clipped = clip_estimate(denoise, self.settings.clip_sample_range, keep_noise=not self.solver.is_stochastic)
        codec = ActionCodec(self._encode_actions, decode, self.solver.space, past_action_count=past_count)
        return DenoisingProblem(clipped if self.settings.clip_sample else denoise, self.solver, codec)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        return self.condition_on(observation).sample_actions(noise, guides)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """LeRobot's own denoising loss, at the sampling steps, and without the steps before the chunk."""
        clean = self._encode_actions(batch[ACTION])
        noise = sample_normal(generator, *clean.shape).to(clean)
        step_indices = sample_integers(generator, len(self.step_conditioning), len(clean)).to(clean.device)
        level = NoiseLevel(*clean.new_tensor(self.solver.levels)[step_indices].T[..., None, None])
        conditioning = self.film(self.compute_features(batch)) + self.step_conditioning[step_indices]
        output = self.unet(level.alpha * clean + level.sigma * noise, conditioning)
        error = output - self.parameterization.compute_output(Estimate(clean, noise), level)
        return error[:, self.spec.past_action_count :].square().mean()
