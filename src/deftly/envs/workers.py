"""Worker processes for simulators. They need no ``__main__`` guard in the user's script."""

import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from loky import ProcessPoolExecutor

IDLE_TIMEOUT_SECONDS = 20
"""An idle worker exits after this time, so that none outlives a killed parent."""


def _initialize_worker(initializer: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent terminates its workers
    sys.stdout = sys.stderr  # standard output is reserved for results
    if initializer is not None:
        initializer()


@contextmanager
def open_worker_pool(
    worker_count: int, initializer: Callable[[], None] | None = None, **variables: str
) -> Iterator[Any]:
    """Yield an executor of single-threaded workers, which get the environment `variables` and call `initializer`."""
    variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **variables}
    pool = ProcessPoolExecutor(
        worker_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(initializer,),
        env=variables,
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def map_in_order(pool: Any, function: Callable[[Any], Any], items: Iterable[Any], prefetch_count: int) -> Iterator[Any]:
    """Like ``pool.map``, but submit at most `prefetch_count` items ahead of the consumer, which may stop early."""
    pending: deque[Any] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
