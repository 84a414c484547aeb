"""Ends a worker whose step never returns, so that it is restarted."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from transom.services.engine.loop import TICKS_PER_TIMEOUT, StepLoop

log = logging.getLogger(__name__)

_LONGEST_TICK_SECONDS = 1.0


class StepLimit(NamedTuple):
    """How many times --step-timeout a step may last, and how the worker is then ended, given the reason."""

    timeouts: int
    end_worker: Callable[[str], None]
    step_name: str = "a step"

    async def enforce(self, loop: StepLoop) -> None:
        tick_seconds = min(loop.step_timeout_seconds / TICKS_PER_TIMEOUT, _LONGEST_TICK_SECONDS)
        counted_seconds = 0.0
        while counted_seconds < self.timeouts * loop.step_timeout_seconds:
            await asyncio.sleep(tick_seconds)
            # Counting ticks, rather than only reading the clock, leaves out a pause of the whole worker.
            counted_seconds = min(counted_seconds + tick_seconds, loop.step_seconds)
        times = f"{self.timeouts} times " if self.timeouts > 1 else ""
        self.end_worker(f"{self.step_name} has lasted {times}--step-timeout")


def _exit(reason: str) -> NoReturn:
    log.error("%s, so this worker exits", reason)
    os._exit(1)


LIMIT_OF_A_SINGLE_RANK = StepLimit(3, _exit)
"""It waits for nobody, so its step may only be slow. Meanwhile it fails /live, and its requests move."""
