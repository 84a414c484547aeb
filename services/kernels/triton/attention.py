"""Paged attention with an online softmax, in base 2.

Key loops start at the window's edge, so blocks outside it are never looked up. A slot that no query of the
program may see is never loaded: it can hold NaN, which a weight of zero would not hide.

With MLA the pool has only K, of `size + tail` elements, and V is the first `size` of them.

Whatever differs between layers or steps is an unspecialized argument, so serving compiles nothing new.
In each kernel `SHAPE` is a Geometry, `TILE` is a Tiles, and `scoring` is the scale and the soft cap, which may be None.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging, block_table, locate

# Finite, so that a row that has seen no key yet gives zeros rather than NaN when it meets its first.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "decodes", "sequences", "window"])
def prefill(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend for the sequences after the first `decodes`, with one program for each head of each tile of tokens.

    Sequence s owns the tiles from `query_starts[s] // ROWS + s`: enough for any lengths, and found without a table.
    """
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.keys
    # Backwards, since a sequence's last tiles have the most keys and should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head = program % SHAPE.query_heads
    tile = program // SHAPE.query_heads + decodes // ROWS + decodes
    sequence = _owner_of_tile(tile, query_starts, decodes, sequences, ROWS)
    sequence_start = tl.load(query_starts + sequence)
    first_row = sequence_start + (tile - sequence_start // ROWS - sequence) * ROWS
    row_count = tl.minimum(tl.load(query_starts + sequence + 1) - first_row, ROWS)
    if row_count <= 0:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    heads = (first_row + rows).to(tl.int64) * SHAPE.query_heads + head
    vectors, tails = _load_queries(queries, heads, rows < row_count, SHAPE)
    first_position = tl.load(paging.positions + first_row)
    first_key = tl.maximum(first_position + 1 - window, 0)
    end_key = first_position + row_count
    positions = tl.minimum(first_position + rows, end_key - 1)
    asking = (vectors, tails, positions, window)

    plane = _plane_of(paging, head // (SHAPE.query_heads // SHAPE.kv_heads), SHAPE)
    table = block_table(paging, group_start, sequence, column)
    cache = (plane, layer, table, pages_per_block, first_key, end_key)

    # Only the window's edge and the diagonal need masks. All rows see the keys in between.
    edge = first_key // KEYS * KEYS
    diagonal = (first_position + 1) // KEYS * KEYS
    shared = tl.minimum(tl.cdiv(tl.maximum(end_key - window, 0), KEYS) * KEYS, diagonal)
    state = _no_keys_yet(ROWS, SHAPE.padded)
    state = _attend_keys(state, asking, cache, edge, shared, scoring, SHAPE, KEYS, MASKED=True)
    state = _attend_keys(state, asking, cache, shared, diagonal, scoring, SHAPE, KEYS, MASKED=False)
    state = _attend_keys(state, asking, cache, diagonal, end_key, scoring, SHAPE, KEYS, MASKED=True)
    mixed, highest, total = state
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - highest)
    inside = (rows < row_count)[:, None] & (dims < SHAPE.size)
    tl.store(out + heads[:, None] * SHAPE.size + dims, (mixed / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "window"])
def decode(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    window: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend for one-token sequences, with one program for each split of the keys and each tile of query heads.

    The heads of a tile share a KV head. Each program writes its result to `parts` and the logarithm of its weights'
    sum to `log_totals`, for `combine` to merge. The grid does not depend on lengths, so it suits a graph.
    """
    KEYS: tl.constexpr = TILE.keys
    SHARING: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    sequence = tl.program_id(0)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    kv_head = tl.program_id(1) % SHAPE.kv_heads
    tile = tl.program_id(1) // SHAPE.kv_heads

    rows = tile * TILE.rows + tl.arange(0, TILE.rows)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    heads = sequence.to(tl.int64) * SHAPE.query_heads + kv_head * SHARING + rows
    inside = (rows < SHARING)[:, None] & (dims < SHAPE.size)
    position = tl.load(paging.positions + sequence)
    first_key = tl.maximum(position + 1 - window, 0)
    end_key = position + 1
    vectors, tails = _load_queries(queries, heads, rows < SHARING, SHAPE)
    asking = (vectors, tails, position + rows * 0, window)  # Every row has the same position.

    plane = _plane_of(paging, kv_head, SHAPE)
    table = block_table(paging, group_start, sequence, column)
    cache = (plane, layer, table, pages_per_block, first_key, end_key)

    edge = first_key // KEYS * KEYS
    span = tl.cdiv(tl.cdiv(end_key - edge, KEYS), splits) * KEYS
    start = edge + split * span
    end = tl.minimum(start + span, end_key)
    state = _no_keys_yet(TILE.rows, SHAPE.padded)
    mixed, highest, total = _attend_keys(state, asking, cache, start, end, scoring, SHAPE, KEYS, MASKED=True)
    total = tl.maximum(total, 1.0)  # less only in a split that has no keys
    tl.store(parts + (heads * splits + split)[:, None] * SHAPE.size + dims, mixed / total[:, None], inside)
    tl.store(log_totals + heads * splits + split, highest + tl.log2(total), rows < SHARING)


@triton.jit(do_not_specialize=["splits"])
def combine(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Take the weighted mean of the splits that `decode` wrote, with one program for each head of each sequence."""
    PADDED: tl.constexpr = SHAPE.padded
    head = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED)
    every = tl.arange(0, MOST_SPLITS)
    logs = tl.load(log_totals + head * splits + every, every < splits, NO_SCORE)
    highest = tl.max(logs, 0)
    mixed = tl.zeros((AT_ONCE, PADDED), tl.float32)
    for first in range(0, splits, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)[:, None]
        weights = tl.exp2(tl.load(log_totals + head * splits + some, some < splits, NO_SCORE) - highest)
        places = (head * splits + some) * SHAPE.size + dims[None, :]
        mixed += weights * tl.load(parts + places, (some < splits) & (dims < SHAPE.size)[None, :], 0.0)
    total = tl.sum(tl.exp2(logs - highest), 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head % SHAPE.query_heads) * LOG2_E - highest)
    result = tl.sum(mixed, 0) / total
    tl.store(out + head * SHAPE.size + dims, result.to(out.dtype.element_ty), dims < SHAPE.size)


@triton.jit
def _owner_of_tile(
    tile: tl.tensor, query_starts: tl.tensor, sequence: tl.tensor, beyond: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Find by bisection which of the sequences from `sequence` up to `beyond` owns a tile of the prefill."""
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        has_begun = tl.load(query_starts + middle) // ROWS + middle <= tile
        sequence = tl.where(has_begun, middle, sequence)
        beyond = tl.where(has_begun, beyond, middle)
    return sequence


@triton.jit
def _plane_of(paging: Paging, kv_head: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to a KV head's part of the pool's first page."""
    return paging.pool + kv_head * (SHAPE.layers * SHAPE.sides * SHAPE.block * (SHAPE.size + SHAPE.tail))


@triton.jit
def _load_queries(queries: tl.tensor, heads: tl.tensor, is_row: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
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
def _no_keys_yet(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    """Start the online softmax. Each row has its weighted sum of values, its highest score, and its weights' sum."""
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    highest = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    return mixed, highest, total


@triton.jit
def _attend_keys(
    state: tl.tuple,
    asking: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `end` into the state. Unless `MASKED`, every query sees every one of them."""
    SIZE: tl.constexpr = SHAPE.size
    TAIL: tl.constexpr = SHAPE.tail
    BLOCK: tl.constexpr = SHAPE.block
    mixed, highest, total = state
    vectors, tails, positions, window = asking
    plane, layer, table, pages_per_block, first_key, end_key = cache
    dims = tl.arange(0, vectors.shape[1])[None, :]
    tail_dims = tl.arange(0, tails.shape[1])[None, :]
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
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
        scores = _scaled(scores, scoring[0], scoring[1])
        if MASKED:
            distances = positions[:, None] - keys[None, :]
            scores = tl.where((distances >= 0) & (distances < window), scores, NO_SCORE)

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        values = cached if TAIL else tl.load(slots + BLOCK * SIZE + dims, is_loaded, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        highest = new_highest
        total = total * decay + tl.sum(weights, 1)
    return mixed, highest, total


@triton.jit
def _scaled(scores: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor) -> tl.tensor:
    """Turn dot products into scores in base 2."""
    if soft_cap is not None:
        # tanh(u) is 2 * sigmoid(2u) - 1.
        scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores
