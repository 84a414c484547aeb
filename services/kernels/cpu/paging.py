"""How the kernels that touch the pool find their way in it, and read and write its rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import extending, types

from transom.services.kernels.batch import Batch, LayerSlot
from transom.services.kernels.cpu.intrinsics import I64, narrow, widen_row
from transom.services.kernels.cpu.jit import Array, helper, intrinsic
from transom.services.kernels.cpu.narrow_kv.intrinsics import prefetch_row
from transom.services.kernels.cpu.narrow_kv.rows import RowFormat, decode_row, encode_row


class Paging(NamedTuple):
    """Where one layer's KV is: the pool, the Batch's tables, and the layer's slot."""

    first_page: Array
    page_stride: int
    """In bytes. Numba would not vectorize loops over a whole pool that has gaps between its pages."""
    page_table: Array
    table_offsets: Array
    """The row of the layer's group."""
    pages_per_block: int
    column: int
    layer: int


PagingFields = tuple[Array, int, Array, Array, int, int, int]
"""How Python hands a Paging to a kernel. Numba takes longer to accept a named tuple than a plain one."""


def paging_for(slot: LayerSlot, batch: Batch[Array], pool: Array) -> PagingFields:
    group, pages_per_block, column, layer = slot
    return pool[0], pool.strides[0], batch.page_table, batch.table_offsets[group], pages_per_block, column, layer


@intrinsic
def _moved(_: Any, array: Any, offset: Any) -> Any:
    """View the memory that lies `offset` bytes after an array, in that array's shape."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        view.data = builder.inttoptr(builder.add(builder.ptrtoint(view.data, I64), args[1]), view.data.type)
        return view._getvalue()

    return array(array, types.int64), generate


@helper
def _table_entry(paging: Paging, sequence: int, block: int) -> np.int64:
    first_entry = paging.table_offsets[sequence] + paging.column
    return np.int64(paging.page_table[first_entry + block * paging.pages_per_block])


@helper
def is_in_scratch(paging: Paging, sequence: int, block: int) -> np.bool_:
    return _table_entry(paging, sequence, block) < 0


@helper
def locate(paging: Paging, sequence: int, block: int) -> tuple[Array, int]:
    """Find the page that has a block of a sequence, and the layer's number in that page."""
    entry = _table_entry(paging, sequence, block)
    is_scratch = entry < 0
    page, layer = divmod(-1 - entry, paging.first_page.shape[1]) if is_scratch else (entry, paging.layer)
    return _moved(paging.first_page, page * paging.page_stride), layer


@helper
def count_drafts(draft_depths: Array | None, sequence: int) -> int:
    """How many drafts follow a sequence that is not one itself. They have its block table."""
    drafts = 0
    if draft_depths is not None:
        while sequence + drafts + 1 < len(draft_depths) and draft_depths[sequence + drafts + 1]:
            drafts += 1
    return drafts


def _by_format(for_wide: Callable[..., None], for_narrow: Callable[..., None]) -> Callable[..., None]:
    """Make a helper that is `for_wide` if its first argument is None. Numba compiles only the one that a pool needs."""

    def choose(kv_format: Any, *_: Any) -> Callable[..., None]:
        return for_wide if kv_format == types.none else for_narrow

    extending.overload(for_wide, jit_options={"forceinline": True, "_nrt": False}, strict=False)(choose)
    return for_wide


def _read_wide(_: None, row: Array, upcoming: Array, out: Array) -> None:
    widen_row(row, out, upcoming)


def _read_narrow(kv_format: RowFormat, row: Array, upcoming: Array, out: Array) -> None:
    prefetch_row(upcoming)
    decode_row(row, kv_format, out)


def _write_wide(_: None, values: Array, static_scale: float, row: Array) -> None:
    for i in range(len(row)):
        row[i] = narrow(values[i], row)


def _write_narrow(kv_format: RowFormat, values: Array, static_scale: float, row: Array) -> None:
    encode_row(values, kv_format, static_scale, row)


read_row = _by_format(_read_wide, _read_narrow)
"""Convert a row of the pool to float32, and prefetch another."""
write_row = _by_format(_write_wide, _write_narrow)
"""Round float32 values into a row of the pool."""
