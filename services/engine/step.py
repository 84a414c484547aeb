"""Turns the scheduler's chunks into the arrays of one forward pass, which no later event can change."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transom.proto.generate import Sampling
from transom.services.engine.scheduler import Chunk
from transom.services.kernels.batch import Batch, Indices
from transom.services.kvcache.manager import CacheManager


class Draw(NamedTuple):
    """How to pick the token at `position`."""

    sampling: Sampling
    position: int


class Sample(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Step:
    chunks: list[Chunk]
    batch: Batch[Indices]
    draws: list[Draw]
    """One for each of the batch's sampled rows."""


def build_step(chunks: list[Chunk], cache: CacheManager) -> Step:
    tokens = array("i")
    draws, sampled_rows = [], []
    for chunk in chunks:
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        if chunk.is_sampled and chunk.sequence.sampling is not None:
            draws.append(Draw(chunk.sequence.sampling, chunk.end))
            sampled_rows.append(len(tokens) - 1)
    lengths = np.array([chunk.end - chunk.start for chunk in chunks], np.int32)
    query_starts = np.concatenate(([0], lengths.cumsum()), dtype=np.int32)
    position_of_row_zero = np.array([chunk.start for chunk in chunks], np.int32) - query_starts[:-1]
    table_offsets, page_table = _page_table(chunks, cache)
    batch = Batch(
        tokens=np.frombuffer(tokens, np.int32),
        positions=np.arange(len(tokens), dtype=np.int32) + position_of_row_zero.repeat(lengths),
        sequence_of_token=np.arange(len(chunks), dtype=np.int32).repeat(lengths),
        query_starts=query_starts,
        table_offsets=table_offsets,
        page_table=page_table,
        sampled_rows=np.array(sampled_rows, np.int32),
    )
    return Step(chunks, batch, draws)


def _page_table(chunks: list[Chunk], cache: CacheManager) -> tuple[Indices, Indices]:
    offsets, parts, size = [], [], 0
    for index, group in enumerate(cache.layout.groups):
        blocks = array("i")
        for chunk in chunks:
            table = chunk.sequence.tables[index]
            offsets.append(size + (len(blocks) - table.first) * group.pages_per_block)
            blocks += table.blocks
        parts.append(cache.pages_of(index, blocks))
        size += len(parts[-1])
    return np.array(offsets, np.int32).reshape(-1, len(chunks)), np.concatenate(parts)
