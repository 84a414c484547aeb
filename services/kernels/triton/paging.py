"""How the kernels that touch the pool find their way in it.

Each of them begins with the same arguments: a `Paging`, and then the four integers of `SLOT_ARGUMENTS`. Those cannot
join the tuple, because Triton compiles a kernel anew for some values of an integer that is inside one.

On a context rank, kernels count the rank's own keys, as `kernels.stripes` pictures, and so read a pool with shorter
blocks. Only their bounds and masks are translated from positions. Elsewhere a key is its position, at no cost.
"""

from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.batch import Batch, LayerSlot
from transom.services.kernels.quantization.kv_format import NarrowKv
from transom.services.kernels.stripes import Stripe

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
    """Tokens in a block, or in a stripe if the pool is cut."""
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
    context_rank: int = 0
    context_ranks: int = 1
    stripe_tokens: int = 0
    """These three are the layer's Stripe, if it has one. Attention then writes a partial."""
    is_cut: bool = False
    """The pool has only that stripe. Entries that every rank has are not cut."""

    def striped(self, stripe: Stripe | None, is_cut: bool = True) -> Self:
        if stripe is None:
            return self
        block = stripe.tokens if is_cut else self.block
        return self._replace(
            block=block,
            context_rank=stripe.rank,
            context_ranks=stripe.ranks,
            stripe_tokens=stripe.tokens,
            is_cut=is_cut,
        )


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


@triton.jit
def is_in_stripe(positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return positions // SHAPE.stripe_tokens % SHAPE.context_ranks == SHAPE.context_rank


@triton.jit
def keys_before(positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Count the rank's keys before each position. For a position in its stripe, that is the key's number."""
    keys = positions
    if SHAPE.context_ranks > 1:
        STRIPE: tl.constexpr = SHAPE.stripe_tokens
        BLOCK: tl.constexpr = STRIPE * SHAPE.context_ranks
        in_last_block = tl.minimum(tl.maximum(positions % BLOCK - SHAPE.context_rank * STRIPE, 0), STRIPE)
        keys = positions // BLOCK * STRIPE + in_last_block
    return keys


@triton.jit
def positions_of(keys: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    positions = keys
    if SHAPE.context_ranks > 1:
        STRIPE: tl.constexpr = SHAPE.stripe_tokens
        positions = (keys // STRIPE * SHAPE.context_ranks + SHAPE.context_rank) * STRIPE + keys % STRIPE
    return positions
