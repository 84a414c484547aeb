"""Where the slices of a block are in one rank's pages. A block of KV has one part, and a state has two.

What a slice holds depends only on the model and on both sides' ranks and block sizes. How many caches or matrices a
page has is each side's own affair, so neither needs to know that of the other, and unused room never travels.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.sharding import Sharding
from transom.transceiver.spans import Cut, Integers


class Places(NamedTuple):
    """Where each piece of the slices of some heads starts in a block, in the order in which they travel."""

    columns: Integers
    """Which of the block's pages."""
    offsets: Integers


class Part(Protocol):
    """Heads are counted within the rank. Where a row stands for several tokens, it counts as one token here."""

    @property
    def token_bytes(self) -> int:
        """How far a slice moves in its page for each token that it starts later."""

    def slice_count(self, heads: int) -> int:
        """How many slices there are of that many heads, for each stretch."""

    def cut(self, heads: int, tokens: int) -> Cut: ...

    def places(self, heads: range) -> Places: ...


@dataclass(frozen=True)
class KvPart:
    """Pages of (head, cache, K or V, token, byte). A slice has some heads and tokens of `slice_caches` caches."""

    caches: int
    slice_caches: int
    """It divides both the caches and, on every worker, the caches in a page."""
    caches_per_page: int
    sides: int
    tokens_per_block: int
    token_bytes: int

    def slice_count(self, heads: int) -> int:
        return self.caches // self.slice_caches

    def cut(self, heads: int, tokens: int) -> Cut:
        rows = self.slice_caches * self.sides
        repeats = heads
        if self.slice_caches == self.caches_per_page:  # One head's rows then go straight on with the next one's.
            rows *= heads
            repeats = 1
        if tokens == self.tokens_per_block:
            return Cut(rows * self._side_bytes, repeats=repeats, repeat_bytes=self._head_bytes)
        return Cut(tokens * self.token_bytes, rows, self._side_bytes, repeats, self._head_bytes)

    def places(self, heads: range) -> Places:
        columns, caches_in_page = np.divmod(np.arange(0, self.caches, self.slice_caches), self.caches_per_page)
        return Places(columns, heads.start * self._head_bytes + caches_in_page * self.sides * self._side_bytes)

    @property
    def _side_bytes(self) -> int:
        return self.tokens_per_block * self.token_bytes

    @property
    def _head_bytes(self) -> int:
        return self.caches_per_page * self.sides * self._side_bytes


@dataclass(frozen=True)
class JoinedPart:
    """Another part, whose slices are the pieces of a single one.

    Both ends keep books on every slice, so a slice for each of a hundred caches would stall them on a long prompt.
    """

    part: Part

    @property
    def token_bytes(self) -> int:
        return self.part.token_bytes

    def slice_count(self, heads: int) -> int:
        return 1

    def cut(self, heads: int, tokens: int) -> Cut:
        return self.part.cut(heads, tokens)._replace(pieces=self.part.slice_count(heads))

    def places(self, heads: range) -> Places:
        return self.part.places(heads)


@dataclass(frozen=True)
class StatePart:
    """A state's matrices or its tails, which fill page after page by layer and then by head. Each is a slice."""

    layers: int
    heads: int
    items_per_head: int
    item_bytes: int
    first_column: int
    items_per_page: int
    token_bytes = 0

    def slice_count(self, heads: int) -> int:
        return self.layers * heads * self.items_per_head

    def cut(self, heads: int, tokens: int) -> Cut:
        return Cut(self.item_bytes)

    def places(self, heads: range) -> Places:
        first_of_layers = np.arange(self.layers) * self.heads * self.items_per_head
        in_layer = np.arange(heads.start * self.items_per_head, heads.stop * self.items_per_head)
        columns, items_in_page = np.divmod((first_of_layers[:, None] + in_layer).ravel(), self.items_per_page)
        return Places(self.first_column + columns, items_in_page * self.item_bytes)


class LinkFormat(NamedTuple):
    """What a token of one row of KV is converted to for the link, or from."""

    dtype: str
    token_bytes: int


class Geometry(NamedTuple):
    """One group's blocks in this worker's pools. Without a `link_format`, they travel as they lie there."""

    spec: CacheSpec
    page_bytes: int
    parts: tuple[Part, ...]
    link_format: LinkFormat | None = None

    def slice_bytes(self, part: Part, heads: int, tokens: int) -> int:
        """On the link."""
        in_pool = part.cut(heads, tokens).slice_bytes
        if self.link_format is None:
            return in_pool
        return in_pool // part.token_bytes * self.link_format.token_bytes

    def stretch_bytes(self, heads: int, tokens: int) -> int:
        """What travels for some heads and tokens of all the group's caches."""
        return sum(part.slice_count(heads) * self.slice_bytes(part, heads, tokens) for part in self.parts)

    def blocks_bytes(self, receiver: Sharding, positions: Collection[int], length: int) -> int:
        """What travels to all of a receiver's ranks for some of its blocks, in a sequence of `length` tokens."""
        heads = receiver.heads_per_rank(self.spec.heads)
        block_size = receiver.tokens_per_block
        rate = self.spec.tokens_per_row
        if rate == 1:
            return receiver.ranks * len(positions) * self.stretch_bytes(heads, block_size)
        return receiver.ranks * self.stretch_bytes(heads, _finished_rows(positions, block_size, rate, length))


def _finished_rows(positions: Collection[int], block_size: int, rate: int, length: int) -> int:
    """How many rows end in some blocks. A range of them is not listed, since `transom plan` takes any length."""
    if isinstance(positions, range) and positions:
        return min(positions.stop * block_size, length) // rate - positions.start * block_size // rate
    starts = np.fromiter(positions, np.int64) * block_size
    rows = np.minimum(starts + block_size, length) // rate - starts // rate
    return int(rows.sum())
