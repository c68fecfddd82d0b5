"""Decides which frames a policy imitates: neither an idle start, nor a frame that a policy drove. Needs no torch."""

from typing import NamedTuple

import numpy as np

from deftly.data.action_kinds import list_rate_dims
from deftly.data.dataset import Dataset
from deftly.data.keys import INTERVENTION_KEY
from deftly.data.mapped import gather_rows
from deftly.data.windows import FrameIntervals, find_intervals
from deftly.errors import require
from deftly.features.demonstrations import Demonstrations
from deftly.specs import Array
from deftly.transforms.feature_spec import FeatureSpec

MOTION_THRESHOLD = 0.05
"""In standard deviations. An episode is idle until any action or state has changed by this much."""
KEPT_IDLE_FRAMES = 2
SEARCH_VALUE_COUNT = 4_000_000


class ImitatedFrames(NamedTuple):
    indices: FrameIntervals
    """The frames at which a training window may start."""
    chunk_ends: Array
    """The exclusive ends of the intervals that no chunk of actions leaves."""
    notes: list[str]


def read_interventions(data: Dataset) -> Array | None:
    """Return a mask ``(N,)`` of the frames that a person drove, or None if `data` does not record it."""
    if INTERVENTION_KEY not in data.shapes:
        return None
    values = data.read(INTERVENTION_KEY)
    require(
        values.size == data.frames and np.isin(values, (0, 1)).all(),
        f"{INTERVENTION_KEY!r} in {data.source} must hold one true or false value per frame.",
    )
    return values.ravel().astype(bool)


def count_idle_frames(demos: Demonstrations, features: FeatureSpec) -> Array:
    """Return how many frames precede each episode's first motion. An episode without any is kept whole."""
    stds = (demos.sample.actions.std(0), demos.sample.states.std(0))
    # A dimension that only jitters would otherwise count as moving.
    thresholds = MOTION_THRESHOLD * np.concatenate([np.maximum(std, np.median(std) / 2) for std in stds])
    starts = demos.starts
    references = np.hstack([gather_rows(demos.actions, starts), demos.get_states(starts)])
    references[:, list(list_rate_dims(features.actions))] = 0
    onsets = np.zeros(len(starts), int)
    pending = np.arange(len(starts))
    offset = 0
    while len(pending):
        size = max(min(SEARCH_VALUE_COUNT // references[pending].size, 4 * offset + 16), 1)
        frames = (starts[pending, None] + offset + np.arange(size)).clip(max=demos.ends[pending, None] - 1).ravel()
        values = np.hstack([gather_rows(demos.actions, frames), demos.get_states(frames)])
        is_moving = (np.abs(values.reshape(len(pending), size, -1) - references[pending, None]) > thresholds).any(2)
        has_moved = is_moving.any(1)
        onsets[pending[has_moved]] = offset + is_moving[has_moved].argmax(1)
        offset += size
        pending = pending[~has_moved & (starts[pending] + offset < demos.ends[pending])]
    return np.maximum(onsets - KEPT_IDLE_FRAMES, 0)


def select_imitated_frames(
    demos: Demonstrations, features: FeatureSpec, n_executed: int, trim_idle: bool
) -> ImitatedFrames:
    """Select the windows of `demos`. A chunk ends where the person handed control back to a policy.

    Raises:
        InputError: If no window remains.
    """
    frame_count = len(demos.actions)
    copy_count = frame_count // demos.source.frames
    starts = demos.starts
    stops = chunk_ends = demos.ends
    notes = []
    if (is_human := read_interventions(demos.source)) is not None and not is_human.all():
        notes.append(f"{(~is_human).sum():,} frames have {INTERVENTION_KEY!r} false, so they are not imitated.")
        is_human = np.tile(is_human, copy_count)
        chunk_ends = np.union1d(demos.ends, np.flatnonzero(np.diff(is_human)) + 1)
        starts = np.r_[0, chunk_ends[:-1]]
        # Padding repeats the last action, which would teach the policy to stop where it was given control.
        stops = chunk_ends - (n_executed - 1) * ~np.isin(chunk_ends, demos.ends)
        stops = np.where(is_human[starts], np.maximum(stops, starts), starts)
        require(
            (stops > starts).any(),
            f"{INTERVENTION_KEY!r} is never true for {n_executed} consecutive frames of {demos.source.source}, so it "
            "holds only a policy's own actions. Record corrections, or remove that feature if a person drove.",
        )
    if trim_idle:
        onsets = (demos.starts + count_idle_frames(demos, features))[find_intervals(demos.ends, starts)]
        idle_counts = (onsets - starts).clip(0, stops - starts)
        starts = starts + idle_counts
    if trim_idle and idle_counts.any():
        notes.append(
            f"{idle_counts.sum() // copy_count:,} idle frames at the starts of episodes are not imitated, so that the "
            "policy starts at once (--no-trim-idle keeps them, for a task that begins by waiting)."
        )
    return ImitatedFrames(FrameIntervals(starts, stops), chunk_ends, notes)
