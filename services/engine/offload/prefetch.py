"""Reads a waiting sequence's cached prefix from disk before it is admitted, so that no step waits for the disk."""

from typing import NamedTuple

from transom.services.engine.sequence import Sequence, State
from transom.services.kvcache.tiers import Entry, Fetch, LowerTiers


class _Read(NamedTuple):
    sequence: Sequence
    fetch: Fetch
    deadline: float


class DiskPrefetcher:
    """Decides what to read; the disk's own thread does the reading. One read at a time bounds the memory taken."""

    def __init__(self, tiers: LowerTiers, timeout_seconds: float) -> None:
        self._tiers = tiers
        self._timeout_seconds = timeout_seconds
        self._read: _Read | None = None

    @property
    def is_busy(self) -> bool:
        return self._read is not None

    def is_reading(self, now: float) -> bool:
        """Whether there is a read that has neither ended nor been given up."""
        read = self._read
        return read is not None and read.fetch.payloads is None and now < read.deadline

    def start(self, sequence: Sequence, entries: list[Entry], now: float) -> None:
        fetch = Fetch(entries)
        self._read = _Read(sequence, fetch, now + self._timeout_seconds)
        self._tiers.moves.append(fetch)

    def blocks_read_for(self, sequence: Sequence, now: float) -> dict[Entry, bytes] | None:
        """All that the sequence is going to get from the disk, or None if that is still open."""
        read = self._read
        if read is None:
            return None
        if read.fetch.payloads is None:
            # While the disk hangs, every sequence goes on without it.
            return {} if now >= read.deadline else None
        return read.fetch.payloads if read.sequence is sequence else None

    def settle(self) -> None:
        """After a read: forget the blocks that were unreadable, and allow the next read once this one is used."""
        read = self._read
        if read is None or read.fetch.payloads is None:
            return
        for entry in read.fetch.entries:
            if entry not in read.fetch.payloads:
                self._tiers.drop_from_disk(entry)
        if read.sequence.state is not State.WAITING:
            self._read = None
