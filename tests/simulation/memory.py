"""One rank's KV in the simulator. Each row remembers its prefix, cache and head, and the types that have rounded it.

It finds rows as the kernels do, by the layout's slots, and so shares no arithmetic with a transfer's plan.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from simulation.precision import Kv
from support.memory_model import MemoryModel
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.tiers import Fetch
from transom.transceiver.cache_specs import BufferSpec, StateSpec


class Item(NamedTuple):
    """One head of one cache in a block: its first row, or a matrix or the tail of a state."""

    column: int
    offset: int
    name: tuple
    """The same on every rank that has it."""


def memories_of(layout, dtype):
    memories = []
    for rank in range(layout.sharding.ranks):
        memories.append(RankMemory(layout, dtype, rank, memories))
    return memories


class RankMemory(MemoryModel):
    """Also fails when a step reads KV that is less exact than its request may be. It takes no notice of the keys."""

    def __init__(self, layout, dtype, rank, all_ranks):
        super().__init__(layout)
        self.dtype, self.rank, self._all_ranks = dtype, rank, all_ranks
        sharding = layout.sharding
        self.stage = sharding.degrees.place_of(rank).stage
        self.narrowed_reads = 0
        self.for_disk = deque()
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
            if isinstance(move, Fetch) or move.target is None:
                if self.rank == 0:
                    super().make([move])
            elif move.target is Tier.DISK:
                self.for_disk.append([dict(self.pages[move.source][page]) for page in move.source_pages])
                if self.rank == 0:
                    self.files[move.entry] = [memory.for_disk.popleft() for memory in self._all_ranks]
            else:
                super().make([move._replace(payload=move.payload and move.payload[self.rank])])

    def run(self, lease, start, end, allowed_types):
        for page in lease.scratch_pages:
            self.device[page].clear()
        types = frozenset([self.dtype])
        for index, group in enumerate(self.layout.groups):
            dtype = self._dtype_of(group)
            for page, offset, origin in self._rows(lease, index, range(group.spec.first_live_token(start), start)):
                assert page >= 0, "scratch from an earlier step was read"
                kv = self.device[page].get(offset)
                is_right = kv and kv.origin == origin and kv.dtype == dtype
                assert is_right, f"wrong or unwritten KV was read in the group '{group.label}'"
                types |= kv.types_so_far
        assert types <= allowed_types | {"auto"}, "narrowed KV was read on a path that does not narrow it so"
        self.narrowed_reads += bool(types - {"auto", self.dtype})

        for index, group in enumerate(self.layout.groups):
            dtype = self._dtype_of(group)
            for page, offset, origin in self._rows(lease, index, range(start, end)):
                if page >= 0:
                    self.device[page][offset] = Kv(origin, dtype, types)

    def _rows(self, lease, group, positions):
        """The page and offset of each of this rank's rows that some positions finish, and what it should hold."""
        stripe = self._stripes[group]
        for position in self.with_rows(group, positions):
            in_block = position % self.layout.tokens_per_block
            if in_block not in stripe:
                continue
            pages = self.pages_of(lease, group, position)
            row_offset = self.offset(group, in_block - stripe.start)
            # The position counts too, since the keys lack the last token of a cancelled sequence.
            prefix = hash((lease.keys.content(0, position + 1), position))
            for column, offset, name in self._items[group]:
                yield pages[column], offset + row_offset, (prefix, name)

    def _dtype_of(self, group):
        """States and buffers are never narrowed."""
        return "auto" if isinstance(group.spec, StateSpec | BufferSpec) else self.dtype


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
