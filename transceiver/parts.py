"""Where the slices of a block are in one rank's pages. A block of KV has one part, and a state has two.

What a slice holds depends only on the model and on both sides' shardings. How many caches or matrices a page has is
each side's own affair, so neither needs to know that of the other, and unused room never travels. A drafter makes
a worker's pages smaller, but leaves the slices of the target's groups as they are.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple, Protocol

import numpy as np

from transom.proto.transfer import PACKED_MESSAGE_BYTES
from transom.transceiver.cache_specs import CacheSpec, have_one_shape
from transom.transceiver.sharding import Sharding
from transom.transceiver.spans import Cut, Integers
from transom.transceiver.stretches import length_on_link


class Places(NamedTuple):
    """Where each piece of the slices of some heads starts in a block, in the order in which they travel."""

    columns: Integers
    """Which of the block's pages."""
    offsets: Integers


class Part(Protocol):
    """Heads and caches are counted within the rank. A row that stands for several tokens counts as one token here."""

    @property
    def token_bytes(self) -> int:
        """How far a slice moves in its page for each token that it starts later."""

    def slice_count(self, heads: int) -> int:
        """How many slices there are of that many heads, for each stretch."""

    def cut(self, heads: int, tokens: int) -> Cut: ...

    def places(self, heads: range, first_cache: int) -> Places: ...

    def of_caches(self, caches: int, slice_caches: int) -> "Part":
        """The same for another number of caches, of which a slice of KV has `slice_caches`."""


@dataclass(frozen=True)
class KvPart:
    """Pages of (head, cache, K or V, token, byte). A slice has some heads and tokens of `slice_caches` caches."""

    caches: int
    slice_caches: int
    """It divides the caches, and those that come before the part's. Without a drafter, also those in a page."""
    caches_per_page: int
    sides: int
    tokens_per_block: int
    """Those that the rank has."""
    token_bytes: int

    def slice_count(self, heads: int) -> int:
        return self.caches // self.slice_caches

    def cut(self, heads: int, tokens: int) -> Cut:
        if self._crosses_pages:
            piece = self._piece
            return piece.cut(1, tokens)._replace(pieces=heads * self.slice_caches // piece.slice_caches)
        rows = self.slice_caches * self.sides
        repeats = heads
        if self.slice_caches == self.caches_per_page:  # One head's rows then go straight on with the next one's.
            rows *= heads
            repeats = 1
        if tokens == self.tokens_per_block:
            return Cut(rows * self._side_bytes, repeats=repeats, repeat_bytes=self._head_bytes)
        return Cut(tokens * self.token_bytes, rows, self._side_bytes, repeats, self._head_bytes)

    def places(self, heads: range, first_cache: int) -> Places:
        if self._crosses_pages:
            return self._places_of_pieces(heads, first_cache)
        first_caches = np.arange(first_cache, first_cache + self.caches, self.slice_caches)
        columns, caches_in_page = np.divmod(first_caches, self.caches_per_page)
        return Places(columns, heads.start * self._head_bytes + caches_in_page * self.sides * self._side_bytes)

    def of_caches(self, caches: int, slice_caches: int) -> Part:
        return replace(self, caches=caches, slice_caches=slice_caches)

    def _places_of_pieces(self, heads: range, first_cache: int) -> Places:
        """A slice travels head by head, as it lies in a page that has all of it. So each head is cut into pieces."""
        of_first_head = self._piece.places(heads, first_cache)
        columns, offsets = (each.reshape(self.slice_count(len(heads)), 1, -1) for each in of_first_head)
        head_offsets = np.arange(len(heads))[:, None] * self._head_bytes
        return Places(columns.repeat(len(heads), axis=1).ravel(), (offsets + head_offsets).ravel())

    @property
    def _crosses_pages(self) -> bool:
        return self.caches_per_page % self.slice_caches != 0

    @property
    def _piece(self) -> "KvPart":
        """The same with the largest slices that cross neither a page nor one of these."""
        return replace(self, slice_caches=gcd(self.slice_caches, self.caches_per_page))

    @property
    def _side_bytes(self) -> int:
        return self.tokens_per_block * self.token_bytes

    @property
    def _head_bytes(self) -> int:
        return self.caches_per_page * self.sides * self._side_bytes


@dataclass(frozen=True)
class JoinedPart:
    """Another part, whose slices are the pieces of a single one, or of a few.

    Both ends keep books on every slice, so a slice for each of a hundred caches would stall them on a long prompt.
    """

    part: Part
    slices: int = 1

    @property
    def token_bytes(self) -> int:
        return self.part.token_bytes

    def slice_count(self, heads: int) -> int:
        return self.slices

    def cut(self, heads: int, tokens: int) -> Cut:
        cut = self.part.cut(heads, tokens)
        return cut._replace(pieces=cut.pieces * self.part.slice_count(heads) // self.slices)

    def places(self, heads: range, first_cache: int) -> Places:
        return self.part.places(heads, first_cache)

    def of_caches(self, caches: int, slice_caches: int) -> Part:
        return self.part.of_caches(caches, slice_caches)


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

    def places(self, heads: range, first_cache: int) -> Places:
        first_of_layers = np.arange(first_cache, first_cache + self.layers) * self.heads * self.items_per_head
        in_layer = np.arange(heads.start * self.items_per_head, heads.stop * self.items_per_head)
        columns, items_in_page = np.divmod((first_of_layers[:, None] + in_layer).ravel(), self.items_per_page)
        return Places(self.first_column + columns, items_in_page * self.item_bytes)

    def of_caches(self, caches: int, slice_caches: int) -> Part:
        return replace(self, layers=caches)


class LinkFormat(NamedTuple):
    """What a token of one row of KV is converted to for the link, or from."""

    dtype: str
    token_bytes: int


class Geometry(NamedTuple):
    """One group's blocks in this worker's pools. Without a `link_format`, they travel as they lie there."""

    spec: CacheSpec
    caches: tuple[int, ...]
    """Those of the group in all stages, as indices among the model's."""
    page_bytes: int
    parts: tuple[Part, ...]
    link_format: LinkFormat | None = None

    def slice_bytes(self, part: Part, heads: int, tokens: int) -> int:
        """On the link."""
        in_pool = part.cut(heads, tokens).slice_bytes
        if self.link_format is None:
            return in_pool
        return in_pool // part.token_bytes * self.link_format.token_bytes

    def joined_parts(self, caches: int, piece_caches: int, heads: int, tokens: int) -> list[Part]:
        """Some of the caches in as few equal slices as fit in a packed message, and so in any staging buffer."""
        joined: list[Part] = []
        for whole in self.parts:
            part = whole.of_caches(caches, piece_caches)
            pieces = part.slice_count(heads)
            most_pieces = max(1, PACKED_MESSAGE_BYTES // self.slice_bytes(part, heads, tokens))
            slice_pieces = next(count for count in range(min(pieces, most_pieces), 0, -1) if pieces % count == 0)
            joined.append(JoinedPart(part, pieces // slice_pieces))
        return joined

    def size_bytes(self, caches: int, heads: int, tokens: int) -> int:
        """What travels for some caches, heads and tokens."""
        parts = (part.of_caches(caches, 1) for part in self.parts)
        return sum(part.slice_count(heads) * self.slice_bytes(part, heads, tokens) for part in parts)

    def blocks_bytes(self, sender: Sharding, receiver: Sharding, positions: Collection[int], length: int) -> int:
        """What travels to all of a receiver's ranks for some of its blocks, in a sequence of `length` tokens."""
        spec = self.spec
        if not positions:
            return 0
        block_size = receiver.tokens_per_block
        end = length_on_link(spec, sender, receiver, length)
        rows = _finished_rows(positions, block_size, spec.tokens_per_row, end)
        ranks = receiver.tensor_ranks * (1 if spec.is_cut_by_position else receiver.context_ranks)
        return ranks * self.size_bytes(len(self.caches), receiver.heads_per_rank(spec.heads), rows)


def slice_caches_for(stage_caches: Mapping[CacheSpec, int]) -> int:
    """How many caches of KV travel as one piece, given the most that a stage has of each group of one model.

    This is part of the wire protocol, so it follows from the specs. The target and a drafter each have their own.
    """
    counts = [count for spec, count in stage_caches.items() if spec.can_rewind]
    return gcd(*counts) if len(counts) == 1 or have_one_shape(stage_caches) else 1


def slice_caches_of(geometries: Iterable[Geometry], sharding: Sharding, is_draft: bool) -> int:
    """The same for a worker with any sharding of this worker's model, or of its drafter."""
    of_model = [each for each in geometries if each.spec.is_draft == is_draft]
    return slice_caches_for({each.spec: max(map(len, sharding.by_stage(each.caches))) for each in of_model})


def _finished_rows(positions: Collection[int], block_size: int, rate: int, length: int) -> int:
    """How many rows end in some blocks. A range of them is not listed, since `transom plan` takes any length."""
    if rate == 1:  # Only the sequence's last block can be short.
        last_position, last_rows = divmod(length, block_size)
        is_short = last_rows > 0 and last_position in positions
        return len(positions) * block_size - (block_size - last_rows if is_short else 0)
    if isinstance(positions, range):
        return min(positions.stop * block_size, length) // rate - positions.start * block_size // rate
    starts = np.fromiter(positions, np.int64) * block_size
    rows = np.minimum(starts + block_size, length) // rate - starts // rate
    return int(rows.sum())
