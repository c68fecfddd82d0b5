"""Confidence intervals, latency and action smoothness."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deftly.specs import Array
from deftly_runtime.policy import Policy
from deftly_runtime.trials import Z95


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the mean (normal approximation), or None for fewer than two `values`."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    half_width = Z95 * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return mean - half_width, mean + half_width


@dataclass(frozen=True)
class MeanEstimate:
    """A mean over episodes. Its 95% interval is None for a single episode."""

    mean: float
    interval: tuple[float, float] | None

    def __format__(self, format_spec: str) -> str:
        bounds = " to ".join(format(bound, format_spec) for bound in self.interval or ())
        return format(self.mean, format_spec) + f" ({bounds})" * bool(bounds)


def estimate_by_episode(values: Array, episodes: Array) -> MeanEstimate:
    """Average `values` ``(N,)`` within each of `episodes` ``(N,)``, whose steps are correlated, and then over them."""
    means = np.array([values[episodes == episode].mean() for episode in np.unique(episodes)], np.float64)
    mean = float(means.mean())
    if (degrees := len(means) - 1) == 0:
        return MeanEstimate(mean, None)
    # Student's t: exact for 1 and 2 degrees of freedom, and beyond that a series that is within 1% of it.
    quantile = {1: 12.706, 2: 4.303}.get(degrees, Z95 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3)
    half_width = quantile * float(means.std(ddof=1)) / math.sqrt(len(means))
    return MeanEstimate(mean, (mean - half_width, mean + half_width))


def measure_chunk_latency(
    policy: Policy, observations: Sequence[Mapping[str, Array]], chunks: int = 300, seconds: float = 2.0
) -> dict[str, float]:
    """Return the ``p50`` and ``p99`` latency, in milliseconds, of the `act` calls that sample a chunk.

    Cycles through `observations` for `chunks` chunks, or until `seconds` have elapsed. Resets `policy`.
    """
    warmup_count = 3
    period = policy.spec.n_executed
    latencies: list[float] = []
    policy.reset()
    deadline = time.perf_counter() + seconds
    for step in range((chunks + warmup_count) * period):
        observation = observations[step % len(observations)]
        start = time.perf_counter()
        policy.act(observation)
        end = time.perf_counter()
        if step % period == 0:
            latencies.append(1000 * (end - start))
        if end > deadline and len(latencies) > 2 * warmup_count:
            break
    policy.reset()
    p50, p99 = np.percentile(latencies[warmup_count:], [50, 99])
    return {"p50": float(p50), "p99": float(p99)}


class SmoothnessMeter:
    """Accumulates the mean Euclidean norms of the differences of executed actions, in the actions' units."""

    def __init__(self, n_executed: int) -> None:
        self._period = n_executed
        self._totals = {name: np.zeros(2) for name in ("step", "seam_step", "acceleration")}

    def add_episode(self, actions: Array) -> None:
        """Accumulate one episode's `actions` ``(T, A)``."""
        differences = np.linalg.norm(np.diff(actions, axis=0), axis=1)
        is_chunk_boundary = np.arange(1, len(actions)) % self._period == 0
        accelerations = np.linalg.norm(np.diff(actions, n=2, axis=0), axis=1)
        groups = (differences[~is_chunk_boundary], differences[is_chunk_boundary], accelerations)
        for total, norms in zip(self._totals.values(), groups, strict=True):
            total += norms.sum(), len(norms)

    def compute_means(self) -> dict[str, float | None]:
        """Return the means: ``step`` within chunks, ``seam_step`` between them, and ``acceleration`` overall."""
        return {name: float(total / count) if count else None for name, (total, count) in self._totals.items()}
