"""Notices when a stream has been silent for long, at the cost of one reading of the clock for each write."""

import asyncio
from collections.abc import Callable

_SHORTEST_WAIT_SECONDS = 0.01


class SilenceTimer:
    """Sets `has_expired`, and calls `on_expiry`, once `seconds` have passed since the last `reset`.

    A reset moves no timer. The one timer finds out when it fires how much longer it has to wait.
    """

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self.has_expired = False
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._reset_at = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._check) if seconds else None

    def reset(self) -> None:
        self.has_expired = False
        self._reset_at = self._loop.time()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        remaining = self._reset_at + self._seconds - self._loop.time()
        if remaining <= 0:
            self.has_expired = True
            self._on_expiry()
            remaining = self._seconds
        self._timer = self._loop.call_later(max(remaining, _SHORTEST_WAIT_SECONDS), self._check)
