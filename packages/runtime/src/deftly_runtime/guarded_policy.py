"""Policies that apply a `Guard` to their inputs and outputs."""

from collections import deque
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.errors import InputError, require, require_choice
from deftly_runtime.guard import LIMIT_OPTIONS, Guard
from deftly_runtime.history import ObservationHistory
from deftly_runtime.policy import Policy
from deftly_runtime.rate_limiter import RateLimiter
from deftly_runtime.specs import Array
from deftly_runtime.validation import validate_array

PREVIOUS_ACTION = "previous_action"
"""An optional key beside the observations of `predict` or of a request: the last command sent to the robot."""


class ActGuardedPolicy(Policy):
    """`act` is guarded, and `predict` returns the model's own output. Unknown kinds are accepted, for simulators.

    Args:
        limits: Options of `Guard`.
        realtime: For a robot: `act` enforces the control rate, and rejects observations far outside the training data.
    """

    def __init__(self, policy: Policy, limits: Mapping[str, Any], realtime: bool) -> None:
        self.__dict__.update(vars(policy))
        self.__dict__.pop("guard", None)
        self.guard_options = policy.guard_options | dict(limits)
        self._history = ObservationHistory(self.spec.n_obs)
        self._queue = deque()
        self._checks_observations = realtime
        self._rate_limiter = RateLimiter(self.guard_options.get("rate", self.spec.rate) if realtime else None)
        self.reset()

    @cached_property
    def guard(self) -> Guard:
        """Built on first use, so that a policy that cannot be guarded still loads and predicts."""
        try:
            return Guard(self, require_kinds=False)
        except InputError as error:
            raise InputError(f"{error} In a simulator, guard=False acts without limits.") from None

    def reset(self, seed: int | None = None, *, pose: ArrayLike | None = None) -> None:
        """Start an episode. `pose` is the robot's position as an action ``(A,)``, needed only if it is not observed."""
        super().reset(seed)
        self._rate_limiter.reset()
        self._initial_pose = pose
        self._step_index = 0
        self._last_action: Array | None = None

    def act(self, observation: Mapping[str, ArrayLike]) -> Array:
        frame = self.validate_observation(observation)
        guard = self.guard
        if self._checks_observations:
            guard.check(frame)
        previous = (
            guard.get_initial_action(frame, self._initial_pose) if self._last_action is None else self._last_action
        )
        self._rate_limiter.wait_for_step()
        action = self._act_on_frame(frame)
        if self.projection is not None:
            plan = np.array([action, *self._queue])
            action, *remaining = guard.project_plan(plan, previous, self._step_index, self._history.stack())
            self._queue = deque(remaining)
        self._last_action = guard.limit(action, previous, self._step_index)
        self._step_index += 1
        return self._last_action.copy()

    def hold(self) -> Array:
        """Return the action that keeps the robot still, for when there is no observation. The queue is cleared."""
        require(self._last_action is not None, "Cannot hold before the first action of an episode.")
        assert self._last_action is not None
        self._last_action = self.guard.hold(self._last_action)
        super().reset()
        return self._last_action.copy()


class GuardedPolicy(ActGuardedPolicy):
    """`act` and `predict` are both guarded."""

    def __init__(self, policy: Policy, guard: Guard, realtime: bool = True) -> None:
        super().__init__(policy, guard.options, realtime)
        self.guard = guard
        self._checks_observations = True

    def predict_horizon(self, history: Mapping[str, ArrayLike], *args: Any, **kwargs: Any) -> Array:
        """`history` may contain `PREVIOUS_ACTION` ``(B, A)``, against which each chunk's first action is clipped."""
        inputs = self.validate_history(history)
        self.guard.check(inputs)
        batch_size = len(next(iter(inputs.values())))
        previous: Any = [None] * batch_size
        if PREVIOUS_ACTION in history:
            previous = validate_array(history, PREVIOUS_ACTION, (batch_size, len(self.spec.actions)))
        else:
            self.guard.require_measured(f"Pass the last command, or the robot's position, as {PREVIOUS_ACTION!r}.")
        chunks = self.predict_validated(inputs, *args, **kwargs)
        histories = [{key: frames[row] for key, frames in inputs.items()} for row in range(batch_size)]
        return np.stack(list(map(self.guard.constrain_chunk, chunks, histories, previous)))


def guard_policy(
    policy: Policy, guard: bool, limits: Mapping[str, Any], realtime: bool, require_kinds: bool = True
) -> Policy:
    """Return `policy` with `act` and `predict` guarded, for a robot's computer, unless `guard` is False."""
    validate_limits(guard, limits)
    return GuardedPolicy(policy, Guard(policy, require_kinds=require_kinds, **limits), realtime) if guard else policy


def guard_act(policy: Policy, guard: bool, limits: Mapping[str, Any], realtime: bool) -> Policy:
    """Return `policy` with `act` guarded, unless `guard` is False. Any `limits` are validated immediately."""
    validate_limits(guard, limits)
    if not guard:
        return policy
    guarded_policy = ActGuardedPolicy(policy, limits, realtime)
    if limits:
        guarded_policy.guard = Guard(policy, require_kinds=False, **limits)
    return guarded_policy


def pop_limits(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `Guard` from `options`, and return those that are set."""
    return {name: value for name in LIMIT_OPTIONS if (value := options.pop(name, None)) is not None}


def validate_limits(guard: bool, limits: Mapping[str, Any]) -> None:
    for name in limits:
        require_choice("option", name, LIMIT_OPTIONS)
    require(guard or not limits, f"{', '.join(limits)} would be ignored without the guard.")
