"""Turns the measurements of `eval --data` into a verdict and advice. Neither says anything about safety."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from deftly.evaluation.statistics import MeanEstimate

MIN_CAMERA_EFFECT = 0.1
"""A policy ignores its cameras if the images of another episode increase its error by less than this fraction."""
MAX_SENSITIVITY = 0.25
MIN_EPISODE_COUNT = 3


@dataclass(frozen=True)
class PredictorError:
    """The mean absolute error over half a second, in standard deviations of the actions."""

    name: str
    overall: MeanEstimate
    before_gripper_events: MeanEstimate | None
    """None if no gripper opens or closes."""

    @property
    def decisive_error(self) -> float:
        return (self.before_gripper_events or self.overall).mean


@dataclass(frozen=True)
class CameraEffect:
    """The fraction by which each change to one camera's images increases the policy's error."""

    name: str
    other_episode: MeanEstimate
    lighting: MeanEstimate
    shift: MeanEstimate


@dataclass(frozen=True)
class Assessment:
    """Evidence on whether a policy is worth trying on the robot. Intervals are 95%, with episodes as the samples."""

    verdict: Literal["promising", "not ready", "inconclusive"]
    reason: str
    advice: tuple[str, ...]
    score: float
    """The fraction of the error of holding still that the policy removes, before gripper events if there are any."""
    errors: tuple[PredictorError, ...]
    """Of the policy, then of the baselines."""
    cameras: tuple[CameraEffect, ...]
    all_cameras_effect: MeanEstimate | None
    """As `CameraEffect.other_episode`, for all cameras at once. None if the policy has none."""
    ignores_cameras: bool

    def format_error_table(self) -> list[tuple[str, ...]]:
        rows = [
            (row.name.capitalize(), f"{row.overall:.3f}", _format_estimate(row.before_gripper_events, ".3f"))
            for row in self.errors
        ]
        return [("Normalized error", "All steps", "Before gripper events"), *rows]

    def format_camera_table(self) -> list[tuple[str, ...]]:
        rows = [
            (camera.name, *(f"{value:+.0%}" for value in (camera.other_episode, camera.lighting, camera.shift)))
            for camera in self.cameras
        ]
        rows += [("All cameras", _format_estimate(self.all_cameras_effect, "+.0%"), "", "")] * (len(rows) > 1)
        return (
            [("Change in error", "Another episode's images", "Other lighting", "Shifted view"), *rows] if rows else []
        )

    def format_rows(self) -> list[tuple[str, str]]:
        verdict = f"{self.verdict.capitalize()}. {self.reason}"
        return [("Score", f"{self.score:.2f}"), ("Verdict", verdict), *(("Next", text) for text in self.advice)]


def _format_estimate(estimate: MeanEstimate | None, format_spec: str) -> str:
    return "-" if estimate is None else format(estimate, format_spec)


def reach_verdict(
    errors: tuple[PredictorError, ...],
    cameras: tuple[CameraEffect, ...],
    all_cameras_effect: MeanEstimate | None,
    *,
    held_out: bool | None,
    episode_count: int,
    worst_episode: int,
    unobserved_cameras: Sequence[str],
) -> Assessment:
    """Decide from the measurements. `unobserved_cameras` are those without which the objects cannot be located."""
    policy, hold_still, *baselines = errors
    best_baseline = min([hold_still, *(baselines if cameras else ())], key=lambda row: row.decisive_error)
    is_blind = all_cameras_effect is not None and all_cameras_effect.mean < MIN_CAMERA_EFFECT
    advice = []
    verdict: Literal["promising", "not ready", "inconclusive"] = "not ready"
    if unobserved_cameras and not cameras:
        reason = "The policy observes no camera, so it cannot locate an object that moves between episodes."
        advice.append(f"Train without --obs, or add {', '.join(unobserved_cameras)} to it.")
    elif is_blind:
        reason = "The policy ignores its cameras: it acts almost the same on the images of another episode."
        advice.append("Check in inputs.png that the objects are visible, and train for the default number of steps.")
        advice.append("Record episodes from the same arm pose with the objects at clearly different positions.")
    elif policy.decisive_error >= best_baseline.decisive_error:
        reason = f"The policy predicts the recorded actions no better than the baseline {best_baseline.name!r}."
        advice.append(f"Record more episodes with one consistent strategy, first those like episode {worst_episode}.")
    elif not held_out or episode_count < MIN_EPISODE_COUNT:
        verdict = "inconclusive"
        reason = f"A verdict needs at least {MIN_EPISODE_COUNT} episodes that training is known not to have used."
        advice.append("Record five more episodes as a separate dataset, and evaluate on those.")
    else:
        verdict = "promising"
        reason = (
            f"Its error is {1 - policy.decisive_error / best_baseline.decisive_error:.0%} below that of the baseline "
            f"{best_baseline.name!r}{', and it uses its cameras' * bool(cameras)}. Only trials measure success."
        )
        advice.append(f"If trials fail, record corrections, or more episodes like episode {worst_episode}, its worst.")
    for camera in () if is_blind else cameras:
        if camera.lighting.mean > MAX_SENSITIVITY:
            advice.append(f"{camera.name} is sensitive to lighting: keep it constant, or record under other lights.")
        if camera.shift.mean > MAX_SENSITIVITY:
            advice.append(
                f"{camera.name} is sensitive to a shifted view: mount it firmly, or record from nearby poses."
            )
    score = 1 - policy.decisive_error / (hold_still.decisive_error + 1e-12)
    ignores_cameras = is_blind or bool(unobserved_cameras and not cameras)
    return Assessment(verdict, reason, tuple(advice), score, errors, cameras, all_cameras_effect, ignores_cameras)
