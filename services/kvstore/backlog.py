"""What waits for the store, within bounds, and in which order it goes: lookups, then reads, then writes."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from transom.services.kvstore.entries import Write

MOST_READ_BYTES = 2 << 30
MOST_UNWRITTEN_BYTES = 1 << 30
# A batch is one call of the connector. It is small, so that a lookup never waits long for a thread.
BATCH_BYTES = 4 << 20
BATCH_ENTRIES = 512
# What an entry takes besides its payload. It bounds the entries that have none.
_ENTRY_BYTES = 256


@dataclass(eq=False)
class Query:
    """A lookup or a read, for which somebody waits."""

    operation: Literal["exists", "get"]
    sizes: Mapping[bytes, int]
    deadline: float
    future: Future[Any] = field(default_factory=Future)
    found: dict[bytes, memoryview | None] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)
    unsent: deque[dict[bytes, int]] = field(default_factory=deque)
    unanswered_batches: int = 0
    size_bytes: int = 0


@dataclass(eq=False)
class Batch:
    """A part of a query, or some writes, or else a probe."""

    deadline: float
    query: Query | None = None
    sizes: Mapping[bytes, int] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)

    @property
    def is_probe(self) -> bool:
        return self.query is None and not self.writes


class Backlog:
    def __init__(self) -> None:
        self.queries: list[Query] = []
        self.unwritten_bytes = 0
        """Of the writes that wait, and of those that have been taken and not released."""
        self._writes: deque[Write] = deque()
        self._read_bytes = 0

    def add_query(self, query: Query) -> bool:
        """Queue as much of its beginning as there is room for, and return whether that is anything."""
        for sizes in _batches(query.sizes):
            size_bytes = sum(sizes.values()) + len(sizes) * _ENTRY_BYTES
            if self._read_bytes + size_bytes > MOST_READ_BYTES:
                break
            self._read_bytes += size_bytes
            query.size_bytes += size_bytes
            query.unsent.append(sizes)
        query.unanswered_batches = len(query.unsent)
        if query.unsent:
            self.queries.append(query)
        return bool(query.unsent)

    def remove_query(self, query: Query) -> None:
        if query in self.queries:
            self.queries.remove(query)
            self._read_bytes -= query.size_bytes

    def take_query_batch(self, deadline: float) -> Batch | None:
        waiting = [query for query in self.queries if query.unsent]
        query = min(waiting, key=lambda each: each.operation == "get", default=None)
        return None if query is None else Batch(deadline, query, query.unsent.popleft())

    def has_room_for(self, payload_bytes: int) -> bool:
        return self.unwritten_bytes + payload_bytes + _ENTRY_BYTES <= MOST_UNWRITTEN_BYTES

    def add_write(self, write: Write) -> None:
        self._writes.append(write)
        self.unwritten_bytes += _size_of(write)

    def take_write_batch(self, deadline: float) -> Batch | None:
        writes: list[Write] = []
        size_bytes = 0
        while self._writes and size_bytes < BATCH_BYTES and len(writes) < BATCH_ENTRIES:
            writes.append(self._writes.popleft())
            size_bytes += _size_of(writes[-1])
        return Batch(deadline, writes=writes) if writes else None

    def take_all_writes(self) -> list[Write]:
        writes = list(self._writes)
        self._writes.clear()
        return writes

    def release(self, writes: list[Write]) -> None:
        self.unwritten_bytes -= sum(map(_size_of, writes))


def _size_of(write: Write) -> int:
    return len(write.payload or b"") + _ENTRY_BYTES


def _batches(sizes: Mapping[bytes, int]) -> Iterator[dict[bytes, int]]:
    batch: dict[bytes, int] = {}
    batch_bytes = 0
    for key, size_bytes in sizes.items():
        batch[key] = size_bytes
        batch_bytes += size_bytes
        if batch_bytes >= BATCH_BYTES or len(batch) == BATCH_ENTRIES:
            yield batch
            batch, batch_bytes = {}, 0
    if batch:
        yield batch
