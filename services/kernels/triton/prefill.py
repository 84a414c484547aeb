"""Attention for chunks of prompts, each after its cached prefix."""

import triton
import triton.language as tl

from transom.services.kernels.triton.attention import (
    attend_keys,
    first_key_of,
    load_queries,
    no_keys_yet,
    plane_of,
    sink_weight,
)
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging, block_table, keys_before
from transom.services.kernels.triton.partials import finish_partial, store_partial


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
    visible_ends: tl.tensor,
    window: tl.tensor,
    scoring: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend for the sequences after the first `decodes`, with one program for each head of each tile of tokens.

    Sequence s owns the tiles from `query_starts[s] // ROWS + s`: enough for any lengths, and found without a table.
    `visible_ends` may be None.
    """
    ROWS: tl.constexpr = TILE.rows
    KEYS: tl.constexpr = TILE.keys
    # Backwards, since a sequence's last tiles have the most keys and should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    head = program % SHAPE.query_heads
    tile = program // SHAPE.query_heads + decodes // ROWS + decodes
    sequence = owner_of_tile(tile, query_starts, decodes, sequences, ROWS)
    sequence_start = tl.load(query_starts + sequence)
    first_row = sequence_start + (tile - sequence_start // ROWS - sequence) * ROWS
    row_count = tl.minimum(tl.load(query_starts + sequence + 1) - first_row, ROWS)
    if row_count <= 0:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    heads = (first_row + rows).to(tl.int64) * SHAPE.query_heads + head
    asking = load_queries(queries, heads, rows < row_count, SHAPE)
    first_position = tl.load(paging.positions + first_row)
    last_position = first_position + row_count - 1
    positions = tl.minimum(first_position + rows, last_position)
    first_key = first_key_of(first_position, window, SHAPE)
    end_key = keys_before(last_position + 1, SHAPE)
    reaches = (positions % window + 1)[:, None] if SHAPE.is_chunked else window
    if visible_ends is not None:
        own_ends = tl.load(visible_ends + first_row + tl.minimum(rows, row_count - 1))
        end_key = keys_before(tl.load(visible_ends + first_row + row_count - 1), SHAPE)
    sight = (positions, reaches) if visible_ends is None else (positions, reaches, own_ends)

    plane = plane_of(paging, head // (SHAPE.query_heads // SHAPE.kv_heads), SHAPE)
    table = block_table(paging, group_start, sequence, column)
    cache = (plane, layer, table, pages_per_block, first_key, end_key)

    # Only the window's edge and the diagonal need masks. All rows see the keys in between.
    edge = first_key // KEYS * KEYS
    diagonal = keys_before(first_position + 1, SHAPE) // KEYS * KEYS
    shared = tl.minimum(tl.cdiv(first_key_of(last_position, window, SHAPE), KEYS) * KEYS, diagonal)
    state = no_keys_yet(ROWS, SHAPE.padded)
    between = (shared, diagonal)
    state = attend_keys(state, asking, sight, cache, (edge, end_key), between, scoring, SHAPE, KEYS, MASKED=True)
    state = attend_keys(state, asking, None, cache, between, None, scoring, SHAPE, KEYS, MASKED=False)
    mixed, highest, total = state
    if SHAPE.context_ranks > 1:
        factors, log_sums = finish_partial(highest, total)
        partial = (mixed * factors[:, None], log_sums)
        first_head = first_row.to(tl.int64) * SHAPE.query_heads + head
        store_partial(out, first_head, rows * SHAPE.query_heads, rows < row_count, partial, SHAPE)
    else:
        if sinks is not None:
            total += sink_weight(sinks + head, highest)
        inside = (rows < row_count)[:, None] & (dims < SHAPE.size)
        tl.store(out + heads[:, None] * SHAPE.size + dims, (mixed / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit
def owner_of_tile(
    tile: tl.tensor, query_starts: tl.tensor, sequence: tl.tensor, beyond: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Find by bisection which of the sequences from `sequence` up to `beyond` owns a tile of the prefill."""
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        has_begun = tl.load(query_starts + middle) // ROWS + middle <= tile
        sequence = tl.where(has_begun, middle, sequence)
        beyond = tl.where(has_begun, beyond, middle)
    return sequence
