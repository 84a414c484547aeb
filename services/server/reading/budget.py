"""Bounds the memory of all the request bodies that a process holds, from their first byte until they are parsed.

There are two bounds. A large body is read only once there is room for all of it, and until then it waits in the
kernel and at its client. The others are read at once, since they would take as much memory waiting. If the sum of
all gets too large, the oldest unfinished bodies are given up, so that those which never end keep nobody out.
"""

import asyncio
import ctypes
from collections.abc import Callable
from io import BytesIO

SMALL_BODY_BYTES = 64 << 10
LARGE_BODY_BYTES = 512 << 10
# A full default queue of prompts of 50,000 tokens fits, with room left for small bodies.
MAX_HELD_BYTES = 216 << 20
KEPT_FOR_SMALL_BYTES = 4 << 20
MAX_LARGE_BYTES = 80 << 20
# What an unfinished request takes besides its body, and what uvicorn reads ahead of one that waits.
REQUEST_BYTES = 16 << 10
READ_AHEAD_BYTES = 320 << 10
_BYTES_BETWEEN_TRIMS = 16 << 20


class BodiesFullError(Exception):
    """There is no room for this body."""


class BodyBudget:
    def __init__(self) -> None:
        self.held_bytes = 0
        self.reserved_bytes = 0
        """The whole sizes of the large bodies that are being read or parsed."""
        self.unfinished: dict[HeldBody, None] = {}
        """Oldest first."""
        self.has_more_room = asyncio.Event()
        self._unclaimed_bytes = 0
        self._untrimmed_bytes = 0

    def make_room_for_read(self, size: int) -> bool:
        """Count bytes that have just come, until their handler's next turn. Return whether they fit.

        One turn of the event loop may read from thousands of connections before any handler runs.
        """
        if self._unclaimed_bytes == 0:
            asyncio.get_running_loop().call_soon(self._end_turn)
        while self.held_bytes + self._unclaimed_bytes + size > MAX_HELD_BYTES:
            if not self.unfinished:
                return False
            self.give_up_oldest()
        self._unclaimed_bytes += size
        return True

    def give_up_oldest(self) -> None:
        oldest = next(iter(self.unfinished))
        self._count_churn(oldest.size)
        oldest.give_up()

    def _count_churn(self, size: int) -> None:
        """The holes that thousands of growing and dropped bodies leave in the heap would take half as much again."""
        self._untrimmed_bytes += size
        is_crowded = self.held_bytes + self._unclaimed_bytes > MAX_HELD_BYTES // 2
        if is_crowded and self._untrimmed_bytes > _BYTES_BETWEEN_TRIMS:
            ctypes.CDLL(None).malloc_trim(0)
            self._untrimmed_bytes = 0

    def _end_turn(self) -> None:
        self._count_churn(self._unclaimed_bytes)
        self._unclaimed_bytes = 0

    def has_room_for_large(self, size: int) -> bool:
        """Each must leave as much room as it takes, so that the largest cannot keep out the less large."""
        return self.reserved_bytes == 0 or self.reserved_bytes + 2 * size <= MAX_LARGE_BYTES


class HeldBody:
    """One body, and its part of the budget. `interrupt` is called if it is given up for another."""

    def __init__(self, budget: BodyBudget, interrupt: Callable[[], None]) -> None:
        self.size = 0
        self.is_given_up = False
        self._budget = budget
        self._interrupt = interrupt
        self._buffer = BytesIO()
        self._held_bytes = 0
        self._reserved_bytes = 0

    @property
    def has_reservation(self) -> bool:
        return self._reserved_bytes > 0

    async def reserve(self, size: int, wait_seconds: float) -> None:
        """Wait until there is room for a large body. Raises BodiesFullError."""
        budget = self._budget
        self._hold(self.size + READ_AHEAD_BYTES)
        try:
            async with asyncio.timeout(wait_seconds):
                while not budget.has_room_for_large(size):
                    budget.has_more_room.clear()
                    await budget.has_more_room.wait()
        except TimeoutError:
            raise BodiesFullError from None
        self._reserved_bytes = size
        budget.reserved_bytes += size

    def add(self, data: bytes) -> None:
        """Raises BodiesFullError."""
        self.size += len(data)
        self._hold(self.size)
        self._buffer.write(data)

    def finish(self) -> bytes:
        """Hand over the whole body. It counts until `release`, and is no longer given up."""
        self._budget.unfinished.pop(self, None)
        with self._buffer:
            return self._buffer.getvalue()

    def release(self) -> None:
        budget = self._budget
        budget.unfinished.pop(self, None)
        budget.held_bytes -= self._held_bytes
        budget.reserved_bytes -= self._reserved_bytes
        if self._reserved_bytes:
            budget.has_more_room.set()
        self._held_bytes = self._reserved_bytes = 0
        self._buffer.close()

    def give_up(self) -> None:
        self.is_given_up = True
        self.release()
        self._interrupt()

    def _hold(self, size: int) -> None:
        budget = self._budget
        if not self.is_given_up:
            budget.unfinished[self] = None
            budget.held_bytes += REQUEST_BYTES + size - self._held_bytes
            self._held_bytes = REQUEST_BYTES + size
        limit = MAX_HELD_BYTES if size <= SMALL_BODY_BYTES else MAX_HELD_BYTES - KEPT_FOR_SMALL_BYTES
        while budget.held_bytes > limit and not self.is_given_up:
            budget.give_up_oldest()
        if self.is_given_up:
            raise BodiesFullError
