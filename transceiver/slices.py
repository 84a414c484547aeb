"""Cuts a transfer into slices, so that workers with different numbers of ranks or block sizes can pair.

A slice lies within one page of one rank on either side, and travels as one message. Here a sender with 2 ranks and
blocks of 4 tokens fills one page of a receiver with 1 rank and blocks of 8. The model has 4 KV heads.

    sender           tokens 0-3    tokens 4-7         receiver       tokens 0-7
                    +---------+   +---------+                   +---------+---------+
    rank 0, h0 h1   | slice 0 |   | slice 2 |             h0 h1 | slice 0 : slice 2 |
                    +---------+   +---------+    -->            + - - - - + - - - - +
    rank 1, h2 h3   | slice 1 |   | slice 3 |             h2 h3 | slice 1 : slice 3 |
                    +---------+   +---------+                   +---------+---------+

Between equal layouts every slice is a whole page. Both sides work out the same plan, so only a slice's number is sent.
"""

from collections.abc import Sequence
from typing import NamedTuple

MOST_RANKS = 256


class Slice(NamedTuple):
    """Some heads of some tokens, on their way from one rank to another."""

    group: int
    column: int
    """Which page of its block."""
    tokens: range
    heads: range
    sender: int
    """The rank that sends it."""
    receiver: int
    """The rank that receives it."""


class Sharding(NamedTuple):
    """How a worker holds KV. Ranks split the heads; where there are fewer heads than ranks, neighbours have copies."""

    kv_heads: int
    ranks: int
    tokens_per_block: int

    def fault(self) -> str | None:
        """Say why no worker can have this sharding, if none can. A peer's numbers are checked with it."""
        is_power_of_two = self.tokens_per_block.bit_count() == 1
        if self.tokens_per_block < 4 or not is_power_of_two:
            return f"tokens_per_block is {self.tokens_per_block}, which is not a power of two from 4 up"
        divides_evenly = self.kv_heads % self.ranks == 0 or self.ranks % self.kv_heads == 0
        if self.ranks > MOST_RANKS or not divides_evenly:
            return f"{self.ranks} ranks cannot share {self.kv_heads} KV heads"
        return None

    def heads_of(self, rank: int) -> range:
        first = rank * self.kv_heads // self.ranks
        return range(first, first + max(1, self.kv_heads // self.ranks))

    def position_of(self, piece: Slice) -> int:
        """Return the position in the sequence of the block that holds a slice."""
        return piece.tokens.start // self.tokens_per_block

    def cut(self, rank: int, piece: Slice) -> tuple[slice, ...]:
        """Return a slice's index into the rank's page, whose axes are (head, layer and side, token, byte)."""
        own_heads = self.heads_of(rank)
        if piece.heads == own_heads and len(piece.tokens) == self.tokens_per_block:
            return ()
        heads = slice(piece.heads.start - own_heads.start, piece.heads.stop - own_heads.start)
        first_token = piece.tokens.start % self.tokens_per_block
        tokens = slice(first_token, first_token + len(piece.tokens))
        return heads, slice(None), tokens


def plan_slices(
    sender: Sharding, receiver: Sharding, wanted: Sequence[Sequence[int]], pages_per_block: Sequence[int], length: int
) -> list[Slice]:
    """List the slices that give every receiving rank its heads of the wanted blocks. A slice's index is its number.

    `wanted` has, for each group, positions of the receiver's blocks in a sequence of `length` tokens.
    """
    slice_tokens = min(sender.tokens_per_block, receiver.tokens_per_block)
    pairings = _pair_ranks(sender, receiver)
    slices = []
    for group, positions in enumerate(wanted):
        for position in positions:
            block_start = position * receiver.tokens_per_block
            block_end = min(length, block_start + receiver.tokens_per_block)
            for first in range(block_start, block_end, slice_tokens):
                tokens = range(first, first + slice_tokens)
                for column in range(pages_per_block[group]):
                    for heads, sending_rank, receiving_rank in pairings:
                        slices.append(Slice(group, column, tokens, heads, sending_rank, receiving_rank))
    return slices


def _pair_ranks(sender: Sharding, receiver: Sharding) -> list[tuple[range, int, int]]:
    """List which heads go from which of the sender's ranks to which of the receiver's."""
    slice_heads = min(len(sender.heads_of(0)), len(receiver.heads_of(0)))
    copies = max(1, sender.ranks // sender.kv_heads)
    pairings = []
    for receiving_rank in range(receiver.ranks):
        for head in receiver.heads_of(receiving_rank)[::slice_heads]:
            first_holder = head * sender.ranks // sender.kv_heads
            # Copies of a head take turns, so that they share the work.
            sending_rank = first_holder + receiving_rank % copies
            pairings.append((range(head, head + slice_heads), sending_rank, receiving_rank))
    return pairings
