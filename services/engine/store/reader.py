"""Fills a sequence's first blocks from the store, a few at a time.

    RECEIVING                                                RUNNING
    Load ─▶ CopyIn ─▶ Load ─▶ CopyIn ─▶ ... ─▶ advance ─▶    it computes the rest

It has its blocks before their KV is fetched, so a prefix of any length passes through a bounded amount of memory. Each
rank makes the copies in order with its steps, so the sequence may run as soon as the last has been asked for.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Sequence
from transom.services.engine.store.entries import UNIT_TOKENS, Entries, Run, block_bytes, round_up
from transom.services.engine.store.jobs import Driver, Load
from transom.services.engine.store.patience import Patience
from transom.services.engine.store.search import Found
from transom.services.engine.store.totals import ReadOutcome, Totals
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.tiers import CopyIn

MOST_HELD_BYTES = 64 << 20
"""Of blocks that are being loaded, or have yet to reach the device. So it also bounds what one step copies."""
LOAD_BYTES = 16 << 20


@dataclass(eq=False)
class _Read:
    sequence: Sequence
    lease: Lease
    found: Found
    new_tokens: int
    """How many of the found tokens the worker would otherwise compute."""
    load: Load
    """The next to start, or the one that has been started."""
    later_loads: Iterator[Load]
    blocks: int
    waited_seconds: float = 0.0
    """For the store, and not for steps or for other reads."""
    asked_at: float | None = None
    deadline: float = 0.0


class Reader:
    def __init__(
        self,
        scheduler: Scheduler,
        driver: Driver,
        patience: Patience,
        totals: Totals,
        on_end: Callable[[Sequence, ReadOutcome], None],
    ) -> None:
        """When `on_end` is called, the sequence is running if its read is complete, and otherwise waiting again."""
        self._scheduler = scheduler
        self._layout = scheduler.cache.layout
        self._driver = driver
        self._patience = patience
        self._totals = totals
        self._on_end = on_end
        self._reads: list[_Read] = []
        """In the order of their turns."""
        self._abandoned: list[Load] = []
        self.held_bytes = 0

    def start(self, sequence: Sequence, found: Found, missing: list[list[int]], cached_tokens: int) -> None:
        """`missing` has, for each group, the positions of the blocks to fill."""
        loads = self._loads_of(self._runs_of(Entries(sequence.keys, self._layout), found, missing))
        blocks = sum(map(len, missing))
        new_tokens = found.tokens - cached_tokens
        self._reads.append(_Read(sequence, sequence.allocated, found, new_tokens, next(loads), loads, blocks))

    def poll(self, now: float) -> None:
        for read in list(self._reads):
            self._settle(read, now)
        for load in [load for load in self._abandoned if load.has_ended]:
            self._abandoned.remove(load)
            self.held_bytes -= self._size_of(load.runs)

        for read in [read for read in self._reads if read.asked_at is None]:
            size = self._size_of(read.load.runs)
            # A block that is larger than the bound is loaded alone, and nothing passes it meanwhile.
            if self.held_bytes and self.held_bytes + size > MOST_HELD_BYTES:
                break
            self.held_bytes += size
            self._ask(read, now)

    def on_copied(self, copy: CopyIn) -> None:
        self.held_bytes -= len(copy.pages) * self._layout.page_bytes * self._layout.sharding.ranks

    def _ask(self, read: _Read, now: float) -> None:
        read.asked_at = now
        read.deadline = self._patience.set_deadline(read.new_tokens, now, read.waited_seconds)
        self._reads.remove(read)
        self._reads.append(read)
        self._driver.start(read.load)

    def _settle(self, read: _Read, now: float) -> None:
        load = read.load
        if read.sequence.lease is not read.lease:
            self._drop(read)
        elif read.asked_at is None:
            return
        elif not load.has_ended:
            if now >= read.deadline:
                self._patience.pause(now)
                self._end(read, "late")
        elif load.blocks is None:
            self._end(read, "failed")
        else:
            self._copy_in(read, load)
            read.waited_seconds += now - read.asked_at
            read.asked_at = None
            if next_load := next(read.later_loads, None):
                read.load = next_load
            else:
                self._patience.on_answered(read.new_tokens, read.waited_seconds, now)
                self._end(read, "complete")

    def _copy_in(self, read: _Read, load: Load) -> None:
        cache = self._scheduler.cache
        for run, payload in zip(load.runs, load.blocks or (), strict=True):
            blocks = map(read.lease.tables[run.group].at, run.positions)
            pages = [page for block in blocks for page in cache.arena.pages_of[block]]
            cache.tiers.moves.append(CopyIn(pages, payload))

    def _end(self, read: _Read, outcome: ReadOutcome) -> None:
        self._drop(read)
        self._totals.reads[outcome] += 1
        if outcome == "complete":
            self._totals.reused_blocks += read.blocks
            read.sequence.count_as_reused(read.found.tokens)
            self._scheduler.advance(read.sequence, read.found.tokens)
        else:
            self._scheduler.requeue(read.sequence)
        self._on_end(read.sequence, outcome)

    def _drop(self, read: _Read) -> None:
        self._reads.remove(read)
        if read.asked_at is not None:
            self._abandoned.append(read.load)

    def _runs_of(self, entries: Entries, found: Found, missing: list[list[int]]) -> Iterator[Run]:
        block_size = self._layout.tokens_per_block
        for group, positions in enumerate(missing):
            most_blocks = max(1, LOAD_BYTES // block_bytes(self._layout, group))
            for neighbours in _ranges_of(positions):
                for first in neighbours[::most_blocks]:
                    run = range(first, min(first + most_blocks, neighbours.stop))
                    end = min(round_up(run.stop * block_size, UNIT_TOKENS), found.end)
                    yield Run(group, run, list(entries.between(group, first * block_size, end)))

    def _loads_of(self, runs: Iterator[Run]) -> Iterator[Load]:
        together: list[Run] = []
        for run in runs:
            if together and self._size_of([*together, run]) > LOAD_BYTES:
                yield Load(together)
                together = []
            together.append(run)
        yield Load(together)

    def _size_of(self, runs: list[Run]) -> int:
        return sum(len(run.positions) * block_bytes(self._layout, run.group) for run in runs)


def _ranges_of(positions: list[int]) -> Iterator[range]:
    """Split ascending numbers where they skip one."""
    for _, numbered in groupby(enumerate(positions), key=lambda each: each[1] - each[0]):
        neighbours = [position for _, position in numbered]
        yield range(neighbours[0], neighbours[-1] + 1)
