"""The numbers that routing and the request queue go by. No I/O, no clock.

They are kept apart because a router with several processes shares them: see `api_servers/shared_counts.py`.
"""

from collections.abc import MutableSequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class Count:
    """A sum with a part for each of the router's processes. Each writes only its own, so adding needs no lock."""

    def __init__(self, parts: MutableSequence[int], own_part: int) -> None:
        self._parts = parts
        self._own_part = own_part

    @property
    def total(self) -> int:
        return sum(self._parts)

    def add(self, amount: int) -> None:
        self._parts[self._own_part] += amount


class WorkerCounts(NamedTuple):
    """The load that this router has put on one worker, when it last picked it, and what quarantine needs."""

    requests: Count
    queued_tokens: Count
    last_pick: Count
    trials: Count
    """Of requests in quarantine, of which it has one at most."""
    losses: Count
    """How often a request has lost it."""
    moving_bytes: Count
    """The KV of the streams that are moving to it."""
    moved_bytes: Count
    """That of all which have ever arrived."""


class Counts:
    """The counts of a router that is one process."""

    def __init__(self) -> None:
        self.queued_requests = Count([0], 0)
        self.picks = Count([0], 0)
        """How often routing has picked a worker."""

    def for_new_worker(self) -> WorkerCounts:
        return WorkerCounts._make(Count([0], 0) for _ in WorkerCounts._fields)

    def retire(self, counts: WorkerCounts) -> None:
        """Take back the counts of a worker that has left."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Keep other processes from deciding by the counts while this one does, and adds what it has decided."""
        return nullcontext()
