"""The dry run: compares live observations with the training data, and sends nothing to the robot."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.dataset_statistics import THUMBNAIL_SIZE, FeatureRange, compute_thumbnail
from deftly_runtime.errors import InputError, require_range
from deftly_runtime.guard import Guard
from deftly_runtime.history import stack_history
from deftly_runtime.limits import DimensionLimits, format_limits
from deftly_runtime.policy import Policy
from deftly_runtime.rotations import unwrap_rotations
from deftly_runtime.specs import Array

DISTANCE_RATIO = 0.6
"""A correction explains an image if it reduces the distance to the training images below this fraction."""
MAX_IMAGE_DISTANCE = 25.0
"""The mean absolute difference from the nearest training thumbnail, in gray levels."""
_IMAGE_CORRECTIONS: dict[str, Callable[[Array], Array]] = {
    "has red and blue swapped: pass RGB, not OpenCV's BGR": lambda image: image[..., ::-1],
    "is upside down": lambda image: image[::-1, ::-1],
    "is flipped top to bottom": lambda image: image[::-1],
    "is mirrored": lambda image: image[:, ::-1],
}


@dataclass(frozen=True)
class DryRun:
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    limits: tuple[DimensionLimits, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        table = [format_limits(self.limits)] if self.limits else []
        problems = [f"Problem: {problem}" for problem in self.problems]
        return "\n".join([*table, *self.notes, *(problems or ["No problem found."])])


def dry_run(
    policy: Policy,
    observe: Callable[[], Mapping[str, ArrayLike]],
    *,
    frames: int = 10,
    names: Mapping[str, Sequence[str]] | None = None,
    **limits: Any,
) -> DryRun:
    """Compare observations with the training data. The robot and scene must be as at the start of a demonstration.

    Args:
        policy: From `load` or `connect`.
        observe: Returns ``{key: frame}`` of the robot at rest.
        frames: The number of calls of `observe`, from 1 to 1,000.
        names: The robot's own names for the dimensions of an observation, or of `action`.
        limits: Options of `Guard`.

    Returns:
        The problems found, notes on the latency and the first move, and the guard's limits.
    """
    require_range("frames", frames, 1, 1000)
    try:
        guard = Guard(policy, **limits)
        first_frame = {key: value.copy() for key, value in policy.validate_observation(observe()).items()}
        last_frame = first_frame
        for _ in range(frames - 1):
            last_frame = policy.validate_observation(observe())
    except InputError as error:
        return DryRun((str(error),), ())
    spec = policy.spec
    statistics = guard.dataset_statistics
    notes = []
    training_names = {key: feature.names for key, feature in statistics.vectors.items()}
    training_names["action"] = guard.names.tolist()
    problems = [
        f"{key} is ordered {', '.join(actual)}, but was {', '.join(expected)} in training."
        for key, actual in (names or {}).items()
        if (expected := training_names.get(key)) and list(actual) != expected and set(actual) & set(expected)
    ]
    try:
        guard.check(last_frame)
        for key, feature in statistics.vectors.items():
            problems += _find_pose_problems(key, last_frame[key].ravel(), feature)
    except InputError as error:
        problems.append(str(error))
    for key in statistics.thumbnails:
        problems += _find_camera_problems(key, compute_thumbnail(last_frame[key]), statistics.thumbnails)
        if frames > 1 and np.array_equal(first_frame[key], last_frame[key]):
            notes.append(f"{key} returned the same image {frames} times. A real camera that does so is frozen.")
    history = {key: values[None] for key, values in stack_history([last_frame], spec.n_obs).items()}
    for _ in range(2):  # the first call is a warm-up
        start_time = time.perf_counter()
        chunk = policy.sample(history, np.zeros(spec.noise_shape(1), np.float32))[0]
        seconds = time.perf_counter() - start_time
    notes.append(f"A chunk takes {1000 * seconds:.1f} ms.")
    if (rate := guard.spec.rate) and seconds * rate > spec.horizon / 2:
        problems.append(
            f"Inference takes {seconds * rate:.0f} of a chunk's {spec.horizon} steps, so the arm will pause."
        )
    pose = guard.pose(last_frame)
    deltas = zip(guard.names, unwrap_rotations(chunk[0], pose, guard.rotation_dims) - pose, strict=True)
    moves = [f"{name} {'unmeasured' if np.isnan(delta) else f'{delta:+.3g}'}" for name, delta in deltas]
    notes.append(f"First move: {', '.join(moves)}")
    return DryRun(tuple(problems), tuple(notes), guard.list_limits())


def _find_pose_problems(key: str, values: Array, feature: FeatureRange) -> Iterator[str]:
    margin = 0.15 * (np.array(feature.high) - feature.low) + 0.02 * np.abs([*feature.low, *feature.high]).max()
    low = np.array(feature.start_low or feature.low) - margin
    high = np.array(feature.start_high or feature.high) + margin
    outside_dims = np.flatnonzero((values < low) | (values > high))
    labels = feature.names or [f"{key}[{dim}]" for dim in range(len(values))]
    for first, second in combinations(outside_dims[:32], 2):
        if low[first] <= values[second] <= high[first] and low[second] <= values[first] <= high[second]:
            yield f"{labels[first]} and {labels[second]} appear to be swapped in {key}."
            return
    for dim in outside_dims[:6]:
        expected = f"{low[dim] + margin[dim]:.4g} to {high[dim] - margin[dim]:.4g}"
        yield (
            f"{labels[dim]} is {values[dim]:.4g}, but started at {expected}. Check pose, joint order and calibration."
        )


def _find_camera_problems(key: str, thumbnail: Array, references: Mapping[str, list[list[float]]]) -> Iterator[str]:
    def compute_distance(image: Array, camera: str) -> float:
        """Return the distance to the nearest training thumbnail of `camera`, invariant to mean brightness."""
        differences = np.reshape(references[camera], (-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)) - image
        return float(np.abs(differences - differences.mean((1, 2, 3), keepdims=True)).mean((1, 2, 3)).min())

    distance = compute_distance(thumbnail, key)
    expected_brightness = float(np.mean(references[key]))
    hypotheses = {text: compute_distance(correct(thumbnail), key) for text, correct in _IMAGE_CORRECTIONS.items()}
    for camera in references:
        if camera != key:
            hypotheses[f"shows what {camera} showed in training"] = compute_distance(thumbnail, camera)
    best = min(hypotheses, key=hypotheses.__getitem__)
    if not 0.5 < (thumbnail.mean() + 5) / (expected_brightness + 5) < 2:
        yield f"{key} has a brightness of {thumbnail.mean():.0f}, against {expected_brightness:.0f} in training."
    elif hypotheses[best] < DISTANCE_RATIO * distance - 0.2:
        yield f"{key} {best}."
    elif distance > MAX_IMAGE_DISTANCE:
        yield f"{key} differs from its training images. Has the camera moved?"
