"""Detects values in a dataset that would degrade a trained policy."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import numpy as np

from deftly.data.action_kinds import list_rate_dims
from deftly.data.dataset import ACTION, Dataset
from deftly.data.problems import DataError, Problem
from deftly.data.timestamps import estimate_rate, find_resolution
from deftly.data.wraparound import find_wraparounds
from deftly.specs import ActionDim, Array
from deftly_runtime.rotations import unwrap_rotations

IDLE_SECONDS = 2.0
IDLE_FRAMES = 30
"""An idle interval lasts at least `IDLE_SECONDS` and `IDLE_FRAMES`."""
IDLE_RANGE_FRACTION = 0.005
"""In an idle interval, no dimension changes by more than this fraction of its range."""
JUMP_RANGE_FRACTION = 0.2
JUMP_FACTOR = 8.0
"""A jump exceeds `JUMP_RANGE_FRACTION` of a dimension's range, and `JUMP_FACTOR` times its 95th-percentile change."""
BLACK_THRESHOLD = 16
FROZEN_TOLERANCE = 12
"""How far the pixels of a repeated image may differ, since a video encodes it anew at each keyframe."""
FROZEN_SECONDS = 1.0
MIN_FROZEN_FRAMES = 10
FROZEN_MOTION_FRACTION = 0.2
MAX_PROBLEMS_PER_EPISODE = 5


def _flatten_frames(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _find_true_intervals(flags: Array | np.bool_) -> list[tuple[int, int]]:
    """Return the start and the exclusive stop of each interval in which `flags` is True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _iterate_episode_slices(data: Dataset) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*pair) for pair in pairwise([0, *data.ends.tolist()]))


def _compute_ranges(values: Array) -> Array:
    is_finite = np.isfinite(values)
    return np.maximum(
        np.max(values, 0, where=is_finite, initial=-np.inf) - np.min(values, 0, where=is_finite, initial=np.inf), 0
    )


def find_non_finite_values(
    key: str, episode: int, values: Array, dims: Sequence[int] | None = None
) -> Iterator[Problem]:
    """Check one episode's `values` ``(T, ...)``. If they are a selection, `dims` gives each column's source index."""
    rows = _flatten_frames(values)
    is_non_finite = ~np.isfinite(rows)
    for start, stop in _find_true_intervals(is_non_finite.any(1))[:MAX_PROBLEMS_PER_EPISODE]:
        column = int(is_non_finite[start].argmax())
        duration = f", for {stop - start} frames" if stop - start > 1 else ""
        message = f"not finite ({rows[start, column]}) in dimension {dims[column] if dims else column}{duration}."
        yield Problem("non_finite", message, key, episode, start)


def find_constant_dimensions(key: str, values: Array, names: Sequence[str] | None = None) -> Iterator[Problem]:
    if len(values) > 1 and len(dims := np.flatnonzero(_compute_ranges(_flatten_frames(values)) == 0)):
        listed = ", ".join(f"{dim} ({names[dim]})" if names else str(dim) for dim in dims[:12]) + ", ..." * (
            len(dims) > 12
        )
        yield Problem("constant_dimension", f"never changes in dimension{'s' * (len(dims) > 1)} {listed}.", key)


def find_jumps(data: Dataset, key: str, values: Array, rate_dims: Collection[int] = ()) -> Iterator[Problem]:
    """Check `values` ``(N, ...)``. Discrete dimensions, rotation wraparounds and `rate_dims` are exempt."""
    values = _flatten_frames(values)
    wraparounds = find_wraparounds(values, data.ends) if values.dtype.kind == "f" and np.isfinite(values).all() else []
    rotation_dims = [(form, list(columns)) for form, columns in wraparounds]
    next_values = unwrap_rotations(values[1:], values[:-1], rotation_dims) if rotation_dims else values[1:]
    ranges = _compute_ranges(values)
    max_fractions = np.zeros(len(values))
    jump_dims = np.zeros(len(values), int)
    for dim, (column, value_range) in enumerate(zip(values.T, ranges, strict=True)):
        with np.errstate(invalid="ignore"):
            changes = np.nan_to_num(np.abs(np.r_[0, next_values[:, dim] - column[:-1]]), posinf=0)
        changes[data.starts] = 0
        if dim in rate_dims or not (changes > JUMP_RANGE_FRACTION * value_range).any() or len(np.unique(column)) <= 4:
            continue
        typical_change = np.percentile(changes[changes > 0], 95) if changes.any() else 0
        fractions = np.where(
            (changes > JUMP_RANGE_FRACTION * value_range) & (changes > JUMP_FACTOR * typical_change),
            changes / value_range,
            0,
        )
        jump_dims[fractions > max_fractions] = dim
        max_fractions = np.maximum(max_fractions, fractions)
    for episode, episode_slice in _iterate_episode_slices(data):
        for start, _ in _find_true_intervals(max_fractions[episode_slice] > 0)[:MAX_PROBLEMS_PER_EPISODE]:
            row = episode_slice.start + start
            before, after = values[row - 1 : row + 1, jump_dims[row]]
            yield Problem(
                "jump", f"dimension {jump_dims[row]} jumps from {before:.4g} to {after:.4g}.", key, episode, start
            )


def find_idle_intervals(data: Dataset, features: Sequence[Array]) -> Iterator[Problem]:
    window = max(IDLE_FRAMES, round(IDLE_SECONDS * (data.rate or 0)))
    # A joint that only jitters has a tiny range, so the feature's median range is used as a lower bound.
    ranges = [_compute_ranges(_flatten_frames(values)) for values in features]
    limit = IDLE_RANGE_FRACTION * np.concatenate(
        [np.maximum(dim_ranges, np.median(dim_ranges)) for dim_ranges in ranges]
    )
    for episode, episode_slice in _iterate_episode_slices(data):
        values = np.concatenate([_flatten_frames(feature[episode_slice]) for feature in features], 1)
        if len(values) > window:
            with np.errstate(invalid="ignore"):
                displacements = [
                    np.abs(values[lag : lag + len(values) - window] - values[:-window])
                    for lag in (1, window // 3, window // 2, window)
                ]
            for start, stop in _find_true_intervals((np.max(displacements, 0) <= limit).all(1))[
                :MAX_PROBLEMS_PER_EPISODE
            ]:
                yield Problem("idle", f"nothing moves for {stop - start + window} frames.", None, episode, start)


def find_copied_states(data: Dataset, key: str, states: Array, actions: Array) -> Iterator[Problem]:
    """Detect actions equal to the same step's state, which command no motion, or to the next step's state."""
    states = _flatten_frames(states)
    actions = _flatten_frames(actions)
    templates = (
        "the same step's {}, so it commands no motion",
        "the next step's {}, so it is not the command that was sent",
    )
    for episode, episode_slice in _iterate_episode_slices(data):
        state = states[episode_slice]
        action = actions[episode_slice]
        varying_actions = action[:, _compute_ranges(action) > 0]
        for lag, template in enumerate(templates) if varying_actions.size and len(action) > 2 else ():
            shifted_states = state[lag:]
            if all(_matches_any_column(column[: len(shifted_states)], shifted_states) for column in varying_actions.T):
                yield Problem("action_copies_state", f"is a copy of {template.format(repr(key))}.", ACTION, episode, 0)
                break


def _matches_any_column(column: Array, columns: Array) -> bool:
    candidates = columns[:, np.isclose(columns[len(column) // 2], column[len(column) // 2], 1e-6, 1e-9)]
    return bool(candidates.size and np.isclose(candidates, column[:, None], 1e-6, 1e-9).all(0).any())


def find_timestamp_gaps(data: Dataset, times: Array) -> Iterator[Problem]:
    for episode, episode_slice in _iterate_episode_slices(data):
        intervals = np.diff(times[episode_slice].ravel())
        median_interval = np.median(intervals) if len(intervals) else 0
        # Rounded timestamps make an interval up to one resolution step longer, or zero.
        resolution = find_resolution(times[episode_slice].ravel())
        rate = estimate_rate([times[episode_slice].ravel()])
        is_rounded = rate is not None and median_interval < 1.5 * resolution and abs(rate * resolution - 1) > 0.02
        is_gap = (
            (intervals > 2.5 * resolution) | (intervals < 0)
            if is_rounded
            else (intervals > 1.75 * median_interval) | (intervals <= 0)
        )
        for row in np.flatnonzero(is_gap)[:MAX_PROBLEMS_PER_EPISODE] if median_interval > 0 else ():
            message = f"the interval is {intervals[row]:.4g}, but the median interval is {median_interval:.4g}."
            yield Problem("dropped_frames", message, "timestamp", episode, int(row) + 1)


def find_camera_problems(data: Dataset, key: str, episode: int, motion: Array | None = None) -> list[Problem]:
    """Decode every frame of `episode`, and return its black and frozen intervals and any decoding error.

    Args:
        motion: The episode's states ``(T, D)``, as fractions of their ranges. Without it, nothing counts as frozen.
    """
    is_black = []
    is_repeated = []
    problems = []
    reference = None
    try:
        for image in data.iterate_images(key, episode):
            pixels = image[::2, ::2].astype(np.int16)
            is_black.append(pixels.max() < BLACK_THRESHOLD)
            is_repeated.append(reference is not None and np.abs(pixels - reference).max() <= FROZEN_TOLERANCE)
            reference = reference if is_repeated[-1] else pixels
    except DataError as error:
        problems.append(error.problem)
    black_intervals = _find_true_intervals(np.array(is_black, bool))[:MAX_PROBLEMS_PER_EPISODE]
    frozen_intervals = [
        (start, stop)
        for start, stop in _find_true_intervals(np.array(is_repeated, bool) & ~np.array(is_black, bool))
        if stop - start >= max(FROZEN_SECONDS * (data.rate or 0), MIN_FROZEN_FRAMES)
        if motion is not None and np.ptp(motion[start:stop], axis=0).max() > FROZEN_MOTION_FRACTION
    ][:MAX_PROBLEMS_PER_EPISODE]
    frozen_message = "repeats one image for {} frames, while the robot moves."
    return [
        *(
            Problem("black_video", f"black for {stop - start} frames.", key, episode, start)
            for start, stop in black_intervals
        ),
        *(
            Problem("frozen_video", frozen_message.format(stop - start), key, episode, start)
            for start, stop in frozen_intervals
        ),
        *problems,
    ]


def normalize_motion(values: Array) -> Array:
    """Return `values` ``(N, ...)`` as fractions ``(N, D)`` of their ranges. One that only jitters stays small."""
    values = np.nan_to_num(_flatten_frames(values), posinf=0, neginf=0)
    ranges = _compute_ranges(values)
    return values / (np.maximum(ranges, np.median(ranges)) + 1e-12)


def find_motion_problems(
    data: Dataset, observations: dict[str, Array], actions: Array, dims: Sequence[ActionDim]
) -> Iterator[Problem]:
    """Detect jumps, copied states and idle intervals in `observations` and `actions`, each ``(N, ...)`` floats."""
    for key, values in (observations | {ACTION: actions}).items():
        yield from find_jumps(data, key, values, list_rate_dims(dims) if key == ACTION else ())
    for key, values in observations.items():
        yield from find_copied_states(data, key, values, actions)
    yield from find_idle_intervals(data, [*list(observations.values())[:1], actions])
