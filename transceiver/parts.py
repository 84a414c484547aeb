"""Where the slices of a block are in one rank's pages. A block of KV has one part, and a state has two.

What a slice holds depends only on the model and on both sides' ranks and block sizes. How many layers or matrices a
page has is each side's own affair, so neither needs to know that of the other, and unused room never travels.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.spans import Cut, Integers


class Places(NamedTuple):
    """Where each slice of some heads starts in a block, in the order in which they are numbered."""

    columns: Integers
    """Which of the block's pages."""
    offsets: Integers


class Part(Protocol):
    """Heads are counted within the rank."""

    @property
    def token_bytes(self) -> int:
        """How far a slice moves in its page for each token that it starts later."""

    def slice_count(self, heads: int) -> int:
        """How many slices there are of that many heads, for each stretch."""

    def cut(self, heads: int, tokens: int) -> Cut: ...

    def places(self, heads: range) -> Places: ...


@dataclass(frozen=True)
class KvPart:
    """Pages of (head, layer, K or V, token, byte). A slice has some heads and tokens of `slice_layers` layers."""

    layers: int
    slice_layers: int
    """It divides both the layers and, on every worker, the layers in a page."""
    layers_per_page: int
    sides: int
    tokens_per_block: int
    token_bytes: int

    def slice_count(self, heads: int) -> int:
        return self.layers // self.slice_layers

    def cut(self, heads: int, tokens: int) -> Cut:
        rows = self.slice_layers * self.sides
        repeats = heads
        if self.slice_layers == self.layers_per_page:  # One head's rows then go straight on with the next one's.
            rows *= heads
            repeats = 1
        if tokens == self.tokens_per_block:
            return Cut(rows * self._side_bytes, repeats=repeats, repeat_bytes=self._head_bytes)
        return Cut(tokens * self.token_bytes, rows, self._side_bytes, repeats, self._head_bytes)

    def places(self, heads: range) -> Places:
        columns, layers_in_page = np.divmod(np.arange(0, self.layers, self.slice_layers), self.layers_per_page)
        return Places(columns, heads.start * self._head_bytes + layers_in_page * self.sides * self._side_bytes)

    @property
    def _side_bytes(self) -> int:
        return self.tokens_per_block * self.token_bytes

    @property
    def _head_bytes(self) -> int:
        return self.layers_per_page * self.sides * self._side_bytes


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
        """What travels for some heads and tokens of all the group's layers."""
        return sum(part.slice_count(heads) * self.slice_bytes(part, heads, tokens) for part in self.parts)
