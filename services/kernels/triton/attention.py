"""Paged attention with an online softmax, in base 2.

Key loops start at the window's edge, so blocks outside it are never looked up. A slot that no query of the
program may see is never loaded: it can hold NaN, which a weight of zero would not hide.

With a `TAIL`, the pool has only K, of `SIZE + TAIL` elements, and V is the first `SIZE` of them.

Whatever differs between layers or steps is an unspecialized argument, so serving compiles nothing new.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.rows import locate

# Finite, so that a row that has seen no key yet gives zeros rather than NaN when it meets its first.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
_PER_LAYER = ["group_start", "pages_per_block", "column", "layer", "window"]


@triton.jit
def _attend_keys(
    state: tl.tuple,
    queries: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `end` into the state. Unless `MASKED`, every query sees every one of them."""
    mixed, highest, total = state
    vectors, tails, positions, window = queries
    plane, layer, table, pages_per_block, first_key, end_key = cache
    dims, tail_dims = tl.arange(0, vectors.shape[1])[None, :], tl.arange(0, tails.shape[1])[None, :]
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        if MASKED:
            held = (keys >= first_key) & (keys < end_key)
            pages = tl.load(table + keys // BLOCK * pages_per_block, held, 0)
            loaded, is_tail = held[:, None] & (dims < SIZE), held[:, None] & (tail_dims < TAIL)
        else:
            pages = tl.load(table + keys // BLOCK * pages_per_block)
            loaded, is_tail = dims < SIZE, tail_dims < TAIL
        places = locate(pages, layer, KV_HEADS, LAYERS).to(tl.int64)
        slots = plane + ((places * (BLOCK if TAIL else 2 * BLOCK) + keys % BLOCK) * (SIZE + TAIL))[:, None]
        cached = tl.load(slots + dims, loaded, 0.0)
        scores = tl.dot(vectors, tl.trans(cached), input_precision="ieee")
        if TAIL:
            key_tails = tl.load(slots + SIZE + tail_dims, is_tail, 0.0)
            scores = tl.dot(tails, tl.trans(key_tails), scores, input_precision="ieee")
        if soft_cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if MASKED:
            distances = positions[:, None] - keys[None, :]
            scores = tl.where((distances >= 0) & (distances < window), scores, NO_SCORE)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        values = cached if TAIL else tl.load(slots + BLOCK * SIZE + dims, loaded, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        highest, total = new_highest, total * decay + tl.sum(weights, 1)
    return mixed, highest, total


@triton.jit
def _load_queries(
    queries: tl.tensor,
    heads: tl.tensor,
    is_row: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_TAIL: tl.constexpr,
) -> tl.tuple:
    rows, dims, tail_dims = queries + heads[:, None] * (SIZE + TAIL), tl.arange(0, PADDED), tl.arange(0, PADDED_TAIL)
    vectors = tl.load(rows + dims[None, :], is_row[:, None] & (dims < SIZE)[None, :], 0.0)
    if TAIL:
        tails = tl.load(rows + SIZE + tail_dims[None, :], is_row[:, None] & (tail_dims < TAIL)[None, :], 0.0)
    else:
        tails = vectors
    return vectors, tails


@triton.jit
def _no_keys_yet(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tuple:
    return tl.zeros((ROWS, PADDED), tl.float32), tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit(do_not_specialize=["decodes", "sequences", *_PER_LAYER])
def prefill(
    queries: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    positions: tl.tensor,
    pool: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each head of each tile of `ROWS` tokens, in the sequences after the first `decodes`.

    Sequence s owns the tiles from `query_starts[s] // ROWS + s`: enough for any lengths, and found without a table.
    """
    # Backwards, since a sequence's last tiles have the most keys and should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head, tile = program % QUERY_HEADS, program // QUERY_HEADS + decodes // ROWS + decodes
    sequence, beyond = decodes, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        has_begun = tl.load(query_starts + middle) // ROWS + middle <= tile
        sequence, beyond = tl.where(has_begun, middle, sequence), tl.where(has_begun, beyond, middle)
    sequence_start = tl.load(query_starts + sequence)
    first_row = sequence_start + (tile - sequence_start // ROWS - sequence) * ROWS
    row_count = tl.minimum(tl.load(query_starts + sequence + 1) - first_row, ROWS)
    if row_count <= 0:
        return

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    heads = (first_row + rows).to(tl.int64) * QUERY_HEADS + head
    vectors, tails = _load_queries(queries, heads, rows < row_count, SIZE, PADDED, TAIL, PADDED_TAIL)
    first_position = tl.load(positions + first_row)
    first_key, end_key = tl.maximum(first_position + 1 - window, 0), first_position + row_count
    asking = vectors, tails, tl.minimum(first_position + rows, end_key - 1), window

    plane = pool + head // (QUERY_HEADS // KV_HEADS) * (LAYERS * BLOCK * (SIZE + TAIL if TAIL else 2 * SIZE))
    table = page_table + tl.load(table_offsets + group_start + sequence) + column
    cache = plane, layer, table, pages_per_block, first_key, end_key

    # Only the window's edge and the diagonal need masks. All rows see the keys in between.
    edge = first_key // KEYS * KEYS
    diagonal = (first_position + 1) // KEYS * KEYS
    shared = tl.minimum(tl.cdiv(tl.maximum(end_key - window, 0), KEYS) * KEYS, diagonal)
    state = _no_keys_yet(ROWS, PADDED)
    state = _attend_keys(
        state, asking, cache, edge, shared, scale, soft_cap, KV_HEADS, LAYERS, BLOCK, SIZE, TAIL, KEYS, True
    )
    state = _attend_keys(
        state, asking, cache, shared, diagonal, scale, soft_cap, KV_HEADS, LAYERS, BLOCK, SIZE, TAIL, KEYS, False
    )
    state = _attend_keys(
        state, asking, cache, diagonal, end_key, scale, soft_cap, KV_HEADS, LAYERS, BLOCK, SIZE, TAIL, KEYS, True
    )
    mixed, highest, total = state
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - highest)
    inside = (rows < row_count)[:, None] & (dims < SIZE)
    tl.store(out + heads[:, None] * SIZE + dims, (mixed / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=_PER_LAYER)
def decode(
    queries: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    positions: tl.tensor,
    pool: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each split of the keys of each one-token sequence, and each `ROWS` heads that share a KV head.

    The grid does not depend on lengths, so it suits a graph.
    """
    sequence, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    SHARING: tl.constexpr = QUERY_HEADS // KV_HEADS
    kv_head, tile = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    rows, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    heads = sequence.to(tl.int64) * QUERY_HEADS + kv_head * SHARING + rows
    inside = (rows < SHARING)[:, None] & (dims < SIZE)
    position = tl.load(positions + sequence)
    first_key, end_key = tl.maximum(position + 1 - window, 0), position + 1
    vectors, tails = _load_queries(queries, heads, rows < SHARING, SIZE, PADDED, TAIL, PADDED_TAIL)
    asking = vectors, tails, position + rows * 0, window

    plane = pool + kv_head * (LAYERS * BLOCK * (SIZE + TAIL if TAIL else 2 * SIZE))
    table = page_table + tl.load(table_offsets + group_start + sequence) + column
    cache = plane, layer, table, pages_per_block, first_key, end_key

    edge = first_key // KEYS * KEYS
    span = tl.cdiv(tl.cdiv(end_key - edge, KEYS), splits) * KEYS
    start = edge + split * span
    end = tl.minimum(start + span, end_key)
    state = _no_keys_yet(ROWS, PADDED)
    state = _attend_keys(
        state, asking, cache, start, end, scale, soft_cap, KV_HEADS, LAYERS, BLOCK, SIZE, TAIL, KEYS, True
    )
    mixed, highest, total = state
    total = tl.maximum(total, 1.0)  # less only in a split that has no keys
    tl.store(parts + (heads * splits + split)[:, None] * SIZE + dims, mixed / total[:, None], inside)
    tl.store(log_totals + heads * splits + split, highest + tl.log2(total), rows < SHARING)


@triton.jit(do_not_specialize=["splits"])
def combine(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One program for each query head of each sequence: the weighted mean of its splits."""
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    every = tl.arange(0, MOST_SPLITS)
    logs = tl.load(log_totals + head * splits + every, every < splits, NO_SCORE)
    highest = tl.max(logs, 0)
    mixed = tl.zeros((AT_ONCE, PADDED), tl.float32)
    for first in range(0, splits, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)[:, None]
        weights = tl.exp2(tl.load(log_totals + head * splits + some, some < splits, NO_SCORE) - highest)
        places = (head * splits + some) * SIZE + dims[None, :]
        mixed += weights * tl.load(parts + places, (some < splits) & (dims < SIZE)[None, :], 0.0)
    total = tl.sum(tl.exp2(logs - highest), 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head % QUERY_HEADS) * LOG2_E - highest)
    result = tl.sum(mixed, 0) / total
    tl.store(out + head * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)
