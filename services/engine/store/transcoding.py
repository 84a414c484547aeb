"""Converts between the pages of a replica's ranks and the store's entries, which are the same for every layout.

An entry has the axes (cache, head, side, row, byte), with all of the model's caches of its group and all their heads.
The sides are K and V, or there is only one. A state has a single row, and comes in two such parts: its matrices, with
a side for each matrix of a head, and then its tails.

A run's blocks are first put together as one rank with all caches and heads would have them. Entries are cut from that.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.services.engine.store.entries import Run, StoreEntry
from transom.services.kvcache.layout import Layout
from transom.transceiver.parts import Part

Bytes = NDArray[np.uint8]


class _PartShape(NamedTuple):
    caches: int
    heads: int
    sides: int
    row_bytes: int

    def with_rows(self, *rows: int) -> tuple[int, ...]:
        return (self.caches, self.heads, self.sides, *rows, self.row_bytes)


class Transcoder:
    """For one group. Blocks have the axes (rank, page, byte), with the pages of one block after another."""

    def __init__(self, layout: Layout, group: int) -> None:
        self._sharding = layout.sharding
        self._geometry = layout.geometries[group]
        self._spec = self._geometry.spec
        self._pages_per_block = layout.groups[group].pages_per_block
        self._rows_per_block = self._spec.rows_per_block(layout.tokens_per_block) if self._spec.can_rewind else 1
        self._shapes = [self._shape_of(part) for part in self._geometry.parts]

    def entry_bytes(self, entry: StoreEntry) -> int:
        return len(self._rows_of(entry)) * sum(map(prod, self._shapes))

    def to_entries(self, run: Run, blocks: Bytes) -> dict[bytes, bytes]:
        """The payloads of a run's entries, whose rows must all be in its blocks."""
        parts = self._blank_parts(run)
        for in_pages, in_part in self._pieces(blocks, parts):
            in_part[...] = in_pages
        by_row = [part.reshape(shape.with_rows(-1)) for part, shape in zip(parts, self._shapes, strict=True)]
        payloads = {}
        for entry in run.entries:
            places = self._places_of(entry, run)
            payloads[entry.key] = b"".join(part.take(places, axis=3).data for part in by_row)
        return payloads

    def to_blocks(self, run: Run, payloads: Mapping[bytes, bytes | memoryview]) -> Bytes:
        """A run's blocks. They have zeros where no entry has a row."""
        parts = self._blank_parts(run)
        for entry in run.entries:
            places = self._places_of(entry, run)
            is_in_run = (places >= 0) & (places < len(run.positions) * self._rows_per_block)
            rest = np.frombuffer(payloads[entry.key], np.uint8)
            for part, shape in zip(parts, self._shapes, strict=True):
                its_bytes, rest = np.split(rest, [len(places) * prod(shape)])
                rows = its_bytes.reshape(shape.with_rows(-1))
                if not is_in_run.all():
                    rows = rows[..., is_in_run, :]
                part.reshape(shape.with_rows(-1))[..., places[is_in_run], :] = rows

        pages = len(run.positions) * self._pages_per_block
        blocks = np.zeros((self._sharding.ranks, pages, self._geometry.page_bytes), np.uint8)
        for in_pages, in_part in self._pieces(blocks, parts):
            in_pages[...] = in_part
        return blocks

    def _shape_of(self, part: Part) -> _PartShape:
        one_cache = part.of_caches(1, 1)
        piece_bytes = one_cache.cut(1, 1).slice_bytes
        row_bytes = part.token_bytes or piece_bytes
        sides = one_cache.slice_count(1) * piece_bytes // row_bytes
        return _PartShape(len(self._geometry.caches), self._spec.heads, sides, row_bytes)

    def _blank_parts(self, run: Run) -> list[Bytes]:
        """Each has the axes (cache, head, side, block, row, byte)."""
        return [np.zeros(shape.with_rows(len(run.positions), self._rows_per_block), np.uint8) for shape in self._shapes]

    def _rows_of(self, entry: StoreEntry) -> range:
        return range(entry.start // self._spec.tokens_per_row, entry.end // self._spec.tokens_per_row)

    def _places_of(self, entry: StoreEntry, run: Run) -> NDArray[np.int64]:
        """Where an entry's rows are among those of a run's blocks. A row lies in the block of its last token."""
        rate = self._spec.tokens_per_row
        last_tokens = (np.array(self._rows_of(entry), np.int64) + 1) * rate - 1
        positions, in_block = np.divmod(last_tokens, self._sharding.tokens_per_block)
        rows_into_block = in_block // rate if self._spec.can_rewind else 0
        places: NDArray[np.int64] = (positions - run.positions.start) * self._rows_per_block + rows_into_block
        return places

    def _pieces(self, blocks: Bytes, parts: list[Bytes]) -> Iterator[tuple[Bytes, Bytes]]:
        """Pairs of views with the same content: of one head of one cache in a rank's pages, and of that in a part."""
        sharding, spec = self._sharding, self._spec
        by_block = blocks.reshape(sharding.ranks, -1, self._pages_per_block, self._geometry.page_bytes)
        for rank, pages in enumerate(by_block):
            caches = sharding.by_stage(self._geometry.caches)[sharding.degrees.place_of(rank).stage]
            if not caches:
                continue
            stripe = sharding.stripe_of(rank, spec) if spec.is_cut_by_position else range(self._rows_per_block)
            for whole, part in zip(self._geometry.parts, parts, strict=True):
                own = whole.of_caches(len(caches), 1)
                for own_head, head in enumerate(sharding.heads_of(rank, spec.heads)):
                    of_head = part[caches.start : caches.stop, head, :, :, stripe.start : stripe.stop]
                    yield from _pieces_of_head(pages, own, own_head, of_head)


def _pieces_of_head(pages: Bytes, own: Part, own_head: int, of_head: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
    """`pages` has the axes (block, page, byte), and `of_head` has (cache, side, block, row, byte)."""
    caches, all_sides, blocks, rows, row_bytes = of_head.shape
    columns, offsets = own.places(range(own_head, own_head + 1), 0)
    pieces_per_cache = len(columns) // caches
    sides = all_sides // pieces_per_cache
    for number, (column, offset) in enumerate(zip(columns.tolist(), offsets.tolist(), strict=True)):
        cache, piece = divmod(number, pieces_per_cache)
        in_pages = pages[:, column, offset : offset + sides * rows * row_bytes].reshape(blocks, sides, rows, row_bytes)
        yield in_pages.swapaxes(0, 1), of_head[cache, piece * sides : (piece + 1) * sides]
