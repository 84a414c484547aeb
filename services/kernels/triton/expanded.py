"""MLA's prefill on heads whose K and V were expanded from the cached latents, which suits long chunks.

Expanded, a long context would not fit in memory. So it is taken in slices: `gather` copies a slice's rows out of the
pool, cuBLAS expands them, and `attend_slice` folds them into an online softmax that is kept in memory between slices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.attention import LOG2_E, NO_SCORE, fold
from transom.services.kernels.triton.narrow_kv import load_codes, tails_of
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging, block_table, items_before, locate


class HeadSizes(NamedTuple):
    """The sizes of an expanded head's three parts. The key's rotated part, its tail, is the same for all heads."""

    key_size: int
    padded_key: int
    tail_size: int
    padded_tail: int
    value_size: int
    padded_value: int


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "sequence", "first_key"])
def gather(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    latents: tl.tensor,
    tails: tl.tensor,
    sequence: tl.tensor,
    first_key: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Copy a sequence's cached rows from `first_key` on, widened if they are 8-bit KV, with one program for each."""
    index = tl.program_id(0)
    key = first_key + index
    entry = tl.load(block_table(paging, group_start, sequence, column) + key // SHAPE.block * pages_per_block)
    place = locate(entry, layer, SHAPE).to(tl.int64)
    row = paging.pool + items_before(place * SHAPE.block + key % SHAPE.block, entry, SHAPE)
    dims = tl.arange(0, SHAPE.padded)
    targets = latents + index * SHAPE.size + dims
    if SHAPE.element is None:
        latent = tl.load(row + dims, dims < SHAPE.size)
    else:
        codes, factors = load_codes(row[None], tl.float32, SHAPE)
        latent = tl.ravel(codes) * factors
    tl.store(targets, latent, dims < SHAPE.size)
    tail_dims = tl.arange(0, SHAPE.padded_tail)
    is_tail = tail_dims < SHAPE.tail
    tl.store(tails + index * SHAPE.tail + tail_dims, tl.load(tails_of(row, SHAPE) + tail_dims, is_tail), is_tail)


@triton.jit(do_not_specialize=["tokens", "key_count", "lead"], do_not_specialize_on_alignment=["log_totals"])
def attend_slice(
    means: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    expanded: tl.tuple,
    tokens: tl.tensor,
    key_count: tl.tensor,
    lead: tl.tensor,
    scale: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fold a slice of keys into one chunk's results, with one program for each tile of tokens and each head.

    `means` and `log_totals` are the results so far, and the logarithms of their weights' sums. `expanded` has the keys
    and the values, head by head, and the tails. The chunk's first token is `lead` positions after the first key.
    """
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.keys
    # Backwards, since the last tiles see the most keys and should start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    end_key = tl.minimum(lead + first_row + ROWS, key_count)
    if end_key <= 0:
        return

    head = tl.program_id(1).to(tl.int64)
    rows = first_row + tl.arange(0, ROWS)
    is_row = rows < tokens
    row_heads = rows.to(tl.int64) * tl.num_programs(1) + head
    query_rows = queries + row_heads * (SIZES.key_size + SIZES.tail_size)
    vectors = _load_rows(query_rows, is_row, SIZES.key_size, SIZES.padded_key)
    tails = _load_rows(query_rows + SIZES.key_size, is_row, SIZES.tail_size, SIZES.padded_tail)
    asking = (vectors, tails, lead + rows, scale)
    keys, values, key_tails = expanded
    own_head = (
        keys + head * key_count * SIZES.key_size,
        values + head * key_count * SIZES.value_size,
        key_tails,
        key_count,
    )

    # A mean is a weighted sum whose weights add up to 1.
    mixed = _load_rows(means + row_heads * SIZES.value_size, is_row, SIZES.value_size, SIZES.padded_value)
    state = (mixed, tl.load(log_totals + row_heads, is_row, 0.0), tl.full((ROWS,), 1.0, tl.float32))
    diagonal = tl.maximum(tl.minimum(lead + first_row + 1, key_count), 0) // KEYS * KEYS
    state = _attend_keys(state, asking, own_head, 0, diagonal, SIZES, KEYS, MASKED=False)
    mixed, highest, total = _attend_keys(state, asking, own_head, diagonal, end_key, SIZES, KEYS, MASKED=True)
    dims = tl.arange(0, SIZES.padded_value)[None, :]
    inside = is_row[:, None] & (dims < SIZES.value_size)
    tl.debug_barrier()  # Every thread has loaded the results that this overwrites.
    tl.store(means + row_heads[:, None] * SIZES.value_size + dims, mixed / total[:, None], inside)
    tl.store(log_totals + row_heads, highest + tl.log2(total), is_row)


@triton.jit
def _attend_keys(
    state: tl.tuple,
    asking: tl.tuple,
    own_head: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `end` into the state. Unless `MASKED`, every query sees every one of them."""
    vectors, tails, last_seen, scale = asking
    keys, values, key_tails, key_count = own_head
    for first in range(start, end, KEYS):
        some = first + tl.arange(0, KEYS)
        is_key = some < key_count if MASKED else tl.full((KEYS,), True, tl.int1)
        their_keys = _load_rows(keys + some * SIZES.key_size, is_key, SIZES.key_size, SIZES.padded_key)
        their_tails = _load_rows(key_tails + some * SIZES.tail_size, is_key, SIZES.tail_size, SIZES.padded_tail)
        scores = tl.dot(vectors, tl.trans(their_keys), input_precision="ieee")
        scores = tl.dot(tails, tl.trans(their_tails), scores, input_precision="ieee") * (scale * LOG2_E)
        if MASKED:
            scores = tl.where(is_key[None, :] & (some[None, :] <= last_seen[:, None]), scores, NO_SCORE)
        state = fold(
            state, scores, _load_rows(values + some * SIZES.value_size, is_key, SIZES.value_size, SIZES.padded_value)
        )
    return state


@triton.jit
def _load_rows(starts: tl.tensor, is_row: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + dims, is_row[:, None] & (dims < SIZE), 0.0)
