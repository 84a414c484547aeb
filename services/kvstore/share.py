"""Bounds what one replica retains in the store, so that clients who retain everything leave room for the others.

A store evicts by its own rules, and cannot tell whose entries it has. So each replica counts those whose lives it has
lengthened, until the added time has passed. From then on they expire no later than one that is written afresh.
"""

from heapq import heappop, heappush

MOST_ENTRIES = 1 << 18
"""Small entries take little of the share, so that alone would not bound them."""


class RetentionShare:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._size_bytes = 0
        self._ends: dict[bytes, float] = {}
        self._queue: list[tuple[float, bytes, int]] = []
        """A heap of each entry's end, key and size. A renewal leaves the earlier end in here."""

    def admit(self, key: bytes, size_bytes: int, seconds: float, now: float) -> bool:
        """Whether an entry may live that much longer than others. One that is in the share always may."""
        if key not in self._ends:
            if self.size_at(now) + size_bytes > self.limit_bytes or len(self._ends) == MOST_ENTRIES:
                return False
            self._size_bytes += size_bytes
            heappush(self._queue, (now + seconds, key, size_bytes))
        self._ends[key] = max(now + seconds, self._ends.get(key, now))
        return True

    def size_at(self, now: float) -> int:
        while self._queue and self._queue[0][0] <= now:
            _, key, size_bytes = heappop(self._queue)
            if self._ends[key] > now:
                heappush(self._queue, (self._ends[key], key, size_bytes))
            else:
                del self._ends[key]
                self._size_bytes -= size_bytes
        return self._size_bytes
