"""Finds and reads entries inside kernels. `kernels.sparse` has a picture of where they lie.

A `cache` is one sequence's entries in one layer, as `cache_of` returns it. `SHAPE` is a Geometry.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.batch import Batch, LayerSlot
from transom.services.kernels.sparse import Entries
from transom.services.kernels.triton.narrow_kv import load_codes
from transom.services.kernels.triton.paging import (
    Geometry,
    Paging,
    block_table,
    is_in_stripe,
    items_before,
    keys_before,
    locate,
    paging_arguments,
)
from transom.services.kernels.triton.tiles import padded


def cache_arguments(
    slot: LayerSlot, batch: Batch[Tensor], pools: Sequence[Tensor]
) -> tuple[Paging, int, int, int, int]:
    return paging_arguments(slot, batch, pools[slot.group])


def geometry_of(entries: Entries, pools: Sequence[Tensor], heads: int = 0, value_size: int | None = None) -> Geometry:
    """A wide row's tail is what is not V, and an 8-bit row's is what is not codes."""
    pool = pools[entries.slot.group]
    _, _, layers, _, rows, row_items = pool.shape
    narrow = entries.kv_format
    size = (value_size or entries.size) if narrow is None else narrow.codes
    tail = entries.size - size
    return Geometry(
        query_heads=heads,
        kv_heads=1,
        layers=layers,
        sides=1,
        block=entries.tokens_per_block,
        size=size,
        padded=padded(size),
        tail=tail,
        padded_tail=padded(tail),
        row_items=row_items,
        element=None if narrow is None else narrow.element,
        tail_offset=size if narrow is None else narrow.tail_offset,
        page_gap=pool.stride(0) - layers * rows * row_items,
        is_chunked=False,
        tokens_per_entry=entries.tokens_per_entry,
    )


@triton.jit
def cache_of(paging: Paging, slot: tl.tuple, sequence: tl.tensor) -> tl.tuple:
    """`slot` has the four `SLOT_ARGUMENTS`."""
    group_start, pages_per_block, column, layer = slot
    return paging.pool, block_table(paging, group_start, sequence, column), pages_per_block, layer


@triton.jit
def entries_seen(positions: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return (positions + 1) // SHAPE.tokens_per_entry


@triton.jit
def find_rows(cache: tl.tuple, numbers: tl.tensor, is_wanted: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Point to the entries' rows, and say which are in scratch. One that is not wanted gets a row of page 0."""
    RATE: tl.constexpr = SHAPE.tokens_per_entry
    ROWS_IN_BLOCK: tl.constexpr = (SHAPE.block + RATE - 1) // RATE
    pool, table, pages_per_block, layer = cache
    last_tokens = tl.maximum(numbers, 0) * RATE + (RATE - 1)
    pages = tl.load(table + last_tokens // SHAPE.block * pages_per_block, is_wanted, 0)
    rows = locate(pages, layer, SHAPE).to(tl.int64) * ROWS_IN_BLOCK + last_tokens % SHAPE.block // RATE
    return pool + items_before(rows, pages, SHAPE), pages < 0


@triton.jit
def load_vectors(
    rows: tl.tensor, is_wanted: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr, IS_LAST_USE: tl.constexpr = False
) -> tl.tuple:
    """Load all of each row but its tail, and the factor that makes 8-bit codes its values, which is 1 for wide rows.

    Whatever a row holds, it is finite and counts as zeros unless it is wanted.
    """
    if SHAPE.element is None:
        dims = tl.arange(0, SHAPE.padded)[None, :]
        vectors = tl.load(rows[:, None] + dims, is_wanted[:, None] & (dims < SHAPE.size), 0.0)
        factors = tl.full(rows.shape, 1.0, tl.float32)
    else:
        vectors, factors = load_codes(rows, DTYPE, SHAPE, IS_LAST_USE)
        factors = tl.where(is_wanted, factors, 0.0)
    return vectors, factors


@triton.jit
def keep_own_entries(
    own: tl.tensor, counts: tl.tensor, chosen: tl.tensor, SHAPE: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr
) -> None:
    """List and count the chosen entries that are in a context rank's stripe, as its keys. Each token has a program."""
    token = tl.program_id(0).to(tl.int64)
    count = tl.zeros((), tl.int32)
    for first in range(0, TOP_K, LANES):
        places = first + tl.arange(0, LANES)
        positions = tl.load(chosen + token * TOP_K + places, places < TOP_K, -1)
        is_own = (positions >= 0) & is_in_stripe(positions, SHAPE)
        own_places = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(own + token * TOP_K + own_places, keys_before(positions, SHAPE), is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + token, count)
