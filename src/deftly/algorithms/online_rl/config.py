"""The options and the result of `deftly finetune --env`. Needs no torch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from deftly.errors import require_choice, require_range
from deftly.training.config import TrainingConfig


class MethodSpec(NamedTuple):
    updates_per_round: int
    exploration_range: tuple[float, float]
    """The default exploration for a policy that never fails, and for one that always does."""
    max_noise_scale: float = 2.0
    """The most that the result samples with."""


METHODS = {
    "dsrl": MethodSpec(64, (0.02, 0.6)),
    "rwr": MethodSpec(40, (0.5, 0.5), max_noise_scale=0.5),
    "dppo": MethodSpec(24, (0.04, 0.5)),
}
TIMEOUT_FACTOR = 2.0
"""Of the median length of a success."""
RWR_MIN_FAILURE_RATE = 0.25
ROUND_LOG_NAME = "rounds.json"


@dataclass(frozen=True)
class OnlineConfig:
    """Every option of `deftly finetune --env`."""

    method: str = "auto"
    """dsrl steers the noise of any policy; rwr imitates its successes; dppo follows its policy gradient. auto takes
    rwr for a behavior-cloning run that sometimes succeeds but fails over a quarter of its episodes, and else dsrl."""
    instruction: str | None = None
    """The instruction for a policy that takes one, in place of the task's own."""
    rounds: int = 400
    """The maximum. Each collects some episodes and learns from them. Training stops sooner if they all succeed."""
    episodes: int = 48
    """In each round."""
    minutes: float = 13.0
    """The time after which no round begins."""
    check_episodes: int = 200
    """On which the result is compared with the policy that it started from."""
    discount: float = 0.995
    """The discount factor per step."""
    exploration: float | None = None
    """The noise on actions, in standard deviations of the demonstrated ones. Default: more if the policy fails more."""
    max_episode_steps: int | None = None
    """The timeout of a training episode. Default: twice as many steps as a success usually takes."""
    learning_rate: float = 1e-3
    """The peak. In dppo, the policy's own weights get a tenth of it."""
    batch_size: int = 256
    """Chunks in each update."""
    seed: int = 0
    """Seeds the initial states and the noise."""

    def __post_init__(self) -> None:
        require_choice("method", self.method, ["auto", *METHODS])
        for name in ("rounds", "episodes", "check_episodes"):
            require_range(name, getattr(self, name), 1, 10_000)
        require_range("minutes", self.minutes, 0, 100_000)
        require_range("discount", self.discount, 0, 0.9999)
        require_range("exploration", self.exploration_std, 0.001, 10)
        require_range("max_episode_steps", 1 if self.max_episode_steps is None else self.max_episode_steps, 1, 10**9)
        self.build_training_config()

    @property
    def method_spec(self) -> MethodSpec:
        return METHODS["dsrl" if self.method == "auto" else self.method]

    @property
    def exploration_std(self) -> float:
        return self.method_spec.exploration_range[0] if self.exploration is None else self.exploration

    def resolve_defaults(self, failure_rate: float | None, success_lengths: Sequence[int], supports_rwr: bool) -> Self:
        """Fill in the defaults from how the initial policy performs: the more it fails, the more it must explore."""
        if self.method == "auto":
            prefers_rwr = supports_rwr and failure_rate is not None and RWR_MIN_FAILURE_RATE < failure_rate < 1
            resolved = replace(self, method="rwr" if prefers_rwr else "dsrl")
            return resolved.resolve_defaults(failure_rate, success_lengths, supports_rwr)
        low, high = self.method_spec.exploration_range
        exploration = low + (high - low) * (0.25 if failure_rate is None else failure_rate)
        timeout = round(TIMEOUT_FACTOR * statistics.median(success_lengths)) if len(success_lengths) >= 5 else None
        return replace(
            self, exploration=self.exploration or exploration, max_episode_steps=self.max_episode_steps or timeout
        )

    def build_training_config(self) -> TrainingConfig:
        # In bfloat16, rounding alone would move the policy ratio off 1.
        step_count = self.rounds * self.method_spec.updates_per_round
        return TrainingConfig(step_count, self.batch_size, "auto", self.learning_rate, 0.01, 0.98, "float32", self.seed)


@dataclass(frozen=True)
class TuningResult:
    """What `finetune` in a simulator reports. The figures are those of its own check; `eval` gives independent ones."""

    run: str
    report: str
    improved: bool
    """If False, the run holds the policy that it started from."""
    rounds: int
    ticks: int
    """The simulator steps of training."""
    seconds: float
    episodes: int
    successes_before: int | None
    successes_after: int | None
    score_before: float
    score_after: float

    def format_rows(self) -> list[tuple[str, str]]:
        def format_outcome(successes: int | None, score: float) -> str:
            return f"{successes} of {self.episodes} succeed, " * (successes is not None) + f"score {score:.3f}"

        kept = "the tuned policy" if self.improved else "the initial policy: the tuned one is not clearly better"
        return [
            ("Trained", f"{self.rounds} rounds, {self.ticks:,} simulator steps, {self.seconds:.0f} s"),
            ("Before", format_outcome(self.successes_before, self.score_before)),
            ("After", format_outcome(self.successes_after, self.score_after)),
            ("Kept", kept),
        ]
