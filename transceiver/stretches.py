"""Cuts the wanted tokens of a group into stretches, each of which lies within one block on either side of a transfer.

A stretch is as long as the smaller of the two block sizes. A state is one stretch, which starts at the last token and
so is complete only when the prefill is.

Where a row stands for several tokens, only finished rows travel. If a stretch is a whole number of rows, the last one
is cut short. Otherwise the two sides may place a row differently, so each row is a stretch of its own, which starts at
its last token. With 14 tokens, and 8 in the smaller block:

    token        |  0  1  2  3  4  5  6  7 |  8  9 10 11 12 13       |
    rows of 1       [--------------------]    [--------------------]
    rows of 4       [--------------------]    [--------]
    rows of 3             []       []         []       []
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.spans import Integers


class Stretches(NamedTuple):
    first_tokens: Integers
    rows: int
    """Of each but the last."""
    last_rows: int

    def by_length(self, indices: range) -> Iterator[tuple[range, int]]:
        """Split some of the stretches into runs of equal ones, each with the rows that one of them has."""
        ends_short = self.last_rows != self.rows and len(self.first_tokens) - 1 in indices
        whole = indices[:-1] if ends_short else indices
        if whole:
            yield whole, self.rows
        if ends_short:
            yield indices[-1:], self.last_rows


def stretches_in(
    spec: CacheSpec, positions: Sequence[int], tokens_per_block: int, stretch_tokens: int, length: int
) -> Stretches:
    """The stretches of the receiver's blocks at `positions`, in a sequence of `length` tokens."""
    if not spec.can_rewind:
        return Stretches(np.array([length - 1] if positions else [], np.int64), rows=1, last_rows=1)

    block_starts = np.array(positions, np.int64)[:, None] * tokens_per_block
    longest_block = min(tokens_per_block, length)
    rate = spec.tokens_per_row
    rows, odd_tokens = divmod(stretch_tokens, rate)
    if odd_tokens:
        tokens = (block_starts + np.arange(longest_block)).ravel()
        finishes_row = (tokens % rate == rate - 1) & (tokens < length)
        return Stretches(tokens[finishes_row], rows=1, last_rows=1)

    first_tokens = (block_starts + np.arange(0, longest_block, stretch_tokens)).ravel()
    first_tokens = first_tokens[first_tokens + rate <= length]
    if rate == 1 or not len(first_tokens):
        return Stretches(first_tokens, rows, last_rows=rows)
    return Stretches(first_tokens, rows, last_rows=min(rows, (length - int(first_tokens[-1])) // rate))
