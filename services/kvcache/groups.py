"""How the caches of one group fill the pages of a block, on one rank. Only this file tells kinds of cache apart.

A page of KV has the axes (head, cache, K or V, token, row), and as many of the group's caches as fit. Entries and
buffers lie as KV does, with one head and only K. A state's pages are pictured in kernels/recurrent.py. Any of them may
leave the end of a page unused, and a block's last page partly so.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, get_args

from transom.services.kernels.batch import LayerSlot
from transom.services.kernels.quantization.kv_format import KvFormat, NarrowKv
from transom.services.kernels.recurrent import StateSlot
from transom.transceiver.cache_specs import BufferSpec, CacheSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.parts import KvPart, Part, StatePart

Slot = LayerSlot | StateSlot


class Storage(NamedTuple):
    """What a worker's options decide about its pages."""

    ranks: int
    item_bytes: int
    """Of the model's dtype."""
    tokens_per_block: int
    kv_element: NarrowKv | None
    context_ranks: int = 1


@dataclass(frozen=True)
class Group(ABC):
    """The caches that have one spec. A block holds `tokens_per_block` tokens of all of them, or their state."""

    is_sparse: ClassVar[bool] = False
    """Whether it is one of the small caches that sparse and compressed attention keep beside their KV."""

    spec: CacheSpec
    caches: int
    storage: Storage
    page_bytes: int
    """0 until the layout has chosen it."""

    @property
    def label(self) -> str:
        return self.spec.label

    @property
    def heads(self) -> int:
        """On one rank. Where there are fewer heads than ranks, neighbours have copies."""
        return max(1, self.spec.heads // self.storage.ranks)

    @property
    @abstractmethod
    def unit_bytes(self) -> int:
        """The largest thing that is never split between pages."""

    @property
    @abstractmethod
    def used_bytes(self) -> int:
        """Of a block."""

    @cached_property
    @abstractmethod
    def pages_per_block(self) -> int: ...

    @property
    @abstractmethod
    def page_shape(self) -> tuple[int, ...]:
        """How kernels see the start of a page."""

    @property
    @abstractmethod
    def item_bytes(self) -> int:
        """Of an element of `page_shape`. With 1 the kernels see bytes, and otherwise the model's dtype."""

    @abstractmethod
    def slot(self, group: int, cache: int) -> Slot:
        """Where the group's cache number `cache` is, if the group is number `group` in its layout."""

    @abstractmethod
    def parts(self, slice_caches: int) -> tuple[Part, ...]:
        """A block as a transfer sees it, if a slice of KV has that many caches."""

    def format_in(self, element: NarrowKv | None) -> KvFormat | None:
        """What the group's rows are in 8-bit KV of some type. None if they stay as they are."""
        return None

    @property
    def narrow_formats(self) -> dict[str, KvFormat]:
        """Every 8-bit format of the group's rows, by name. A peer may ask for any, whatever the worker's options."""
        formats = {element: self.format_in(element) for element in get_args(NarrowKv)}
        return {element: each for element, each in formats.items() if each is not None}

    @property
    def kv_format(self) -> KvFormat | None:
        return self.format_in(self.storage.kv_element)

    @property
    def unused_bytes(self) -> int:
        """Of an average block: the room that its pages have left, and its rows in which no entry ends."""
        block_size = self.storage.tokens_per_block
        tokens_of_all_rows = self.spec.rows_per_block(block_size) * self.spec.tokens_per_row
        return self.pages_per_block * self.page_bytes - self.used_bytes * block_size // tokens_of_all_rows

    @property
    def caches_per_page(self) -> int:
        """How many whole caches a page has room for, each of which can be a scratch slot."""
        return max(1, min(self.caches, self.page_bytes * self.caches // self.used_bytes))

    def scratch_pages(self, slots: int) -> int:
        """How many pages make `slots` scratch slots. A slot holds one cache's part of a block."""
        return -(-slots // self.caches_per_page)

    def scratch_slots(self, pages: Iterable[int]) -> list[int]:
        """The slots in some pages, as block tables name them: negative, to tell them from real pages."""
        caches = self.caches_per_page
        return [~(page * caches + cache) for page in pages for cache in range(caches)]


@dataclass(frozen=True)
class RowGroup(Group):
    """A group whose pages have the axes of KV."""

    @property
    def unit_bytes(self) -> int:
        """One cache's part of a block."""
        return self.heads * self._sides * self._rows_per_block * self._row_items * self.item_bytes

    @cached_property
    def used_bytes(self) -> int:
        return self.caches * self.unit_bytes

    @cached_property
    def pages_per_block(self) -> int:
        return -(-self.caches // self.caches_per_page)

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.heads, self.caches_per_page, self._sides, self._rows_per_block, self._row_items)

    @property
    def item_bytes(self) -> int:
        return self.storage.item_bytes if self.kv_format is None else 1

    def slot(self, group: int, cache: int) -> LayerSlot:
        column, cache_in_page = divmod(cache, self.caches_per_page)
        return LayerSlot(group, self.pages_per_block, column, cache_in_page)

    def parts(self, slice_caches: int) -> tuple[Part, ...]:
        token_bytes = self._row_items * self.item_bytes
        return (
            KvPart(self.caches, slice_caches, self.caches_per_page, self._sides, self._rows_per_block, token_bytes),
        )

    @property
    @abstractmethod
    def _row_size(self) -> int:
        """In elements."""

    @property
    def _sides(self) -> int:
        return 1

    @property
    def _rows_per_block(self) -> int:
        stripes = self.storage.context_ranks if self.spec.is_cut_by_position else 1
        return self.spec.rows_per_block(self.storage.tokens_per_block) // stripes

    @property
    def _row_items(self) -> int:
        kv_format = self.kv_format
        return self._row_size if kv_format is None else kv_format.row_bytes


@dataclass(frozen=True)
class KvGroup(RowGroup):
    spec: KvSpec

    def format_in(self, element: NarrowKv | None) -> KvFormat | None:
        return None if element is None else KvFormat(element, self.spec.head_size, self.spec.rope_size)

    @property
    def _row_size(self) -> int:
        return self.spec.head_size

    @property
    def _sides(self) -> int:
        return 1 if self.spec.is_latent else 2


@dataclass(frozen=True)
class EntryGroup(RowGroup):
    is_sparse = True

    spec: EntrySpec

    def format_in(self, element: NarrowKv | None) -> KvFormat | None:
        return None if element is None else KvFormat(element, self.spec.size, self.spec.rope_size)

    @property
    def _row_size(self) -> int:
        return self.spec.size


@dataclass(frozen=True)
class BufferGroup(RowGroup):
    is_sparse = True

    spec: BufferSpec

    @property
    def _row_size(self) -> int:
        return self.spec.size


@dataclass(frozen=True)
class StateGroup(Group):
    spec: StateSpec

    @property
    def unit_bytes(self) -> int:
        return max(self.spec.matrix_bytes, self._tail_bytes)

    @property
    def used_bytes(self) -> int:
        return self.caches * (self._matrices * self.spec.matrix_bytes + self.heads * self._tail_bytes)

    @cached_property
    def pages_per_block(self) -> int:
        return self._tail_column + -(-self.caches * self.heads // self._tails_per_page)

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.page_bytes,)

    @property
    def item_bytes(self) -> int:
        return 1

    def slot(self, group: int, cache: int) -> StateSlot:
        return StateSlot(
            group,
            first_matrix=cache * self._matrices,
            matrices_per_page=self._matrices_per_page,
            tail_column=self._tail_column,
            first_tail=cache * self.heads,
            tails_per_page=self._tails_per_page,
        )

    def parts(self, slice_caches: int) -> tuple[Part, ...]:
        spec = self.spec
        return (
            StatePart(self.caches, self.heads, spec.matrices_per_head, spec.matrix_bytes, 0, self._matrices_per_page),
            StatePart(self.caches, self.heads, 1, self._tail_bytes, self._tail_column, self._tails_per_page),
        )

    @property
    def _matrices(self) -> int:
        """Of one layer."""
        return self.heads * self.spec.matrices_per_head

    @property
    def _tail_bytes(self) -> int:
        return self.spec.tail_tokens * self.spec.tail_channels * self.storage.item_bytes

    @property
    def _matrices_per_page(self) -> int:
        return self.page_bytes // self.spec.matrix_bytes

    @property
    def _tails_per_page(self) -> int:
        return self.page_bytes // self._tail_bytes

    @property
    def _tail_column(self) -> int:
        return -(-self.caches * self._matrices // self._matrices_per_page)


def group_of(spec: CacheSpec, caches: int, storage: Storage) -> Group:
    """A group that has no pages yet."""
    match spec:
        case KvSpec():
            return KvGroup(spec, caches, storage, page_bytes=0)
        case EntrySpec():
            return EntryGroup(spec, caches, storage, page_bytes=0)
        case BufferSpec():
            return BufferGroup(spec, caches, storage, page_bytes=0)
        case StateSpec(tail_tokens=0):
            raise ValueError("a recurrent layer's convolution must be at least 2 wide")
        case StateSpec():
            return StateGroup(spec, caches, storage, page_bytes=0)
    raise TypeError(f"{type(spec).__name__} has no way to fill pages")
