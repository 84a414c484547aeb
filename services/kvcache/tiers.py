"""The host and disk tiers: blocks by key, least recently used first, and the copies that the engine must make.

A prefix goes down whole, its tail first. So when a tier evicts part of one, the rest is next in line.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.layout import Layout

DISK_HEADER_BYTES = 108


class Entry(NamedTuple):
    group: int
    key: bytes


class Move(NamedTuple):
    """Copy a block. Moves must be made in order, and before anything else reads or writes their pages."""

    source: Tier
    source_pages: Sequence[int]
    target: Tier | None
    """None deletes a file."""
    target_pages: Sequence[int]
    entry: Entry
    payload: bytes | None = None
    """From disk: the bytes, which a Fetch has read."""


@dataclass(eq=False)
class Fetch:
    """Read blocks from disk, without holding up the step. The engine sets `payloads` to those that were sound."""

    entries: list[Entry]
    payloads: dict[Entry, bytes] | None = None


class LowerTiers:
    def __init__(self, layout: Layout, directory: Directory, host_pages: int, disk_bytes: int) -> None:
        self.moves: list[Move | Fetch] = []
        self.host: OrderedDict[Entry, list[int]] = OrderedDict()
        self.disk: OrderedDict[Entry, None] = OrderedDict()
        self.free_host_pages = list(reversed(range(host_pages)))
        self.free_disk_bytes = disk_bytes
        self._directory = directory
        self._pinned: dict[Entry, list[int]] = {}
        self._file_bytes = [group.pages_per_block * layout.page_bytes + DISK_HEADER_BYTES for group in layout.groups]
        self._host_pages, self._disk_bytes = host_pages, disk_bytes
        self.page_count = host_pages + disk_bytes // layout.page_bytes

    def adopt(self, entries: Iterable[Entry]) -> None:
        """Take over the files of an earlier run, oldest first."""
        for entry in entries:
            if not self._make_disk_room(entry):
                self.moves.append(Move(Tier.DISK, (), None, (), entry))

    def save(self, blocks: list[tuple[Entry, Sequence[int]]]) -> None:
        """Take copies of the device's blocks, given with their pages."""
        for entry, _ in blocks:
            self.touch(entry)
        for entry, pages in blocks:
            if entry in self.host or entry in self._pinned:
                self.touch(entry)
            elif self._make_host_room(len(pages)):
                self.host[entry] = [self.free_host_pages.pop() for _ in pages]
                self._directory.add(*entry, Tier.HOST)
                self.moves.append(Move(Tier.DEVICE, pages, Tier.HOST, self.host[entry], entry))
            else:
                self._save_to_disk(Tier.DEVICE, pages, entry)

    def touch(self, entry: Entry) -> None:
        for queue in (self.host, self.disk):
            if entry in queue:
                queue.move_to_end(entry)

    @contextmanager
    def pinning(self, entries: list[Entry]) -> Iterator[dict[Entry, list[int]]]:
        """The host pages of those of `entries` that have some, safe from eviction for the while."""
        self._pinned = {entry: self.host.pop(entry) for entry in reversed(entries) if entry in self.host}
        yield self._pinned
        self.host.update(self._pinned)
        self._pinned = {}

    def drop_from_disk(self, entry: Entry) -> None:
        if entry in self.disk:
            del self.disk[entry]
            self.free_disk_bytes += self._file_bytes[entry.group]
            self._directory.remove(*entry, Tier.DISK)
            self.moves.append(Move(Tier.DISK, (), None, (), entry))

    def _make_host_room(self, pages: int) -> bool:
        while len(self.free_host_pages) < pages <= self._host_pages and self.host:
            entry, held = self.host.popitem(last=False)
            self._save_to_disk(Tier.HOST, held, entry)
            self._directory.remove(*entry, Tier.HOST)
            self.free_host_pages += reversed(held)
        return len(self.free_host_pages) >= pages

    def _save_to_disk(self, source: Tier, pages: Sequence[int], entry: Entry) -> None:
        if entry in self.disk:
            self.disk.move_to_end(entry)
        elif self._make_disk_room(entry):
            self.moves.append(Move(source, pages, Tier.DISK, (), entry))

    def _make_disk_room(self, entry: Entry) -> bool:
        if (size := self._file_bytes[entry.group]) > self._disk_bytes:
            return False
        while self.free_disk_bytes < size:
            self.drop_from_disk(next(iter(self.disk)))
        self.free_disk_bytes -= size
        self.disk[entry] = None
        self._directory.add(*entry, Tier.DISK)
        return True
