"""Steers any policy as it samples, and scores given actions. Both run in eager torch."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from deftly.errors import require
from deftly.files import StrPath
from deftly.inference.loading import build_eager_policy
from deftly.inference.source import PolicySource, build_instructions, open_policy
from deftly.option_types import LoadOptions
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import Guide
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.guided import GuidedPolicy, ResampledPolicy
from deftly.policies.guides import CostGuide, FixedActionGuide
from deftly.specs import Array
from deftly_runtime.guarded_policy import guard_act, pop_limits
from deftly_runtime.policy import Policy
from deftly_runtime.validation import validate_array, validate_history


def get_action_range(source: PolicySource, model: PolicyModel) -> Array:
    """Return the lowest and highest demonstrated action, ``(2, A)``, in the data's units."""
    leaves = [module for module in model.modules() if isinstance(module, DiffusionPolicy)]
    if len(leaves) == len(source.policy.list_leaves()) and not any(
        leaf.config.has_custom_transforms for leaf in leaves
    ):
        bounds = np.array(
            [bound for leaf in leaves for bound in (leaf.action_transform.low, leaf.action_transform.high)]
        )
        return np.array([bounds.min(0), bounds.max(0)], np.float64)
    statistics = source.load_statistics()
    require(statistics, f"{source.path} does not record the range of its actions.")
    assert statistics is not None
    return np.array([statistics.low, statistics.high])


def _build_fixed_chunk(
    source: PolicySource, model: PolicyModel, fixed_actions: Mapping[int, ArrayLike]
) -> tuple[Tensor, Tensor]:
    """Return a chunk ``(1, horizon, A)`` that has `fixed_actions`, and their mask ``(1, horizon)``."""
    require(
        source.policy.has_action_denoiser,
        "fixed_actions needs a denoiser of actions, to inpaint the rest of the chunk with. This policy denoises only "
        "states, or is an exported graph, which maps noise directly to actions. Use cost instead.",
    )
    horizon = model.spec.horizon
    low, high = get_action_range(source, model).astype(np.float32)
    actions = {step: np.asarray(action, np.float32) for step, action in fixed_actions.items()}
    for step, action in actions.items():
        require(0 <= step < horizon, f"Step {step} of fixed_actions is outside the horizon of {horizon}.")
        require(
            action.shape == low.shape and ((low <= action) & (action <= high)).all(),
            f"The fixed action at step {step} must lie in the demonstrated range, {low} to {high}.",
        )
    # Free steps copy the nearest fixed one, so that angles unwrap along the chunk. The mask then ignores them.
    chunk = np.stack([actions[min(actions, key=lambda fixed: abs(fixed - step))] for step in range(horizon)])
    return torch.from_numpy(chunk)[None], torch.tensor([[float(step in actions) for step in range(horizon)]])


def steer(
    run: StrPath,
    *,
    cost: Callable[[Tensor], Tensor] | None = None,
    fixed_actions: Mapping[int, ArrayLike] | None = None,
    seed: int | None = None,
    guard: bool = True,
    realtime: bool = False,
    **options: Unpack[LoadOptions],
) -> Policy:
    """Load a policy whose every chunk is steered.

    Args:
        run: Any policy that `load` takes.
        cost: Differentiably maps chunks ``(B, horizon, A)``, in the data's units, to ``(B,)``. Samples are drawn
            towards ``density · exp(-cost)``, by its gradient or, without a score, by resampling. Nothing is guaranteed.
        fixed_actions: Steps of the chunk, with the action ``(A,)`` that each must have. The rest is inpainted.
        seed: As for `load`.
        guard: As for `load`.
        realtime: As for `load`.
        options: As for `load`.

    Returns:
        The steered policy.

    Raises:
        InputError: If a fixed action is outside the horizon or the demonstrated range, or cannot be inpainted.
    """
    limits = pop_limits(cast("dict[str, Any]", options))
    source = open_policy(run, options=options)
    model = source.load_model()
    fixed = _build_fixed_chunk(source, model, fixed_actions) if fixed_actions else None
    cost_guides = [CostGuide(cost)] if cost is not None and source.policy.has_score else []
    if cost is not None and not cost_guides:
        model = ResampledPolicy(model, cost)

    def build_guides(observation: Observation) -> list[Guide]:
        if fixed is None:
            return [*cost_guides]
        batch_size = len(next(iter(observation.values())))
        return [*cost_guides, FixedActionGuide(*fixed).repeat_batch(batch_size)]

    return guard_act(build_eager_policy(source, GuidedPolicy(model, build_guides), seed), guard, limits, realtime)


def log_likelihood(run: StrPath, history: Mapping[str, ArrayLike], actions: ArrayLike, *, steps: int = 64) -> Array:
    """Compute the log-density that a policy gives to action chunks, by its probability-flow ODE.

    Args:
        run: A policy whose actions are an invertible function of its noise.
        history: ``{key: (B, n_obs, ...)}``.
        actions: ``(B, horizon, A)``, in the data's units.
        steps: The number of ODE steps.

    Returns:
        ``(B,)``, in nats.

    Raises:
        InputError: If the policy has no tractable density. The message says why.
    """
    source = open_policy(run)
    model = source.load_model()
    spec = model.spec
    inputs = validate_history(spec, build_instructions(source.policy).resolve(spec, history, batched=True))
    observation = {name: torch.tensor(frames) for name, frames in inputs.items()}
    chunks = validate_array({"actions": actions}, "actions", spec.chunk_shape(len(next(iter(inputs.values())))))
    return model.compute_log_likelihood(observation, torch.tensor(chunks), steps).numpy()
