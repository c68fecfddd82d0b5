"""The result types of evaluations."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from deftly.diffusion.config import SamplingConfig
from deftly.evaluation.verdict import Assessment
from deftly_runtime.trials import Tally, wilson_interval


@dataclass(frozen=True)
class Evaluation:
    """The result of a simulator evaluation.

    Intervals are 95% confidence intervals. The success fields are None if the simulator does not report success.
    """

    env: str
    episodes: int
    seed: int
    options: dict[str, Any]
    """The inference options that were used."""
    successes: int | None
    success_rate: float | None
    success_interval: tuple[float, float] | None
    score: float
    score_interval: tuple[float, float] | None
    mean_length: float
    """The mean episode length, in control steps."""
    starts_seen_in_training: int | None
    """How many initial states occur in the training data. None if the policy does not record that data, or if its
    vector observations do not identify the states."""
    latency_ms: dict[str, float]
    """The ``p50`` and ``p99`` latency of an `act` call that samples a chunk."""
    smoothness: dict[str, float | None]
    """The mean norm of the action difference within chunks (``step``) and between chunks (``seam_step``), and of the
    second difference (``acceleration``)."""
    report: str | None = None
    """The path of the HTML report. An exported file or a LeRobot checkpoint has none."""
    instruction: str | None = None
    """None if the policy takes none, or if each episode has its own."""
    shifts: tuple[str, ...] = ()

    @property
    def primary_metric(self) -> tuple[float, tuple[float, float]]:
        """The success rate and its interval, or the score and its interval if the simulator does not report success."""
        if self.success_rate is not None and self.success_interval is not None:
            return self.success_rate, self.success_interval
        return self.score, self.score_interval or (self.score, self.score)

    def _format_options(self) -> str:
        defaults = asdict(SamplingConfig(noise_scale=1.0))
        return ", ".join(f"{name} {value}" for name, value in self.options.items() if value != defaults.get(name))

    def format_rows(self) -> list[tuple[str, str]]:
        """Return (label, value) rows for a terminal or a report."""
        interval = " (95% interval {:.3f} to {:.3f})".format(*self.score_interval) if self.score_interval else ""
        labels = {"step": "within a chunk", "seam_step": "between chunks", "acceleration": "second difference"}
        changes = ", ".join(f"{value:.3g} {labels[key]}" for key, value in self.smoothness.items() if value is not None)
        seen_count = self.starts_seen_in_training
        return [
            *([("Instruction", self.instruction)] if self.instruction else []),
            *([("Shifts", ", ".join(self.shifts))] if self.shifts else []),
            ("Success", _format_success(self)),
            ("Score", f"{self.score:.3f}{interval}"),
            ("Starts seen in training", "unknown" if seen_count is None else f"{seen_count} of {self.episodes}"),
            ("Episode length", f"{self.mean_length:.0f} steps on average"),
            ("Time per chunk", "{p50:.3f} ms (p50), {p99:.3f} ms (p99)".format(**self.latency_ms)),
            ("Change in action", changes),
            ("Settings", self._format_options()),
        ]


@dataclass(frozen=True)
class SuiteEvaluation:
    """The results of several tasks, with the same number of episodes each. The success fields are pooled over tasks."""

    results: tuple[Evaluation, ...]
    episodes: int
    successes: int | None
    success_rate: float | None
    success_interval: tuple[float, float] | None

    @classmethod
    def from_results(cls, results: Sequence[Evaluation]) -> "SuiteEvaluation":
        episodes = sum(result.episodes for result in results)
        if any(result.successes is None for result in results):
            return cls(tuple(results), episodes, None, None, None)
        successes = sum(result.successes or 0 for result in results)
        return cls(tuple(results), episodes, successes, successes / episodes, wilson_interval(successes, episodes))

    def format_rows(self) -> list[tuple[str, str]]:
        return [*((result.env, _format_success(result)) for result in self.results), ("All", _format_success(self))]


def _format_success(result: Evaluation | SuiteEvaluation) -> str:
    if result.successes is None:
        return f"not reported by the simulator ({result.episodes} episodes)"
    return str(Tally.of(result.successes, result.episodes))


@dataclass(frozen=True)
class Comparison:
    """The results of one run with several sampler settings."""

    results: tuple[Evaluation, ...]
    """The first result is for the run's stored settings."""
    recommended: int
    """An index into `results`."""
    recommendation: dict[str, Any]
    """The recommended options, as keywords of `configure`."""
    command: str
    """The shell command that applies the recommendation."""
    applied: bool
    report: str | None = None

    def format_table(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            ("Sampler", "Steps", "Grid", "Success", "95% interval", "Score", "ms per chunk", "")
        ]
        for index, result in enumerate(self.results):
            success = "-"
            interval = "-"
            if result.success_interval is not None:
                success = f"{result.success_rate:.1%}"
                interval = "{:.1%} to {:.1%}".format(*result.success_interval)
            tags = ", ".join(["stored"] * (index == 0) + ["recommended"] * (index == self.recommended))
            settings = (str(result.options[name]) for name in ("sampler", "sampling_steps", "grid"))
            rows.append((*settings, success, interval, f"{result.score:.3f}", f"{result.latency_ms['p50']:.3f}", tags))
        return rows

    def format_recommendation(self) -> str:
        criterion = (
            f"the fastest within one standard error of the best, over {self.results[0].episodes} episodes per setting"
        )
        return f"Recommended: {criterion}. " + ("It is applied." if self.applied else f"Apply it with: {self.command}")


@dataclass(frozen=True)
class JointError:
    """Mean absolute errors of one action dimension, in its unit."""

    name: str
    unit: str
    error: float
    hold_still_error: float
    last_action_error: float
    guard_altered_fraction: float | None = None
    """The fraction of recorded actions that the guard would change in this dimension."""
    normalized_error: float | None = None
    """`error` in standard deviations of this dimension. None if it is constant."""


@dataclass(frozen=True)
class DataEvaluation:
    """The open-loop error on recorded episodes. The three errors are means over the joints, regardless of units."""

    data: str
    episodes: int
    episode_indices: tuple[int, ...]
    held_out: bool | None
    """Whether the episodes are absent from the training data. None if the policy does not record that data."""
    ticks: int
    """The number of predicted steps that each error averages over."""
    options: dict[str, Any]
    error: float
    hold_still_error: float
    last_action_error: float
    joints: tuple[JointError, ...]
    smoothness: dict[str, float | None]
    """The mean absolute second difference within a chunk, of the ``policy`` and the ``recorded`` actions."""
    reliance: dict[str, float]
    """For each input, the change in the actions, in standard deviations, when it is taken from another time step."""
    report: str | None = None
    guard_altered_fraction: float | None = None
    """The fraction of recorded actions that the guard would change. None if the policy cannot be guarded."""
    assessment: Assessment = field(kw_only=True)

    def format_rows(self) -> list[tuple[str, str]]:
        split = {
            True: "held out from training",
            False: "FROM THE TRAINING SET, so these errors are optimistic",
            None: "that may be from the training set, which the policy does not record",
        }[self.held_out]
        ranked_inputs = sorted(self.reliance.items(), key=lambda item: -item[1])
        rows = [
            ("Episodes", f"{self.episodes} {split}"),
            (f"Error over {self.ticks} steps", f"{self.error:.4g}"),
            ("Holding still", f"{self.hold_still_error:.4g}"),
            ("Holding the last action", f"{self.last_action_error:.4g}"),
            ("Relies most on", ", ".join(f"{name} {value:.2f}" for name, value in ranked_inputs[:6])),
        ]
        policy_value = self.smoothness["policy"]
        recorded_value = self.smoothness["recorded"]
        if policy_value is not None and recorded_value is not None:
            rows.append(("Second difference", f"{policy_value:.3g}, against {recorded_value:.3g} recorded"))
        if self.guard_altered_fraction is not None:
            rows.append(("The guard would alter", f"{self.guard_altered_fraction:.1%} of the recorded actions"))
        return rows

    def format_joint_table(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            ("Joint", "Unit", "Policy", "Holding still", "Last action", "Normalized", "Altered by guard")
        ]
        for joint in self.joints:
            altered = "-" if joint.guard_altered_fraction is None else f"{joint.guard_altered_fraction:.1%}"
            normalized = "-" if joint.normalized_error is None else f"{joint.normalized_error:.3f}"
            errors = (f"{value:.4g}" for value in astuple(joint)[2:5])
            rows.append((joint.name, joint.unit, *errors, normalized, altered))
        return rows
