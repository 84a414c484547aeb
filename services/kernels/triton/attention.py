"""What the attention kernels share: an online softmax in base 2, and the loop over paged keys.

Key loops start at the window's edge, so blocks outside it are never looked up. A slot that no query of the
program may see is never loaded: it can hold NaN, which a weight of zero would not hide.

With MLA the pool has only K, of `size + tail` elements, and V is the first `size` of them.

Whatever differs between layers or steps is an unspecialized argument, so serving compiles nothing new.
In each kernel `SHAPE` is a Geometry, `TILE` is a Tiles, and `scoring` is the scale and the soft cap, which may be None.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.paging import Paging, locate

# Finite, so that a row that has seen no key yet gives zeros rather than NaN when it meets its first.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def plane_of(paging: Paging, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to a KV head's part of the pool's first page."""
    return paging.pool + kv_head * (SHAPE.layers * SHAPE.sides * SHAPE.block * (SHAPE.size + SHAPE.tail))


@triton.jit
def load_queries(queries: tl.tensor, heads: tl.tensor, is_row: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Load a row for each of `heads`: its first `size` elements, and its tail, which only MLA reads."""
    rows = queries + heads[:, None] * (SHAPE.size + SHAPE.tail)
    dims = tl.arange(0, SHAPE.padded)
    tail_dims = tl.arange(0, SHAPE.padded_tail)
    vectors = tl.load(rows + dims[None, :], is_row[:, None] & (dims < SHAPE.size)[None, :], 0.0)
    tails = vectors
    if SHAPE.tail:
        tail_places = rows + SHAPE.size + tail_dims[None, :]
        tails = tl.load(tail_places, is_row[:, None] & (tail_dims < SHAPE.tail)[None, :], 0.0)
    return vectors, tails


@triton.jit
def no_keys_yet(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Start the online softmax. Each row has its weighted sum of values, its highest score, and its weights' sum."""
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    highest = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    return mixed, highest, total


@triton.jit
def attend_keys(
    state: tl.tuple,
    asking: tl.tuple,
    positions: tl.tensor,
    cache: tl.tuple,
    span: tl.tuple,
    gap: tl.tuple,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys of `span`, a start and an end, into the state. Unless `MASKED`, every query sees all of them.

    Those of `gap` are left out, if it is not None. One loop that skips them compiles faster than a loop on each side.
    `positions` are the queries', or None if all are at the last key.
    """
    SIZE: tl.constexpr = SHAPE.size
    TAIL: tl.constexpr = SHAPE.tail
    BLOCK: tl.constexpr = SHAPE.block
    vectors, tails = asking
    plane, layer, table, pages_per_block, first_key, end_key, window = cache
    dims = tl.arange(0, vectors.shape[1])[None, :]
    tail_dims = tl.arange(0, tails.shape[1])[None, :]
    start, end = span
    if gap is not None:
        end -= gap[1] - gap[0]
    # Addresses that were hoisted out of the loop would take the registers that the sums need.
    for first in tl.range(start, end, KEYS, disable_licm=True):
        keys = first + tl.arange(0, KEYS)
        if gap is not None:
            keys += tl.where(first < gap[0], 0, gap[1] - gap[0])
        if MASKED:
            is_live = (keys >= first_key) & (keys < end_key)
            pages = tl.load(table + keys // BLOCK * pages_per_block, is_live, 0)
            is_loaded = is_live[:, None] & (dims < SIZE)
            is_tail = is_live[:, None] & (tail_dims < TAIL)
        else:
            pages = tl.load(table + keys // BLOCK * pages_per_block)
            is_loaded = dims < SIZE
            is_tail = tail_dims < TAIL
        places = locate(pages, layer, SHAPE).to(tl.int64)
        slots = plane + ((places * (SHAPE.sides * BLOCK) + keys % BLOCK) * (SIZE + TAIL))[:, None]
        cached = tl.load(slots + dims, is_loaded, 0.0)

        scores = tl.dot(vectors, tl.trans(cached), input_precision="ieee")
        if TAIL:
            key_tails = tl.load(slots + SIZE + tail_dims, is_tail, 0.0)
            scores = tl.dot(tails, tl.trans(key_tails), scores, input_precision="ieee")
        scores = scaled(scores, scoring[0], scoring[1])
        if MASKED and positions is None:
            scores = tl.where(is_live[None, :], scores, NO_SCORE)
        elif MASKED:
            distances = positions[:, None] - keys[None, :]
            scores = tl.where((distances >= 0) & (distances < window), scores, NO_SCORE)

        values = cached if TAIL else tl.load(slots + BLOCK * SIZE + dims, is_loaded, 0.0)
        state = fold(state, scores, values)
    return state


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Take one more tile of keys into the online softmax."""
    mixed, highest, total = state
    new_highest = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - new_highest[:, None])
    decay = tl.exp2(highest - new_highest)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return mixed, new_highest, total * decay + tl.sum(weights, 1)


@triton.jit
def sink_weight(sinks: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Load sinks' scores, and return what they add to the weights' sum."""
    return tl.exp2(tl.load(sinks) * LOG2_E - highest)


@triton.jit
def scaled(scores: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor) -> tl.tensor:
    """Turn dot products into scores in base 2."""
    if soft_cap is not None:
        # tanh(u) is 2 * sigmoid(2u) - 1.
        scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores
