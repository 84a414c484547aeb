"""A circuit breaker: it says when to try a failing store again, and which of its failures deserve a line in the log."""

import math

SHORTEST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 8.0
# A store that fails again within this time has not recovered: the pause goes on growing, and the log stays quiet.
CALM_SECONDS = 60.0


class Breaker:
    def __init__(self) -> None:
        self.is_open = False
        self.retry_at = -math.inf
        self._pause = SHORTEST_PAUSE_SECONDS
        self._reported_at = -math.inf
        self._is_reported = False

    def fail(self, now: float) -> bool:
        """Open the breaker, and return whether to report that."""
        # Calls that were in flight together are one failure.
        if now >= self.retry_at:
            is_relapse = now - self.retry_at < CALM_SECONDS
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS) if is_relapse else SHORTEST_PAUSE_SECONDS
            self.retry_at = now + self._pause
        self.is_open = True
        if self._is_reported or now - self._reported_at < CALM_SECONDS:
            return False
        self._is_reported = True
        self._reported_at = now
        return True

    def succeed(self) -> bool:
        """Close the breaker, and return whether to report that."""
        was_reported = self._is_reported
        self.is_open = self._is_reported = False
        return was_reported
