"""Segments unlabeled demonstrations at their keyposes, or into skills. Needs no torch.

All episodes are concatenated to ``N`` frames, and `ends` holds the exclusive end index of each.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from deftly.data.windows import get_last_frame_indices
from deftly.errors import require
from deftly.specs import Array

PAUSE_SPEED_FRACTION = 0.1
"""A pause is slower than this fraction of the mean speed."""
MIN_MOTION_STD = 0.01
"""The change per step, in standard deviations, above which a column is in motion."""
MIN_EFFECT_STD = 0.3
"""The change, in standard deviations, above which a motion counts as an effect."""
MAX_GAP_STEPS = 10
"""Motions that are more steps apart belong to different effects."""
MIN_SKILL_FRACTION = 0.04
"""The fraction of all segments that a pattern needs to become a skill."""


def find_pauses(values: Array, ends: Array) -> Array:
    """Return a mask ``(N,)`` of the frames at which `values` ``(N, D)`` come to rest."""
    speed = np.linalg.norm(_compute_differences(values, ends), axis=1)
    is_paused = speed < PAUSE_SPEED_FRACTION * speed.mean()
    return _zero_episode_starts(is_paused & ~np.roll(is_paused, 1), ends)


def _zero_episode_starts(changes: Array, ends: Array) -> Array:
    """Discard, in place, the changes across episode boundaries."""
    changes[np.r_[0, ends[:-1]]] = 0
    return changes


def _scale_columns(values: Array) -> Array:
    """Divide by the standard deviation, with a floor so that a column of pure noise is not amplified."""
    std = values.std(0, dtype=np.float64)
    return values / np.maximum(std, std.max() / 100 + 1e-12)


def _compute_differences(values: Array, ends: Array) -> Array:
    scaled = _scale_columns(values)
    return _zero_episode_starts(np.diff(scaled, axis=0, prepend=scaled[:1]), ends)


def find_next_marked(mask: Array, ends: Array, min_offset: int) -> Array:
    """Return for each frame the first index in `mask` at least `min_offset` steps later, or else its episode's last."""
    indices = np.union1d(np.flatnonzero(mask), ends - 1)
    min_indices = np.minimum(np.arange(len(mask)) + min_offset, get_last_frame_indices(ends))
    return indices[np.searchsorted(indices, min_indices)]


class Skills(NamedTuple):
    """Each segment runs up to the end of one effect. Frames after an episode's last have the label `skill_count`."""

    skill_count: int
    labels: Array
    """``(N,)``, for each frame."""
    end_frames: Array
    """``(N,)``: the frame at which its segment's effect is complete."""
    start_frames: Array
    """The first frame of each segment that has an effect."""
    effect_mask: Array
    """``(skill_count, D)``: which columns each skill usually changes."""


def find_skills(world: Array, ends: Array, skill_count: int | None) -> Skills:
    """Discover skills, each of which is a set of columns that change together.

    Args:
        world: The columns of --subgoal, ``(N, D)``.
        skill_count: How many to find. None gives one for each frequent and distinct set.

    Returns:
        The skills, and the segment of each frame.

    Raises:
        InputError: If no column changes, or there are fewer distinct sets than `skill_count`.
    """
    scaled = _scale_columns(world)
    is_moving = np.abs(_compute_differences(world, ends)).max(1) > MIN_MOTION_STD
    segments: list[tuple[int, int, tuple[bool, ...]]] = []
    for start, end in zip(np.r_[0, ends[:-1]].tolist(), ends.tolist(), strict=True):
        frames = start + np.flatnonzero(is_moving[start:end])
        for motion in np.split(frames, np.flatnonzero(np.diff(frames) > MAX_GAP_STEPS) + 1) if len(frames) else ():
            path = scaled[motion[0] - 1 : motion[-1] + 1]
            if np.abs(path[-1] - path[0]).max() > MIN_EFFECT_STD:
                segments.append((start, int(motion[-1]), tuple(np.ptp(path, axis=0) > MIN_EFFECT_STD)))
                start = int(motion[-1])
    require(segments, "Nothing in --subgoal changes during an episode, so there are no skills to find.")
    masks: list[Array] = []
    pattern_counts = Counter(pattern for *_, pattern in segments).most_common()
    for pattern, count in pattern_counts:
        # A rare pattern is an outlier, and one that overlaps a more frequent pattern is a variant of it.
        if not masks or (count >= MIN_SKILL_FRACTION * len(segments) and _compute_iou(pattern, masks).max() < 0.5):
            masks.append(np.array(pattern))
    if skill_count is not None:
        require(
            skill_count <= len(pattern_counts),
            f"--subgoal changes in only {len(pattern_counts)} ways, so --skills {skill_count} is too many.",
        )
        other_masks = [np.array(pattern) for pattern, _ in pattern_counts if _compute_iou(pattern, masks).max() < 1]
        masks = [*masks, *other_masks][:skill_count]
    labels = np.full(len(world), len(masks))
    end_frames = np.arange(len(world))
    for start, end, pattern in segments:
        labels[start:end] = _compute_iou(pattern, masks).argmax()
        end_frames[start:end] = end
    return Skills(len(masks), labels, end_frames, np.array([start for start, *_ in segments]), np.array(masks))


def _compute_iou(pattern: tuple[bool, ...], masks: list[Array]) -> Array:
    """Return the intersection over union of `pattern` with each of `masks`."""
    return np.logical_and(pattern, masks).sum(1) / np.logical_or(pattern, masks).sum(1)
