"""How the kernels that touch the pool find their way in it.

Each of them begins with the same arguments: a `Paging`, and then the four integers of `SLOT_ARGUMENTS`. Those cannot
join the tuple, because Triton compiles a kernel anew for some values of an integer that is inside one.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.batch import Batch, LayerSlot
from transom.services.kernels.quantization.kv_format import NarrowKv

SLOT_ARGUMENTS = ["group_start", "pages_per_block", "column", "layer"]
"""A LayerSlot, with its group given as where that group's row starts in the flat `table_offsets`."""


class Paging(NamedTuple):
    """The pool, and the arrays of the Batch that say where each token's KV is. In a kernel they are pointers."""

    pool: Tensor
    page_table: Tensor
    table_offsets: Tensor
    positions: Tensor


class Geometry(NamedTuple):
    """The sizes that a kernel is compiled for. A padded size is the next power of two that a tile can have."""

    query_heads: int
    kv_heads: int
    layers: int
    """In a page."""
    sides: int
    """2 for K and V, or 1 with MLA."""
    block: int
    """Tokens in a block."""
    size: int
    """Elements of a value."""
    padded: int
    tail: int
    """0, but with MLA the rotated elements that a key has after the `size` that are also its value."""
    padded_tail: int
    row_items: int
    """The pool's last axis: `size + tail` elements, or the bytes of a row of 8-bit KV."""
    element: NarrowKv | None
    """Set for 8-bit KV."""
    tail_offset: int
    """How many of a row's items come before its tail."""
    page_gap: int
    """The items between one page's end and the next one's start."""
    is_chunked: bool
    tokens_per_entry: int = 1
    """How many tokens a row stands for. Only the kernels in `sparse` take more than one."""


def paging_arguments(slot: LayerSlot, batch: Batch[Tensor], pool: Tensor) -> tuple[Paging, int, int, int, int]:
    """Return the arguments with which every kernel that touches the pool begins."""
    paging = Paging(pool, batch.page_table, batch.table_offsets, batch.positions)
    group_start = slot.group * batch.table_offsets.shape[1]
    return paging, group_start, slot.pages_per_block, slot.column, slot.layer


@triton.jit
def block_table(paging: Paging, group_start: tl.tensor, sequence: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Point to the page table's entry for the sequence's block 0. Block b's is `b * pages_per_block` further on."""
    return paging.page_table + tl.load(paging.table_offsets + group_start + sequence) + column


@triton.jit
def locate(entries: tl.tensor, layer: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Find where page table entries are for KV head 0, counting each layer of each head of each page as one."""
    PER_PAGE: tl.constexpr = SHAPE.kv_heads * SHAPE.layers
    slots = -1 - entries  # of scratch, if the entry is negative
    return tl.where(entries < 0, slots // SHAPE.layers * PER_PAGE + slots % SHAPE.layers, entries * PER_PAGE + layer)


@triton.jit
def items_before(rows: tl.tensor, entries: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Count the pool's items before each of its `rows`, with any gaps. `entries` has each row's page table entry."""
    items = rows * SHAPE.row_items
    if SHAPE.page_gap:
        pages = tl.where(entries < 0, (-1 - entries) // SHAPE.layers, entries)
        items += pages.to(tl.int64) * SHAPE.page_gap
    return items
