"""Counts in memory that all of a router's processes share."""

import fcntl
import mmap
import os
from collections import deque
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from typing import cast

from transom import TransomError
from transom.services.router.fleet.counts import Count, Counts, WorkerCounts

MAX_WORKERS = 8192
_ROWS_PER_WORKER = len(WorkerCounts._fields)
_PART_BYTES = 8


class CountTable:
    """A row for each count, with a part for each API server and a last one for the coordinator.

    Make it before forking. The pages of rows that are never used cost nothing.
    """

    def __init__(self, api_servers: int) -> None:
        self.api_servers = api_servers
        rows = 2 + 2 * api_servers + MAX_WORKERS * _ROWS_PER_WORKER
        size_bytes = rows * (api_servers + 1) * _PART_BYTES
        self.file = os.memfd_create("transom-counts")
        os.ftruncate(self.file, size_bytes)
        self._parts = memoryview(mmap.mmap(self.file, size_bytes)).cast("q")

    def rows(self) -> Iterator[MutableSequence[int]]:
        width = self.api_servers + 1
        for start in range(0, len(self._parts), width):
            yield cast(MutableSequence[int], self._parts[start : start + width])


class SharedCounts(Counts):
    """One process's view of the table.

    All processes see the same workers come and go in the same order, so they agree on each one's rows without a word.
    """

    def __init__(self, table: CountTable, process: int) -> None:
        self._file = table.file
        self._unused = (Count(row, process) for row in table.rows())
        self._workers_so_far = 0
        self._retired: deque[WorkerCounts] = deque()
        self.queued_requests = next(self._unused)
        self.picks = next(self._unused)
        self.connections = [next(self._unused) for _ in range(table.api_servers)]
        """How many each API server has open."""
        self.heartbeats = [next(self._unused) for _ in range(table.api_servers)]
        """Each API server's event loop keeps adding to its own."""

    def for_new_worker(self) -> WorkerCounts:
        if self._workers_so_far < MAX_WORKERS:
            self._workers_so_far += 1
            return WorkerCounts._make(next(self._unused) for _ in WorkerCounts._fields)
        # Rows are used again as late as can be, since a worker that has left may still be finishing requests.
        if not self._retired:
            raise TransomError(f"a router with several API servers can have at most {MAX_WORKERS} workers")
        return self._retired.popleft()

    def retire(self, counts: WorkerCounts) -> None:
        self._retired.append(counts)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        # Unlike a semaphore, a lock on a file is released if its holder dies.
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
