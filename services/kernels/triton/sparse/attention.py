"""Attention to a window and to entries, whose rows are gathered one by one. All heads of a program share each load.

A token sees `window` rows of the window, and at most `most_entries` entries: those in its row of `chosen`, or the first
ones if that is None. `WINDOW` and `ENTRIES` are the two caches' Geometries, or None. `SHAPE` is the entries', if any.

A row's first `size` elements and its tail are separate tiles. The tail is part of V only where 8-bit rows split V.

A context rank counts the window in its own keys. Of entries that every rank has, it takes a share. If they are cut,
`chosen` lists only its own keys, and `counts` says how many each token has. Otherwise that is None.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.attention import LOG2_E, NO_SCORE, WGMMA_ROWS, load_queries, no_keys_yet
from transom.services.kernels.triton.decode import owner_of_split
from transom.services.kernels.triton.narrow_kv import tails_of
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging, keys_before, positions_of
from transom.services.kernels.triton.partials import finish_partial
from transom.services.kernels.triton.prefill import owner_of_tile
from transom.services.kernels.triton.sparse.entries import cache_of, entries_seen, find_rows, load_vectors

_CACHE_ARGUMENTS = [*SLOT_ARGUMENTS, *(f"window_{name}" for name in SLOT_ARGUMENTS), "window", "most_entries"]


@triton.jit(do_not_specialize=[*_CACHE_ARGUMENTS, "decodes", "shares"])
def decode_sparse(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    window_paging: Paging,
    window_group_start: tl.tensor,
    window_pages_per_block: tl.tensor,
    window_column: tl.tensor,
    window_layer: tl.tensor,
    window: tl.tensor,
    most_entries: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    partial: tl.tuple,
    decodes: tl.tensor,
    shares: tl.tensor,
    SHAPE: tl.constexpr,
    ENTRIES: tl.constexpr,
    WINDOW: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    LEAST_TILES: tl.constexpr,
) -> None:
    """As `decode.decode`, for `decode.combine` to finish. A token's tiles are the window's, and then the entries'."""
    KEYS: tl.constexpr = TILE.keys
    HEADS: tl.constexpr = SHAPE.query_heads
    OUT_SIZE: tl.constexpr = VALUE_SIZE + 1 if SHAPE.context_ranks > 1 else VALUE_SIZE
    HEAD_TILES: tl.constexpr = (HEADS + TILE.rows - 1) // TILE.rows
    tile = tl.program_id(0) % HEAD_TILES
    split = tl.program_id(0) // HEAD_TILES
    reach = (window, most_entries)
    token, first_split, splits = owner_of_split(
        split, paging.positions, decodes, shares, reach, _key_tiles, SHAPE, KEYS, LEAST_TILES
    )
    if token >= decodes:
        return

    parts, log_totals, splits_of = partial
    if (split == first_split) & (tile == 0):
        tl.store(splits_of + 2 * token, first_split)
        tl.store(splits_of + 2 * token + 1, splits)

    heads = tile * TILE.rows + tl.arange(0, TILE.rows)
    is_row = heads < HEADS
    asking = load_queries(queries, token.to(tl.int64) * HEADS + heads, is_row, SHAPE)
    state = _start(sinks, heads, is_row & (split == first_split), SHAPE)
    position = tl.load(paging.positions + token)
    key_tiles = _key_tiles(position, reach, SHAPE, KEYS)
    if counts is not None:  # The splits were shared out by an estimate, so some may get no tile.
        own_entries = tl.load(counts + token)
        key_tiles = tl.cdiv(_rows_seen(position, reach, SHAPE)[0], KEYS) + tl.cdiv(own_entries, KEYS)
    start = key_tiles * (split - first_split) // splits * KEYS
    end = key_tiles * (split - first_split + 1) // splits * KEYS
    in_window, entries = _rows_seen(position, reach, SHAPE)
    if WINDOW is not None:
        slot = (window_group_start, window_pages_per_block, window_column, window_layer)
        edge = keys_before(position + 1, SHAPE) - in_window
        span = (edge + start, edge + tl.minimum(end, in_window))
        cache = cache_of(window_paging, slot, token)
        state = _attend_rows(state, asking, None, cache, None, span, scale, WINDOW, VALUE_SIZE, KEYS)
    if ENTRIES is not None:
        skipped = tl.cdiv(in_window, KEYS) * KEYS
        if counts is None:
            first = _share_of(tl.minimum(entries_seen(position, SHAPE), most_entries), SHAPE)[0]
        else:
            first, entries = 0, own_entries
        span = (first + tl.maximum(start - skipped, 0), first + tl.minimum(end - skipped, entries))
        cache = cache_of(paging, (group_start, pages_per_block, column, layer), token)
        choice = None if chosen is None else chosen + token.to(tl.int64) * most_entries
        state = _attend_rows(state, asking, None, cache, choice, span, scale, ENTRIES, VALUE_SIZE, KEYS)

    if splits == 1:
        _store_result(out + token.to(tl.int64) * (HEADS * OUT_SIZE), heads, is_row, state, SHAPE, VALUE_SIZE)
    else:
        _store_means(parts + split.to(tl.int64) * (HEADS * VALUE_SIZE), heads, is_row, state, SHAPE, VALUE_SIZE)
        tl.store(log_totals + split * HEADS + heads, state[2] + tl.log2(state[3]), is_row)


@triton.jit(do_not_specialize=[*_CACHE_ARGUMENTS, "decodes", "sequences"])
def prefill_sparse(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    window_paging: Paging,
    window_group_start: tl.tensor,
    window_pages_per_block: tl.tensor,
    window_column: tl.tensor,
    window_layer: tl.tensor,
    window: tl.tensor,
    most_entries: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
    ENTRIES: tl.constexpr,
    WINDOW: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Attend for the sequences after the decodes, with a program for some heads of `TOKENS` tokens.

    That is 1 if each token has its own choice. Tiles of tokens are numbered as in `prefill.prefill`.
    """
    HEADS: tl.constexpr = SHAPE.query_heads
    OUT_SIZE: tl.constexpr = VALUE_SIZE + 1 if SHAPE.context_ranks > 1 else VALUE_SIZE
    HEADS_AT_ONCE: tl.constexpr = TILE.rows // TOKENS
    HEAD_TILES: tl.constexpr = (HEADS + HEADS_AT_ONCE - 1) // HEADS_AT_ONCE
    tile = tl.program_id(0) // HEAD_TILES + decodes // TOKENS + decodes
    sequence = owner_of_tile(tile, query_starts, decodes, sequences, TOKENS)
    sequence_start = tl.load(query_starts + sequence)
    first_token = sequence_start + (tile - sequence_start // TOKENS - sequence) * TOKENS
    tokens = tl.minimum(tl.load(query_starts + sequence + 1) - first_token, TOKENS)
    if tokens <= 0:
        return

    offsets = tl.arange(0, TILE.rows) // HEADS_AT_ONCE
    heads = tl.program_id(0) % HEAD_TILES * HEADS_AT_ONCE + tl.arange(0, TILE.rows) % HEADS_AT_ONCE
    is_row = (offsets < tokens) & (heads < HEADS)
    first_head = first_token.to(tl.int64) * HEADS
    asking = load_queries(queries, first_head + offsets * HEADS + heads, is_row, SHAPE)
    state = _start(sinks, heads, is_row, SHAPE)
    first_position = tl.load(paging.positions + first_token)
    positions = first_position + offsets
    if WINDOW is not None:
        slot = (window_group_start, window_pages_per_block, window_column, window_layer)
        edge = tl.maximum(first_position + 1 - window, 0)
        span = (keys_before(edge, SHAPE), keys_before(first_position + tokens, SHAPE))
        sight = None if TOKENS == 1 else (positions, window)
        cache = cache_of(window_paging, slot, sequence)
        state = _attend_rows(state, asking, sight, cache, None, span, scale, WINDOW, VALUE_SIZE, TILE.keys)
    if ENTRIES is not None:
        span = (0, tl.minimum(entries_seen(first_position + tokens - 1, SHAPE), most_entries))
        sight = None if TOKENS == 1 else (entries_seen(positions, SHAPE) - 1, most_entries)
        if counts is not None:
            span = (0, tl.load(counts + first_token))
        elif SHAPE.context_ranks > 1:
            fewest = tl.minimum(entries_seen(first_position, SHAPE), most_entries)
            span = (_share_of(fewest, SHAPE)[0], _share_of(span[1], SHAPE)[1])
            starts, ends = _share_of(entries_seen(positions, SHAPE), SHAPE)
            sight = None if TOKENS == 1 else (ends - 1, (ends - starts)[:, None])
        cache = cache_of(paging, (group_start, pages_per_block, column, layer), sequence)
        choice = None if chosen is None else chosen + first_token.to(tl.int64) * most_entries
        state = _attend_rows(state, asking, sight, cache, choice, span, scale, ENTRIES, VALUE_SIZE, TILE.keys)
    _store_result(out + first_head * OUT_SIZE, offsets * HEADS + heads, is_row, state, SHAPE, VALUE_SIZE)


@triton.jit
def _rows_seen(position: tl.tensor, reach: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Count the rows that a token reads of the window, and of the entries. Of cut entries, that is an estimate."""
    window, most_entries = reach
    in_window = tl.minimum(position + 1, window)
    if SHAPE.context_ranks > 1:
        in_window = keys_before(position + 1, SHAPE) - keys_before(position + 1 - in_window, SHAPE)
    start, end = _share_of(tl.minimum(entries_seen(position, SHAPE), most_entries), SHAPE)
    return in_window, end - start


@triton.jit
def _share_of(entries: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the start and the end of the part of a token's entries that this rank reads."""
    RANKS: tl.constexpr = SHAPE.context_ranks
    return entries * SHAPE.context_rank // RANKS, entries * (SHAPE.context_rank + 1) // RANKS


@triton.jit
def _key_tiles(position: tl.tensor, reach: tl.tuple, SHAPE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    in_window, entries = _rows_seen(position, reach, SHAPE)
    return tl.maximum(tl.cdiv(in_window, KEYS) + tl.cdiv(entries, KEYS), 1)


@triton.jit
def _start(sinks: tl.tensor, heads: tl.tensor, has_sink: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Start the online softmax with the sinks. Each row has sums of vectors and of tails, a best score and a total."""
    mixed, highest, total = no_keys_yet(heads.shape[0], SHAPE.padded)
    if sinks is not None:
        highest = tl.load(sinks + heads, has_sink, NO_SCORE) * LOG2_E
        total = has_sink.to(tl.float32)
    elif SHAPE.context_ranks > 1:
        total += 1.0  # A split without rows must not divide by 0. The first score decays this to nothing.
    return mixed, no_keys_yet(heads.shape[0], SHAPE.padded_tail)[0], highest, total


@triton.jit
def _attend_rows(
    state: tl.tuple,
    asking: tl.tuple,
    sight: tl.tuple,
    cache: tl.tuple,
    choice: tl.tensor,
    span: tl.tuple,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold in the rows of `span`, a start and an end. If there is a `choice`, the span is of that list of numbers.

    `sight` is None if all queries see them all. Otherwise it has the last row that each sees, and how many at most.
    """
    start, end = span
    # Addresses that were hoisted out of the loop would take the registers that the sums need.
    for first in tl.range(start, end, KEYS, disable_licm=True):
        numbers = first + tl.arange(0, KEYS)
        is_live = numbers < end
        if choice is not None:
            numbers = tl.load(choice + numbers, is_live, 0)
        if sight is None:
            is_seen = is_live[None, :]
        else:
            places = positions_of(numbers, SHAPE) if SHAPE.is_cut else numbers
            # Unsigned, the distance to a later row is too great as well. Two comparisons would spill registers.
            distances = (sight[0][:, None] - places[None, :]).to(tl.uint32, bitcast=True)
            is_seen = distances < sight[1].to(tl.uint32)
        rows, _ = find_rows(cache, numbers, is_live, SHAPE)
        state = _fold(state, asking, rows, is_live, is_seen, scale, SHAPE, VALUE_SIZE)
    return state


@triton.jit
def _fold(
    state: tl.tuple,
    asking: tl.tuple,
    rows: tl.tensor,
    is_live: tl.tensor,
    is_seen: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tl.tuple:
    mixed, mixed_tails, highest, total = state
    queries, query_tails = asking
    vectors, factors = load_vectors(rows, is_live, queries.dtype, SHAPE)
    if queries.dtype.is_fp32() and SHAPE.element is not None:
        # The other way round, all of a query would wait in registers while the codes pass through shared memory.
        scores = tl.trans(tl.dot(vectors, tl.trans(queries), input_precision="ieee"))
    else:
        scores = tl.dot(queries, tl.trans(vectors), input_precision="ieee")
    scores *= factors[None, :]
    if SHAPE.tail:
        dims = tl.arange(0, SHAPE.padded_tail)[None, :]
        tails = tl.load(tails_of(rows, SHAPE)[:, None] + dims, is_live[:, None] & (dims < SHAPE.tail), 0.0)
        tails = tails.to(queries.dtype)
        scores = tl.dot(query_tails, tl.trans(tails), scores, input_precision="ieee")
    scores = tl.where(is_seen, scores * (scale * LOG2_E), NO_SCORE)

    new_highest = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - new_highest[:, None])
    decay = tl.exp2(highest - new_highest)
    if SHAPE.element is not None and queries.shape[0] < WGMMA_ROWS:
        # Triton would not prefetch one load for two operands' layouts. An eviction policy keeps the two apart.
        vectors = load_vectors(rows, is_live, queries.dtype, SHAPE, IS_LAST_USE=True)[0]
    shares = (weights * factors[None, :]).to(queries.dtype)
    mixed = tl.dot(shares, vectors, mixed * decay[:, None], input_precision="ieee")
    if SHAPE.size < VALUE_SIZE:
        mixed_tails = tl.dot(weights.to(queries.dtype), tails, mixed_tails * decay[:, None], input_precision="ieee")
    return mixed, mixed_tails, new_highest, total * decay + tl.sum(weights, 1)


@triton.jit
def _store_result(
    out: tl.tensor, heads: tl.tensor, is_row: tl.tensor, state: tl.tuple, SHAPE: tl.constexpr, VALUE_SIZE: tl.constexpr
) -> None:
    """Write the output of `heads`, which on a context rank is a partial."""
    if SHAPE.context_ranks > 1:
        factors, log_sums = finish_partial(state[2], state[3])
        rows = out + heads * (VALUE_SIZE + 1)
        _store_sums(rows[:, None], factors[:, None], is_row, state, SHAPE, VALUE_SIZE)
        tl.store(rows + VALUE_SIZE, log_sums, is_row)
    else:
        _store_means(out, heads, is_row, state, SHAPE, VALUE_SIZE)


@triton.jit
def _store_means(
    out: tl.tensor, heads: tl.tensor, is_row: tl.tensor, state: tl.tuple, SHAPE: tl.constexpr, VALUE_SIZE: tl.constexpr
) -> None:
    factors = (1 / tl.where(is_row, state[3], 1.0))[:, None]
    _store_sums(out + heads[:, None] * VALUE_SIZE, factors, is_row, state, SHAPE, VALUE_SIZE)


@triton.jit
def _store_sums(
    rows: tl.tensor,
    factors: tl.tensor,
    is_row: tl.tensor,
    state: tl.tuple,
    SHAPE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Write each row's sums of vectors and of tails, times its factor. `rows` and `factors` are columns."""
    mixed, mixed_tails, _, _ = state
    dims = tl.arange(0, SHAPE.padded)[None, :]
    inside = is_row[:, None] & (dims < min(SHAPE.size, VALUE_SIZE))
    tl.store(rows + dims, (mixed * factors).to(rows.dtype.element_ty), inside)
    if SHAPE.size < VALUE_SIZE:
        tail_dims = SHAPE.size + tl.arange(0, SHAPE.padded_tail)[None, :]
        is_tail = is_row[:, None] & (tail_dims < VALUE_SIZE)
        tl.store(rows + tail_dims, (mixed_tails * factors).to(rows.dtype.element_ty), is_tail)
