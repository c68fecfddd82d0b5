"""Continual learning by adapters, as in TAIL (Liu et al. 2024). Nothing learned before changes, so none is forgotten.

Each new task gets a member of its own: normalizers, encoders, and a low-rank change to the first member's backbone.
The instruction selects the member to act with.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deftly.models.lora import LoRABackbone
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import Guide
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.ensemble_configs import TaskRouterConfig
from deftly.training.interfaces import Batch


class TaskRouterPolicy(PolicyModel):
    instruction_embeddings: Tensor
    instruction_owners: Tensor

    def __init__(self, config: TaskRouterConfig) -> None:
        super().__init__(config)
        members = [member.build_module() for member in config.members]
        self.members = nn.ModuleList(members)
        for member, rank in zip(members, config.lora_ranks, strict=True):
            if rank:
                assert isinstance(member, DiffusionPolicy)
                assert isinstance(members[0], DiffusionPolicy)
                member.diffusion.backbone = LoRABackbone(members[0].diffusion.backbone, rank)
        self.text_name = config.text_sensor.name
        owners = torch.tensor([index for index, texts in enumerate(config.instructions) for _ in texts])
        self.register_buffer("instruction_owners", nn.functional.one_hot(owners).float(), persistent=False)
        self.register_buffer("instruction_embeddings", torch.zeros(len(owners), *config.text_sensor.shape))

    def _select_member(self, outputs: list[Tensor], observation: Observation) -> Tensor:
        """Return for each example the output ``(B, ...)`` of the member that its instruction selects."""
        similarities = (
            observation[self.text_name][:, -1] @ nn.functional.normalize(self.instruction_embeddings, dim=1).T
        )
        is_selected = self.instruction_owners[similarities.argmax(1)]
        return (torch.stack(outputs, -1) * is_selected[(slice(None), *[None] * (outputs[0].ndim - 1))]).sum(-1)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        chunks = [member.sample_actions(observation, noise, guides) for member in self.iterate_wrapped()]
        return self._select_member(chunks, observation)

    def compute_log_likelihood(self, observation: Observation, actions: Tensor, step_count: int) -> Tensor:
        values = [member.compute_log_likelihood(observation, actions, step_count) for member in self.iterate_wrapped()]
        return self._select_member(values, observation)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Only the latest member is trained."""
        return [*self.iterate_wrapped()][-1].compute_loss(batch, generator)

    def optimize_for_inference(self) -> None:
        super().optimize_for_inference()
        for member in self.members:
            if isinstance(member, DiffusionPolicy) and isinstance(member.diffusion.backbone, LoRABackbone):
                member.diffusion.backbone = member.diffusion.backbone.merge_weights()
