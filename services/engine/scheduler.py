"""Continuous batching with chunked prefill, for both roles.

It cannot deadlock: a sequence is accepted only if it fits in the pool alone, the oldest may preempt
all others, and whatever a transfer holds comes back by a deadline. Blocks are allocated only in
`admit` and `schedule`, between steps, so one that is freed during a step is not reused under it.
"""

from bisect import insort
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.planning import Plan
from transom.services.kvcache.tiers import Fetch

# Of a full step. It is also all that scored prompts get beside running streams, since each token needs logits.
SHORT_SHARE = 1 / 8


class State(Enum):
    WAITING = auto()  # holds no blocks
    RECEIVING = auto()  # holds blocks that a peer is filling
    RUNNING = auto()
    FINISHED = auto()


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""

    def advance(self, token: int) -> str | None:
        """Returns what went wrong, if anything did."""


class Remote(NamedTuple):
    """A peer is to prefill, if more than `above` tokens are not cached here."""

    above: int
    blocks: list[range]
    """For each group, the blocks of all but the last token that the sequence is to have."""


@dataclass(eq=False)
class Sequence:
    keys: Keys
    sampling: Sampling | None = None
    """None for a sequence that only wants its KV."""
    prompt_length: int = 0
    constraint: Constraint | None = None
    next_to_score: int | None = None
    """The position of the first prompt token that still needs its log-probability."""
    needed_from: int | None = None
    """Every window from this many tokens on must come to be in real blocks, so no more than that is reused."""
    remote: Remote | None = None
    reused: int | None = None
    """How many tokens no worker computed for it. None until it is admitted."""
    state: State = State.WAITING
    arrival: int = 0
    awaits_disk: bool = False
    first_step_at: float | None = None
    lease: Lease | None = None

    def __post_init__(self) -> None:
        self.tokens = self.keys.tokens

    @property
    def held(self) -> Lease:
        assert self.lease is not None
        return self.lease


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, to be run in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def predicted(self) -> range:
        """The positions whose tokens this chunk scores or draws."""
        if self.sequence.sampling is None:
            return range(0)
        return range(max(self.start + 1, self.sequence.next_to_score or len(self.sequence.tokens)), self.end + 1)


class Limits(NamedTuple):
    tokens_per_step: int
    sequences: int
    transfers: int
    disk_wait_seconds: float


class _DiskRead(NamedTuple):
    sequence: Sequence
    fetch: Fetch
    deadline: float


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache = cache
        self.preemptions = 0
        self._limits = limits
        self._short_tokens = int(limits.tokens_per_step * SHORT_SHARE)
        self._was_for_short = False
        self._arrivals = 0
        self._disk_read: _DiskRead | None = None
        # Each list is ordered by arrival.
        self.waiting: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {State.WAITING: self.waiting, State.RECEIVING: self.receiving, State.RUNNING: self.running}

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._move(sequence, State.FINISHED)

    def restart(self, sequence: Sequence) -> None:
        """Take a sequence's blocks. It keeps its place in line, and what is evicted meanwhile is recomputed here."""
        self._release(sequence)
        sequence.remote = None
        self._move(sequence, State.WAITING)

    def advance(self, sequence: Sequence, written: int) -> None:
        """The KV of the first `written` tokens is in place, from a step or from a committed transfer."""
        self.cache.advance(sequence.held, written)
        if sequence.state is State.RECEIVING:
            self._move(sequence, State.RUNNING)

    def admit(self, now: float) -> list[tuple[Sequence, list[list[int]]]]:
        """Let waiting sequences in, oldest first. Returns each with the blocks that a peer is to fill."""
        self._end_disk_read()
        if not self.waiting or len(self.running) + len(self.receiving) >= self._limits.sequences:
            return []
        arena, admitted = self.cache.arena, []
        owed = sum(map(self._pages_owed, self.running + self.receiving))
        for sequence in list(self.waiting):
            if len(self.running) + len(self.receiving) >= self._limits.sequences:
                break
            if sequence.remote and len(self.receiving) >= self._limits.transfers:
                continue
            if (plan := self._plan(sequence, now)) is None:
                continue
            to_come = max(
                0, self.cache.layout.peak_pages(len(sequence.tokens)) - self.cache.layout.pages_in(plan.positions)
            )
            if max(plan.pages, plan.pages - plan.borrowed_pages + to_come) + owed > arena.available_pages:
                break
            sequence.lease, lacking, owed = self.cache.start(plan), plan.missing, owed + to_come
            if not any(lacking):
                sequence.reused = plan.tokens if sequence.reused is None else min(sequence.reused, plan.tokens)
            self._move(sequence, State.RECEIVING if any(lacking) else State.RUNNING)
            admitted.append((sequence, lacking))
            self._end_disk_read()
        return admitted

    def schedule(self) -> list[Chunk]:
        """The next step: one token of each decoding sequence, then prefill chunks, cut to what fits."""
        decodes, short, prefills = [], [], []
        for sequence in self.running:
            if (remaining := len(sequence.tokens) - sequence.held.written) <= 1:
                decodes.append(sequence)
            else:
                prefills.append(sequence)
                if remaining <= self._short_tokens:
                    short.append(sequence)
        # Short prompts get every other step to themselves, so they wait for no long one, nor starve one.
        self._was_for_short = 0 < len(short) < len(prefills) and not self._was_for_short
        return (self._was_for_short and self._chunks_of(decodes + short)) or self._chunks_of(decodes + prefills)

    def _chunks_of(self, sequences: list[Sequence]) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, grow = self._limits.tokens_per_step, self.cache.grow
        for sequence in sequences:
            if (lease := sequence.lease) is None or not budget:
                continue
            start = lease.written
            wanted = min(len(sequence.tokens), start + budget)
            # What the last chunk writes is sent only after it, with nothing to hide behind, so keep that one short.
            if sequence.sampling is None and len(sequence.tokens) - start > 2 * self._short_tokens:
                wanted = min(wanted, len(sequence.tokens) - self._short_tokens)
            if sequence.next_to_score and not all(chunk.sequence.next_to_score for chunk in chunks):
                # Shared by all scored prompts, and each gets at least a token.
                taken = sum(chunk.end - chunk.start for chunk in chunks if chunk.sequence.next_to_score)
                wanted = min(wanted, start + max(1, self._short_tokens - taken))
            while (end := grow(lease, wanted)) == start and self.running[-1] is not sequence:
                # A prefill can wait for the blocks that this step frees, unless there is no step without it.
                if chunks and len(sequence.tokens) - start > 1:
                    break
                self.preemptions += 1
                self.restart(self.running[-1])
            if end > start:
                chunks.append(Chunk(sequence, start, end))
                budget -= end - start
        return chunks

    def _plan(self, sequence: Sequence, now: float) -> Plan | None:
        """None while the sequence waits for the disk. It holds no blocks meanwhile."""
        planner, read, length = self.cache.planner, self._disk_read, len(sequence.tokens)
        limit = (sequence.next_to_score or length) - 1
        needed_from = length if sequence.needed_from is None else sequence.needed_from
        fetched = None
        if read is not None:
            is_overdue = read.fetch.payloads is None and now >= read.deadline
            if is_overdue or (read.sequence is sequence and read.fetch.payloads is not None):
                fetched = read.fetch.payloads or {}
            elif sequence.awaits_disk:
                return None
        plan = planner.resuming(sequence.keys, limit, fetched, needed_from)
        if sequence.remote and length - plan.tokens > max(1, sequence.remote.above):
            return planner.receiving(sequence.keys, sequence.remote.blocks)
        sequence.awaits_disk = fetched is None and bool(plan.on_disk)
        # One read at a time, which bounds the memory that it takes.
        if sequence.awaits_disk and read is None:
            self._disk_read = _DiskRead(sequence, Fetch(plan.on_disk), now + self._limits.disk_wait_seconds)
            self.cache.tiers.moves.append(self._disk_read.fetch)
        return None if sequence.awaits_disk else plan

    def _end_disk_read(self) -> None:
        if (read := self._disk_read) is not None and read.fetch.payloads is not None:
            for entry in read.fetch.entries:
                if entry not in read.fetch.payloads:
                    self.cache.tiers.drop_from_disk(entry)
            if read.sequence.state is not State.WAITING:
                self._disk_read = None

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self.cache.release(sequence.lease)
            sequence.lease = None

    def _pages_owed(self, sequence: Sequence) -> int:
        """Pages that a sequence may still need for the tokens it has. Admitting into them would thrash."""
        held = sum(len(table.pages) for table in sequence.held.tables)
        return max(0, self.cache.layout.peak_pages(len(sequence.tokens)) - held)

    def _move(self, sequence: Sequence, state: State) -> None:
        if sequence.state in self._queues:
            self._queues[sequence.state].remove(sequence)
        sequence.state = state
        if state in self._queues:
            insort(self._queues[state], sequence, key=attrgetter("arrival"))
