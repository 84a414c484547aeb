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

Rows of one token travel to the end of the last stretch only between plain shardings. With stripes, two ranks have only
some tokens in common, which recur like the teeth of a `Comb`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.sharding import Sharding, are_plain
from transom.transceiver.spans import Integers


class Comb(NamedTuple):
    """The same tokens of each of some stretches, which recur with the larger of the two block sizes."""

    stretch_tokens: int
    period_tokens: int
    in_stretch: range
    in_period: range
    """The tokens of those stretches."""

    def count_before(self, token: int) -> int:
        in_its_stretches = _count_before(token, self.period_tokens, self.in_period)
        return _count_before(in_its_stretches, self.stretch_tokens, self.in_stretch)


def _count_before(end: int, period: int, kept: range) -> int:
    """How many numbers before `end` leave one of some remainders."""
    periods, rest = divmod(end, period)
    return periods * len(kept) + len(range(kept.start, min(kept.stop, rest)))


class Stretches(NamedTuple):
    first_tokens: Integers
    rows: int
    """Of each but the last."""
    last_rows: int

    @property
    def all_rows(self) -> int:
        count = len(self.first_tokens)
        return (count - 1) * self.rows + self.last_rows if count else 0

    def combed(self, comb: Comb) -> "Stretches":
        """Those that have some of a comb's tokens, with as many rows as they have of them."""
        first_tokens = self.first_tokens
        if len(comb.in_period) < comb.period_tokens:
            in_period = first_tokens % comb.period_tokens
            first_tokens = first_tokens[(comb.in_period.start <= in_period) & (in_period < comb.in_period.stop)]
        rows = min(self.rows, len(comb.in_stretch))
        if not len(first_tokens) or first_tokens[-1] != self.first_tokens[-1]:
            return Stretches(first_tokens, rows, last_rows=rows)
        last_rows = min(rows, self.last_rows - comb.in_stretch.start)
        if last_rows <= 0:  # The prompt ends before the comb's tooth.
            return Stretches(first_tokens[:-1], rows, last_rows=rows)
        return Stretches(first_tokens, rows, last_rows)

    def among(self, first_tokens: Integers) -> range:
        """The indices of those that lie from the first to the last of some stretches."""
        start, stop = np.searchsorted(self.first_tokens, [first_tokens[0], first_tokens[-1] + 1]).tolist()
        return range(start, stop)

    def by_length(self, indices: range) -> Iterator[tuple[range, int]]:
        """Split some of the stretches into runs of equal ones, each with the rows that one of them has."""
        ends_short = self.last_rows != self.rows and len(self.first_tokens) - 1 in indices
        whole = indices[:-1] if ends_short else indices
        if whole:
            yield whole, self.rows
        if ends_short:
            yield indices[-1:], self.last_rows


def length_on_link(spec: CacheSpec, sender: Sharding, receiver: Sharding, length: int) -> int:
    """A sequence's length, with any tokens past its end whose rows travel all the same."""
    if spec.can_rewind and spec.tokens_per_row == 1 and are_plain(sender, receiver):
        return length + -length % min(sender.tokens_per_block, receiver.tokens_per_block)
    return length


def stretches_in(
    spec: CacheSpec, positions: Sequence[int], tokens_per_block: int, stretch_tokens: int, length: int
) -> Stretches:
    """The stretches of the receiver's blocks at `positions`, in a sequence whose `length_on_link` is `length`."""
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
    if not len(first_tokens):
        return Stretches(first_tokens, rows, last_rows=rows)
    return Stretches(first_tokens, rows, last_rows=min(rows, (length - int(first_tokens[-1])) // rate))
