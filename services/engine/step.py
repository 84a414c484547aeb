"""Turns a schedule into the arrays of one step, which no later event can change, and holds the step's result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.proto.tokens import Tokens
from transom.services.engine.scheduling.adapter_slots import PageIn
from transom.services.engine.scheduling.decode_batch import DecodeBatch, Slots
from transom.services.engine.scheduling.scheduler import Schedule, Scheduler
from transom.services.engine.sequence import Chunk, Sequence
from transom.services.engine.tiles import TileRows, tile_rows
from transom.services.kernels.batch import Batch, Indices, flat_batch
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.tiers import Chore

NO_DRAFT = -1
"""What a drafter gives where it has no guess. It equals no sample, and so is never accepted."""


class SlotSetup(NamedTuple):
    """What the sampler needs to know of a sequence that has joined the decode batch. It is told only once."""

    slot: int
    sampling: Sampling
    tokens: Tokens
    prompt_length: int
    allowed: Callable[[int], list[NDArray[np.uint8]]] | None = None
    """Gives masks for so many of the slot's rows, with a bit for each token of the vocabulary, lowest first."""


class SampledRows(NamedTuple):
    """The rows of logits from which a step samples."""

    slots: Slots
    positions: Indices
    """Of the tokens to be sampled."""
    tenancies: NDArray[np.int64]
    """Those of the slots when the step was scheduled."""
    drafts: Indices | None = None
    """Only as a speculating runner gives them to the sampler: each row's own token, if it is a draft.

    A slot's rows are then next to each other. The first has its newest token, and the others its drafts in order.
    Any of those may be NO_DRAFT, and the first row's entry means nothing.
    """


class SampledTokens(NamedTuple):
    slots: Slots
    positions: Indices
    tokens: Indices


class Drafting(NamedTuple):
    """What a step has besides, on a worker with a drafter."""

    slots: Slots
    """Those that sample, each once: the decodes', and then those of the chunks that end their prompts."""
    to_verify: Indices
    """For each, how many rows of drafts follow its own row in the batch."""
    to_propose: Indices
    """For each, how many drafts to make for its next step. It has blocks for its newest token and all but the last."""
    chunk_following: Indices
    """For each token of the chunks, the prompt's next. That after a chunk which is sampled is 0."""
    missed: SampledTokens | None = None
    """Those of the steps that have been applied without a `Drafting`. Only prompt lookup is left out of steps."""


@dataclass(frozen=True)
class Step:
    """All that the model runner needs for one step. The moves are made before the forward pass.

    The batch has the decodes, and then the chunks. Its output rows are those to sample, and then those to score.
    """

    moves: list[Chore]
    batch: Batch[Indices] | None
    """None in a filler, and in a step that only moves blocks."""
    chunks: list[Chunk]
    sampled: SampledRows
    setups: list[SlotSetup]
    scored_tokens: Indices
    tiles: tuple[TileRows, ...] = ()
    is_filler: bool = False
    """It has no tokens of its own, and runs the expert layers only to serve those of other replicas."""
    drafting: Drafting | None = None
    page_ins: tuple[PageIn, ...] = ()
    """The adapters to copy into their slots, as the moves are made."""

    @property
    def is_forward_pass(self) -> bool:
        """Whether it takes part in every expert layer's exchange. Replicas in lockstep count these steps."""
        return self.batch is not None or self.is_filler

    @property
    def tokens(self) -> int:
        return 0 if self.batch is None else len(self.batch.tokens)

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    @property
    def prompt_tokens(self) -> int:
        """Those of the chunks, and the last tokens of prompts that run among the decodes."""
        return self.prefill_tokens + len(self.setups) - sum(chunk.is_sampled for chunk in self.chunks)


class Sample(NamedTuple):
    """What the sampler gives for one row of logits."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0
    """Of a scored token, among the whole vocabulary. The likeliest has 1."""


class Samples(NamedTuple):
    """A row for each row of logits. The first column has the token, and any others have the likeliest tokens."""

    ids: Indices
    logprobs: NDArray[np.float32]
    ranks: Indices | None = None
    """Only scored tokens have them."""

    def take(self, rows: slice | NDArray[np.bool_] | Indices) -> "Samples":
        return Samples(self.ids[rows], self.logprobs[rows])

    def row(self, index: int, alternatives: int) -> Sample:
        ids = self.ids[index, : 1 + alternatives].tolist()
        logprobs = self.logprobs[index, : 1 + alternatives].tolist()
        rank = 0 if self.ranks is None else int(self.ranks[index])
        return Sample(ids[0], logprobs[0], tuple(zip(ids[1:], logprobs[1:], strict=True)), rank)


class Verdicts(NamedTuple):
    """What has become of the drafts, for each slot of a `Drafting`."""

    kept_rows: Indices
    """One more than the drafts that were accepted."""
    newest_positions: Indices
    """Of the token that the last of those rows has sampled."""
    drafts: Indices
    """(slots, most drafts): those that follow it. Only the first `to_propose` mean anything."""


class Round(NamedTuple):
    """One new token for each of some live slots. A step without drafts is a single round."""

    slots: Slots
    positions: Indices
    samples: Samples


class StepResult(NamedTuple):
    sampled: Samples
    scored: Samples
    device_seconds: float
    """For how long the device worked on the step."""
    verdicts: Verdicts | None = None


class PlainSteps:
    """Builds the steps of a worker without a drafter, and reads their results. `Speculator` does so with one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._decoding = scheduler.decoding

    def build(self, schedule: Schedule) -> Step | None:
        return build_step(schedule, self._decoding, self._scheduler.cache)

    def before_apply(self, step: Step, result: StepResult) -> None:
        """Called before anything else learns of a step's result."""

    def rounds(self, step: Step, result: StepResult) -> Iterator[Round]:
        """The step's new tokens. Each round must be applied before the next is asked for."""
        sampled = step.sampled
        is_live = self._decoding.tenancies[sampled.slots] == sampled.tenancies
        slots = sampled.slots[is_live]
        if len(slots):
            yield Round(slots, sampled.positions[is_live], result.sampled.take(is_live))


def build_step(schedule: Schedule, decoding: DecodeBatch, cache: CacheManager) -> Step | None:
    """None if there is nothing to compute and nothing to move."""
    moves = cache.take_moves()
    has_tokens = len(schedule.decode_tokens) or schedule.chunks
    if not has_tokens and not moves:
        return None

    slots = schedule.sampled_slots
    sampled = SampledRows(slots, decoding.scheduled[slots], decoding.tenancies[slots])
    scored_tokens = _join([chunk.sequence.tokens[chunk.scored.start : chunk.scored.stop] for chunk in schedule.chunks])
    batch = _build_batch(schedule, decoding, cache.layout) if has_tokens else None
    tiles = tile_rows(schedule.chunks, first_row=len(schedule.decode_tokens))
    return Step(moves, batch, schedule.chunks, sampled, list(map(_setup_of, schedule.joined)), scored_tokens, tiles)


def filler_step() -> Step:
    """What an idle replica runs, so that the other replicas' tokens reach its experts."""
    no_slots = np.zeros(0, np.int64)
    no_tokens = np.zeros(0, np.int32)
    return Step([], None, [], SampledRows(no_slots, no_tokens, no_slots), [], no_tokens, is_filler=True)


def blank_batch(lengths: list[int], layout: Layout, has_output: bool = True) -> Batch[Indices]:
    """New sequences of token 0 all in the first `layout.blank_pages` pages, for warming up and measuring."""
    offsets, page_table = layout.blank_tables(max(lengths))
    return flat_batch(
        tokens=np.zeros(sum(lengths), np.int32),
        starts=np.zeros(len(lengths), np.int32),
        lengths=np.array(lengths, np.int32),
        output_rows=np.cumsum(lengths if has_output else [], dtype=np.int32) - 1,
        table_offsets=np.array(offsets, np.int32)[:, None].repeat(len(lengths), axis=1),
        page_table=np.array(page_table, np.int32),
    )


def in_first_adapter_slot(blank: Batch[Indices]) -> Batch[Indices]:
    return replace(blank, adapter_slots=np.zeros_like(blank.tokens))


def _setup_of(sequence: Sequence) -> SlotSetup:
    assert sequence.slot is not None and sequence.sampling is not None
    allowed = sequence.constraint.allowed if sequence.constraint else None
    return SlotSetup(sequence.slot, sequence.sampling, sequence.tokens[:], sequence.prompt_length, allowed)


def _build_batch(schedule: Schedule, decoding: DecodeBatch, layout: Layout) -> Batch[Indices]:
    chunks = schedule.chunks
    decodes = len(schedule.decode_tokens)
    slots = schedule.sampled_slots[:decodes]
    prompt_tokens = _join([chunk.sequence.tokens[chunk.start : chunk.end] for chunk in chunks])
    leases = decoding.leases[slots].tolist() + [chunk.lease for chunk in chunks]
    table_offsets, page_table = _page_table(leases, layout)
    return flat_batch(
        tokens=np.concatenate([schedule.decode_tokens, prompt_tokens]),
        starts=_followed_by(decoding.scheduled[slots] - 1, [chunk.start for chunk in chunks]),
        lengths=_followed_by(np.ones(decodes, np.int32), [chunk.end - chunk.start for chunk in chunks]),
        output_rows=_followed_by(np.arange(decodes, dtype=np.int32), _output_rows(chunks, first_row=decodes)),
        table_offsets=table_offsets,
        page_table=page_table,
    )


def _output_rows(chunks: list[Chunk], first_row: int) -> list[int]:
    sampled_rows = []
    scored_rows: list[int] = []
    first_rows = accumulate((chunk.end - chunk.start for chunk in chunks), initial=first_row)
    for chunk, its_first_row in zip(chunks, first_rows, strict=False):
        # A token is predicted from the hidden state of the one before it.
        position_to_row = its_first_row - chunk.start - 1
        scored_rows += [position + position_to_row for position in chunk.scored]
        if chunk.is_sampled:
            sampled_rows.append(chunk.end + position_to_row)
    return sampled_rows + scored_rows


def _page_table(leases: list[Lease], layout: Layout) -> tuple[Indices, Indices]:
    """Join the leases' block tables into the `table_offsets` and the `page_table` of a Batch.

    This runs in every step, so its loops over the leases are all inside `map`, `zip` and `join`.
    """
    tables_by_group = zip(*map(attrgetter("tables"), leases), strict=True)
    tables = list(chain.from_iterable(tables_by_group))
    pages = list(map(attrgetter("pages"), tables))
    sizes = np.fromiter(map(len, pages), np.int32)
    first_positions = np.fromiter(map(attrgetter("first"), tables), np.int32)
    pages_per_block = np.array([group.pages_per_block for group in layout.groups], np.int32).repeat(len(leases))

    # Where block 0 would be, had the blocks before the window not been freed.
    offsets = sizes.cumsum(dtype=np.int32) - sizes - first_positions * pages_per_block
    return offsets.reshape(-1, len(leases)), _join(pages)


def _join(buffers: list[Tokens]) -> Indices:
    return np.frombuffer(bytearray().join(buffers), np.int32)


def _followed_by(first: Indices, rest: list[int]) -> Indices:
    return np.concatenate([first, np.array(rest, np.int32)])
