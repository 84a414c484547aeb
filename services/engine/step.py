"""Turns the scheduler's chunks into the arrays of one forward pass, which no later event can change."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.proto.tokens import Tokens
from transom.services.engine.sequence import Chunk
from transom.services.kernels.batch import Batch, Indices, flat_batch
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.tiers import Fetch, Move


class SampleRow(NamedTuple):
    """How to sample the token at `position` from a row of logits. One that `tokens` has already is scored instead."""

    sampling: Sampling
    tokens: Tokens
    position: int
    prompt_length: int
    allowed: Callable[[], NDArray[np.uint8]] | None = None
    """Gives a bit for each token of the vocabulary, lowest first."""


class Sample(NamedTuple):
    """What the sampler gives for one row of logits."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Step:
    """All that the model runner needs for one step. The moves are made before the forward pass."""

    chunks: list[Chunk]
    batch: Batch[Indices] | None
    """None in a step that only moves blocks."""
    sample_rows: list[SampleRow]
    """One for each of the batch's output rows."""
    moves: list[Move | Fetch]


def build_step(chunks: list[Chunk], cache: CacheManager) -> Step | None:
    """None if there is nothing to compute and nothing to move."""
    moves = cache.take_moves()
    if not chunks:
        return Step([], None, [], moves) if moves else None

    tokens = array("i")
    sample_rows = []
    output_rows = []
    for chunk in chunks:
        sequence = chunk.sequence
        if sequence.sampling is not None:
            allowed = sequence.constraint.allowed if sequence.constraint else None
            for position in chunk.predicted:
                row = SampleRow(sequence.sampling, sequence.tokens, position, sequence.prompt_length, allowed)
                sample_rows.append(row)
                # A token is predicted from the hidden state of the one before it.
                output_rows.append(len(tokens) + position - 1 - chunk.start)
        tokens += sequence.tokens[chunk.start : chunk.end]

    spans = [(chunk.start, chunk.end) for chunk in chunks]
    table_offsets, page_table = _page_table(chunks, cache)
    batch = flat_batch(np.frombuffer(tokens, np.int32), spans, output_rows, table_offsets, page_table)
    return Step(chunks, batch, sample_rows, moves)


def blank_batch(lengths: list[int], layout: Layout, has_output: bool = True) -> Batch[Indices]:
    """New sequences of token 0 with all their KV in page 0, for warming up and measuring."""
    table_entries = layout.blocks_for(max(lengths)) * max(group.pages_per_block for group in layout.groups)
    return flat_batch(
        tokens=np.zeros(sum(lengths), np.int32),
        spans=[(0, length) for length in lengths],
        output_rows=[end - 1 for end in accumulate(lengths)] if has_output else [],
        table_offsets=np.zeros((len(layout.groups), len(lengths)), np.int32),
        page_table=np.zeros(table_entries, np.int32),
    )


def _page_table(chunks: list[Chunk], cache: CacheManager) -> tuple[Indices, Indices]:
    """Join the sequences' block tables into the `table_offsets` and the `page_table` of a Batch."""
    leases = [chunk.sequence.allocated for chunk in chunks]
    offsets = []
    pages = array("i")
    for index, group in enumerate(cache.layout.groups):
        for lease in leases:
            table = lease.tables[index]
            # Where block 0 would be, had the blocks before the window not been freed.
            offsets.append(len(pages) - table.first * group.pages_per_block)
            pages += table.pages
    return np.array(offsets, np.int32).reshape(-1, len(chunks)), np.frombuffer(pages, np.int32)
