"""Inference latency in whole control steps, for testing a controller in a simulator."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, TimeoutError
from typing import Any


class _DelayedFuture(Future):
    def __init__(self, executor: "SimulatedLatencyExecutor", ready_step: float) -> None:
        super().__init__()
        self.executor = executor
        self.ready_step = ready_step

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is not None and self.executor.step_count < self.ready_step:
            raise TimeoutError
        return super().exception(timeout)


class SimulatedLatencyExecutor(Executor):
    """An executor for `Controller`. Each result takes ``delay()`` control steps; call `tick` after every step."""

    def __init__(self, delay: Callable[[], float]) -> None:
        self.delay = delay
        self.step_count = 0

    def tick(self) -> None:
        self.step_count += 1

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future = _DelayedFuture(self, self.step_count + self.delay())
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
