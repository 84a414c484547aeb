"""How the kernels that touch the pool find their way in it."""

from typing import NamedTuple

import numpy as np

from transom.services.kernels.cpu.jit import Array, helper


class Paging(NamedTuple):
    """Where one layer's KV is: the pool, the Batch's tables, and the layer's slot."""

    pool: Array
    page_table: Array
    table_offsets: Array
    """The row of the layer's group."""
    pages_per_block: int
    column: int
    layer: int


PagingFields = tuple[Array, Array, Array, int, int, int]
"""How Python hands a Paging to a kernel. Numba takes longer to accept a named tuple than a plain one."""


@helper
def locate(paging: Paging, sequence: int, block: int) -> tuple[int, int]:
    """Find the page that has a block of a sequence, and the layer's number in that page."""
    first_entry = paging.table_offsets[sequence] + paging.column
    entry = np.int64(paging.page_table[first_entry + block * paging.pages_per_block])
    if entry < 0:  # a scratch slot
        return divmod(-1 - entry, paging.pool.shape[2])  # type: ignore[no-any-return]
    return entry, paging.layer  # type: ignore[return-value]
