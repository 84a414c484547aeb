"""How long a sequence waits for the store, and when it does not ask at all."""

from collections.abc import Callable

from transom.services.engine.stats import MovingAverage

LEAST_WAIT_SECONDS = 0.5
"""A busy host can take this long over anything."""
UNNOTICED_SECONDS = 0.05
LATE_IN_A_ROW = 4
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 16.0
_TIMER_SLACK_SECONDS = 0.01  # A timer can fire a little early.


class Patience:
    """A sequence waits for about as long as computing would take. A store that is not worth that is left alone."""

    def __init__(
        self, prefill_token: MovingAverage, longest_seconds: float, tick_after: Callable[[float], None]
    ) -> None:
        self._tick_after = tick_after
        self._prefill_token = prefill_token
        self._longest_seconds = longest_seconds
        self._late_in_a_row = 0
        self._pause_seconds = 0.0
        self._paused_until = float("-inf")

    def is_paused(self, now: float) -> bool:
        return now < self._paused_until

    def set_deadline(self, tokens: int, now: float, waited_seconds: float = 0.0) -> float:
        """When to stop waiting for that many tokens. The engine gets a tick at that time."""
        seconds = min(max(LEAST_WAIT_SECONDS, self._computing_seconds(tokens)), self._longest_seconds)
        seconds_left = max(0.0, seconds - waited_seconds)
        self._tick_after(seconds_left + _TIMER_SLACK_SECONDS)
        return now + seconds_left

    def on_answered(self, tokens: int, waited_seconds: float, now: float) -> None:
        """A wait for that many tokens has ended in time, with them or without."""
        is_late = waited_seconds > max(UNNOTICED_SECONDS, self._computing_seconds(tokens))
        self._late_in_a_row = self._late_in_a_row + 1 if is_late else 0
        if self._late_in_a_row >= LATE_IN_A_ROW:
            self.pause(now)

    def pause(self, now: float) -> None:
        """Each pause is twice as long as the last, unless that was long ago."""
        if self.is_paused(now):
            return
        if now > self._paused_until + LONGEST_PAUSE_SECONDS:
            self._pause_seconds = 0.0
        self._pause_seconds = min(max(FIRST_PAUSE_SECONDS, 2 * self._pause_seconds), LONGEST_PAUSE_SECONDS)
        self._paused_until = now + self._pause_seconds

    def _computing_seconds(self, tokens: int) -> float:
        """A worker that has yet to prefill anything trusts the store."""
        return tokens * self._prefill_token.seconds or self._longest_seconds
