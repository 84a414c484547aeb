"""Paged attention, one way for prefill and decode, so that both give the same bits.

A task is a run of one sequence's tokens and one KV head. Its rows, one for each token and query head
of the group, share every load of K and V. Each score sums over the head in order, and each output over
the keys in order, with an exact zero as the weight of a key that the row does not see.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import float32

from transom.services.kernels.cpu.intrinsics import (
    LANES,
    PANEL,
    TILE_ROWS,
    largest,
    multiply_tile,
    total,
    transpose,
    widen,
)
from transom.services.kernels.cpu.jit import helper, kernel, threaded
from transom.services.kernels.cpu.rows import Array, exp, locate

TASK_ROWS = 96
KEYS_AT_ONCE = 32


@helper
def _gather(cache: Array, pages: Array, pages_per_block: int, entry: int, first: int, count: int, out: Array) -> None:
    """Widen `count` keys or values into the rows of `out`. `cache` has the axes (page, token, element)."""
    pool, head, layer, side = cache
    tokens_per_block, size = pool.shape[4], pool.shape[5]
    block, row = divmod(first, tokens_per_block)
    for key in range(count):
        page, page_layer = locate(pages[entry + block * pages_per_block], layer, pool)
        source, target = pool[page, head, page_layer, side, row], out[key]
        for i in range(size):
            target[i] = widen(source[i])
        block, row = (block + 1, 0) if row + 1 == tokens_per_block else (block, row + 1)


@helper
def _weigh(scores: Array, start: int, end: int, scale: float32, soft_cap: float32, sink: float32) -> Any:
    """Turn scores from `start` to `end` into weights, zero the rest, and return the weights' sum."""
    seen = scores[start:end]
    if soft_cap:
        for i in range(len(seen)):
            seen[i] = float32(1) - float32(2) / (exp(seen[i] * (float32(2) * scale / soft_cap)) + float32(1))
        scale = soft_cap
    peak = largest(seen)
    for i in range(len(seen)):
        seen[i] = exp((seen[i] - peak) * scale)
    for i in range(start):
        scores[i] = 0
    for i in range(end, len(scores)):
        scores[i] = 0
    return total(seen) + exp(sink - peak * scale)


@kernel
def attend(
    part: int,
    parts: int,
    queries: Array,
    positions: Array,
    query_starts: Array,
    table_offsets: Array,
    page_table: Array,
    pool: Array,
    pages_per_block: int,
    column: int,
    layer: int,
    window: int,
    scale: float,
    soft_cap: float,
    sinks: Array,
    all_scores: Array,
    all_rows: Array,
    all_gathered: Array,
    all_panels: Array,
    out: Array,
) -> None:
    """`queries` and `out` have the axes (token, head, element). The `all_` arrays have scratch for each part."""
    kv_heads, size = pool.shape[1], pool.shape[5]
    group, value_side, value_size = queries.shape[1] // kv_heads, pool.shape[3] - 1, out.shape[2]
    scores, rows, gathered, panel = all_scores[part], all_rows[part], all_gathered[part], all_panels[part]
    stride, width = scores.shape[1], rows.shape[1]
    task_tokens, task = len(rows) // group, -1
    for sequence in range(len(query_starts) - 1):
        entry = table_offsets[sequence] + column
        for head in range(kv_heads):
            for first_token in range(query_starts[sequence], query_starts[sequence + 1], task_tokens):
                task += 1
                if task % parts != part:
                    continue
                tokens = min(task_tokens, query_starts[sequence + 1] - first_token)
                count, position = tokens * group, positions[first_token]
                first_key = max(0, position + 1 - window)
                keys = position + tokens - first_key
                for row in range(count):
                    query, target = queries[first_token + row // group, head * group + row % group], rows[row]
                    for i in range(size):
                        target[i] = query[i]

                for key in range(0, keys, PANEL):
                    some = min(PANEL, keys - key)
                    _gather((pool, head, layer, 0), page_table, pages_per_block, entry, first_key + key, some, gathered)
                    for lane in range(0, some, LANES):
                        for i in range(0, size, LANES):
                            transpose(gathered[lane, i:], width, panel[i, lane:])
                    for row in range(0, count, TILE_ROWS):
                        height = min(TILE_ROWS, count - row)
                        multiply_tile(height, size, rows[row], width, panel, PANEL, scores[row, key:], stride, False)

                for row in range(count):
                    end = position + row // group + 1 - first_key
                    weights, start = scores[row, :keys], max(0, end - window)
                    sink = sinks[head * group + row % group] if len(sinks) else float32(-np.inf)
                    scores[row, -1] = _weigh(weights, start, end, float32(scale), float32(soft_cap), sink)

                for key in range(0, keys, KEYS_AT_ONCE):
                    some = min(KEYS_AT_ONCE, keys - key)
                    values = (pool, head, layer, value_side)
                    _gather(values, page_table, pages_per_block, entry, first_key + key, some, gathered)
                    for row in range(0, count, TILE_ROWS):
                        height, weights = min(TILE_ROWS, count - row), scores[row, key:]
                        for i in range(0, value_size, PANEL):
                            multiply_tile(
                                height, some, weights, stride, gathered[0, i:], width, rows[row, i:], width, key > 0
                            )

                for row in range(count):
                    result, mixed = out[first_token + row // group, head * group + row % group], rows[row]
                    weight_sum = scores[row, -1]
                    for i in range(value_size):
                        result[i] = mixed[i] / weight_sum


@threaded
def attend_threaded(parts: int, arguments: Any) -> None:
    for part in prange(parts):
        attend(np.int64(part), parts, *arguments)  # type: ignore[arg-type]
