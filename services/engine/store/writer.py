"""Writes computed KV through to the store, so that it outlives a worker that is killed.

    select ─▶ Lookup: which does the store lack? ─▶ CopyOut, in a step ─▶ Save

Nothing here has a reference to a block, so a slow store takes no room from requests. An entry's blocks are looked up
in the prefix tree at the moment that their copy is asked for, and whatever reuses their pages comes after that copy.
An entry that has been evicted by then is dropped.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from transom.proto.retention import Ranges, retention_at
from transom.services.engine.store.entries import ENTRIES_AT_ONCE, Run, block_bytes
from transom.services.engine.store.jobs import Driver, Lookup, Save
from transom.services.engine.store.selection import Candidate
from transom.services.engine.store.totals import Totals
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.tiers import CopyOut

MOST_STEP_BYTES = 32 << 20
"""Of the copies that steps have yet to make."""
MOST_UNSAVED_BYTES = 128 << 20
SAVE_BYTES = 16 << 20
MOST_QUEUED_ENTRIES = 1 << 17
# Many prompts begin alike, so the store is asked about an entry only this often.
RECENT_SECONDS = 10.0


class _Item(NamedTuple):
    candidate: Candidate
    retain_seconds: float
    overwrites: bool


class _Question(NamedTuple):
    items: list[_Item]
    go_on: Callable[[], None] | None
    """Asks about the same sequence's next entries, if it has more."""


@dataclass
class _Gathering:
    """Neighbouring entries that one copy serves."""

    first: _Item
    items: list[_Item]
    blocks: list[int]

    def fits(self, item: _Item, blocks: list[int]) -> bool:
        first, candidate = self.first, item.candidate
        has_same_terms = (first.retain_seconds, first.overwrites) == (item.retain_seconds, item.overwrites)
        offset = candidate.positions.start - first.candidate.positions.start
        if candidate.group != first.candidate.group or not has_same_terms or not 0 <= offset <= len(self.blocks):
            return False
        return all(ours == its for ours, its in zip(self.blocks[offset:], blocks, strict=False))

    def blocks_with(self, item: _Item, blocks: list[int]) -> list[int]:
        """Those of an item's blocks that it lacks."""
        return blocks[self.first.candidate.positions.start + len(self.blocks) - item.candidate.positions.start :]

    def as_save(self) -> Save:
        first = self.first.candidate
        positions = range(first.positions.start, first.positions.start + len(self.blocks))
        run = Run(first.group, positions, [item.candidate.entry for item in self.items])
        return Save(run, None, self.first.retain_seconds, self.first.overwrites)


class Writer:
    def __init__(self, cache: CacheManager, driver: Driver, totals: Totals) -> None:
        self._cache = cache
        self._driver = driver
        self._totals = totals
        self._asking: dict[Lookup, _Question] = {}
        self._queue: deque[_Item] = deque()
        self._copying: dict[CopyOut, Save] = {}
        self._saving: list[Save] = []
        self._recent: dict[bytes, float] = {}
        """The entries that the store has or is about to get, each with its `retain_seconds`."""
        self._recent_since = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._asking or self._queue or self._copying or self._saving)

    def write(self, candidates: Iterator[Candidate], retention: Ranges, overwrites: bool) -> None:
        """Ask about the first candidates. The next are listed when the answer has come."""
        listed = list(islice(candidates, ENTRIES_AT_ONCE))
        items = self._items_of(listed, retention, overwrites)
        room = MOST_QUEUED_ENTRIES - len(self._queue) - sum(len(each.items) for each in self._asking.values())
        has_more = len(listed) == ENTRIES_AT_ONCE and len(items) <= room
        self._totals.dropped_entries += len(items[room:])
        del items[room:]
        self._recent |= {item.candidate.entry.key: item.retain_seconds for item in items}
        if overwrites:
            self._queue += items
            items = []
        if items or has_more:
            lookup = Lookup([item.candidate.entry.key for item in items])
            go_on = partial(self.write, candidates, retention, overwrites) if has_more else None
            self._asking[lookup] = _Question(items, go_on)
            self._driver.start(lookup)

    def poll(self, now: float) -> None:
        if now - self._recent_since > RECENT_SECONDS or len(self._recent) > MOST_QUEUED_ENTRIES:
            self._recent.clear()
            self._recent_since = now
        for lookup in [lookup for lookup in self._asking if lookup.has_ended]:
            question = self._asking.pop(lookup)
            self._on_answer(question.items, lookup.present)
            if question.go_on is not None:
                question.go_on()
        for save in [save for save in self._saving if save.has_ended]:
            self._saving.remove(save)
            if save.has_failed:
                self._give_up()
        while self._queue and self._try_to_copy():
            pass

    def on_copied(self, copy: CopyOut) -> None:
        save = self._copying.pop(copy)
        save.blocks = copy.copies
        self._saving.append(save)
        self._driver.start(save)

    def _items_of(self, candidates: list[Candidate], retention: Ranges, overwrites: bool) -> list[_Item]:
        items = []
        for candidate in candidates:
            terms = retention_at(retention, candidate.entry.end) if retention else None
            if terms is not None and terms.is_expendable:
                continue
            retain_seconds = terms.seconds if terms else 0.0
            if overwrites or self._recent.get(candidate.entry.key, -1.0) < retain_seconds:
                items.append(_Item(candidate, retain_seconds, overwrites))
        return items

    def _on_answer(self, items: list[_Item], present: set[bytes]) -> None:
        self._queue += (item for item in items if item.candidate.entry.key not in present)
        stored = (item for item in items if item.candidate.entry.key in present)
        for (group, seconds), alike in groupby(stored, key=lambda item: (item.candidate.group, item.retain_seconds)):
            self._driver.extend(group, [item.candidate.entry for item in alike], seconds)

    def _try_to_copy(self) -> bool:
        """Ask for a copy of the next entries, or drop some. False if they have to wait."""
        head = self._queue[0].candidate
        blocks = head.blocks_in(self._cache)
        if blocks is None:
            self._queue.popleft()
            self._recent.pop(head.entry.key, None)
            self._totals.dropped_entries += 1
            return True

        size = block_bytes(self._cache.layout, head.group)
        copying_bytes = sum(map(self._size_of, self._copying.values()))
        unsaved_bytes = copying_bytes + sum(map(self._size_of, self._saving))
        room = min(MOST_STEP_BYTES - copying_bytes, MOST_UNSAVED_BYTES - unsaved_bytes)
        # An entry that is larger than the bounds goes alone.
        if unsaved_bytes and (len(blocks) * size > room or not self._driver.accepts(len(blocks) * size)):
            return False
        if not self._driver.accepts(len(blocks) * size):
            self._give_up()
            return False

        gathering = self._gather(blocks, most_blocks=min(room, SAVE_BYTES) // size)
        copy = CopyOut([page for block in gathering.blocks for page in self._cache.arena.pages_of[block]])
        self._copying[copy] = gathering.as_save()
        self._cache.tiers.moves.append(copy)
        return True

    def _gather(self, first_blocks: list[int], most_blocks: int) -> _Gathering:
        first = self._queue.popleft()
        gathering = _Gathering(first, [first], first_blocks)
        while self._queue:
            item = self._queue[0]
            blocks = item.candidate.blocks_in(self._cache)
            if blocks is None or not gathering.fits(item, blocks):
                break
            new_blocks = gathering.blocks_with(item, blocks)
            if new_blocks and len(gathering.blocks) + len(new_blocks) > most_blocks:
                break
            gathering.blocks += new_blocks
            gathering.items.append(self._queue.popleft())
        return gathering

    def _give_up(self) -> None:
        """The store is full, down or behind. What it has is no longer known."""
        self._totals.dropped_entries += len(self._queue)
        self._queue.clear()
        self._recent.clear()

    def _size_of(self, save: Save) -> int:
        return len(save.run.positions) * block_bytes(self._cache.layout, save.run.group)
