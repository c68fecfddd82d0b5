"""`PolicyModel`: all that export, evaluation, distillation and noise steering need from a policy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from deftly.errors import InputError
from deftly.features.windows import DemonstrationWindows
from deftly.policies.config import PolicyConfig
from deftly.policies.denoising import Guide
from deftly.specs import PolicySpec
from deftly.training.interfaces import Batch

Observation = Mapping[str, Tensor]
"""Each observation's history, ``{name: (B, n_obs, ...)}``, oldest frame first. Other keys are ignored."""


class PolicyModel(nn.Module):
    """A policy as a torch module. Wrappers hold other policy models, and pass guides on to them."""

    no_density_reason: ClassVar[str] = "it is not an invertible function of its noise"

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        self.spec: PolicySpec = config.get_spec()

    def sample_actions(
        self, observation: Observation, noise: Tensor | None = None, guides: Sequence[Guide] = ()
    ) -> Tensor:
        """Sample an action chunk for each observation.

        Args:
            observation: ``{name: (B, n_obs, ...)}`` in the data's units. Images are uint8 ``(B, n_obs, H, W, 3)``,
                or preprocessed as a `WindowDataset` gives them. An instruction is its embedding.
            noise: Standard normal, of shape ``spec.noise_shape(B)``. By default it is drawn from torch's generator.
            guides: Changes to the denoising, applied in order.

        Returns:
            Actions ``(B, horizon, A)`` in the data's units. No guard is applied.
        """
        if noise is None:
            reference = observation[next(iter(self.spec.observations))]
            noise = torch.randn(self.spec.noise_shape(len(reference)), device=reference.device)
        return self.generate_actions(observation, noise, guides)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        """Implement `sample_actions`."""
        raise NotImplementedError

    def compute_loss(self, batch: Batch, generator: torch.Generator | None = None) -> Tensor:
        """Return the scalar imitation loss of a batch of a `WindowDataset`.

        Steps past an episode's end are trained too, on its last action, which teaches the policy to stop.

        Args:
            generator: A CPU generator for the noise and the augmentation. Default: torch's.
        """
        return self.compute_imitation_loss(batch, torch.default_generator if generator is None else generator)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Implement `compute_loss`. By default, it is the mean loss of the wrapped policies."""
        return torch.stack([policy.compute_loss(batch, generator) for policy in self.iterate_wrapped()]).mean()

    def compute_log_likelihood(self, observation: Observation, actions: Tensor, step_count: int) -> Tensor:
        """Return the log-density ``(B,)`` of `actions` ``(B, horizon, A)``, in nats."""
        raise InputError(f"log_likelihood is not defined for this policy: {self.no_density_reason}.")

    def fit_statistics(self, dataset: DemonstrationWindows) -> None:
        """Fit every transform and normalizer to `dataset`."""
        for policy in self.iterate_wrapped():
            policy.fit_statistics(dataset)

    def load_preprocessors(self) -> None:
        """Prepare for raw frames, which loads any frozen pretrained model. Cached frames do not need it."""
        for policy in self.iterate_wrapped():
            policy.load_preprocessors()

    @property
    def feature_dim(self) -> int:
        return sum(policy.feature_dim for policy in self.iterate_wrapped())

    def compute_features(self, observation: Observation) -> Tensor:
        """Return a normalized summary ``(B, feature_dim)`` of `observation`, for critics and steering actors."""
        return torch.cat([policy.compute_features(observation) for policy in self.iterate_wrapped()], 1)

    def list_tunable_modules(self) -> list[nn.Module]:
        """Return the networks that new demonstrations may change. Encoders stay, since critics read their output."""
        return [module for policy in self.iterate_wrapped() for module in policy.list_tunable_modules()]

    def get_backbone(self) -> nn.Module | None:
        """Return the network that each denoising step calls. Of several, the first."""
        return next(self.iterate_wrapped()).get_backbone()

    def optimize_for_inference(self) -> None:
        """Change the modules, for good, in ways that keep the actions but not the stored weights."""
        for policy in self.iterate_wrapped():
            policy.optimize_for_inference()

    def iterate_wrapped(self) -> Iterator["PolicyModel"]:
        """Yield the policies that this one directly wraps."""
        for child in self.children():
            modules = child if isinstance(child, nn.ModuleList) else [child]
            yield from (module for module in modules if isinstance(module, PolicyModel))
