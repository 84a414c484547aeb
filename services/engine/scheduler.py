"""Continuous batching with chunked prefill. Context and generation workers both use this scheduler.

Theory of operation
-------------------

Before each step the engine calls `admit`, which gives blocks to waiting sequences, and then `schedule`, which picks
the tokens to run. After the step, `advance` records what has been computed.

               admit: the KV is computed here
    add ──▶ WAITING ─────────────────────────────────────▶ RUNNING ──▶ finish
             ▲ ▲ │ admit: a peer sends the KV               ▲  │
             │ │ └──────────────▶ RECEIVING ────────────────┘  │
             │ │                    │    advance: committed    │
             │ └────────────────────┘                          │
             │   requeue: the transfer failed                  │
             └─────────────────────────────────────────────────┘
                 preempt: an older sequence needs the blocks

Admission is first come, first served. A sequence gets blocks chunk by chunk, but the pages that the rest of its
prompt will need are reserved from the start: admitting others into them would only lead to preemptions.

A step has a budget of tokens. Every decoding sequence gets one, and prefills share the rest, oldest first. A chunk is
cut to the budget and to the free blocks. A decode that gets no block preempts younger sequences, youngest first, and
so does a prefill if the step would otherwise be empty. A preempted sequence goes back to waiting, and later recomputes
whatever of its KV has been evicted.

This cannot deadlock. A request is accepted only if it fits in the pool alone, the oldest sequence may preempt all
others, and the blocks of a transfer come back by its deadline.

Blocks are allocated only in `admit` and `schedule`, between steps. So a block that is freed during a step, as when a
client hangs up, is not handed to another sequence while the step still uses it.
"""

from bisect import insort
from operator import attrgetter
from typing import NamedTuple

from transom.services.engine.offload.prefetch import DiskPrefetcher
from transom.services.engine.sequence import Chunk, Sequence, State
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.planning import Plan

# A prefill counts as short if it needs at most this share of a step's budget.
SHORT_SHARE = 1 / 8


class Limits(NamedTuple):
    tokens_per_step: int
    sequences: int
    transfers: int
    """How many sequences may be receiving at once."""
    disk_wait_seconds: float


class Admission(NamedTuple):
    sequence: Sequence
    missing: list[list[int]]
    """For each group, the positions of the blocks that a peer is to fill. All are empty for a local prefill."""


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache = cache
        self.preemptions = 0
        # Each queue is ordered by arrival.
        self.waiting: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {State.WAITING: self.waiting, State.RECEIVING: self.receiving, State.RUNNING: self.running}
        self._limits = limits
        self._prefetcher = DiskPrefetcher(cache.tiers, limits.disk_wait_seconds)
        self._short_tokens = int(limits.tokens_per_step * SHORT_SHARE)
        self._is_short_prefills_turn = False
        self._arrivals = 0

    # The life of a sequence

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        self.waiting.append(sequence)

    def advance(self, sequence: Sequence, computed_tokens: int) -> None:
        """Record that this many tokens have their KV in place, after a step or a committed transfer."""
        self.cache.advance(sequence.allocated, computed_tokens)
        if sequence.state is State.RECEIVING:
            self._move(sequence, State.RUNNING)

    def requeue(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and put it back in its place in line, to be prefilled locally."""
        self._free(sequence)
        sequence.remote_prefill = None
        self._move(sequence, State.WAITING)

    def preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.requeue(sequence)

    def finish(self, sequence: Sequence) -> None:
        self._free(sequence)
        self._move(sequence, State.FINISHED)

    def _free(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self.cache.release(sequence.lease)
            sequence.lease = None

    def _move(self, sequence: Sequence, state: State) -> None:
        if sequence.state in self._queues:
            self._queues[sequence.state].remove(sequence)
        sequence.state = state
        if state in self._queues:
            insort(self._queues[state], sequence, key=attrgetter("arrival"))

    # Admission

    def admit(self, now: float) -> list[Admission]:
        """Give blocks to as many waiting sequences as fit, oldest first."""
        self._prefetcher.settle()
        if not self.waiting or self._is_batch_full():
            return []

        admissions = []
        reserved_pages = sum(map(self._pages_reserved_for, self.running + self.receiving))
        for sequence in list(self.waiting):
            if self._is_batch_full():
                break
            # A sequence that waits for a transfer slot or for the disk lets younger ones pass.
            if sequence.remote_prefill and len(self.receiving) >= self._limits.transfers:
                continue
            plan = self._plan(sequence, now)
            if plan is None:
                continue
            # One that waits for memory does not, or small requests would starve it.
            pages_to_reserve = self._pages_still_needed(sequence, self.cache.layout.pages_in(plan.positions))
            if not self._can_allocate(plan, pages_to_reserve, reserved_pages):
                break
            reserved_pages += pages_to_reserve
            admissions.append(self._allocate(sequence, plan))
            self._prefetcher.settle()
        return admissions

    def _is_batch_full(self) -> bool:
        return len(self.running) + len(self.receiving) >= self._limits.sequences

    def _plan(self, sequence: Sequence, now: float) -> Plan | None:
        """Work out where the sequence's KV is to come from. None means that it must wait for the disk."""
        from_disk = self._prefetcher.blocks_read_for(sequence, now)
        if from_disk is None and sequence.awaits_disk and self._prefetcher.is_busy:
            return None

        length = len(sequence.tokens)
        # A cached token gives no logits, so the one before the first to be scored or sampled has to be run.
        longest_hit = (sequence.next_to_score or length) - 1
        needed_from = length if sequence.needed_from is None else sequence.needed_from
        local_plan = self.cache.planner.plan_resume(sequence.keys, longest_hit, from_disk, needed_from)

        remote = sequence.remote_prefill
        if remote is not None and remote.is_wanted(length - local_plan.tokens):
            return self.cache.planner.plan_receive(sequence.keys, remote.blocks)

        sequence.awaits_disk = from_disk is None and bool(local_plan.on_disk)
        if not sequence.awaits_disk:
            return local_plan
        if not self._prefetcher.is_busy:
            self._prefetcher.start(sequence, local_plan.on_disk, now)
        return None

    def _can_allocate(self, plan: Plan, pages_to_reserve: int, reserved_for_others: int) -> bool:
        pages_now = plan.pages
        pages_later = plan.pages - plan.borrowed_pages + pages_to_reserve
        return max(pages_now, pages_later) <= self.cache.arena.available_pages - reserved_for_others

    def _allocate(self, sequence: Sequence, plan: Plan) -> Admission:
        sequence.lease = self.cache.start(plan)
        missing = plan.missing
        if any(missing):
            self._move(sequence, State.RECEIVING)
            return Admission(sequence, missing)

        # After a preemption a sequence finds its own blocks, which do not count as reused.
        if sequence.reused_tokens is None or plan.tokens < sequence.reused_tokens:
            sequence.reused_tokens = plan.tokens
        self._move(sequence, State.RUNNING)
        return Admission(sequence, missing)

    def _pages_reserved_for(self, sequence: Sequence) -> int:
        allocated_pages = sum(len(table.pages) for table in sequence.allocated.tables)
        return self._pages_still_needed(sequence, allocated_pages)

    def _pages_still_needed(self, sequence: Sequence, allocated_pages: int) -> int:
        """How many more pages the sequence needs to get through the tokens that it has now."""
        return max(0, self.cache.layout.peak_pages(len(sequence.tokens)) - allocated_pages)

    # Scheduling a step

    def schedule(self) -> list[Chunk]:
        """Choose the next step's tokens, and allocate blocks for them. Decodes come first."""
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in self.running:
            if sequence.uncomputed_tokens <= 1:
                decodes.append(sequence)
            else:
                prefills.append(sequence)

        # Beside long prefills, short ones get every other step, so neither kind waits for the other to finish.
        short_prefills = [sequence for sequence in prefills if sequence.uncomputed_tokens <= self._short_tokens]
        has_both_kinds = 0 < len(short_prefills) < len(prefills)
        self._is_short_prefills_turn = has_both_kinds and not self._is_short_prefills_turn
        if self._is_short_prefills_turn:
            chunks = self._fill_step(decodes + short_prefills)
            if chunks:
                return chunks
        return self._fill_step(decodes + prefills)

    def _fill_step(self, candidates: list[Sequence]) -> list[Chunk]:
        """Give each candidate in turn a chunk, until the step's budget is spent."""
        chunks: list[Chunk] = []
        budget = self._limits.tokens_per_step
        for sequence in candidates:
            if budget == 0:
                break
            lease = sequence.lease
            if lease is None:
                continue  # An earlier candidate has just preempted it.

            start = lease.written
            wanted_end = min(len(sequence.tokens), start + budget)
            if wanted_end - start > 1:
                wanted_end = min(wanted_end, self._furthest_prefill_end(sequence, chunks))

            end = self.cache.grow(lease, wanted_end)
            if end == start:
                # A prefill can wait for the blocks that this step frees, unless there is no step without it.
                if chunks and sequence.uncomputed_tokens > 1:
                    continue
                end = self._grow_by_preempting(sequence, wanted_end)
            if end > start:
                chunks.append(Chunk(sequence, start, end))
                budget -= end - start
        return chunks

    def _furthest_prefill_end(self, sequence: Sequence, earlier_chunks: list[Chunk]) -> int:
        """Where a prefill chunk must end at the latest, however large the budget is."""
        length = len(sequence.tokens)
        start = sequence.allocated.written

        # The blocks of a context worker's last chunk are sent with no prefill left to overlap, so keep it short.
        if sequence.sampling is None and length - start > 2 * self._short_tokens:
            return length - self._short_tokens

        # Scoring needs logits for every token, which is slow. So beside other work, all scored prompts together get
        # only a short prefill's worth, though each gets at least a token.
        if sequence.next_to_score:
            scoring = [chunk for chunk in earlier_chunks if chunk.sequence.next_to_score]
            if len(scoring) < len(earlier_chunks):
                taken = sum(chunk.end - chunk.start for chunk in scoring)
                return start + max(1, self._short_tokens - taken)
        return length

    def _grow_by_preempting(self, sequence: Sequence, wanted_end: int) -> int:
        """Preempt younger sequences, youngest first, until this one has room for a token. Returns its chunk's end."""
        lease = sequence.allocated
        end = lease.written
        while end == lease.written and self.running[-1] is not sequence:
            self.preempt(self.running[-1])
            end = self.cache.grow(lease, wanted_end)
        return end
