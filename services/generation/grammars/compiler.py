"""Decides when each grammar may compile, so that few do at once and yet none waits behind far slower ones.

What a grammar will cost is not known beforehand. So it starts in the quickest lane, and moves to the next when it has
used up that lane's CPU time. If the next lane is full, its process is ended, and it waits there to start again.
"""

import asyncio
import logging
import math
import os
from contextlib import AsyncExitStack
from typing import NamedTuple

from transom.services.generation.grammars.launcher import Connection, Launcher
from transom.services.generation.grammars.messages import Kind
from transom.services.generation.validation import RejectedError

log = logging.getLogger(__name__)

# Only a frozen process is silent for so long.
SILENCE_SECONDS = 60.0
# A longer text is unlikely to get through the first lane, which runs at normal priority, and so does not try.
_LONGEST_QUICK_TEXT = 32 << 10
_MAX_PLACES_IN_SLOW_LANE = 8


class _Lane(NamedTuple):
    cpu_seconds: float
    """A grammar leaves the lane at the first tick of its CPU time that is beyond this."""
    places: asyncio.Semaphore


class Compiled(NamedTuple):
    connection: Connection
    first_mask: bytes
    memory_bytes: int


class Compiler:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        places = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MAX_PLACES_IN_SLOW_LANE)
        self._lanes = [
            _Lane(0, asyncio.Semaphore(2 * places)),
            _Lane(0.25, asyncio.Semaphore(places)),
            _Lane(math.inf, asyncio.Semaphore(places)),
        ]

    async def compile(self, lark: str, process: AsyncExitStack) -> Compiled:
        """Compile a grammar in a new process, which lives until `process` is closed.

        Raises RejectedError, ConnectionError if the process dies, and TimeoutError if it is silent.
        """
        lanes = self._lanes if len(lark) <= _LONGEST_QUICK_TEXT else self._lanes[1:]
        connection = None
        for lane in lanes:
            if lane.places.locked():
                await process.aclose()
                connection = None
            async with lane.places:
                if connection is None:
                    connection = await process.enter_async_context(self._launcher.launch())
                    is_low_priority = lane is not self._lanes[0]
                    connection.send((lark, is_low_priority))
                compiled = await _until_compiled(connection, lane.cpu_seconds)
            if compiled is not None:
                log.info("compiled a grammar of %d characters", len(lark))
                return compiled
        raise AssertionError("no grammar leaves the last lane")


async def _until_compiled(connection: Connection, cpu_seconds: float) -> Compiled | None:
    """Wait for the compilation to end. Returns None if it goes beyond `cpu_seconds`."""
    memory_bytes = 0
    while True:
        async with asyncio.timeout(SILENCE_SECONDS):
            kind, _, value = await connection.receive()
        if kind == Kind.MASK:
            return Compiled(connection, bytes(value), memory_bytes)
        if kind == Kind.FAULT:
            raise RejectedError(value)
        if kind == Kind.MEMORY:
            memory_bytes = value
        elif value > cpu_seconds:
            return None
