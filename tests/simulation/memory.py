"""One rank's KV in the simulator. Each row remembers its prefix, cache and head, and the types that have rounded it.

It finds rows as the kernels do, by the layout's slots, and so shares no arithmetic with a transfer's plan.
"""

from array import array
from collections import deque
from typing import NamedTuple

import numpy as np

from simulation.precision import Kv
from support.memory_model import MemoryModel
from transom.proto.adapters import BASE
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.tiers import CopyIn, CopyOut, Fetch, Zeroing
from transom.transceiver.cache_specs import BufferSpec, StateSpec

ZEROS = "zeros"
"""Counts among the types that a request may put up with: those of a drafter whose KV it did not get."""
_ZEROED = -1  # Under this offset, a page says that its rows are zeros until they are written.


class Item(NamedTuple):
    """One head of one cache in a block: its first row, or a matrix or the tail of a state."""

    column: int
    offset: int
    name: tuple
    """The same on every rank that has it."""


class Text(NamedTuple):
    """All that a sequence's KV is computed from."""

    tokens: array
    tiles: tuple = ()
    adapter: bytes = BASE
    salt: bytes = b""
    """It changes no real KV. Here it does, so that KV which crosses from one salt to another is wrong."""

    def prefix(self, position):
        pictures = self.tiles and [(tile.start, tile.digest) for tile in self.tiles if tile.start <= position]
        # The position counts too, since the host lacks the last token of a cancelled sequence.
        return hash((self.tokens[: position + 1].tobytes(), position, self.adapter, self.salt, *pictures))


class Work(NamedTuple):
    """What a step does for one sequence of its batch."""

    lease: Lease
    text: Text
    start: int
    end: int
    allowed_types: set
    is_rejected: bool = False
    """The row of a draft that is not accepted. It leaves states alone, since those cannot be rewound."""


class Reading(NamedTuple):
    """Some rows of a block have been found right. They are right in any pages that hold the same."""

    contents: list
    types: frozenset
    zeros: int


_NO_ROWS = Reading([], frozenset(), 0)


def memories_of(layout, dtype, drafter):
    memories = []
    for rank in range(layout.sharding.ranks):
        memories.append(RankMemory(layout, dtype, drafter, rank, memories))
    return memories


class RankMemory(MemoryModel):
    """Also fails when a step reads KV that is less exact than its request may be. It takes no notice of the keys."""

    def __init__(self, layout, dtype, drafter, rank, all_ranks):
        super().__init__(layout)
        self.dtype, self.rank, self._all_ranks = dtype, rank, all_ranks
        self._drafter = drafter
        sharding = layout.sharding
        self.stage = sharding.degrees.place_of(rank).stage
        self.narrowed_reads = self.zero_reads = 0
        self.for_disk = deque()
        self._readings = {}
        self._dtypes = [_dtype_of(group, dtype) for group in layout.groups]
        self._stripes = [sharding.stripe_of(rank, group.spec) for group in layout.groups]
        self._items = [[] for _ in layout.groups]
        for cache in sharding.caches_of(self.stage, len(layout.slots)):
            slot = layout.slots[cache]
            if slot is not None:
                group = layout.groups[slot.group]
                items_of = _row_items if group.spec.can_rewind else _state_items
                self._items[slot.group] += items_of(group, slot, cache, sharding.heads_of(rank, group.spec.heads))

    def make(self, moves):
        """Only the first rank has the disk. The others must have made these moves already."""
        for move in moves:
            if isinstance(move, Zeroing):
                self.device.update({page: {_ZEROED: True} for page in move.pages})
            elif isinstance(move, CopyIn):
                self.device.update(zip(move.pages, map(dict, move.payload[self.rank]), strict=True))
            elif isinstance(move, CopyOut):
                move.copies = (move.copies or {}) | {self.rank: [dict(self.device[page]) for page in move.pages]}
            elif isinstance(move, Fetch) or move.target is None:
                if self.rank == 0:
                    super().make([move])
            elif move.target is Tier.DISK:
                self.for_disk.append([dict(self.pages[move.source][page]) for page in move.source_pages])
                if self.rank == 0:
                    self.files[move.entry] = [memory.for_disk.popleft() for memory in self._all_ranks]
            else:
                super().make([move._replace(payload=move.payload and move.payload[self.rank])])

    def run(self, work):
        lease, text, start, end, allowed_types, is_rejected = work
        groups = [
            (index, group.spec)
            for index, group in enumerate(self.layout.groups)
            if self._items[index] and (group.spec.can_rewind or not is_rejected)
        ]
        for page in lease.scratch_pages:
            self.device[page].clear()
        types = frozenset([self.dtype])
        for index, spec in groups:
            if is_rejected and spec.is_draft:  # What a rejected row reads of a head's rows has no effect.
                continue
            for positions in self._by_block(spec.first_live_token(start), start):
                reading = self._read(lease, index, positions, text)
                assert not reading.zeros or ZEROS in allowed_types, "a drafter read zeros on a path that has its KV"
                self.zero_reads += reading.zeros
                types |= reading.types
        assert types <= allowed_types | {"auto"}, "narrowed KV was read on a path that does not narrow it so"
        self.narrowed_reads += bool(types - {"auto", self.dtype})

        for index, _ in groups:
            for page, offset, origin in self._rows(lease, index, range(start, end), text):
                if page >= 0:
                    self.device[page][offset] = Kv(origin, self._dtypes[index], types)

    def spoil_draft_rows(self, lease, positions):
        for index, group in enumerate(self.layout.groups):
            if group.spec.is_draft:
                for page, offset, _ in self._rows(lease, index, positions, Text(array("i"))):
                    self.device[page][offset] = Kv(None, self.dtype, frozenset())

    def rows_in(self, pages, run, entry):
        """This rank's part of an entry of the store, out of copies of a run's pages. It says nothing of the layout."""
        rows = {}
        for name, page, offset in self._places_in(run, entry):
            assert 0 <= page < len(pages), "an entry was saved without one of its rows"
            rows[name] = pages[page].get(offset, ZEROS if _ZEROED in pages[page] else None)
        return rows

    def pages_with(self, rows_by_entry, run):
        pages = [{} for _ in range(len(run.positions) * self.layout.groups[run.group].pages_per_block)]
        for entry in run.entries:
            for name, page, offset in self._places_in(run, entry):
                kv = rows_by_entry[entry].get(name)
                if kv and 0 <= page < len(pages):
                    pages[page] |= {_ZEROED: True} if kv is ZEROS else {offset: kv}
        return pages

    def _places_in(self, run, entry):
        """The name of each of this rank's rows of an entry, its page's index among the run's, and its offset."""
        group, stripe = self.layout.groups[run.group], self._stripes[run.group]
        for position in self.with_rows(run.group, range(entry.start, entry.end)):
            block, in_block = divmod(position, self.layout.tokens_per_block)
            first_page = (block - run.positions.start) * group.pages_per_block
            if in_block in stripe:
                row_offset = self.offset(run.group, in_block - stripe.start)
                for column, offset, name in self._items[run.group]:
                    yield (position, name), first_page + column, offset + row_offset

    def _by_block(self, start, end):
        size = self.layout.tokens_per_block
        while start < end:
            block_end = min(end, start - start % size + size)
            yield range(start, block_end)
            start = block_end

    def _read(self, lease, group, positions, text):
        """Every step reads the same rows again, and comparing whole pages is far quicker than checking each row."""
        spec = self.layout.groups[group].spec
        if positions.stop // spec.tokens_per_row == positions.start // spec.tokens_per_row:
            return _NO_ROWS
        contents = list(map(self.device.__getitem__, self.pages_of(lease, group, positions.start)))
        name = (group, positions.start, self._prefix(spec, text, positions.stop - 1))
        reading = self._readings.get(name)
        if reading is None or reading.contents != contents:
            reading = Reading(list(map(dict, contents)), *self._check_rows(lease, group, positions, text))
            self._readings[name] = reading
        return reading

    def _check_rows(self, lease, index, positions, text):
        """Returns the types that have rounded them, and how many are zeros."""
        group = self.layout.groups[index]
        types, zeros = frozenset(), 0
        for page, offset, origin in self._rows(lease, index, positions, text):
            assert page >= 0, "scratch from an earlier step was read"
            kv = self.device[page].get(offset)
            if kv is None and _ZEROED in self.device[page] and group.spec.is_draft:
                zeros += 1
                continue
            is_right = kv and kv.origin == origin and kv.dtype == self._dtypes[index]
            assert is_right, f"wrong or unwritten KV was read in the group '{group.label}'"
            types |= kv.types_so_far
        return types, zeros

    def _rows(self, lease, group, positions, text):
        """The page and offset of each of this rank's rows that some positions finish, and what it should hold."""
        stripe, spec = self._stripes[group], self.layout.groups[group].spec
        for position in self.with_rows(group, positions):
            in_block = position % self.layout.tokens_per_block
            if in_block not in stripe:
                continue
            pages = self.pages_of(lease, group, position)
            row_offset = self.offset(group, in_block - stripe.start)
            prefix = self._prefix(spec, text, position)
            for column, offset, name in self._items[group]:
                yield pages[column], offset + row_offset, (prefix, name)

    def _prefix(self, spec, text, position):
        prefix = text.prefix(position)
        if not spec.is_draft:
            return prefix
        following = text.tokens[position + 1 : position + 2] if self._drafter.looks_ahead else ()
        return (prefix, self._drafter.identity, *following)


def _dtype_of(group, pool_dtype):
    """States and buffers are never narrowed."""
    return "auto" if isinstance(group.spec, StateSpec | BufferSpec) else pool_dtype


def _row_items(group, slot, cache, heads):
    """Of K and V only V is tracked, since a wrong stride moves it too."""
    last_side = group.page_shape[2] - 1
    for own_head, head in enumerate(heads):
        element = np.ravel_multi_index((own_head, slot.layer, last_side, 0, 0), group.page_shape)
        yield Item(slot.column, int(element) * group.item_bytes, (cache, head))


def _state_items(group, slot, cache, heads):
    spec = group.spec
    tail_bytes = spec.tail_tokens * spec.tail_channels * group.storage.item_bytes
    for own_head, head in enumerate(heads):
        for matrix in range(spec.matrices_per_head):
            number = slot.first_matrix + own_head * spec.matrices_per_head + matrix
            column, in_page = divmod(number, slot.matrices_per_page)
            yield Item(column, in_page * spec.matrix_bytes, (cache, head, matrix))
        column, in_page = divmod(slot.first_tail + own_head, slot.tails_per_page)
        yield Item(slot.tail_column + column, in_page * tail_bytes, (cache, head, "tail"))
