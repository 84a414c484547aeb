"""How the sparse kernels find an entry's row in the pool."""

from typing import NamedTuple

from numpy import uint32

from transom.services.kernels.cpu.intrinsics import LANES, transpose
from transom.services.kernels.cpu.jit import Array, helper
from transom.services.kernels.cpu.narrow_kv.rows import RowFormat
from transom.services.kernels.cpu.paging import Paging, PagingFields, locate, read_row


class Cache(NamedTuple):
    """Where one layer's entries are."""

    paging: Paging
    kv_format: RowFormat | None
    tokens_per_entry: int
    tokens_per_block: int


CacheFields = tuple[PagingFields, RowFormat | None, int, int]
"""How Python hands a Cache to a kernel."""


@helper
def cache_from(fields: CacheFields) -> Cache:
    paging_fields, kv_format, tokens_per_entry, tokens_per_block = fields
    return Cache(Paging(*paging_fields), kv_format, tokens_per_entry, tokens_per_block)


@helper
def count_seen(cache: Cache, position: int) -> int:
    return (position + 1) // cache.tokens_per_entry


@helper
def locate_entry(cache: Cache, sequence: int, entry: int) -> tuple[Array, uint32]:
    """Find the rows of the entry's block, and its number among them."""
    # This runs for every key, and unsigned division in 32 bits is the fastest kind.
    last_token = uint32((entry + 1) * cache.tokens_per_entry - 1)
    block, token = divmod(last_token, uint32(cache.tokens_per_block))
    page, layer = locate(cache.paging, sequence, int(block))
    return page[0, layer, 0], uint32(token) // uint32(cache.tokens_per_entry)


@helper
def read_entry(cache: Cache, sequence: int, entry: int, upcoming: int, out: Array) -> None:
    """Convert an entry to float32, and prefetch another."""
    rows, row = locate_entry(cache, sequence, entry)
    upcoming_rows, upcoming_row = locate_entry(cache, sequence, upcoming)
    read_row(cache.kv_format, rows[row], upcoming_rows[upcoming_row], out)


@helper
def fill_panel(rows: Array, size: int, panel: Array) -> None:
    """Turn up to PANEL rows over, so that each is in a lane. The other lanes are left with anything."""
    for lane in range(0, len(rows), LANES):
        for i in range(0, size, LANES):
            transpose(rows[lane, i:], rows.shape[1], panel[i, lane:])
