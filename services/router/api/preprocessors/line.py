"""The line in which bodies wait for a lane's processes."""

import asyncio
import heapq
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# A body counts as having come this much later for each MiB. So smaller ones pass it, but not for ever.
SECONDS_PER_MIB = 1.0


class Line:
    """A semaphore whose waiters go smallest first."""

    def __init__(self, places: int) -> None:
        self._free_places = places
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    @asynccontextmanager
    async def place(self, size_bytes: int) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        due_at = time.monotonic() + SECONDS_PER_MIB * size_bytes / (1 << 20)
        heapq.heappush(self._waiting, (due_at, next(self._numbers), turn))
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free_places += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free_places and self._waiting:
            *_, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._free_places -= 1
                turn.set_result(None)
