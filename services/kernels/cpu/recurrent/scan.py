"""The kernel of a recurrent layer.

A task is one sequence and one key head, so it owns a tail and all that Mamba-2 normalizes together. It takes its tokens
in runs: it convolves a run, takes each strip of each matrix through it, and normalizes the results. A strip is read
from the pool for a run's first token and written there for its last. In between it stays in the first-level cache.

A stream's drafts are one more run of its task, which writes nothing to the pool.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from transom.services.kernels.cpu.intrinsics import fma, narrow, total, widen
from transom.services.kernels.cpu.jit import Array, helper, kernel
from transom.services.kernels.cpu.paging import count_drafts
from transom.services.kernels.cpu.recurrent.drafts import Updates, note_decays, note_run
from transom.services.kernels.cpu.recurrent.strips import STRIP, read_strip, update_strip
from transom.services.kernels.cpu.rows import exp
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.recurrent import L2NORM_EPSILON, StateSlot

RUN_TOKENS = 32  # A stream's drafts must fit in one run.
_STRIP_ROW_BYTES = 4 * STRIP
_LINEAR_SOFTPLUS = 20.0  # above this, softplus(x) is x in float32


class Layer(NamedTuple):
    """A Recurrence. An array that it lacks is empty."""

    is_delta: bool
    key_heads: int
    heads_per_key: int
    key_size: int
    value_size: int
    convolution: Array
    convolution_bias: Array
    decay_rate: Array
    step_bias: Array
    least_step: float
    skip: Array
    norm_weight: Array
    norm_epsilon: float


class Scratch(NamedTuple):
    """One thread's, for a run. Rows of `qkv`, `y` and `updates` have room for a last strip that is not whole."""

    inputs: Array
    """The tail, and then the run's inputs to the convolution."""
    qkv: Array
    y: Array
    updates: Array
    gates: Array
    """(2, tokens): one value head's decays, and the rates at which it writes."""
    strip: Array
    vectors: Array
    """(2, STRIP): zeros, and what a strip recalls of a key."""
    squares: Array


LayerFields = tuple[bool, int, int, int, int, Array, Array, Array, Array, float, Array, Array, float]
"""How Python hands a Layer to the kernel. Numba takes longer to accept a named tuple than a plain one."""


@helper
def _silu(x: float32) -> float32:
    return float32(x / (float32(1) + exp(-x)))


@helper
def _sum_of_squares(x: Array, squares: Array) -> float32:
    for i in range(len(x)):
        squares[i] = x[i] * x[i]
    return float32(total(squares[: len(x)]))


@helper
def _channels_of(layer: Layer, key_head: int, which: int) -> tuple[int, int, int]:
    """Where a key head's q (0), k (1) or v (2) starts in a projected row and in its tail, and how long it is."""
    size = layer.key_size if which < 2 else layer.heads_per_key * layer.value_size
    return which * layer.key_heads * layer.key_size + key_head * size, which * layer.key_size, size


@helper
def _take_inputs(projected: Array, layer: Layer, key_head: int, tail: Array, is_new: bool, inputs: Array) -> None:
    """Fill `inputs`."""
    channels = inputs.shape[1]
    tail_tokens = len(layer.convolution) - 1
    oldest = inputs.reshape(inputs.size)
    for i in range(tail_tokens * channels):
        oldest[i] = float32(0) if is_new else widen(tail[i])
    for token in range(len(projected)):
        for which in range(3):
            start, own_start, size = _channels_of(layer, key_head, which)
            source = projected[token, start:]
            target = inputs[tail_tokens + token, own_start:]
            for i in range(size):
                target[i] = widen(narrow(source[i], tail))


@helper
def _advance_tail(tokens: int, layer: Layer, inputs: Array, tail: Array) -> None:
    channels = inputs.shape[1]
    newest = inputs.reshape(inputs.size)[tokens * channels :]
    for i in range((len(layer.convolution) - 1) * channels):
        tail[i] = narrow(newest[i], tail)


@helper
def _convolve(tokens: int, layer: Layer, key_head: int, scratch: Scratch) -> None:
    """Compute `qkv` from `inputs`."""
    for token in range(tokens):
        for which in range(3):
            start, own_start, size = _channels_of(layer, key_head, which)
            result = scratch.qkv[token, own_start : own_start + size]
            bias = layer.convolution_bias[start:]
            for i in range(size):
                result[i] = bias[i] if len(bias) else float32(0)
            for tap in range(len(layer.convolution)):
                weights = layer.convolution[tap, start:]
                inputs = scratch.inputs[token + tap, own_start:]
                for i in range(size):
                    result[i] = fma(weights[i], inputs[i], result[i])
            for i in range(size):
                result[i] = _silu(result[i])
            if layer.is_delta and which < 2:
                squared_norm = _sum_of_squares(result, scratch.squares) + float32(L2NORM_EPSILON)
                scale = float32(1) / np.sqrt(squared_norm * float32(size if which == 0 else 1))
                for i in range(size):
                    result[i] *= scale


@helper
def _compute_gates(projected: Array, layer: Layer, head: int, gates: Array) -> None:
    value_heads = len(layer.decay_rate)
    a_column = layer.convolution.shape[1] + len(layer.norm_weight) + head
    for token in range(len(projected)):
        # In float64, so that the C library's last bits are rounded away.
        a = np.float64(projected[token, a_column] + layer.step_bias[head])
        step = float32(a if a > _LINEAR_SOFTPLUS else math.log1p(math.exp(a)))
        if layer.is_delta:
            gates[1, token] = float32(1) / (float32(1) + exp(-projected[token, a_column + value_heads]))
        else:
            step = float32(layer.least_step) if step < layer.least_step else step
            gates[1, token] = step
        gates[0, token] = exp(step * layer.decay_rate[head])


@helper
def _scan_strip(
    tokens: int,
    layer: Layer,
    column: int,
    source: Array,
    source_stride: int,
    target: Array,
    target_stride: int,
    upcoming: int,
    scratch: Scratch,
) -> None:
    """Take the strip `source` through a run, and leave it in `target`. `column` is its place in `y`."""
    rows = layer.key_size
    recalled = scratch.vectors[1]
    # The first token's passes prefetch as many bytes as the strip has.
    pace = _STRIP_ROW_BYTES
    if layer.is_delta:
        pace //= 2
        read_strip(rows, source, source_stride, scratch.qkv[0, rows:], recalled, upcoming, pace)
        upcoming += rows * pace
    for token in range(tokens):
        query = scratch.qkv[token]
        key = query[rows:]
        value = query[2 * rows + column :]
        decay = scratch.gates[0, token]
        rate = scratch.gates[1, token]
        update = scratch.updates[token, column:]
        for i in range(STRIP):
            update[i] = rate * (value[i] - decay * recalled[i] if layer.is_delta else value[i])
        is_last = token == tokens - 1
        result = target if is_last else scratch.strip
        stride = target_stride if is_last else STRIP
        y = scratch.y[token, column:]
        arguments = (rows, source, source_stride, result, stride, decay, key, update, query, y)
        if layer.is_delta and not is_last:
            update_strip(*arguments, scratch.qkv[token + 1, rows:], recalled, upcoming, pace)
        else:
            update_strip(*arguments, None, None, upcoming, pace)
        source = result
        source_stride = stride
        pace = 0


@helper
def _copy_columns(
    rows: int, columns: int, source: Array, source_stride: int, target: Array, target_stride: int
) -> None:
    for row in range(rows):
        read = source[row * source_stride :]
        write = target[row * target_stride :]
        for i in range(columns):
            write[i] = read[i]


@helper
def _scan_matrix(
    tokens: int,
    layer: Layer,
    first_column: int,
    matrix: Array,
    is_new: bool,
    are_drafts: bool,
    upcoming: int,
    scratch: Scratch,
) -> None:
    """Take a matrix through a run, and meanwhile prefetch the one at `upcoming`."""
    rows = layer.key_size
    for column in range(0, layer.value_size, STRIP):
        columns = min(STRIP, layer.value_size - column)
        target = matrix[column:]
        target_stride = layer.value_size
        if columns < STRIP:
            scratch.strip[:] = 0
            _copy_columns(rows, columns, target, target_stride, scratch.strip, STRIP)
            target = scratch.strip
            target_stride = STRIP
        source = scratch.vectors[0] if is_new else target
        source_stride = 0 if is_new else target_stride
        if are_drafts:
            target = scratch.strip
            target_stride = STRIP
        ahead = upcoming + 4 * rows * column
        _scan_strip(tokens, layer, first_column + column, source, source_stride, target, target_stride, ahead, scratch)
        if columns < STRIP and not are_drafts:
            _copy_columns(rows, columns, scratch.strip, STRIP, matrix[column:], layer.value_size)


@helper
def _normalize(x: Array, weight: Array, epsilon: float, squares: Array, out: Array) -> None:
    scale = float32(1) / np.sqrt(_sum_of_squares(x, squares) / float32(len(x)) + float32(epsilon))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@helper
def _finish(projected: Array, layer: Layer, key_head: int, scratch: Scratch, out: Array) -> None:
    """Gate and normalize `y` into `out`."""
    size = layer.value_size
    width = layer.heads_per_key * size
    start = key_head * width
    weight = layer.norm_weight[start:]
    skip = layer.skip[key_head * layer.heads_per_key : (key_head + 1) * layer.heads_per_key]
    for token in range(len(projected)):
        y = scratch.y[token, :width]
        z = projected[token, layer.convolution.shape[1] + start :]
        result = out[token, start:]
        if layer.is_delta:
            for first in range(0, width, size):
                _normalize(y[first : first + size], weight[first:], layer.norm_epsilon, scratch.squares, result[first:])
            for i in range(width):
                result[i] *= _silu(z[i])
            continue
        for head in range(len(skip)):
            own = y[head * size :]
            value = scratch.qkv[token, 2 * layer.key_size + head * size :]
            for i in range(size):
                own[i] = fma(skip[head], value[i], own[i])
        for i in range(width):
            y[i] *= _silu(z[i])
        _normalize(y, weight, layer.norm_epsilon, scratch.squares, result)


@helper
def _locate_matrix(table: Array, slot: StateSlot, layer: Layer, head: int) -> tuple[int, int]:
    """Find a value head's page, and its first element there."""
    column, place = divmod(slot.first_matrix + head, slot.matrices_per_page)
    return table[column], place * layer.key_size * layer.value_size


@kernel
def scan(
    part: int,
    team: Array,
    threads: int,
    projected: Array,
    layer_fields: LayerFields,
    slot_fields: tuple[int, ...],
    positions: Array,
    query_starts: Array,
    draft_depths: Array | None,
    drafts: Updates | None,
    table_offsets: Array,
    page_table: Array,
    matrix_pool: Array,
    tail_pool: Array,
    all_scratch: tuple[Array, ...],
    out: Array,
) -> None:
    """Do every `threads`th task. The two pools are one, in two types. `all_scratch` is a Scratch for each part."""
    layer = Layer(*layer_fields)
    tasks = len(table_offsets) * layer.key_heads
    if part == UNSPLIT:
        return run_parts(team, this_call(), min(threads, tasks))
    slot = StateSlot(*slot_fields)
    inputs, qkv, y, updates, gates, strip, vectors, squares = all_scratch
    scratch = Scratch(
        inputs[part], qkv[part], y[part], updates[part], gates[part], strip[part], vectors[part], squares[part]
    )
    tail_size = (len(layer.convolution) - 1) * inputs.shape[2]
    for task in range(part, tasks, threads):
        sequence, key_head = divmod(task, layer.key_heads)
        if draft_depths is not None and draft_depths[sequence]:
            continue
        table = page_table[table_offsets[sequence] :]
        column, place = divmod(slot.first_tail + key_head, slot.tails_per_page)
        tail = tail_pool[table[slot.tail_column + column], place * tail_size :]
        next_sequence, next_key_head = divmod(task + threads if task + threads < tasks else task, layer.key_heads)
        next_table = page_table[table_offsets[next_sequence] :]
        next_tasks_matrix = _locate_matrix(next_table, slot, layer, next_key_head * layer.heads_per_key)

        first = query_starts[sequence]
        end = query_starts[sequence + 1]
        drafts_end = end + count_drafts(draft_depths, sequence)
        while first < drafts_end:
            are_drafts = first == end
            run = projected[first : drafts_end if are_drafts else min(end, first + RUN_TOKENS)]
            is_new = positions[first] == 0
            _take_inputs(run, layer, key_head, tail, is_new, scratch.inputs)
            if not are_drafts:
                _advance_tail(len(run), layer, scratch.inputs, tail)
            _convolve(len(run), layer, key_head, scratch)
            for index in range(layer.heads_per_key):
                head = key_head * layer.heads_per_key + index
                page, start = _locate_matrix(table, slot, layer, head)
                matrix = matrix_pool[page, start:]
                has_more = index + 1 < layer.heads_per_key
                page, start = _locate_matrix(table, slot, layer, head + 1) if has_more else next_tasks_matrix
                upcoming: Any = np.int64(matrix_pool[page, start:].ctypes.data)
                _compute_gates(run, layer, head, scratch.gates)
                _scan_matrix(len(run), layer, index * layer.value_size, matrix, is_new, are_drafts, upcoming, scratch)
                if are_drafts:
                    note_decays(drafts, first, slot.first_matrix + head, scratch.gates[0, : len(run)])
            if are_drafts:
                own_inputs = scratch.inputs[len(layer.convolution) - 1 :][: len(run)]
                note_run(drafts, first, slot.first_tail + key_head, own_inputs, scratch.qkv, scratch.updates)
            _finish(run, layer, key_head, scratch, out[first:])
            first += len(run)
