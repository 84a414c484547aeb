"""Continuous batching with chunked prefill. Context and generation workers both use this scheduler.

Theory of operation
-------------------

For each step the engine calls `admit`, which gives blocks to waiting sequences (admission.py), and then `schedule`,
which picks the tokens to run. After the step, `advance` and `accept` record what has been computed. A running sequence
is prefilled in chunks. If it samples, it then joins the decode batch (decode_batch.py).

               admit: the KV is computed here
    add ──▶ WAITING ─────────────────────────────────────▶ RUNNING ──▶ finish
             ▲ ▲ │ admit: a peer sends the KV               ▲  │
             │ │ └──────────────▶ RECEIVING ────────────────┘  │
             │ │                    │    advance: committed    │
             │ └────────────────────┘                          │
             │   requeue: the transfer failed                  │
             └─────────────────────────────────────────────────┘
                 preempt: another sequence needs its blocks or its place

A step has a budget of tokens. Every decoding sequence gets one, and prefills share the rest. A chunk is cut to the
budget and to the free blocks. A decode that gets no block preempts other sequences, and so does a prefill if the step
would otherwise be empty. A preempted sequence goes back to waiting, and later recomputes whatever of its KV has been
evicted. fairness.py says whose turn it is for each of these.

A chunk also ends where the cache wants a snapshot, and never inside an indivisible tile. The oldest prefill gets a
whole tile even if that is more than its share, or than all of the budget.

This cannot deadlock. A request is accepted only if it fits in the pool alone, the oldest sequence may preempt all
others, and the blocks of a transfer come back by its deadline.

A step can be scheduled *ahead*, while others are in flight. That is done only if all of its tokens get their blocks
outright. Otherwise it waits for those steps, and for the blocks that they free. So no chunk is cut or put in scratch
while a step is in flight, and only admission preempts then. spreading.py shares the work out among a pipeline's steps.

A block that is freed during a step, as when a client hangs up, can go to another sequence in the very next step. That
is safe because each rank runs steps in order, on pages of its own, even if the stages of a pipeline are at different
steps. What the step computes for the block's last owner is dropped.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from transom.services.engine.scheduling.adapter_slots import AdapterSlots
from transom.services.engine.scheduling.admission import Admission, Admitter
from transom.services.engine.scheduling.decode_batch import DecodeBatch, Slots, last_sample_of
from transom.services.engine.scheduling.fairness import OLDEST_SHARE, first_to_lose_blocks, prefill_order
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.outside_store import OutsideStore
from transom.services.engine.scheduling.queues import Queues
from transom.services.engine.scheduling.spreading import spreading_for
from transom.services.engine.sequence import Chunk, Sequence, State
from transom.services.kernels.batch import Indices
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.spans import IndivisibleSpans

# A prefill counts as short if it needs at most this share of a step's budget.
SHORT_SHARE = 1 / 8
SCORING_SHARE = 1 / 16
SCORING_SHARE_BESIDE_OTHERS = 1 / 64


class Schedule(NamedTuple):
    """The tokens of one step: one for each of some slots of the decode batch, and then chunks of prompts."""

    decode_tokens: Indices
    chunks: list[Chunk]
    sampled_slots: Slots
    """The slots of the decodes, and then those of the chunks that end their prompts."""
    joined: list[Sequence]
    """The sequences that have got their slots since the last step that sampled."""


class _MustWaitError(Exception):
    """A step that is being scheduled ahead cannot get its blocks outright."""


class Scheduler:
    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache = cache
        self.preemptions = 0
        self.decoding = DecodeBatch(limits.sequences)
        self.adapters = AdapterSlots(limits.adapters)
        self._queues = Queues()
        self.waiting = self._queues.waiting
        self.receiving = self._queues.receiving
        self.running = self._queues.running
        self.prefilling = self._queues.prefilling
        self.limits = limits
        self._spreading = spreading_for(self.decoding, limits, cache.layout.sharding)
        self._admitter = Admitter(cache, self.adapters, self._queues, limits, self.preempt)
        self._store: OutsideStore | None = None
        self._short_tokens = int(limits.tokens_per_step * SHORT_SHARE)
        self._short_prefills_had_turn = False
        self._joined: list[Sequence] = []
        self._now = 0.0

    def use_store(self, store: OutsideStore) -> None:
        self._store = self._admitter.store = store

    def reconsider(self) -> None:
        """Call this when something else than the scheduler has removed an obstacle to admission."""
        self._admitter.reconsider()

    # The life of a sequence

    def add(self, sequence: Sequence) -> None:
        if sequence.tiles and self.limits.has_indivisible_tiles:
            sequence.indivisible = IndivisibleSpans(range(tile.start, tile.end) for tile in sequence.tiles)
        self._queues.add(sequence)
        if self._store is not None:
            self._store.on_arrival(sequence)
        self._admitter.reconsider()

    def admit(self, now: float) -> list[Admission]:
        self._now = now
        self.cache.retainer.set_time(now)
        return self._admitter.admit(now)

    def longest_wait(self, now: float) -> float:
        """For how long the sequence has been waiting that has waited longest, of those that are not decoding."""
        not_decoding = self.waiting + self.receiving + self.prefilling
        return now - min((sequence.waiting_since for sequence in not_decoding), default=now)

    def decode_share(self) -> float:
        """How much of the pool or of the batch, whichever is fuller, is taken by the sequences that are decoding."""
        decoding = [len(sequence.tokens) for sequence in self.running if sequence.slot is not None]
        if not decoding:
            return 0.0
        # Sequences that wait for a context worker hold blocks too, but are no sign of too few generation workers.
        others = sum(len(sequence.tokens) for sequence in self.receiving + self.prefilling)
        arena = self.cache.arena
        pool_share = (1 - arena.available_pages / arena.page_count) * sum(decoding) / (sum(decoding) + others)
        return max(pool_share, len(decoding) / self.limits.sequences)

    def advance(self, sequence: Sequence, computed_tokens: int) -> None:
        """Record that this many tokens have their KV in place, after a chunk or a committed transfer."""
        self.cache.advance(sequence.allocated, computed_tokens)
        if sequence.slot is not None:
            self.decoding.read_lease(sequence.slot)
        if sequence.state is State.RECEIVING:
            self._move(sequence, State.RUNNING)
        if computed_tokens >= len(sequence.tokens) - 1:
            self._admitter.on_prompt_cached(sequence)

    def accept(self, slots: Slots, computed_tokens: Indices, sampled_tokens: Indices) -> None:
        """As `advance`, for sequences of the decode batch."""
        self._spreading.on_sampled(slots, sampled_tokens)
        self.decoding.accepted[slots] = computed_tokens
        for slot in slots[self.decoding.is_at_boundary(slots)].tolist():
            self._report_accepted(slot)

    def uncomputed_tokens(self, sequence: Sequence) -> int:
        """Of a running sequence, whether or not it has a slot."""
        if sequence.slot is None:
            return sequence.uncomputed_tokens
        return len(sequence.tokens) - int(self.decoding.accepted[sequence.slot])

    def shortest_stop(self, sequence: Sequence) -> int:
        """The least length at which a sequence of the decode batch can be stopped, with the steps in flight."""
        return int(self.decoding.scheduled[sequence.slot]) + 1

    def stop_at(self, sequence: Sequence, length: int) -> None:
        """Run a sequence of the decode batch only until it has this many tokens. It keeps its slot and its blocks."""
        self.decoding.final_lengths[sequence.slot] = length

    def requeue(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and put it back in its place in line, to be prefilled locally."""
        self._free(sequence)
        sequence.remote_prefill = None
        sequence.uncached_tokens = None
        sequence.pages_to_start = 0
        self._move(sequence, State.WAITING)

    def preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        if sequence.slot is not None:
            sequence.waiting_since = self._now
        self.requeue(sequence)

    def finish(self, sequence: Sequence) -> None:
        self._free(sequence)
        self._move(sequence, State.FINISHED)
        if self._store is not None:
            self._store.on_finished(sequence)

    def _free(self, sequence: Sequence) -> None:
        # Until its commit, a transfer's tokens may be anywhere on their way.
        scheduled = sequence.scheduled_tokens if sequence.state is State.RUNNING else None
        if sequence.slot is not None:
            scheduled = int(self.decoding.scheduled[sequence.slot])
            self._report_accepted(sequence.slot)
            self.decoding.leave(sequence.slot)
            if sequence in self._joined:
                self._joined.remove(sequence)
        if sequence.lease is not None:
            self.cache.release(sequence.lease, scheduled)
            if self._store is not None:
                self._store.on_released(sequence, sequence.lease)
            sequence.lease = None
            if sequence.adapter is not None:
                self.adapters.release(sequence.adapter)

    def _move(self, sequence: Sequence, state: State) -> None:
        self._queues.move(sequence, state)
        self._admitter.reconsider()

    def _join_decode_batch(self, sequence: Sequence) -> int:
        self.prefilling.remove(sequence)
        self._joined.append(sequence)
        return self.decoding.join(sequence)

    def _report_accepted(self, slot: int) -> None:
        lease = self.decoding.leases[slot]
        accepted = int(self.decoding.accepted[slot])
        if accepted > lease.written:
            self.cache.advance(lease, accepted)
            self.decoding.read_lease(slot)

    # Scheduling a step

    def schedule(self, is_ahead: bool = False) -> Schedule | None:
        """Choose the next step's tokens, and allocate blocks for them. None if it cannot be scheduled ahead."""
        # A prompt that is cached or received up to its last token starts with a decode.
        for sequence in list(self.prefilling):
            if sequence.sampling is not None and sequence.unscheduled_tokens == 1:
                self._join_decode_batch(sequence)
        try:
            decodes = self._choose_decodes(is_ahead)
            chunks = self._choose_chunks(len(decodes), is_ahead)
        except _MustWaitError:
            self._spreading.on_wait()
            return None
        return self._mark_scheduled(decodes, chunks)

    def reserve(self, slot: int, end: int) -> None:
        """Give a scheduled slot blocks up to `end`, as far as there are pages that nobody uses."""
        self._report_accepted(slot)
        self.cache.reserve(self.decoding.leases[slot], end)
        self.decoding.read_lease(slot)

    def _choose_decodes(self, is_ahead: bool) -> Slots:
        decoding = self.decoding
        slots = self._spreading.ready_decodes()[: self.limits.tokens_per_step]
        for slot in slots[~decoding.has_room(slots)].tolist():
            sequence = decoding.sequences[slot]
            if sequence is None:
                continue  # Another one has just preempted it.
            self._report_accepted(slot)
            start = int(decoding.scheduled[slot])
            if self._grow(sequence, start, start + 1, is_ahead) == start:
                self._grow_by_preempting(sequence, start + 1)
            decoding.read_lease(slot)
        return self._spreading.choose_decodes(slots[decoding.has_room(slots)])

    def _choose_chunks(self, decodes: int, is_ahead: bool) -> list[Chunk]:
        """Beside long prefills, short ones get every other step, so neither kind waits for the other to finish."""
        prefills = [sequence for sequence in self.prefilling if sequence.unscheduled_tokens]
        short_prefills = [sequence for sequence in prefills if sequence.unscheduled_tokens <= self._short_tokens]
        has_both_kinds = 0 < len(short_prefills) < len(prefills)
        is_short_prefills_turn = has_both_kinds and not self._short_prefills_had_turn

        chunks = self._fill_step(short_prefills if is_short_prefills_turn else prefills, decodes, is_ahead)
        if is_short_prefills_turn and not chunks and not decodes:
            chunks = self._fill_step(prefills, decodes, is_ahead)
        self._short_prefills_had_turn = is_short_prefills_turn
        return chunks

    def _fill_step(self, candidates: list[Sequence], decodes: int, is_ahead: bool) -> list[Chunk]:
        """Give each candidate in turn a chunk, until the step's budget is spent. They are given oldest first."""
        if not candidates:
            return []
        chunks: list[Chunk] = []
        budget = self._spreading.prefill_budget(decodes, self.prefilling)
        oldest = candidates[0]
        kept_for_oldest = _assured_tokens(oldest, budget)
        for sequence in prefill_order(candidates):
            if sequence is oldest:
                kept_for_oldest = 0
            # An earlier candidate may have just preempted it.
            if budget <= kept_for_oldest or sequence.lease is None:
                continue

            start = sequence.scheduled_tokens
            wanted_end = self._wanted_end(sequence, sequence is oldest, budget - kept_for_oldest, decodes, chunks)
            if wanted_end == start:
                continue
            end = self._grow(sequence, start, wanted_end, is_ahead)
            # A prefill can wait for the blocks that this step frees, unless there is no step without it.
            if end == start and not decodes and not chunks:
                end = self._grow_by_preempting(sequence, wanted_end)
            if end > start:
                chunks.append(sequence.chunk(start, end))
                budget -= end - start
        return chunks

    def _wanted_end(
        self, sequence: Sequence, is_oldest: bool, budget: int, decodes: int, earlier_chunks: list[Chunk]
    ) -> int:
        """Where a sequence's next chunk is to end, if the pool has room for it."""
        start = sequence.scheduled_tokens
        end = min(start + budget, self._furthest_prefill_end(sequence, is_oldest, decodes, earlier_chunks))
        if sequence.tiles:
            end = min(end, self._end_of_allowed_tiles(sequence, is_oldest, earlier_chunks))
        if is_oldest:
            end = max(end, start + sequence.shortest_chunk)
        return self.cache.step_end(sequence.allocated, start, end)

    def _furthest_prefill_end(
        self, sequence: Sequence, is_oldest: bool, decodes: int, earlier_chunks: list[Chunk]
    ) -> int:
        """Where a prefill chunk must end at the latest, however large the budget is."""
        length = len(sequence.tokens)
        start = sequence.scheduled_tokens

        # The blocks of a context worker's last chunk are sent with no prefill left to overlap, so keep it short.
        if sequence.sampling is None and length - start > 2 * self._short_tokens:
            return sequence.indivisible.round_up(length - self._short_tokens)

        # Scoring needs logits for every token, which is slow, and no context worker can take it over. So all scored
        # prompts together get only a small share of a step, and less while other requests wait for its end.
        if sequence.next_to_score:
            share = SCORING_SHARE_BESIDE_OTHERS if decodes or self.receiving else SCORING_SHARE
            allowed = max(1, int(self.limits.tokens_per_step * share))
            taken = sum(chunk.end - chunk.start for chunk in earlier_chunks if chunk.sequence.next_to_score)
            assured = ceil(allowed * OLDEST_SHARE) if is_oldest else 0
            return min(length, start + max(assured, allowed - taken))
        return length

    def _end_of_allowed_tiles(self, sequence: Sequence, is_oldest: bool, earlier_chunks: list[Chunk]) -> int:
        """Where a chunk must end, so that the step has no more tiles than the vision tower should take at once."""
        taken = sum(len(chunk.sequence.tiles_in(chunk.start, chunk.end)) for chunk in earlier_chunks)
        allowed = max(int(is_oldest), self.limits.tiles_per_step - taken)
        start = sequence.scheduled_tokens
        ahead = sequence.tiles_in(start, len(sequence.tokens))
        return max(start, ahead[allowed].start) if allowed < len(ahead) else len(sequence.tokens)

    def _grow(self, sequence: Sequence, start: int, wanted_end: int, is_ahead: bool) -> int:
        """Allocate blocks for as many of the tokens up to `wanted_end` as fit. Returns the end that was reached."""
        if is_ahead and not self.cache.can_grow_outright(sequence.allocated, wanted_end):
            raise _MustWaitError
        return self.cache.grow(sequence.allocated, wanted_end, start)

    def _grow_by_preempting(self, sequence: Sequence, wanted_end: int) -> int:
        """Preempt others until this sequence has room for a token, or is next itself. Returns its chunk's end."""
        lease = sequence.allocated
        end = lease.written
        while end == lease.written:
            victim = first_to_lose_blocks(self.running)
            if victim is None or victim is sequence:
                break
            self.preempt(victim)
            end = self.cache.grow(lease, wanted_end)
        return end

    def _mark_scheduled(self, decodes: Slots, chunks: list[Chunk]) -> Schedule:
        decoding = self.decoding
        decode_tokens = decoding.inputs[decodes]
        decoding.scheduled[decodes] += 1

        ended_prompts = []
        for chunk in chunks:
            chunk.sequence.scheduled_tokens = chunk.end
            if chunk.is_sampled:
                ended_prompts.append(self._join_decode_batch(chunk.sequence))
        sampled_slots = np.concatenate([decodes, np.array(ended_prompts, np.int64)])
        decoding.inputs[sampled_slots] = last_sample_of(sampled_slots)

        joined: list[Sequence] = []
        if len(sampled_slots):
            joined, self._joined = self._joined, []
        return Schedule(decode_tokens, chunks, sampled_slots, joined)


def _assured_tokens(oldest: Sequence, budget: int) -> int:
    """How much of a step's budget for prefill no other sequence may take."""
    share = max(oldest.shortest_chunk, ceil(budget * OLDEST_SHARE))
    return min(share, oldest.unscheduled_tokens, budget)
