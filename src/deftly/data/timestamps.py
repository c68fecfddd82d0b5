"""Estimates the control rate from timestamps, which may be rounded, jittered or have gaps."""

from collections.abc import Sequence

import numpy as np

from deftly.specs import Array

GAP_RATIO = 1.5
"""An interval longer than this multiple of the median is a gap."""


def find_resolution(times: Array) -> float:
    """Return the power of ten, from 1 to 1e-4, to which `times` ``(T,)`` are rounded, or 0 if they are not."""
    times = times[np.isfinite(times)]
    for decimals in range(5):
        if np.allclose(times, times.round(decimals), rtol=np.finfo(np.result_type(times, np.float32)).eps, atol=1e-9):
            return 10.0**-decimals
    return 0.0


def estimate_rate(episode_times: Sequence[Array], seconds_per_unit: float = 1.0) -> float | None:
    """Estimate the rate from the mean interval between gaps. The median interval is biased by rounding.

    Args:
        episode_times: Each episode's timestamps ``(T,)``.
        seconds_per_unit: The unit of the timestamps.

    Returns:
        The rate in Hz, or None if time does not advance.
    """
    resolution = find_resolution(np.concatenate(episode_times))
    episode_intervals = [np.diff(times.astype(np.float64)) for times in episode_times]
    intervals = np.concatenate(episode_intervals)
    is_forward = np.isfinite(intervals) & (intervals >= 0)
    if not is_forward.any():
        return None
    median = float(np.median(intervals[is_forward]))
    limit = (GAP_RATIO + 1e-3) * max(median, resolution)
    if median < GAP_RATIO * resolution and _are_rounding_steps(episode_intervals, limit):
        limit += resolution
    is_kept = is_forward & (intervals <= limit)
    duration = float(intervals[is_kept].sum())
    if duration <= 0:
        return None
    rate = int(is_kept.sum()) / duration / seconds_per_unit
    if np.ptp(intervals[is_kept]) > resolution / 2:
        # Each gapless segment's duration is uncertain by one resolution step. Prefer a round rate within that.
        segment_count = len(episode_times) + int((~is_kept).sum())
        tolerance = rate * resolution * segment_count / duration
        for multiple in (10, 5, 1):
            if (rounded := round(rate / multiple) * multiple) and abs(rounded - rate) <= tolerance:
                return float(rounded)
    return round(rate, 2)


def _are_rounding_steps(episode_intervals: Sequence[Array], limit: float) -> bool:
    """Return whether the intervals above `limit` recur periodically, as with rounding but not with dropped steps."""
    spacings = np.concatenate([np.diff(np.flatnonzero(intervals > limit)) for intervals in episode_intervals])
    return len(spacings) >= 2 and bool(np.mean(np.abs(spacings - np.median(spacings)) <= 1) >= 0.9)
