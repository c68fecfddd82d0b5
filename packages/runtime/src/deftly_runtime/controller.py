"""Real-time control: the next chunk is computed while the current one is executed."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, TimeoutError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.errors import DeftlyError, InputError, escape_control_characters, require
from deftly_runtime.guard import Guard
from deftly_runtime.guarded_policy import validate_limits
from deftly_runtime.history import ObservationHistory
from deftly_runtime.policy import Policy
from deftly_runtime.rate_limiter import RateLimiter
from deftly_runtime.simulated import SimulatedLatencyExecutor
from deftly_runtime.specs import Array

logger = logging.getLogger("deftly")

TIMEOUT_FRACTION = 0.25
"""The fraction of a control period for which a fast policy's chunk is awaited, so that it acts without delay."""
WATCHDOG_STEP_COUNT = 3
BLEND_STEP_COUNT = 4
"""The number of actions after the expected delay that are blended with the prefix, with decaying weights."""
_NO_OBSERVATION = "No observation was received."
Observation = Mapping[str, ArrayLike]


@dataclass
class _ChunkRequest:
    future: Future
    elapsed_steps: int = 0
    executed_steps: int = 0
    """The number of elapsed steps in which an action of the plan was executed."""


class Controller:
    """Runs a policy asynchronously. Call `step` once per control step, or let `run` run the loop.

    Args:
        policy: From `load` or `connect`.
        rate: In Hz, if the policy does not record it. Above the policy's own, limits per step shrink, so that
            speeds stay the same.
        realtime: `step` blocks if it is called faster than the rate. A `SimulatedLatencyExecutor` disables this.
        blend: Inpaint each chunk to continue the previous one (Black et al. 2025). False only splices chunks.
        guard: False returns actions unclipped. The hold action still requires the action kinds.
        executor: Computes chunks. By default, one background thread.
        limits: Options of `Guard`.

    Raises:
        InputError: The rate or an action kind is unknown, or `limits` are invalid.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        rate: float | None = None,
        realtime: bool = True,
        blend: bool = True,
        guard: bool = True,
        executor: Executor | None = None,
        **limits: Any,
    ) -> None:
        self.policy = policy
        self.spec = policy.spec
        self.is_guarded = guard
        validate_limits(guard, {name: value for name, value in limits.items() if name != "kinds"})
        self.guard = Guard(policy, rate=rate, **limits)
        require(self.guard.spec.rate, "The policy does not record its control rate. Pass it as rate=.")
        self.rate = self.guard.spec.rate or 0.0
        is_rate_limited = realtime and not isinstance(executor, SimulatedLatencyExecutor)
        self._rate_limiter = RateLimiter(self.rate if is_rate_limited else None)
        self.is_blending = blend and policy.prepare_blending()
        if blend and not self.is_blending:
            logger.warning("This policy cannot blend, so chunks are only spliced. Export it with --prefix.")
        self._executor = executor or ThreadPoolExecutor(1, "deftly")
        self._history = ObservationHistory(self.spec.n_obs)
        self._last_action: Array | None = None
        self.reset()

    def reset(self, seed: int | None = None, *, pose: ArrayLike | None = None) -> None:
        """Start an episode.

        Args:
            seed: Seeds the sampling noise.
            pose: The robot's position as an action ``(A,)``. It is needed only if no observation measures it.
        """
        self._rng = np.random.default_rng(seed)
        self._initial_pose = pose
        self._last_action = None
        self._rate_limiter.reset()
        self._delays = deque([0], maxlen=8)
        self._inference_seconds = 0.0
        self.step_count = 0
        self.held = 0
        self.clipped_count = 0
        self.chunks = 0
        self.holding: str | None = None
        """The reason for the current hold, or None while the robot moves."""
        self._clear_history_and_plan()

    def _clear_history_and_plan(self) -> None:
        self._history.clear()
        self.drop_queued_actions()

    def drop_queued_actions(self) -> None:
        """Discard the plan and any pending chunk, such as after the instruction has changed. The history is kept."""
        self._plan = np.zeros((0, len(self.spec.actions)), np.float32)
        self._request: _ChunkRequest | None = None
        self._error_message = ""

    def step(self, observation: Observation | None) -> Array:
        """Run one control step. Only the first call blocks on the policy, while the robot is at rest.

        Args:
            observation: ``{key: frame}``, or None if none was received.

        Returns:
            The action ``(A,)``, in the dataset's units. It is the hold action if `observation` is None or invalid.

        Raises:
            InputError: The first observation of an episode is None or invalid.
        """
        if observation is not None:
            self._rate_limiter.wait_for_step()
        return self._compute_action(observation)

    def _compute_action(self, observation: Observation | None) -> Array:
        try:
            require(observation is not None, _NO_OBSERVATION)
            frame = self.policy.validate_observation(observation or {})
            if self.is_guarded:
                self.guard.check(frame)
        except InputError as error:
            if self._last_action is None:
                raise
            return self.hold(str(error))
        is_first = self._last_action is None
        previous = self._last_action if self._last_action is not None else self._get_initial_action(frame)
        self._history.append(frame)
        self._receive_chunk(0)
        if self._request is None and self.spec.horizon - len(self._plan) + max(self._delays) >= self.spec.n_executed:
            self._request_chunk(previous)
            timeout = TIMEOUT_FRACTION / self.rate
            self._receive_chunk(None if is_first else timeout * (self._inference_seconds < timeout))
        if self._request is not None:
            self._request.elapsed_steps += 1
            self._request.executed_steps += len(self._plan) > 0
        if not len(self._plan):
            return self._emit_hold(f"No chunk was received from the policy. {self._error_message}".strip())
        try:
            plan = self._project_plan(previous)
        except DeftlyError as error:
            if is_first:
                self._clear_history_and_plan()
                raise
            return self.hold(str(error))
        target = plan[0]
        self._plan = plan[1:]
        self._last_action = self.guard.limit(target, previous, self.step_count) if self.is_guarded else target
        self.clipped_count += bool(self.guard.is_altered(target, self._last_action).any())
        self.step_count += 1
        if self.holding:
            self.holding = None
            logger.warning("Resuming motion.")
        return self._last_action.copy()

    def _get_initial_action(self, frame: dict[str, Array]) -> Array:
        return self.guard.get_initial_action(frame, self._initial_pose) if self.is_guarded else self.guard.pose(frame)

    def _project_plan(self, previous: Array) -> Array:
        """A constrained policy's plan is projected from each step's observation, which compensates for latency."""
        if (projection := self.policy.projection) is None:
            return self._plan
        history = self._history.stack()
        if self.is_guarded:
            return self.guard.project_plan(self._plan, previous, self.step_count, history)
        unlimited = np.full((self.spec.horizon, len(previous)), np.inf)
        return projection(history, self._plan, np.array([-unlimited[0], unlimited[0]]), previous, unlimited)

    def _request_chunk(self, previous: Array) -> None:
        history = {key: frames[None] for key, frames in self._history.stack().items()}
        noise = self._rng.standard_normal(self.spec.noise_shape(1), np.float32)
        delay = max(self._delays)
        prefix = None
        mask = None
        if self.is_blending and delay and (plan_length := len(self._plan)):
            # The prefix holds the actions that the robot will execute, after clipping.
            pending = self.guard.clip_sequence(self._plan, previous, self.step_count) if self.is_guarded else self._plan
            offsets = np.arange(self.spec.horizon)
            prefix = pending[np.minimum(offsets, plan_length - 1)][None]
            decay = np.clip((delay + BLEND_STEP_COUNT - offsets) / (BLEND_STEP_COUNT + 1), 0, 1)
            mask = (decay * np.expm1(decay) / np.expm1(1) * (offsets < plan_length))[None].astype(np.float32)
        self._request = _ChunkRequest(self._executor.submit(self._sample_chunk, history, noise, prefix, mask))

    def _sample_chunk(self, history: dict[str, Array], noise: Array, prefix: Array | None, mask: Array | None) -> Array:
        start_time = time.monotonic()
        chunk = self.policy.sample(history, noise, prefix=prefix, prefix_mask=mask)[0]
        self._inference_seconds = time.monotonic() - start_time
        return chunk

    def _receive_chunk(self, timeout: float | None) -> None:
        """If the chunk arrives within `timeout` seconds, make it the plan, without the steps already executed."""
        if (request := self._request) is None:
            return
        with suppress(TimeoutError):
            error = request.future.exception(timeout)
            self._request = None
            if error is None:
                self._plan = request.future.result()[request.executed_steps :]
                self._error_message = ""
                self._delays.append(min(request.elapsed_steps, self.spec.horizon))
                self.chunks += 1
            else:
                self._error_message = str(error)
        if self._error_message and self._last_action is None:
            raise error  # type: ignore[misc]

    def hold(self, reason: str = "The caller requested it.") -> Array:
        """Clear the plan and the history, and stop the robot.

        Args:
            reason: Is logged, and stored in `holding`.

        Returns:
            The action ``(A,)`` that keeps the robot still and maintains its grip.

        Raises:
            InputError: The episode has no action yet.
        """
        self._clear_history_and_plan()
        return self._emit_hold(reason)

    def _emit_hold(self, reason: str) -> Array:
        require(self._last_action is not None, "Cannot hold before the first action of an episode.")
        assert self._last_action is not None
        if not self.holding:
            logger.warning("Holding position. %s", escape_control_characters(reason))
        self._last_action = self.guard.hold(self._last_action)
        self.holding = reason
        self.held += 1
        return self._last_action.copy()

    def run(
        self,
        observe: Callable[[], Observation | None],
        send: Callable[[Array], object],
        *,
        seconds: float = float("inf"),
        until: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run the control loop at the control rate. However it ends, the last action sent is the hold action.

        Args:
            observe: Returns the observation. While it blocks for over three periods, a watchdog thread sends holds.
            send: Sends an action ``(A,)`` to the robot.
            seconds: The maximum duration.
            until: Is called before each step, and ends the loop by returning True.
        """
        period = 1 / self.rate
        lock = threading.Lock()
        stop_event = threading.Event()
        start_time = time.monotonic()
        last_step_time = start_time
        rate_limiter = self._rate_limiter if self._rate_limiter.rate else RateLimiter(self.rate)

        def run_watchdog() -> None:
            while not stop_event.wait(period):
                with lock:
                    is_stalled = time.monotonic() - last_step_time > WATCHDOG_STEP_COUNT * period
                    if self._last_action is not None and is_stalled:
                        send(self.hold(_NO_OBSERVATION))

        watchdog = threading.Thread(target=run_watchdog, daemon=True)
        watchdog.start()
        try:
            rate_limiter.wait_for_step(report_early=False)
            while time.monotonic() - start_time < seconds and not until():
                observation = observe()
                with lock:
                    send(self._compute_action(observation))
                    last_step_time = time.monotonic()
                rate_limiter.wait_for_step(report_early=False)
        finally:
            stop_event.set()
            watchdog.join()
            if self._last_action is not None:
                self._clear_history_and_plan()
                self._last_action = self.guard.hold(self._last_action)
                send(self._last_action.copy())
