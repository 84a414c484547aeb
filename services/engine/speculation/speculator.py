"""Speculative decoding, as the engine sees it: steps that may give a sequence several tokens.

Theory of operation
-------------------
At the end of each step a drafter guesses the tokens after each newest one. The next step runs the newest token and the
drafts together, and samples after each of them just as plain steps would. A draft is accepted if it equals the sample
before it. So the answer never depends on the drafts:

    position     7    8    9    10
    row          a    b?   c?   d?         a is the newest token, and the rest are drafts.
    sample       b    c    x    -          Three rows are kept. d is rejected, and x is the newest token.

Drafts get only what the scheduler has left over, of a step's tokens and of the pool. They preempt nobody.

A step is scheduled before the host knows what the one before has accepted. So `scheduled` counts every draft in flight
as accepted, and blocks are allocated for that much. The device corrects the positions (execution/drafting/pending.py).
When a step is applied, its rejected drafts are taken off `scheduled` again. In a pipeline a sequence is in only one
of the steps in flight, so there the host knows all, and puts the drafts themselves into the batch.

The kept rows are then applied in *rounds*, one for each depth, each of which looks like a plain step to the scheduler
and the roles. So a reply that ends in one round gets nothing of the next, and the cache hears only of accepted tokens.

A drafter with KV must see every step. Prompt lookup *rests* while no request has a use for it: such steps are plain
ones, and their tokens are handed to it with the next step that is not. Every so often it makes drafts all the same,
to see whether they would have been right.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.scheduling.scheduler import Schedule, Scheduler
from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.engine.speculation.policy import DraftPolicy, StepCosts
from transom.services.engine.speculation.rolling import RollingSnapshots
from transom.services.engine.speculation.rows import first_rows, pending_drafts, with_drafts, with_no_drafts
from transom.services.engine.stats import Stats
from transom.services.engine.step import (
    NO_DRAFT,
    Drafting,
    PlainSteps,
    Round,
    SampledTokens,
    Step,
    StepResult,
    Verdicts,
)
from transom.services.kernels.batch import Indices

_LONGEST_REST_STEPS = 12
# Most text does not repeat itself, while a model has a fair guess at any.
_FIRST_ACCEPTANCE_OF_LOOKUP = 0.35
_FIRST_ACCEPTANCE_OF_MODEL = 0.65


class Speculation(NamedTuple):
    """What the engine needs to know of its drafter."""

    config: SpeculativeConfig
    costs: StepCosts


class Speculator(PlainSteps):
    def __init__(self, scheduler: Scheduler, speculation: Speculation, stats: Stats) -> None:
        super().__init__(scheduler)
        self._config = speculation.config
        self._stats = stats
        self._has_stages = scheduler.cache.layout.sharding.degrees.pipeline > 1
        capacity = self._decoding.capacity
        most_drafts = self._config.num_speculative_tokens
        self._policy = DraftPolicy(capacity, most_drafts, speculation.costs)
        self._first_acceptance = _FIRST_ACCEPTANCE_OF_MODEL if self._config.has_model else _FIRST_ACCEPTANCE_OF_LOOKUP
        # How many drafts the slot's last scheduled step verifies, and how many it makes.
        self._verified = np.zeros(capacity, np.int32)
        self._proposed = np.zeros(capacity, np.int32)
        # What its last applied step has made. One more column lets a slot that has used them all be looked up too.
        self._known_drafts = np.full((capacity, most_drafts + 1), NO_DRAFT, np.int32)
        self._known_counts = np.zeros(capacity, np.int32)
        self._is_constrained = np.zeros(capacity, bool)
        self._missed: list[SampledTokens] = []
        self._snapshots = RollingSnapshots(scheduler) if scheduler.cache.takes_snapshots else None

    # Scheduling

    def build(self, schedule: Schedule) -> Step | None:
        for sequence in schedule.joined:
            assert sequence.slot is not None
            self._policy.start(sequence.slot, self._first_acceptance)
            self._proposed[sequence.slot] = self._known_counts[sequence.slot] = 0
            self._is_constrained[sequence.slot] = sequence.constraint is not None

        slots = schedule.sampled_slots
        if self._may_rest(schedule):
            self._proposed[slots] = 0
            step = self._build_without_drafts(schedule)
            return step and with_no_drafts(step)
        to_verify, to_propose = self._choose_drafts(schedule)
        step = self._build_without_drafts(schedule)
        if step is None or step.batch is None:
            return step
        self._decoding.scheduled[slots] += to_verify
        self._verified[slots] = to_verify
        self._proposed[slots] = to_propose
        following = bytearray().join(chunk.sequence.keys.following(chunk.start, chunk.end) for chunk in step.chunks)
        drafting = Drafting(slots, to_verify, to_propose, np.frombuffer(following, np.int32), self._take_missed())
        return with_drafts(step, drafting, self._draft_tokens(slots))

    def _draft_tokens(self, slots: Slots) -> Indices:
        """(slots, most drafts): what a batch has for each draft."""
        if self._has_stages:
            return self._known_drafts[slots]
        return pending_drafts(slots, self._config.num_speculative_tokens, self._decoding.capacity)

    def _build_without_drafts(self, schedule: Schedule) -> Step | None:
        """The drafts have their blocks by now, so a snapshot gets only what they have left over."""
        if self._snapshots:
            self._snapshots.take(schedule)
        return super().build(schedule)

    def _may_rest(self, schedule: Schedule) -> bool:
        slots = schedule.sampled_slots
        if self._config.has_model or schedule.joined or len(self._missed) >= _LONGEST_REST_STEPS:
            return False
        # After a step with drafts, only the device knows the positions.
        return not (self._verified[slots].any() or self._wants_lookup(slots))

    def _wants_lookup(self, slots: Slots) -> bool:
        return self._config.most_drafts_for(len(slots)) > 0 and self._policy.has_hope(slots)

    def _take_missed(self) -> SampledTokens | None:
        missed, self._missed = self._missed, []
        return SampledTokens(*map(np.concatenate, zip(*missed, strict=True))) if missed else None

    def _choose_drafts(self, schedule: Schedule) -> tuple[Indices, Indices]:
        """How many each slot is to verify, and how many to propose. This allocates their blocks."""
        slots = schedule.sampled_slots
        limits = self._scheduler.limits
        scheduled = self._decoding.scheduled[slots]
        most_drafts = self._config.most_drafts_for(len(slots))
        # Even a chunk that samples nothing is a decode row of the graph, if it scores a single token.
        spare_rows = limits.decode_rows - len(schedule.decode_tokens) - len(schedule.chunks)
        wanted = self._policy.choose(slots, scheduled, most_drafts, spare_rows)

        to_verify = np.minimum(wanted, self._proposed[slots])
        if self._has_stages:
            to_verify = np.minimum(to_verify, (self._known_drafts[slots] == NO_DRAFT).argmax(axis=1), dtype=np.int32)
        prefill_tokens = sum(chunk.end - chunk.start for chunk in schedule.chunks)
        spare_tokens = max(0, limits.tokens_per_step - len(schedule.decode_tokens) - prefill_tokens)
        if to_verify.sum() > spare_tokens:
            to_verify = np.minimum(to_verify, spare_tokens // int(np.count_nonzero(to_verify)))

        if not self._config.has_model:
            # Such drafts cost nothing to make, and even unverified they show whether they would have been right.
            room = self._reserve(slots, scheduled + to_verify) - scheduled
            return np.minimum(to_verify, room), np.full_like(wanted, most_drafts)
        room = self._reserve(slots, scheduled + to_verify + wanted) - scheduled
        to_verify = np.minimum(to_verify, room)
        return to_verify, np.minimum(wanted, room - to_verify)

    def _reserve(self, slots: Slots, ends: Indices) -> Indices:
        """Get blocks up to each of the ends, as far as the pool and the reply's limit allow. Returns those reached."""
        # A reply's last token is sampled, but never run.
        ends = np.minimum(ends, self._decoding.final_lengths[slots] - 1).astype(np.int32)
        lacks_room = ends > self._decoding.allocated[slots]
        for slot, end in zip(slots[lacks_room].tolist(), ends[lacks_room].tolist(), strict=True):
            self._scheduler.reserve(slot, end)
        return np.minimum(ends, self._decoding.allocated[slots])

    # Applying

    def before_apply(self, step: Step, result: StepResult) -> None:
        """Tell the keys of each prompt that a step has ended which token follows, before the cache asks for them."""
        ended = [chunk for chunk in step.chunks if chunk.is_sampled]
        tokens = result.sampled.ids[len(step.sampled.slots) - len(ended) :, 0].tolist()
        for chunk, token in zip(ended, tokens, strict=True):
            if chunk.sequence.lease is chunk.lease and chunk.lease.keys.looks_ahead:
                chunk.lease.keys.foresee(token)

    def rounds(self, step: Step, result: StepResult) -> Iterator[Round]:
        yield from self._rounds(step, result)
        if self._snapshots:
            self._snapshots.label()

    def _rounds(self, step: Step, result: StepResult) -> Iterator[Round]:
        """The kept rows of each depth, for the slots that are still live once the round before has been applied."""
        drafting, verdicts = step.drafting, result.verdicts
        if drafting is None or verdicts is None:
            for new in super().rounds(step, result):
                self._note_rest(SampledTokens(new.slots, new.positions, new.samples.ids[:, 0]))
                yield new
            return
        decoding = self._decoding
        all_rows = first_rows(drafting.to_verify)
        is_live = decoding.tenancies[drafting.slots] == step.sampled.tenancies[all_rows]
        slots, rows = drafting.slots[is_live], all_rows[is_live]
        tenancies = decoding.tenancies[slots]
        verdicts = Verdicts(*(column[is_live] for column in verdicts))
        kept = verdicts.kept_rows
        self._take_stock(slots, drafting.to_verify[is_live], kept, result.sampled.ids[rows + kept - 1, 0])
        self._known_drafts[slots, :-1] = verdicts.drafts
        self._known_counts[slots] = drafting.to_propose[is_live]

        first_positions = verdicts.newest_positions - kept + 1
        for depth in range(kept.max(initial=0)):
            goes_on = (kept > depth) & (decoding.tenancies[slots] == tenancies)
            if not goes_on.any():
                return
            samples = result.sampled.take(rows[goes_on] + depth)
            if self._config.looks_ahead:
                for lease, token in zip(decoding.leases[slots[goes_on]], samples.ids[:, 0].tolist(), strict=True):
                    lease.keys.foresee(token)
            yield Round(slots[goes_on], first_positions[goes_on] + depth, samples)
        self._tell_constraints(slots[self._is_constrained[slots] & (decoding.tenancies[slots] == tenancies)])

    def _note_rest(self, sampled: SampledTokens) -> None:
        self._missed.append(sampled)
        if self._known_counts[sampled.slots].any():
            self._learn(sampled.slots, np.zeros_like(sampled.tokens), sampled.tokens)
            self._known_counts[sampled.slots] = 0

    def _take_stock(self, slots: Slots, verified: Indices, kept: Indices, newest_tokens: Indices) -> None:
        """Take back the rejected drafts, and learn from the step how good each slot's are."""
        accepted = kept - 1
        self._decoding.scheduled[slots] -= verified - accepted

        drafts = self._known_drafts[slots]
        was_verified = np.arange(drafts.shape[1]) < verified[:, None]
        self._stats.accepted_drafts += int(accepted.sum())
        self._stats.rejected_drafts += int(np.count_nonzero(was_verified & (drafts != NO_DRAFT)) - accepted.sum())
        self._learn(slots, accepted, newest_tokens)

    def _learn(self, slots: Slots, accepted: Indices, newest_tokens: Indices) -> None:
        """The draft after the accepted ones counts too, whether or not it had a row."""
        has_next = accepted < self._known_counts[slots]
        is_next_right = has_next & (self._known_drafts[slots, accepted] == newest_tokens)
        self._policy.observe(slots, accepted + is_next_right, accepted + has_next)

    def _tell_constraints(self, slots: Slots) -> None:
        """They work out the masks along the drafts while the next forward pass runs."""
        for slot in slots.tolist():
            drafts = self._known_drafts[slot, : self._known_counts[slot]].tolist()
            self._decoding.sequences[slot].constraint.expect_drafts(drafts)
