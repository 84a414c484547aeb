"""Turns the scheduler's chunks into the arrays of one forward pass, which no later event can change."""

from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from transom.services.engine.execution.sampling_metadata import SampleRow
from transom.services.engine.scheduler import Chunk
from transom.services.kernels.batch import Batch, Indices, flat_batch
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.tiers import Fetch, Move


class Sample(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk]
    batch: Batch[Indices] | None
    """None in a step that only moves blocks."""
    draws: list[SampleRow]
    """One for each of the batch's output rows."""
    moves: list[Move | Fetch]


def build_step(chunks: list[Chunk], cache: CacheManager) -> Step | None:
    moves = cache.take_moves()
    if not chunks:
        return Step([], None, [], moves) if moves else None
    tokens = array("i")
    draws, output_rows = [], []
    for chunk in chunks:
        sequence = chunk.sequence
        if sequence.sampling is not None:
            allowed = sequence.constraint.allowed if sequence.constraint else None
            for position in chunk.predicted:
                draws.append(SampleRow(sequence.sampling, sequence.tokens, position, sequence.prompt_length, allowed))
                output_rows.append(len(tokens) + position - 1 - chunk.start)
        tokens += sequence.tokens[chunk.start : chunk.end]
    spans = [(chunk.start, chunk.end) for chunk in chunks]
    return Step(
        chunks,
        flat_batch(np.frombuffer(tokens, np.int32), spans, output_rows, *_page_table(chunks, cache)),
        draws,
        moves,
    )


def blank_batch(lengths: list[int], layout: Layout, has_output: bool = True) -> Batch[Indices]:
    """New sequences of token 0 with all their KV in page 0, for warming up and measuring."""
    entries = layout.blocks_for(max(lengths)) * max(group.pages_per_block for group in layout.groups)
    return flat_batch(
        np.zeros(sum(lengths), np.int32),
        [(0, length) for length in lengths],
        [end - 1 for end in accumulate(lengths) if has_output],
        np.zeros((len(layout.groups), len(lengths)), np.int32),
        np.zeros(entries, np.int32),
    )


def _page_table(chunks: list[Chunk], cache: CacheManager) -> tuple[Indices, Indices]:
    offsets, pages, leases = [], array("i"), [chunk.sequence.held for chunk in chunks]
    for index, group in enumerate(cache.layout.groups):
        for lease in leases:
            table = lease.tables[index]
            offsets.append(len(pages) - table.first * group.pages_per_block)
            pages += table.pages
    return np.array(offsets, np.int32).reshape(-1, len(chunks)), np.frombuffer(pages, np.int32)
