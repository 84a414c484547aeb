"""Paged attention, one way for prefill and decode, so that both give the same bits.

A task is a run of one sequence's tokens and one KV head. Its rows, one for each token and query head
of the group, share every load of K and V. Each score sums over the head in order, and each output over
the keys in order, with an exact zero as the weight of a key that the row does not see. A stream's drafts join
its task, as if they were a chunk.

On a context rank the keys are those of its stripe, and are numbered within that.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32

from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu.intrinsics import (
    LANES,
    PANEL,
    TILE_ROWS,
    largest,
    multiply_tile,
    total,
    transpose,
)
from transom.services.kernels.cpu.jit import Array, helper, kernel
from transom.services.kernels.cpu.narrow_kv.rows import RowFormat
from transom.services.kernels.cpu.paging import Paging, PagingFields, count_drafts, locate, read_row
from transom.services.kernels.cpu.rows import exp
from transom.services.kernels.cpu.stripes import StripeFields, is_cut, keys_before
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

TASK_ROWS = 96
KEYS_AT_ONCE = 32
_KEYS_IN_A_STEP = 1024


class _Task(NamedTuple):
    sequence: int
    kv_head: int
    row_count: int
    first_key: int
    """The number of the first key that any of its rows sees."""
    key_count: int
    head_size: int


def keys_to_hold(positions: Array) -> int:
    """How many keys a row of the scratch for scores must hold. It grows in steps, so that it is seldom replaced."""
    return (int(positions.max()) // _KEYS_IN_A_STEP + 1) * _KEYS_IN_A_STEP


class Scratch:
    """The scratch arrays of `attend`, for each shape of head that a model has. All shapes share those for scores."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._batch: Batch[Array] | None = None
        self._scores = self._zeros(0, 0)
        self._by_shape: dict[tuple[int, int], tuple[Array, ...]] = {}

    def arrays_for(self, batch: Batch[Array], group: int, size: int) -> tuple[Array, ...]:
        """Return the arrays for `group` query heads to each KV head. They are kept for as long as they are enough."""
        height = max(TASK_ROWS, group)
        if batch is not self._batch or height > self._scores.shape[1]:
            self._batch = batch
            _, held_height, held_length = self._scores.shape
            # Each row of scores ends in spare lanes. They hold its sum, and keep rows out of one cache set.
            length = keys_to_hold(batch.positions) + LANES
            if height > held_height or length > held_length:
                self._scores = self._zeros(max(height, held_height), max(length, held_length))
        if (height, size) not in self._by_shape:
            width = math.ceil(size / PANEL) * PANEL
            rows = self._zeros(height, width)
            gathered = self._zeros(KEYS_AT_ONCE, width)
            panel = self._zeros(width, PANEL)
            self._by_shape[height, size] = (rows, gathered, panel)
        return self._scores, *self._by_shape[height, size]

    def _zeros(self, height: int, width: int) -> Array:
        # Unlike NumPy, torch aligns to cache lines.
        return torch.zeros(self._threads, height, width).numpy()


@helper
def _first_key(stripe: StripeFields, position: int, window: int, is_chunked: bool) -> int:
    return keys_before(stripe, position - position % window if is_chunked else max(0, position + 1 - window))


@helper
def _gather(
    paging: Paging, kv_format: RowFormat | None, task: _Task, side: int, first: int, count: int, out: Array
) -> None:
    """Widen `count` of the task's keys or values, from its number `first` on, into the rows of `out`."""
    tokens_per_block = paging.first_page.shape[3]
    last_block = (task.first_key + task.key_count - 1) // tokens_per_block
    block, first_row = divmod(task.first_key + first, tokens_per_block)
    done = 0
    while done < count:
        page, layer = locate(paging, task.sequence, block)
        source = page[task.kv_head, layer, side]
        # The processor cannot foresee the jump to the next block's page.
        page, layer = locate(paging, task.sequence, min(block + 1, last_block))
        upcoming = page[task.kv_head, layer, side]
        for row in range(first_row, min(tokens_per_block, first_row + count - done)):
            read_row(kv_format, source[row], upcoming[row], out[done])
            done += 1
        block += 1
        first_row = 0


@helper
def _score(
    paging: Paging, kv_format: RowFormat | None, task: _Task, rows: Array, gathered: Array, panel: Array, scores: Array
) -> None:
    """Fill `scores` with the dot product of each query in `rows` with each key, a panel of keys at a time."""
    size = task.head_size
    width = rows.shape[1]
    stride = scores.shape[1]
    for key in range(0, task.key_count, PANEL):
        some = min(PANEL, task.key_count - key)
        _gather(paging, kv_format, task, 0, key, some, gathered)
        for lane in range(0, some, LANES):
            for i in range(0, size, LANES):
                transpose(gathered[lane, i:], width, panel[i, lane:])
        for row in range(0, task.row_count, TILE_ROWS):
            height = min(TILE_ROWS, task.row_count - row)
            multiply_tile(height, size, rows[row], width, panel, PANEL, scores[row, key:], stride, False)


@helper
def _weigh(scores: Array, start: int, end: int, scale: float32, soft_cap: float32, sink: float32) -> Any:
    """Turn scores from `start` to `end` into weights, and zero the rest. Return their sum, and the highest score."""
    seen = scores[start:end]
    if soft_cap:
        # tanh(u) is 1 - 2 / (exp(2u) + 1).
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
    return total(seen) + exp(sink - peak * scale), peak * scale


@helper
def _mix(
    paging: Paging,
    kv_format: RowFormat | None,
    task: _Task,
    weights: Array,
    gathered: Array,
    value_size: int,
    rows: Array,
) -> None:
    """Overwrite `rows` with each row's weighted sum of the values."""
    value_side = paging.first_page.shape[2] - 1  # With MLA the values are in K.
    width = rows.shape[1]
    stride = weights.shape[1]
    for key in range(0, task.key_count, KEYS_AT_ONCE):
        some = min(KEYS_AT_ONCE, task.key_count - key)
        _gather(paging, kv_format, task, value_side, key, some, gathered)
        for row in range(0, task.row_count, TILE_ROWS):
            height = min(TILE_ROWS, task.row_count - row)
            tile = weights[row, key:]
            for i in range(0, value_size, PANEL):
                multiply_tile(height, some, tile, stride, gathered[0, i:], width, rows[row, i:], width, key > 0)


@kernel
def attend(
    part: int,
    team: Array,
    threads: int,
    paging_fields: PagingFields,
    kv_format: RowFormat | None,
    stripe: StripeFields,
    queries: Array,
    positions: Array,
    visible_ends: Array,
    query_starts: Array,
    draft_depths: Array | None,
    window: int,
    is_chunked: bool,
    scale: float,
    soft_cap: float,
    sinks: Array,
    all_scores: Array,
    all_rows: Array,
    all_gathered: Array,
    all_panels: Array,
    out: Array,
) -> None:
    """Attend for every `threads`th task.

    `queries` and `out` have the axes (token, head, element). The `all_` arrays have scratch for each part.
    `visible_ends` may be empty. If the stripe is cut, `out` is a partial, and `sinks` must be empty.
    """
    if part == UNSPLIT:
        return run_parts(team, this_call(), threads)
    paging = Paging(*paging_fields)
    kv_heads = len(paging.first_page)
    group = queries.shape[1] // kv_heads
    size = queries.shape[2]
    is_partial = is_cut(stripe)
    value_size = out.shape[2] - is_partial
    scores = all_scores[part]
    rows = all_rows[part]
    gathered = all_gathered[part]
    task_tokens = len(rows) // group
    task_number = -1
    for sequence in range(len(query_starts) - 1):
        if draft_depths is not None and draft_depths[sequence]:
            continue
        end_token = query_starts[sequence + 1] + count_drafts(draft_depths, sequence)
        for kv_head in range(kv_heads):
            for first_token in range(query_starts[sequence], end_token, task_tokens):
                task_number += 1
                if task_number % threads != part:
                    continue
                tokens = min(task_tokens, end_token - first_token)
                position = positions[first_token]
                first_head = kv_head * group
                first_key = _first_key(stripe, position, window, is_chunked)
                own_ends = visible_ends[first_token : first_token + tokens]
                end_key = keys_before(stripe, own_ends[-1] if len(own_ends) else position + tokens)
                task = _Task(sequence, kv_head, tokens * group, first_key, end_key - first_key, size)

                for row in range(task.row_count):
                    query = queries[first_token + row // group, first_head + row % group]
                    target = rows[row]
                    for i in range(size):
                        target[i] = query[i]
                _score(paging, kv_format, task, rows, gathered, all_panels[part], scores)

                for token in range(tokens):
                    start = _first_key(stripe, position + token, window, is_chunked) - first_key
                    end = keys_before(stripe, own_ends[token] if len(own_ends) else position + token + 1) - first_key
                    for head in range(group):
                        row = token * group + head
                        sink = sinks[first_head + head] if len(sinks) else float32(-np.inf)
                        weights = scores[row, : task.key_count]
                        weight_sum, peak = _weigh(weights, start, end, float32(scale), float32(soft_cap), sink)
                        scores[row, -1] = weight_sum
                        if is_partial:
                            log_sum = peak + np.log(weight_sum) if start < end else float32(-np.inf)
                            out[first_token + token, first_head + head, -1] = log_sum

                _mix(paging, kv_format, task, scores, gathered, value_size, rows)
                for row in range(task.row_count):
                    result = out[first_token + row // group, first_head + row % group]
                    if is_partial and result[-1] == -np.inf:
                        for i in range(value_size):
                            result[i] = 0
                        continue
                    mixed = rows[row]
                    weight_sum = scores[row, -1]
                    for i in range(value_size):
                        result[i] = mixed[i] / weight_sum
