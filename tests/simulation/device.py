"""A replica's simulated devices. Each stage runs steps in order, and checks what each of them reads.

The last stage keeps the sampled tokens to itself.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from simulation.memory import Text, Work
from support.steps import spans_of
from transom.proto.adapters import BASE
from transom.services.engine.step import Samples, Step, StepResult
from transom.services.kernels.batch import NO_ADAPTER
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.tiers import Move

VOCAB = 1000


def next_token(tokens, seed):
    return hash((seed, len(tokens), *tokens[-3:])) % VOCAB


def samples_of(tokens):
    return Samples(np.array(tokens, np.int32).reshape(-1, 1), np.full((len(tokens), 1), -1, np.float32))


def salted(parent_id, salt):
    """A sequence has its salt only in its keys, which are on trial. So the device learns it from the parent id."""
    return parent_id + b"/" + salt if salt else parent_id


def salt_in(parent_id):
    return parent_id.partition(b"/")[2]


def _digest_of(sequence):
    return sequence.adapter.digest if sequence.adapter else BASE


@dataclass
class Queued:
    step: Step
    spans: list
    works: list
    next_stage: int = 0


class Device:
    def __init__(self, scheduler, limits, memories, allowed_types):
        """`memories` has each rank's, if they are tracked. `allowed_types` says how a sequence's KV may be rounded."""
        self._allowed_types = allowed_types
        self.scheduler, self.limits, self.memories = scheduler, limits, memories
        self.stages = scheduler.cache.layout.sharding.degrees.pipeline
        self.prefilled_tokens = self.overlapped_steps = self.discarded_tokens = 0
        self.whole_tiles = self.steps_over_budget = self.state_copies = 0
        self.most_in_flight = self.corrected_positions = self.stops_before_kept_rows = 0
        self._queued = deque()
        self._adapters = {NO_ADAPTER: BASE}
        """The digest in each slot for adapters, once the queued steps have run."""
        self._setups = {}
        """By slot. Each one's tokens grow by what is sampled here, so they owe nothing to the host."""

    @property
    def narrowed_reads(self):
        return sum(memory.narrowed_reads for memory in self.memories)

    def queue(self, step):
        # The tables as they are now: a sequence may be cancelled while its step is in flight.
        spans = spans_of(step, self.scheduler)
        works = [self._work_of(*span) for span in spans if self.memories]
        self._check_adapters(step, spans)
        self._check_tiles(step, spans)
        self.overlapped_steps += bool(self._queued)
        self._queued.append(Queued(step, spans, works))
        self.most_in_flight = max(self.most_in_flight, len(self._queued))
        assert len(self._queued) <= max(2, self.stages), "too many steps are in flight"

    def _work_of(self, sequence, start, end):
        text = Text(sequence.tokens, sequence.tiles, _digest_of(sequence), salt_in(sequence.parent_id))
        return Work(self.memories[0].view_of(sequence.allocated), text, start, end, self._allowed_types(sequence))

    def next_step_of(self, stage):
        """None unless the stage before has finished one."""
        return next((each.step for each in self._queued if each.next_stage == stage), None)

    def run_stage(self, stage):
        queued = next(each for each in self._queued if each.next_stage == stage)
        queued.next_stage += 1
        # The first rank is last, since it writes all ranks' pages to the disk.
        for memory in reversed(self.memories):
            if memory.stage == stage:
                memory.make(queued.step.moves)
                for work in queued.works:
                    memory.run(work)

    def run_oldest(self, seconds):
        """Run the last stage."""
        queued = self._queued[0]
        step = queued.step
        self._setups |= {setup.slot: setup for setup in step.setups}
        if self.memories:
            copies = [move for move in step.moves if isinstance(move, Move) and move.target is Tier.DEVICE]
            groups = self.scheduler.cache.layout.groups
            self.state_copies += sum(not groups[move.entry.group].spec.can_rewind for move in copies)
        result = self._run_last_stage(queued, seconds)
        self._queued.popleft()
        for sequence, start, end in queued.spans:
            prompt_end = sequence.prompt_length - 1 if sequence.sampling else end
            self.prefilled_tokens += max(0, min(end, prompt_end) - start)
            self.discarded_tokens += sequence.lease is None
        return result

    def _run_last_stage(self, queued, seconds):
        step = queued.step
        if self.memories and step.batch is not None:
            self._check_inputs(step.batch.tokens, queued.spans)
        self.run_stage(self.stages - 1)
        sampled = []
        for slot, position in zip(step.sampled.slots.tolist(), step.sampled.positions.tolist(), strict=True):
            setup = self._setups[slot]
            assert position == len(setup.tokens), "a position was skipped or repeated"
            sampled.append(next_token(setup.tokens, setup.sampling.seed))
            setup.tokens.append(sampled[-1])
        return StepResult(samples_of(sampled), samples_of(step.scored_tokens), seconds)

    def _check_adapters(self, step, spans):
        self._adapters |= {slot: adapter.digest for slot, adapter in step.page_ins}
        slots = step.batch and step.batch.adapter_slots
        ran = [BASE] * step.tokens if slots is None else [self._adapters.get(slot) for slot in slots.tolist()]
        wanted = [_digest_of(sequence) for sequence, start, end in spans for _ in range(start, end)]
        assert ran == wanted, "a row ran with a wrong adapter"

    def _check_tiles(self, step, spans):
        limits = self.limits
        touched = [
            (tile, span)
            for span in spans
            for tile in span.sequence.tiles
            if tile.start < span.end and span.start < tile.end
        ]
        assert len(touched) <= limits.tiles_per_step + 1, "a step has too many tiles"
        longest_tile = 0
        if limits.has_indivisible_tiles:
            assert all(span.start <= tile.start and tile.end <= span.end for tile, span in touched), "a tile was cut"
            longest_tile = max((tile.tokens for tile, _ in touched), default=0)
            self.whole_tiles += len(touched)
        most_tokens = max(limits.tokens_per_step, limits.sequences - 1 + longest_tile if longest_tile else 0)
        assert step.tokens <= most_tokens, "a step has too many tokens"
        self.steps_over_budget += step.tokens > limits.tokens_per_step

    def _check_inputs(self, tokens, spans):
        assert self.stages == 1 or tokens.min() >= 0, "the first stage lacks the last one's samples"
        ran = [token if token >= 0 else self._setups[~token].tokens[-1] for token in tokens.tolist()]
        expected = [
            sequence.tokens[at] if at < len(sequence.tokens) else None
            for sequence, start, end in spans
            for at in range(start, end)
        ]
        # The host never learns the last token of a sequence that was cancelled.
        assert all(token in (None, given) for token, given in zip(expected, ran, strict=True)), "a wrong input"
