"""Writes a run that samples from several policies at once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from deftly.algorithms.run_writer import RunWriter, save_untrained_weights
from deftly.errors import require
from deftly.features.compatibility import validate_same_actions
from deftly.features.statistics import merge_statistics
from deftly.files import require_outside
from deftly.inference.provenance import fingerprint_action_kinds
from deftly.inference.source import PolicySource
from deftly.policies.config import ResolvedPolicyConfig
from deftly.policies.ensemble_configs import ConsensusConfig, EnsembleConfig, MultiPolicyConfig
from deftly_runtime.dataset_statistics import DatasetStatistics

MAX_MEMBERS = 16


def compose_policies(sources: Sequence[PolicySource], weights: Sequence[float], writer: RunWriter) -> None:
    """The sources are only read, and the new run does not need them afterwards."""
    require(2 <= len(sources) <= MAX_MEMBERS, f"Compose 2 to {MAX_MEMBERS} runs, not {len(sources)}.")
    weights = list(weights) or [1.0] * len(sources)
    require(
        len(weights) == len(sources) and all(0 < weight < math.inf for weight in weights),
        f"Give one positive weight for each of the {len(sources)} runs, not {weights}.",
    )
    require_outside(writer.run.path, [source.path for source in sources], "a run that it is composed of")
    _validate_members(sources)
    fractions = tuple(weight / sum(weights) for weight in weights)
    members: list[Any] = [source.policy for source in sources]
    names = ", ".join(map("{} ({:.2f})".format, (source.path.resolve().name for source in sources), fractions))
    policy: MultiPolicyConfig
    if EnsembleConfig.can_compose(members):  # all take the first's steps, each with its own guidance
        shared = {name: value for name, value in members[0].get_options().items() if name != "guidance"}
        policy = EnsembleConfig(tuple(member.with_options(shared) for member in members), fractions)
        note = f"Composed of {names}."
    else:
        policy = ConsensusConfig(tuple(members), fractions)
        note = f"Composed of {names}, by consensus of their samples, since they have no common score to average."
    observations = policy.get_features().observations
    comparable = [source.config for source in sources if source.policy.get_features().observations == observations]
    if not all(source.config.episode_hashes for source in sources):  # then no episode is known to be held out
        comparable = []
    model = ResolvedPolicyConfig(
        policy,
        (note,),
        tuple(digest for config in comparable for digest in config.initial_state_hashes),
        tuple(digest for config in comparable for digest in config.episode_hashes),
    )

    def compute_statistics(model: ResolvedPolicyConfig) -> DatasetStatistics | None:
        statistics = [known for source in sources if (known := source.load_statistics())]
        return reduce(merge_statistics, statistics) if statistics else None

    config = {
        "command": "compose",
        "options": {"weights": fractions},
        "runs": [source.compute_digest() for source in sources],
    }
    config |= fingerprint_action_kinds(policy)
    if not policy.get_features().kinds_declared:  # only a member's own run can tell which of its kinds were declared
        model = replace(model, policy=policy.with_actions(sources[0].get_declared_actions()))
    writer.complete_run(config, model, lambda model: _copy_weights(sources, model, writer), compute_statistics)


def _validate_members(sources: Sequence[PolicySource]) -> None:
    for index, source in enumerate(sources):
        spec = source.policy.get_spec()
        for other in sources[:index]:
            validate_same_actions(other.policy.get_features(), spec.actions, spec.rate, (other.path, source.path))
            horizon = other.policy.get_spec().horizon
            require(
                horizon == spec.horizon,
                f"The horizon differs: {other.path} has {horizon}, and {source.path} has {spec.horizon}. "
                "Densities over chunks of different lengths have no product.",
            )


def _copy_weights(sources: Sequence[PolicySource], config: ResolvedPolicyConfig, writer: RunWriter) -> None:
    import torch

    from deftly.models.initialization import seed_initialization

    with seed_initialization(0):
        model = config.policy.build_module()
    members: list[Any] = list(model.iterate_wrapped())
    for member, source in zip(members, sources, strict=True):
        member.load_state_dict(source.load_model(raw_inputs=False).state_dict())
    if isinstance(config.policy, EnsembleConfig) and not any(member.config.has_custom_transforms for member in members):
        transforms = [member.action_transform for member in members]
        bounds = torch.stack([bound for transform in transforms for bound in (transform.low, transform.high)])
        for transform in transforms:  # or each would clamp their mean to the range of its own task
            transform.low, transform.high = bounds.aminmax(dim=0)
    save_untrained_weights(writer.run, model)
