"""The host and disk tiers, which take what the device evicts, and the copies that the engine must make for them.

    device --evicted--> host --evicted--> disk --evicted--> deleted
       ^                  |                 |
       +------ a hit -----+-----------------+

Either tier also works without the other. Each keeps single blocks by key, and evicts the least recently used. A
prefix comes down whole, its tail first. So when a tier evicts part of a prefix, the rest is next in line. It passes
over the blocks of the claims in its share (retention.py).
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from transom.services.kvcache.claims import Claim, Share
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.layout import Layout

DISK_HEADER_BYTES = 108

Value = TypeVar("Value")


class Entry(NamedTuple):
    """Names a block in any tier."""

    group: int
    key: bytes


class Move(NamedTuple):
    """Asks the engine to copy a block. Moves must be made in order, and before anything else uses their pages."""

    source: Tier
    source_pages: Sequence[int]
    target: Tier | None
    """None asks for the block's file to be deleted."""
    target_pages: Sequence[int]
    entry: Entry
    payload: bytes | None = None
    """If the source is the disk: the block's bytes, which a Fetch has read."""


@dataclass(eq=False)
class Fetch:
    """Asks the engine to read blocks from disk, without holding up the step."""

    entries: list[Entry]
    payloads: dict[Entry, bytes] | None = None
    """None until the engine has finished reading. It leaves out the blocks whose files were not sound."""


class Zeroing(NamedTuple):
    """Asks the engine to fill pages of the device with zeros, in order with the moves."""

    pages: Sequence[int]


class CopyIn(NamedTuple):
    """Asks the engine to fill pages of the device with what has come from an outside store, in order with the moves."""

    pages: Sequence[int]
    payload: Any
    """An array with the axes (rank, page, byte)."""


@dataclass(eq=False)
class CopyOut:
    """Asks the engine to copy pages of the device for an outside store, in order with the moves."""

    pages: Sequence[int]
    copies: Any = None
    """A tensor on the host, with the axes (rank, page, byte). It may be read once the step has ended."""


Chore = Move | Fetch | Zeroing | CopyIn | CopyOut


class LowerTiers:
    """Decides what the host and the disk hold. It moves no bytes itself, but lists the copies in `moves`."""

    def __init__(
        self, layout: Layout, directory: Directory, host_pages: int, disk_bytes: int, retention_share: float
    ) -> None:
        self.moves: list[Chore] = []
        self.page_count = host_pages + disk_bytes // layout.page_bytes
        """About how many pages the two tiers can hold together."""
        self._directory = directory

        self.host: OrderedDict[Entry, list[int]] = OrderedDict()
        """The host's blocks with their pages, least recently used first."""
        self.free_host_pages = list(reversed(range(host_pages)))
        self._host_pages = host_pages
        self._pinned: dict[Entry, list[int]] = {}

        self.disk: OrderedDict[Entry, None] = OrderedDict()
        """The disk's blocks, least recently used first."""
        self.free_disk_bytes = disk_bytes
        self._disk_bytes = disk_bytes
        self._file_bytes = [group.pages_per_block * layout.page_bytes + DISK_HEADER_BYTES for group in layout.groups]

        pages_per_block = [group.pages_per_block for group in layout.groups]
        self.retained_on_host = Share(int(host_pages * retention_share), pages_per_block)
        self.retained_on_disk = Share(int(disk_bytes * retention_share), self._file_bytes)
        self.dropped_claims = 0
        """How many claims have found room in no share."""

    def adopt(self, entries: Iterable[Entry]) -> None:
        """Take over the files of an earlier run, given oldest first. Those beyond the quota are deleted."""
        for entry in entries:
            if self._fits_on_disk(entry):
                self._add_to_disk(entry)
            else:
                self._delete_file(entry)

    def offload(self, blocks: list[tuple[Entry, Sequence[int]]]) -> None:
        """Take copies of blocks that the device is about to evict, each given with its device pages."""
        # Renew the blocks that are here already, so that making room for the others does not evict them.
        for entry, _ in blocks:
            self.touch(entry)
        for entry, pages in blocks:
            if entry in self.host or entry in self._pinned:
                self.touch(entry)
                continue
            self._evict_from_host(len(pages))
            if len(self.free_host_pages) >= len(pages):
                self._copy_to_host(pages, entry)
            else:
                self._copy_to_disk(Tier.DEVICE, pages, entry)

    def adopt_claim(self, claim: Claim) -> bool:
        """Take over a claim of an earlier run, if all its files are still there and it fits."""
        has_files = all(block in self.disk for block in claim.blocks())
        return has_files and self.retained_on_disk.admit(claim) is not None

    def retain(self, claim: Claim, blocks: list[tuple[Entry, Sequence[int]]]) -> None:
        """Take over a claim from the device, if a share has room. Its blocks are given as for `offload`."""
        displaced = self.retained_on_host.admit(claim)
        if displaced is None:
            self._retain_on_disk(claim, Tier.DEVICE, blocks)
            return
        for each in displaced:
            on_host = [(Entry(*block), self._host_pages_of(Entry(*block))) for block in each.blocks()]
            self._retain_on_disk(each, Tier.HOST, [(entry, pages) for entry, pages in on_host if pages])
        self.offload(blocks)

    def _host_pages_of(self, entry: Entry) -> Sequence[int]:
        return self.host.get(entry) or self._pinned.get(entry, ())

    def _retain_on_disk(self, claim: Claim, source: Tier, blocks: list[tuple[Entry, Sequence[int]]]) -> None:
        displaced = self.retained_on_disk.admit(claim)
        if displaced is None:
            self.dropped_claims += 1
            return
        self.dropped_claims += len(displaced)
        for entry, pages in blocks:
            self._copy_to_disk(source, pages, entry)

    def clear(self) -> None:
        """Forget every block and claim, and have the files deleted."""
        self.retained_on_host.remove_all()
        self.retained_on_disk.remove_all()
        for entry in list(self.host):
            self._drop_from_host(entry)
        for entry in list(self.disk):
            self.drop_from_disk(entry)

    def touch(self, entry: Entry) -> None:
        """Make a block the most recently used of each tier that has it."""
        for queue in (self.host, self.disk):
            if entry in queue:
                queue.move_to_end(entry)

    @contextmanager
    def pinned(self, entries: list[Entry]) -> Iterator[dict[Entry, list[int]]]:
        """Keep the host from evicting those of `entries` that it has, and yield them with their host pages."""
        # They leave the queue meanwhile, and return to it as the most recently used, tail first.
        self._pinned = {entry: self.host.pop(entry) for entry in reversed(entries) if entry in self.host}
        yield self._pinned
        self.host.update(self._pinned)
        self._pinned = {}

    def drop_from_disk(self, entry: Entry) -> None:
        """Forget a block's file, if it has one, and have it deleted."""
        if entry not in self.disk:
            return
        del self.disk[entry]
        self.free_disk_bytes += self._file_bytes[entry.group]
        self._directory.remove(entry.group, entry.key, Tier.DISK)
        self._delete_file(entry)

    def _copy_to_host(self, device_pages: Sequence[int], entry: Entry) -> None:
        host_pages = [self.free_host_pages.pop() for _ in device_pages]
        self.host[entry] = host_pages
        self._directory.add(entry.group, entry.key, Tier.HOST)
        self.moves.append(Move(Tier.DEVICE, device_pages, Tier.HOST, host_pages, entry))

    def _evict_from_host(self, wanted_pages: int) -> None:
        """Pass blocks on to the disk until `wanted_pages` are free, or all that is left is pinned or claimed."""
        if wanted_pages > self._host_pages:
            return
        while len(self.free_host_pages) < wanted_pages:
            entry = _oldest_unclaimed(self.host, self.retained_on_host)
            if entry is None:
                return
            self._copy_to_disk(Tier.HOST, self.host[entry], entry)
            self._drop_from_host(entry)

    def _drop_from_host(self, entry: Entry) -> None:
        self.free_host_pages += reversed(self.host.pop(entry))
        self._directory.remove(entry.group, entry.key, Tier.HOST)

    def _copy_to_disk(self, source: Tier, pages: Sequence[int], entry: Entry) -> None:
        if entry in self.disk:
            self.disk.move_to_end(entry)
        elif self._fits_on_disk(entry):
            self._add_to_disk(entry)
            self.moves.append(Move(source, pages, Tier.DISK, (), entry))

    def _fits_on_disk(self, entry: Entry) -> bool:
        claimed = self.retained_on_disk
        return entry in claimed.holders or self._file_bytes[entry.group] <= self._disk_bytes - claimed.size

    def _add_to_disk(self, entry: Entry) -> None:
        """Count a block's file against the quota, after dropping as many of the oldest files as that takes."""
        file_bytes = self._file_bytes[entry.group]
        while self.free_disk_bytes < file_bytes:
            oldest = _oldest_unclaimed(self.disk, self.retained_on_disk)
            assert oldest is not None
            self.drop_from_disk(oldest)
        self.free_disk_bytes -= file_bytes
        self.disk[entry] = None
        self._directory.add(entry.group, entry.key, Tier.DISK)

    def _delete_file(self, entry: Entry) -> None:
        self.moves.append(Move(Tier.DISK, (), None, (), entry))


def _oldest_unclaimed(queue: OrderedDict[Entry, Value], share: Share) -> Entry | None:
    """Claimed blocks go to the back of the queue, so that the next search need not pass them again."""
    for _ in range(len(queue)):
        entry = next(iter(queue))
        if entry not in share.holders:
            return entry
        queue.move_to_end(entry)
    return None
