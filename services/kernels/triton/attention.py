"""What the attention kernels share: an online softmax in base 2, and the loop over paged keys.

Key loops start at the window's edge, so blocks outside it are never looked up. A slot that no query of the
program may see can hold anything, even NaN.

With MLA the pool has only K, of `size + tail` elements, and V is the first `size` of them.

Whatever differs between layers or steps is an unspecialized argument, so serving compiles nothing new.
In each kernel `SHAPE` is a Geometry, `TILE` is a Tiles, and `scoring` is the scale and the soft cap, which may be None.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.narrow_kv import load_codes, tails_of
from transom.services.kernels.triton.paging import Paging, items_before, keys_before, locate, positions_of

# Finite, so that a row that has seen no key yet gives zeros rather than NaN when it meets its first.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
WGMMA_ROWS = tl.constexpr(64)


@triton.jit
def plane_of(paging: Paging, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to a KV head's part of the pool's first page."""
    return paging.pool + kv_head * (SHAPE.layers * SHAPE.sides * SHAPE.block * SHAPE.row_items)


@triton.jit
def first_key_of(positions: tl.tensor, window: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Find the first of the pool's keys that a query at each of `positions` may see."""
    edges = positions - positions % window if SHAPE.is_chunked else tl.maximum(positions + 1 - window, 0)
    return keys_before(edges, SHAPE)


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
    sight: tl.tuple,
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
    `sight` is None if all queries see every live key. Otherwise it has their positions, how many keys they see up to
    their own, and in a step with images their `visible_ends`.
    """
    start, end = span
    if gap is not None:
        end -= gap[1] - gap[0]
    # Addresses that were hoisted out of the loop would take the registers that the sums need.
    for first in tl.range(start, end, KEYS, disable_licm=True):
        keys = first + tl.arange(0, KEYS)
        skipped = 0
        if gap is not None:
            skipped = tl.where(first < gap[0], 0, gap[1] - gap[0])
            keys += skipped
        if SHAPE.element is None:
            state = _fold_wide(state, asking, sight, cache, keys, scoring, SHAPE, MASKED)
        else:
            state = _fold_narrow(state, asking, sight, cache, first + skipped, scoring, SHAPE, KEYS, MASKED)
    return state


@triton.jit
def _fold_wide(
    state: tl.tuple,
    asking: tl.tuple,
    sight: tl.tuple,
    cache: tl.tuple,
    keys: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold in a tile of keys. A slot that no query may see is not loaded, since a weight of zero would not hide NaN."""
    SIZE: tl.constexpr = SHAPE.size
    TAIL: tl.constexpr = SHAPE.tail
    BLOCK: tl.constexpr = SHAPE.block
    vectors, tails = asking
    plane, layer, table, pages_per_block, first_key, end_key = cache
    dims = tl.arange(0, vectors.shape[1])[None, :]
    tail_dims = tl.arange(0, tails.shape[1])[None, :]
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
    slots = plane + items_before(places * (SHAPE.sides * BLOCK) + keys % BLOCK, pages, SHAPE)[:, None]
    cached = tl.load(slots + dims, is_loaded, 0.0)

    scores = tl.dot(vectors, tl.trans(cached), input_precision="ieee")
    if TAIL:
        key_tails = tl.load(slots + SIZE + tail_dims, is_tail, 0.0)
        scores = tl.dot(tails, tl.trans(key_tails), scores, input_precision="ieee")
    scores = scaled(scores, scoring[0], scoring[1])
    if MASKED:
        scores = _hide_unseen(scores, sight, keys, is_live, SHAPE)

    values = cached if TAIL else tl.load(slots + BLOCK * SIZE + dims, is_loaded, 0.0)
    return fold(state, scores, values)


@triton.jit
def _fold_narrow(
    state: tl.tuple,
    asking: tl.tuple,
    sight: tl.tuple,
    cache: tl.tuple,
    first: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The same for 8-bit KV, from key `first` on.

    Its rows take more loads than wide ones, so each must be cheap. Pages are looked up for blocks rather than for keys.
    And only the values' factors need a mask, since any byte is a finite code, and unseen scores are replaced.
    """
    BLOCK: tl.constexpr = SHAPE.block
    RUN: tl.constexpr = min(KEYS, BLOCK)
    vectors, tails = asking
    plane, layer, table, pages_per_block, first_key, end_key = cache
    blocks = first // BLOCK + tl.arange(0, KEYS // RUN)
    if MASKED:
        pages = tl.load(
            table + blocks * pages_per_block, (blocks >= first_key // BLOCK) & (blocks * BLOCK < end_key), 0
        )
    else:
        pages = tl.load(table + blocks * pages_per_block)
    first_rows = locate(pages, layer, SHAPE).to(tl.int64) * (SHAPE.sides * BLOCK) + first % BLOCK
    numbers, entries = tl.broadcast(first_rows[:, None] + tl.arange(0, RUN)[None, :], pages[:, None])
    rows = plane + items_before(tl.reshape(numbers, (KEYS,)), tl.reshape(entries, (KEYS,)), SHAPE)
    codes, factors = load_codes(rows, vectors.dtype, SHAPE)

    if vectors.dtype.is_fp32():
        # The other way round, all of a query would wait in registers while the codes pass through shared memory.
        scores = tl.trans(tl.dot(codes, tl.trans(vectors), input_precision="ieee"))
    else:
        scores = tl.dot(vectors, tl.trans(codes))
    scores *= factors[None, :]
    if SHAPE.tail:
        tail_dims = tl.arange(0, SHAPE.padded_tail)[None, :]
        key_tails = tl.load(tails_of(rows, SHAPE)[:, None] + tail_dims, tail_dims < SHAPE.tail, 0.0)
        scores = tl.dot(tails, tl.trans(key_tails.to(tails.dtype)), scores, input_precision="ieee")
        if vectors.shape[0] < WGMMA_ROWS:
            # Triton would not prefetch one load for two operands' layouts. An eviction policy keeps the two apart.
            codes, _ = load_codes(rows, vectors.dtype, SHAPE, IS_LAST_USE=True)
    else:
        codes, factors = load_codes(rows + BLOCK * SHAPE.row_items, vectors.dtype, SHAPE)
    scores = scaled(scores, scoring[0], scoring[1])
    if MASKED:
        keys = first + tl.arange(0, KEYS)
        is_live = (keys >= first_key) & (keys < end_key)
        scores = _hide_unseen(scores, sight, keys, is_live, SHAPE)
        factors = tl.where(is_live, factors, 0.0)
    return fold(state, scores, codes, factors)


@triton.jit
def _hide_unseen(
    scores: tl.tensor, sight: tl.tuple, keys: tl.tensor, is_live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    if sight is None:
        is_seen = is_live[None, :]
    else:
        positions = positions_of(keys, SHAPE)
        # Comparing with each query's first key would be plainer, but makes heads of 256 spill registers.
        distances = sight[0][:, None] - positions[None, :]
        is_before_end = distances >= 0 if len(sight) == 2 else positions[None, :] < sight[2][:, None]
        is_seen = is_before_end & (distances < sight[1])
    return tl.where(is_seen, scores, NO_SCORE)


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, values: tl.tensor, factors: tl.tensor = None) -> tl.tuple:
    """Take one more tile of keys into the online softmax. If there are `factors`, each value is times its own."""
    mixed, highest, total = state
    new_highest = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - new_highest[:, None])
    decay = tl.exp2(highest - new_highest)
    shares = weights if factors is None else weights * factors[None, :]
    mixed = tl.dot(shares.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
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
