"""The initial models of `finetune --data`."""

import numpy as np
import torch
from torch import Tensor

from deftly.features.windows import DemonstrationWindows
from deftly.inference.source import PolicySource, build_instructions
from deftly.policies.base import PolicyModel
from deftly.policies.config import PolicyConfig
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.ensemble_configs import TaskRouterConfig
from deftly.policies.task_router import TaskRouterPolicy
from deftly.transforms.normalization import Normalizer


def prepare_adapter(source: PolicySource, config: PolicyConfig, dataset: DemonstrationWindows) -> PolicyModel:
    """Return the members of `source`, frozen, and a new one that begins as the first."""
    assert isinstance(config, TaskRouterConfig)
    old_model = source.load_model(raw_inputs=False)
    model = config.build_module()
    members = list(model.iterate_wrapped())
    old_members = list(old_model.iterate_wrapped()) if isinstance(old_model, TaskRouterPolicy) else [old_model]
    for member, old_member in zip(members, old_members, strict=False):
        member.load_state_dict(old_member.state_dict())
        member.requires_grad_(False)
    if any(sensor.input_kind == "raw" for sensor in dataset.features.sensors):
        model.load_preprocessors()
    if config.lora_ranks[-1]:  # with normalizers of its own
        members[-1].fit_statistics(dataset)
        members[-1].load_state_dict(dict(members[0].named_parameters()), strict=False)
    else:
        members[-1].load_state_dict(members[0].state_dict())
        _unfreeze_policy(members[-1], dataset)
    texts = [text for member_texts in config.instructions for text in member_texts]
    model.get_buffer("instruction_embeddings").copy_(
        torch.from_numpy(np.stack(list(map(build_instructions(config), texts))))
    )
    return model


def prepare_full_tuning(source: PolicySource, dataset: DemonstrationWindows) -> PolicyModel:
    model = source.load_model(raw_inputs=False)
    _unfreeze_policy(model, dataset)
    return model


@torch.no_grad()
def _unfreeze_policy(model: PolicyModel, dataset: DemonstrationWindows) -> None:
    """Make `model` trainable, and extend its normalization to what varies in `dataset` or lies outside the old data."""
    is_plain = type(model) is DiffusionPolicy
    model.requires_grad_(is_plain)
    for module in model.list_tunable_modules():
        module.requires_grad_(True)
    for policy in model.modules():
        if not isinstance(policy, DiffusionPolicy):
            continue
        fresh = policy.config.build_module()
        fresh.transforms = policy.transforms
        fresh.fit_normalizers(dataset)
        actions = policy.action_transform
        actions.low.copy_(actions.low.minimum(fresh.action_transform.low))
        actions.high.copy_(actions.high.maximum(fresh.action_transform.high))
        if is_plain:  # in a wrapper, a critic or a high level depends on the normalized features too
            is_rescaled = _rescale_constant_features(
                policy.state_transform.normalizer, fresh.state_transform.normalizer
            )
            is_rescaled = torch.nn.functional.pad(is_rescaled, (0, len(policy.features.velocities))).repeat(
                policy.spec.n_obs
            )
            policy.context_encoder.get_parameter("0.weight")[:, : len(is_rescaled)] *= ~is_rescaled  # never trained
            if dataset.vectors:
                policy.expand_normalization(
                    {name: torch.from_numpy(values)[:, None] for name, values in dataset.vectors.items()}
                )
            _rescale_constant_features(actions.normalizer, fresh.action_transform.normalizer)


def _rescale_constant_features(old: Normalizer, new: Normalizer) -> Tensor:
    """Give a scale to each element that was constant and varies in the new data. Return the mask of those."""
    scale = torch.hypot(new.scale, new.mean - old.mean)
    is_rescaled = (old.gain == 0) & (scale > 1e-5 * old.mean.abs() + 1e-12)
    old.scale[is_rescaled] = scale[is_rescaled]
    old.gain[is_rescaled] = 1 / scale[is_rescaled]
    return is_rescaled
