"""Limits a control loop to the policy's rate, so that limits per control step also hold per second."""

import logging
import time

logger = logging.getLogger("deftly")

RATE_TOLERANCE = 0.2
"""A loop whose period differs from the policy's by more than this fraction is reported."""
REPORT_STEP_COUNT = 8
"""The number of consecutive early or late steps after which a warning is logged."""


class RateLimiter:
    """In any interval of ``T`` seconds, `wait_for_step` returns at most ``T * rate + 1.5`` times.

    Args:
        rate: In Hz. None never waits.
    """

    def __init__(self, rate: float | None) -> None:
        self.rate = rate
        self._has_reported = False
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._early_count = 0
        self._late_count = 0

    def wait_for_step(self, *, report_early: bool = True) -> None:
        """Sleep until the next step's deadline. After a late step, at most half a period is recovered."""
        if self.rate is None:
            return
        period = 1 / self.rate
        now = time.monotonic()
        deadline = now if self._deadline is None else self._deadline
        if deadline > now:
            time.sleep(deadline - now)
        self._deadline = max(deadline, now - period / 2) + period
        is_early = report_early and deadline - now > RATE_TOLERANCE * period
        self._early_count = self._early_count + 1 if is_early else 0
        self._late_count = self._late_count + 1 if now - deadline > (0.5 + RATE_TOLERANCE) * period else 0
        if max(self._early_count, self._late_count) == REPORT_STEP_COUNT and not self._has_reported:
            self._has_reported = True
            if self._early_count:
                hint = "Run the loop at that rate. In a simulator, set realtime=False."
                logger.warning("The loop is faster than the policy's %g Hz, so each call waits. %s", self.rate, hint)
            else:
                logger.warning(
                    "The loop is slower than the policy's %g Hz, so motion differs from training.", self.rate
                )
