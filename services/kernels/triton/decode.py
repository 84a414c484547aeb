"""Attention for sequences of one token, whose keys are split among programs as in flash-decoding.

A graph fixes the grid, but not the contexts' lengths. So the grid is a row of splits that belong to no sequence in
particular, and each program works out from the positions whose keys it has. All keys of the batch are cut into about
`shares` equal splits, and each sequence gets at least one:

    keys      300   9000                      500   2500
    splits    [0]   [1] [2] [3] [4] [5] [6]   [7]   [8]    [9] [10] ...        shares = 8
                                                           └─ spare: they return at once

A sequence with one split is finished by `decode`. The splits of the others are merged by `combine`.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton import tiles
from transom.services.kernels.triton.attention import (
    NO_SCORE,
    attend_keys,
    first_key_of,
    load_queries,
    no_keys_yet,
    plane_of,
    sink_weight,
)
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging, block_table, keys_before
from transom.services.kernels.triton.partials import finish_partial, store_partial

_MOST_SPLITS = tl.constexpr(tiles.MOST_SPLITS)
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "decodes", "shares", "window"])
def decode(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    partial: tl.tuple,
    decodes: tl.tensor,
    shares: tl.tensor,
    window: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    LEAST_TILES: tl.constexpr,
) -> None:
    """Attend with one program for each split and each tile of query heads that share a KV head.

    `partial` has what `combine` needs: each split's result, the logarithm of its weights' sum, and for each sequence
    its first split and how many it has. No split has fewer than `LEAST_TILES` tiles of keys, if its sequence has them.
    """
    KEYS: tl.constexpr = TILE.keys
    SHARING: tl.constexpr = SHAPE.query_heads // SHAPE.kv_heads
    TILES_SHARING: tl.constexpr = (SHARING + TILE.rows - 1) // TILE.rows
    # Programs that read the same keys are neighbours, so that all but the first find them in the L2 cache.
    tile = tl.program_id(0) % TILES_SHARING
    kv_head = tl.program_id(0) // TILES_SHARING % SHAPE.kv_heads
    split = tl.program_id(0) // (TILES_SHARING * SHAPE.kv_heads)
    sequence, first_split, splits = owner_of_split(
        split, paging.positions, decodes, shares, window, _key_tiles, SHAPE, KEYS, LEAST_TILES
    )
    if sequence >= decodes:
        return

    parts, log_totals, splits_of = partial
    if (split == first_split) & (kv_head + tile == 0):
        tl.store(splits_of + 2 * sequence, first_split)
        tl.store(splits_of + 2 * sequence + 1, splits)

    rows = tile * TILE.rows + tl.arange(0, TILE.rows)
    is_row = rows < SHARING
    heads = kv_head * SHARING + tl.minimum(rows, SHARING - 1)
    position = tl.load(paging.positions + sequence)
    first_key = first_key_of(position, window, SHAPE)
    asking = load_queries(queries, sequence.to(tl.int64) * SHAPE.query_heads + heads, is_row, SHAPE)
    table = block_table(paging, group_start, sequence, column)
    plane = plane_of(paging, kv_head, SHAPE)
    cache = (plane, layer, table, pages_per_block, first_key, keys_before(position + 1, SHAPE))

    key_tiles = _key_tiles(position, window, SHAPE, KEYS)
    start = (first_key // KEYS + key_tiles * (split - first_split) // splits) * KEYS
    end = (first_key // KEYS + key_tiles * (split - first_split + 1) // splits) * KEYS
    state = no_keys_yet(TILE.rows, SHAPE.padded)
    state = attend_keys(state, asking, None, cache, (start, end), None, scoring, SHAPE, KEYS, MASKED=True)
    mixed, highest, total = state

    if sinks is not None:
        total += tl.where(splits == 1, sink_weight(sinks + heads, highest), 0.0)
    mean = mixed * (1 / total)[:, None]
    dims = tl.arange(0, SHAPE.padded)[None, :]
    places = heads[:, None] * SHAPE.size + dims
    inside = is_row[:, None] & (dims < SHAPE.size)
    ROW: tl.constexpr = SHAPE.query_heads * SHAPE.size
    if splits == 1:
        if SHAPE.context_ranks > 1:
            # Where the token sees none of the stripe, no value was loaded, so `mean` is zero already.
            _, log_sums = finish_partial(highest, total)
            store_partial(out, sequence.to(tl.int64) * SHAPE.query_heads, heads, is_row, (mean, log_sums), SHAPE)
        else:
            tl.store(out + sequence.to(tl.int64) * ROW + places, mean.to(out.dtype.element_ty), inside)
    else:
        tl.store(parts + split.to(tl.int64) * ROW + places, mean, inside)
        tl.store(log_totals + split * SHAPE.query_heads + heads, highest + tl.log2(total), is_row)


@triton.jit
def combine(out: tl.tensor, sinks: tl.tensor, partial: tl.tuple, SHAPE: tl.constexpr) -> None:
    """Take the weighted mean of a sequence's splits, with one program for each head of each sequence."""
    HEADS: tl.constexpr = SHAPE.query_heads
    PADDED: tl.constexpr = SHAPE.padded
    parts, log_totals, splits_of = partial
    sequence = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    splits = tl.load(splits_of + 2 * sequence + 1)
    if splits == 1:
        return

    first_part = tl.load(splits_of + 2 * sequence).to(tl.int64) * HEADS + head
    dims = tl.arange(0, PADDED)
    every = tl.arange(0, _MOST_SPLITS)
    logs = tl.load(log_totals + first_part + every * HEADS, every < splits, NO_SCORE)
    highest = tl.max(logs, 0)
    mixed = tl.zeros((_SPLITS_AT_ONCE, PADDED), tl.float32)
    for first in range(0, splits, _SPLITS_AT_ONCE):
        some = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        their_parts = first_part + some * HEADS
        weights = tl.exp2(tl.load(log_totals + their_parts, some < splits, NO_SCORE) - highest)
        inside = (some < splits) & (dims < SHAPE.size)[None, :]
        mixed += weights * tl.load(parts + their_parts * SHAPE.size + dims[None, :], inside, 0.0)
    total = tl.sum(tl.exp2(logs - highest), 0)
    if sinks is not None:
        total += sink_weight(sinks + head, highest)
    if SHAPE.context_ranks > 1:
        factor, log_sum = finish_partial(highest, total)
        row = out + tl.program_id(0).to(tl.int64) * (SHAPE.size + 1)
        tl.store(row + dims, tl.sum(mixed, 0) * factor, dims < SHAPE.size)
        tl.store(row + SHAPE.size, log_sum)
    else:
        result = (tl.sum(mixed, 0) / total).to(out.dtype.element_ty)
        tl.store(out + tl.program_id(0).to(tl.int64) * SHAPE.size + dims, result, dims < SHAPE.size)


@triton.jit
def owner_of_split(
    split: tl.tensor,
    positions: tl.tensor,
    decodes: tl.tensor,
    shares: tl.tensor,
    reach: tl.tensor,
    COUNT_TILES: tl.constexpr,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_TILES: tl.constexpr,
) -> tl.tuple:
    """Return the sequence that a split belongs to, its first split, and how many it has. A spare one gets `decodes`.

    `COUNT_TILES(position, reach, SHAPE, KEYS)` says how many tiles of keys a token has, which must be at least one.
    """
    all_tiles = tl.zeros((), tl.int32)
    for first in range(0, decodes, _SEQUENCES_AT_ONCE):
        all_tiles += tl.sum(_key_tiles_of_some(positions, first, decodes, reach, COUNT_TILES, SHAPE, KEYS), 0)
    share = tl.maximum(tl.cdiv(all_tiles, shares), LEAST_TILES)

    sequence = tl.zeros((), tl.int32)
    first_split = tl.zeros((), tl.int32)
    splits_so_far = tl.zeros((), tl.int32)
    for first in range(0, decodes, _SEQUENCES_AT_ONCE):
        key_tiles = _key_tiles_of_some(positions, first, decodes, reach, COUNT_TILES, SHAPE, KEYS)
        splits = tl.where(key_tiles > 0, _splits_for(key_tiles, share), 0)
        is_earlier = (splits_so_far + tl.cumsum(splits, 0) <= split) & (key_tiles > 0)
        sequence += tl.sum(is_earlier.to(tl.int32), 0)
        first_split += tl.sum(tl.where(is_earlier, splits, 0), 0)
        splits_so_far += tl.sum(splits, 0)
    position = tl.load(positions + sequence, sequence < decodes, 0)
    return sequence, first_split, _splits_for(COUNT_TILES(position, reach, SHAPE, KEYS), share)


@triton.jit
def _splits_for(key_tiles: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(key_tiles // share, 1), _MOST_SPLITS)


@triton.jit
def _key_tiles(position: tl.tensor, window: tl.tensor, SHAPE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Count the tiles that hold the keys which a token at `position` sees. A stripe may have none, but gets one."""
    if SHAPE.context_ranks > 1:
        end_tile = tl.cdiv(keys_before(position + 1, SHAPE), KEYS)
        key_tiles = tl.maximum(end_tile - first_key_of(position, window, SHAPE) // KEYS, 1)
    else:
        key_tiles = position // KEYS + 1 - first_key_of(position, window, SHAPE) // KEYS
    return key_tiles


@triton.jit
def _key_tiles_of_some(
    positions: tl.tensor,
    first: tl.tensor,
    decodes: tl.tensor,
    reach: tl.tensor,
    COUNT_TILES: tl.constexpr,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Count the tiles of the sequences from `first` on, with 0 for those beyond the last."""
    sequences = first + tl.arange(0, _SEQUENCES_AT_ONCE)
    key_tiles = COUNT_TILES(tl.load(positions + sequences, sequences < decodes, 0), reach, SHAPE, KEYS)
    return tl.where(sequences < decodes, key_tiles, 0)
