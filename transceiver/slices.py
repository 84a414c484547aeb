"""Cuts a transfer into slices, each of which lies within one page of one rank on either side."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_RANKS = 256


class Sharding(NamedTuple):
    """How a worker holds KV. Ranks split the heads; where there are fewer heads than ranks, neighbours have copies."""

    kv_heads: int
    ranks: int
    tokens_per_block: int

    def fault(self) -> str | None:
        if self.tokens_per_block < 4 or self.tokens_per_block & (self.tokens_per_block - 1):
            return f"tokens_per_block is {self.tokens_per_block}, which is not a power of two from 4 up"
        if self.ranks > MOST_RANKS or (self.kv_heads % self.ranks and self.ranks % self.kv_heads):
            return f"{self.ranks} ranks cannot share {self.kv_heads} KV heads"
        return None

    def heads_of(self, rank: int) -> range:
        first = rank * self.kv_heads // self.ranks
        return range(first, first + max(1, self.kv_heads // self.ranks))

    def position_of(self, piece: "Slice") -> int:
        return piece.tokens.start // self.tokens_per_block

    def cut(self, rank: int, piece: "Slice") -> tuple[slice, ...]:
        """Where a slice is in the rank's page, whose axes are (head, layer and side, token, byte)."""
        own, first_token = self.heads_of(rank), piece.tokens.start % self.tokens_per_block
        if piece.heads == own and len(piece.tokens) == self.tokens_per_block:
            return ()
        heads = slice(piece.heads.start - own.start, piece.heads.stop - own.start)
        return heads, slice(None), slice(first_token, first_token + len(piece.tokens))


class Slice(NamedTuple):
    group: int
    column: int
    """Which page of its block."""
    tokens: range
    heads: range
    sender: int
    receiver: int


def plan_slices(
    sender: Sharding, receiver: Sharding, wanted: Sequence[Sequence[int]], pages_per_block: Sequence[int], length: int
) -> list[Slice]:
    """The slices, in the order of their numbers, that give every receiving rank its heads of the `wanted` blocks.

    Those are the receiver's, by group and position, in a sequence of `length` tokens.
    """
    size, block = min(sender.tokens_per_block, receiver.tokens_per_block), receiver.tokens_per_block
    head_count, copies = min(len(sender.heads_of(0)), len(receiver.heads_of(0))), -(-sender.ranks // sender.kv_heads)
    # Copies of a head take turns, so that they share the work.
    pairs = [
        (range(head, head + head_count), head * sender.ranks // sender.kv_heads + rank % copies, rank)
        for rank in range(receiver.ranks)
        for head in receiver.heads_of(rank)[::head_count]
    ]
    return [
        Slice(group, column, range(first, first + size), *pair)
        for group, positions in enumerate(wanted)
        for position in positions
        for first in range(position * block, min(length, (position + 1) * block), size)
        for column in range(pages_per_block[group])
        for pair in pairs
    ]
