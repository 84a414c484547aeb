"""Kernels that treat each token's row by itself: norms, activations, and RoPE with the cache write.

Every kernel takes `part` and `parts` first, and does that share of the work.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import float32

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE
from transom.services.kernels.cpu.intrinsics import fma, narrow, power_of_two, total
from transom.services.kernels.cpu.jit import helper, kernel, threaded

Array = Any

# Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
_ROUNDER = float32(1.5 * 2**23 + 127)
_LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(np.log(2))
_LN2_LOW = float32(np.log(2) - float(_LN2_HIGH))
_EXP_SERIES = tuple(float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
_EXP_LIMIT = float32(80)  # keeps clear of infinity, and of slow subnormal numbers
_GELU_LINEAR = float32(2 * np.sqrt(2 / np.pi))
_GELU_CUBIC = float32(2 * np.sqrt(2 / np.pi) * 0.044715)


@helper
def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@helper
def exp(x: float32) -> float32:
    """Plain arithmetic, so that loops over it vectorize and give the same bits in every lane. NaN stays NaN."""
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else x
    x = _EXP_LIMIT if x > _EXP_LIMIT else x
    biased = fma(x, _LOG2_E, _ROUNDER)
    rest = fma(_ROUNDER - biased, _LN2_LOW, fma(_ROUNDER - biased, _LN2_HIGH, x))
    series = float32(1 / 5040)
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, coefficient)
    return float32(series * power_of_two(biased))


@helper
def _normalize(x: Array, weight: Array, epsilon: float32, out: Array) -> None:
    for i in range(len(x)):
        out[i] = x[i] * x[i]
    scale = float32(1) / np.sqrt(total(out) / float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@kernel
def norm(
    part: int, parts: int, x: Array, update: Array, weight: Array, bias: Array, epsilon: float, out: Array
) -> None:
    """`update` and `bias` may be empty."""
    for token in share(len(x), part, parts):
        row, result = x[token], out[token]
        if len(update):
            for i in range(len(row)):
                row[i] += update[token, i]
        if not len(bias):
            _normalize(row, weight, float32(epsilon), result)
            continue
        mean = total(row) / float32(len(row))
        for i in range(len(row)):
            result[i] = (row[i] - mean) * (row[i] - mean)
        scale = float32(1) / np.sqrt(total(result) / float32(len(row)) + float32(epsilon))
        for i in range(len(row)):
            result[i] = (row[i] - mean) * scale * weight[i] + bias[i]


@kernel
def activate(part: int, parts: int, x: Array, is_gelu: bool, is_clamped: bool, out: Array) -> None:
    """Gated if x is wider than `out`. Each activation is x times a sigmoid of a polynomial in x."""
    width = out.shape[1]
    linear, cubic = (_GELU_LINEAR, _GELU_CUBIC) if is_gelu else (float32(1), float32(0))
    for token in share(len(x), part, parts):
        gate, up, result = x[token], x[token, width:], out[token]
        if is_clamped:
            limit, slope = float32(CLAMPED_LIMIT), float32(CLAMPED_SLOPE)
            for i in range(width):
                value, factor = min(gate[i], limit), max(min(up[i], limit), -limit) + float32(1)
                result[i] = value / (float32(1) + exp(-slope * value)) * factor
            continue
        for i in range(width):
            result[i] = gate[i] / (float32(1) + exp(-gate[i] * fma(cubic * gate[i], gate[i], linear)))
        for i in range(len(up)):
            result[i] *= up[i]


@helper
def _rotate(head: Array, rotation: Array) -> None:
    half = len(head) // 2
    second_half, sines = head[half:], rotation[half:]
    for i in range(half):
        first, second = head[i], second_half[i]
        head[i] = first * rotation[i] - second * sines[i]
        second_half[i] = second * rotation[i] + first * sines[i]


@helper
def locate(entry: int, layer: int, pool: Array) -> Any:
    """The page and the layer in it that a page table's entry stands for."""
    if entry < 0:
        return divmod(-1 - np.int64(entry), pool.shape[2])
    return np.int64(entry), np.int64(layer)


@kernel
def store(
    part: int,
    parts: int,
    qkv: Array,
    positions: Array,
    sequence_of_token: Array,
    table_offsets: Array,
    page_table: Array,
    pool: Array,
    pages_per_block: int,
    column: int,
    layer: int,
    rotation: Array,
    query_norm: Array,
    key_norm: Array,
    epsilon: float,
    scratch: Array,
    queries: Array,
) -> None:
    """`qkv` and `queries` have the axes (token, head, element). The rotation and the norms may be empty."""
    query_heads, kv_heads, tokens_per_block, size = queries.shape[1], pool.shape[1], pool.shape[4], pool.shape[5]
    for token in share(len(qkv), part, parts):
        position = positions[token]
        entry = table_offsets[sequence_of_token[token]] + position // tokens_per_block * pages_per_block
        page_number, page_layer = locate(page_table[entry + column], layer, pool)
        page, row = pool[page_number], position % tokens_per_block
        for head in range(qkv.shape[1]):
            is_query, is_value = head < query_heads, head >= query_heads + kv_heads
            source, result = qkv[token, head], queries[token, head] if is_query else scratch[part]
            if len(query_norm) and not is_value:
                _normalize(source, query_norm if is_query else key_norm, float32(epsilon), result)
            else:
                for i in range(size):
                    result[i] = source[i]
            if len(rotation) and not is_value:
                _rotate(result[size - rotation.shape[1] :], rotation[position])
            if not is_query:
                cached = page[(head - query_heads) % kv_heads, page_layer, int(is_value), row]
                for i in range(size):
                    cached[i] = narrow(result[i], cached)


@threaded
def norm_threaded(parts: int, arguments: Any) -> None:
    for part in prange(parts):
        norm(np.int64(part), parts, *arguments)  # type: ignore[arg-type]


@threaded
def activate_threaded(parts: int, arguments: Any) -> None:
    for part in prange(parts):
        activate(np.int64(part), parts, *arguments)  # type: ignore[arg-type]


@threaded
def store_threaded(parts: int, arguments: Any) -> None:
    for part in prange(parts):
        store(np.int64(part), parts, *arguments)  # type: ignore[arg-type]
