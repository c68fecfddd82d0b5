"""Handles the requests of one websocket connection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deftly.errors import InputError, require
from deftly.specs import Array, PolicySpec
from deftly_runtime.guard import Guard
from deftly_runtime.guarded_policy import PREVIOUS_ACTION
from deftly_runtime.policy import NOISE, PREFIX, PREFIX_MASK, Policy
from deftly_runtime.protocol import EMBED_INSTRUCTION_KEY, FULL_HORIZON_KEY, PROJECT_PLAN_KEY
from deftly_runtime.validation import get_observation, validate_array

PROMPT_KEY = "prompt"
"""openpi's key for the instruction."""
TRACKING_ERROR_FACTOR = 2.0
"""A command counts as not executed if the tracking error exceeds the training data's maximum by this factor."""


class Session:
    """Its only state is the last action returned for execution, against which the next reply is clipped."""

    def __init__(self, policy: Policy, guard: Guard | None) -> None:
        self.policy = policy
        self.spec = policy.spec
        self.guard = guard
        self._last_action: Array | None = None

    def handle_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        if EMBED_INSTRUCTION_KEY in request:
            require(isinstance(request[EMBED_INSTRUCTION_KEY], str), "An instruction must be text.")
            return {"vector": self.policy.instructions(request[EMBED_INSTRUCTION_KEY])}
        if PROJECT_PLAN_KEY in request:
            return {"actions": self._project_plan(request)}
        inputs = self.policy.validate_history(
            {key: _parse_history(self.spec, request, key) for key in self.spec.observations}
        )
        history = {key: frames[0] for key, frames in inputs.items()}
        options = {key: _parse_array(key, request[key]) for key in (NOISE, PREFIX, PREFIX_MASK) if key in request}
        batched_options = {
            key: np.expand_dims(value, -3 if key == NOISE and value.ndim > 2 else 0) for key, value in options.items()
        }
        is_full_horizon = request.get(FULL_HORIZON_KEY) is True or PREFIX in request
        if self.guard is not None:
            self.guard.check(inputs)
        (chunk,) = self.policy.predict_validated(inputs, **batched_options)
        if self.guard is None:
            require(PREVIOUS_ACTION not in request, f"{PREVIOUS_ACTION!r} would be ignored without the guard.")
        else:
            previous = self._find_previous_action(self.guard, request, history, is_full_horizon)
            chunk = self.guard.constrain_chunk(chunk, history, previous)
        self._last_action = None if is_full_horizon else chunk[self.spec.n_executed - 1]
        return {"actions": chunk if is_full_horizon else chunk[: self.spec.n_executed]}

    def _find_previous_action(
        self, guard: Guard, request: Mapping[str, Any], history: Mapping[str, Array], is_full_horizon: bool
    ) -> Array | None:
        """Return the action ``(A,)`` to clip the reply's first against, or None if the client splices chunks."""
        if PREVIOUS_ACTION in request:
            return guard.validate_action(PREVIOUS_ACTION, _parse_array(PREVIOUS_ACTION, request[PREVIOUS_ACTION]))
        if request.get(FULL_HORIZON_KEY) is not True:  # deftly's client has its own guard, which requires a pose
            guard.require_measured(f"Send the last command, or the robot's position, as {PREVIOUS_ACTION!r}.")
        if is_full_horizon:
            return None
        pose = guard.pose({key: frames[-1] for key, frames in history.items()})
        if self._last_action is None:
            return pose
        tolerance = TRACKING_ERROR_FACTOR * np.maximum(guard.dataset_statistics.max_tracking_error, guard.step)
        is_stale = guard.is_position & (guard.compute_distance(self._last_action, pose) > tolerance)
        for _, dims in guard.rotation_dims:
            is_stale[dims] = is_stale[dims].any()
        # After a reset or an abandoned reply, motion starts from rest. A gripper that still tracks keeps its command.
        return np.where(is_stale | (is_stale.any() & ~guard.is_position), pose, self._last_action)

    def _project_plan(self, request: Mapping[str, Any]) -> Array:
        spec = self.spec
        projection = self.policy.projection
        require(projection, "This policy has no constraints to project onto.")
        assert projection is not None
        shapes = {key: (spec.n_obs, *shape) for key, shape in spec.observations.items() if key not in spec.modalities}
        history = {key: validate_array(request, key, shape) for key, shape in shapes.items()}
        plan = validate_array(request, PROJECT_PLAN_KEY, (None, len(spec.actions)))[: spec.horizon]
        bounds, previous, max_steps = (
            _parse_array(key, get_observation(request, key)) for key in ("bounds", "previous", "steps")
        )
        expected = [(2, len(spec.actions)), (len(spec.actions),), spec.chunk_shape(1)[1:]]
        require(
            [bounds.shape, previous.shape, max_steps.shape] == expected,
            f"'bounds', 'previous' and 'steps' must have the shapes {expected}.",
        )
        return projection(history, plan, bounds, previous, max_steps)


def _parse_array(key: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    try:  # as floats, since one long string in a list would make every entry that long
        return np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{key!r} is not an array of numbers.") from None


def _parse_history(spec: PolicySpec, request: Mapping[str, Any], key: str) -> Array | str:
    """Return the observation `key` as ``(1, n_obs, ...)``, or as the text of an instruction."""
    modality = spec.modalities.get(key)
    shape = spec.observations[key]
    is_text = modality is not None and modality.kind == "text"
    raw = get_observation(request, PROMPT_KEY if is_text and key not in request and PROMPT_KEY in request else key)
    if is_text and isinstance(raw, str):
        return raw
    value = _parse_array(key, raw)
    require(value.dtype.kind != "U", f"{key!r} must be {'one string' if is_text else 'numbers'}.")
    if value.shape != shape and not (value.ndim == 0 and shape == (1,)):
        return value[None]
    require(
        spec.n_obs == 1 or (modality is not None and modality.frames == 1),
        f"{key!r} is a single frame, but the policy needs the last {spec.n_obs}, one control step apart and oldest "
        f"first: {(spec.n_obs, *shape)}. The server keeps no history. Stack them, or train with --n-obs 1.",
    )
    return np.broadcast_to(value, (1, spec.n_obs, *shape))
