"""Continuous batching with chunked prefill, for both roles.

It cannot deadlock: a sequence is accepted only if it fits in the pool alone, the oldest may preempt
all others, and whatever a transfer holds comes back by a deadline. Blocks are allocated only in
`admit` and `schedule`, between steps, so one that is freed during a step is not reused under it.
"""

from bisect import insort
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.proto.tokens import Tokens
from transom.services.kvcache.manager import CacheManager, Tables

# Beside running streams, a prompt that is scored gets this share of a step, since each of its tokens needs logits.
SCORING_SHARE = 1 / 8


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


@dataclass(eq=False)
class Sequence:
    tokens: Tokens
    sampling: Sampling | None = None
    """None for a sequence that only wants its KV."""
    prompt_length: int = 0
    constraint: Constraint | None = None
    next_to_score: int | None = None
    """The position of the first prompt token that still needs its log-probability."""
    remote_blocks: list[range] | None = None
    """For each group, the blocks of all but the last token that a peer is to fill."""
    computed: int = 0
    state: State = State.WAITING
    arrival: int = 0
    tables: Tables = field(default_factory=list)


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


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache = cache
        self.preemptions = 0
        self._limits = limits
        self._arrivals = 0
        # Each list is ordered by arrival.
        self.waiting: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {State.WAITING: self.waiting, State.RECEIVING: self.receiving, State.RUNNING: self.running}

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        sequence.tables = self.cache.new_tables()
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        self.cache.clear(sequence.tables)
        self._move(sequence, State.FINISHED)

    def restart(self, sequence: Sequence) -> None:
        """Drop a sequence's KV. It keeps its place in line, and is recomputed on this worker."""
        self.cache.clear(sequence.tables)
        sequence.computed = 0
        sequence.remote_blocks = None
        self._move(sequence, State.WAITING)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """The KV of the first `computed` tokens has been written, by a step or by a committed transfer."""
        sequence.computed = computed
        self.cache.slide(sequence.tables, computed)
        if sequence.state is State.RECEIVING:
            self._move(sequence, State.RUNNING)

    def admit(self) -> list[Sequence]:
        """Let waiting sequences in, oldest first. Returns those that now hold blocks for a peer to fill."""
        if not self.waiting:
            return []
        layout = self.cache.layout
        room = len(self.cache.free_pages) - sum(map(self._pages_owed, self.running + self.receiving))
        admitted = []
        for sequence in list(self.waiting):
            remote = sequence.remote_blocks
            if len(self.running) + len(self.receiving) >= self._limits.sequences:
                break
            if remote is not None and len(self.receiving) >= self._limits.transfers:
                continue
            room -= max(self._pages_owed(sequence), layout.pages_in(remote) if remote else 0)
            if room < 0:
                break
            if remote is None:
                self._move(sequence, State.RUNNING)
            else:
                sequence.tables = self.cache.reserve(remote)
                self._move(sequence, State.RECEIVING)
                admitted.append(sequence)
        return admitted

    def schedule(self) -> list[Chunk]:
        """The next step: one token of each decoding sequence, then prefill chunks, cut to what fits."""
        chunks: list[Chunk] = []
        budget = self._limits.tokens_per_step
        for sequence in sorted(self.running, key=lambda each: len(each.tokens) - each.computed > 1):
            if sequence.state is not State.RUNNING or not budget:
                continue
            start = sequence.computed
            wanted = min(len(sequence.tokens), start + budget)
            if sequence.next_to_score and not all(chunk.sequence.next_to_score for chunk in chunks):
                # Shared by all scored prompts, and each gets at least a token.
                taken = sum(chunk.end - chunk.start for chunk in chunks if chunk.sequence.next_to_score)
                wanted = min(wanted, start + max(1, int(self._limits.tokens_per_step * SCORING_SHARE) - taken))
            # A prefill can wait for the blocks that this step frees, unless there is no step without it.
            may_preempt = len(sequence.tokens) - start == 1 or not chunks
            end = self.cache.grow(sequence.tables, start, wanted)
            while end == start and may_preempt and self.running[-1] is not sequence:
                self.preemptions += 1
                self.restart(self.running[-1])
                end = self.cache.grow(sequence.tables, start, wanted)
            if end > start:
                chunks.append(Chunk(sequence, start, end))
                budget -= end - start
        return chunks

    def _pages_owed(self, sequence: Sequence) -> int:
        """Pages that a sequence may still need for the tokens it has. Admitting into them would thrash."""
        peak = self.cache.layout.peak_pages(len(sequence.tokens))
        return max(0, peak - self.cache.pages_held(sequence.tables))

    def _move(self, sequence: Sequence, state: State) -> None:
        if sequence.state in self._queues:
            self._queues[sequence.state].remove(sequence)
        sequence.state = state
        if state in self._queues:
            insort(self._queues[state], sequence, key=attrgetter("arrival"))
