"""The compressor, with one program for each token: it keeps the token's series, and makes the entry that it finishes.

No program reads what another writes, since the step's own tokens are read from `series`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.attention import NO_SCORE
from transom.services.kernels.triton.narrow_kv import store_codes, tails_of, to_bfloat16
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging
from transom.services.kernels.triton.sparse.entries import cache_of, find_rows

_BUFFER_ARGUMENTS = ["buffer_group_start", "buffer_pages_per_block", "place_0", "place_1", "place_2", "place_3"]


class Pooling(NamedTuple):
    tokens_per_entry: int
    series: int
    """Of values, and so also of gates."""
    rotated_pairs: int
    tokens_at_once: int


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, *_BUFFER_ARGUMENTS])
def compress(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    buffer_paging: Paging,
    buffer_group_start: tl.tensor,
    buffer_pages_per_block: tl.tensor,
    place_0: tl.tensor,
    place_1: tl.tensor,
    place_2: tl.tensor,
    place_3: tl.tensor,
    series: tl.tensor,
    position_bias: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    sequence_of_token: tl.tensor,
    query_starts: tl.tensor,
    draft_depths: tl.tensor | None,
    SHAPE: tl.constexpr,
    BUFFER: tl.constexpr,
    POOLING: tl.constexpr,
) -> None:
    """`SHAPE` is the entries' Geometry, and `BUFFER` the buffers'. A buffer's place counts the layers in its block."""
    RATE: tl.constexpr = POOLING.tokens_per_entry
    SERIES: tl.constexpr = POOLING.series
    token = tl.program_id(0)
    position = tl.load(paging.positions + token)
    sequence = tl.load(sequence_of_token + token)
    buffers = (buffer_paging, buffer_group_start, buffer_pages_per_block, sequence)
    places = (place_0, place_1, place_2, place_3)
    own_series = series + token.to(tl.int64) * (2 * SERIES * BUFFER.size)
    dims = tl.arange(0, BUFFER.padded)
    for index in tl.static_range(2 * SERIES):
        row, is_scratch = find_rows(_buffer(buffers, places[index], BUFFER), position, True, BUFFER)
        kept = tl.load(own_series + index * BUFFER.size + dims, dims < BUFFER.size)
        tl.store(row + dims, kept.to(row.dtype.element_ty), (dims < BUFFER.size) & ~is_scratch)
    if (position + 1) % RATE != 0:
        return

    step_start = position - (token - tl.load(query_starts + sequence))
    if draft_depths is not None:
        # The rows before a draft are of this step too, and may not be in the buffers yet.
        step_start -= tl.load(draft_depths + sequence)
    step = (own_series, position, step_start)
    first_token = position + 1 - RATE
    zeros = tl.zeros(dims.shape, tl.float32)
    state = (zeros, zeros + NO_SCORE, zeros)
    state = _pool_tokens(state, first_token, step, buffers, places, position_bias, SERIES - 1, BUFFER, POOLING)
    if SERIES > 1:  # noqa: SIM102 (only this condition is known to the compiler)
        if first_token > 0:
            state = _pool_tokens(state, first_token - RATE, step, buffers, places, position_bias, 0, BUFFER, POOLING)
    mixed, _, total = state

    mean = mixed / total
    weights = tl.load(norm_weight + dims, dims < BUFFER.size, 0.0)
    entry = mean * tl.rsqrt(tl.sum(mean * mean, 0) / BUFFER.size + epsilon) * weights
    angles = rotation + first_token.to(tl.int64) * (2 * POOLING.rotated_pairs)
    entry = _rotated(entry, angles, BUFFER.size, POOLING.rotated_pairs)
    cache = cache_of(paging, (group_start, pages_per_block, column, layer), sequence)
    _write_entry(entry, cache, position // RATE, SHAPE)


@triton.jit
def _buffer(buffers: tl.tuple, place: tl.tensor, BUFFER: tl.constexpr) -> tl.tuple:
    paging, group_start, pages_per_block, sequence = buffers
    return cache_of(paging, (group_start, pages_per_block, place // BUFFER.layers, place % BUFFER.layers), sequence)


@triton.jit
def _pool_tokens(
    state: tl.tuple,
    first_token: tl.tensor,
    step: tl.tuple,
    buffers: tl.tuple,
    places: tl.tuple,
    position_bias: tl.tensor,
    INDEX: tl.constexpr,
    BUFFER: tl.constexpr,
    POOLING: tl.constexpr,
) -> tl.tuple:
    """Fold one series of an entry's worth of tokens into an online softmax for each element."""
    SERIES: tl.constexpr = POOLING.series
    mixed, highest, total = state
    value_cache = _buffer(buffers, places[INDEX], BUFFER)
    gate_cache = _buffer(buffers, places[SERIES + INDEX], BUFFER)
    dims = tl.arange(0, BUFFER.padded)[None, :]
    for first in range(0, POOLING.tokens_per_entry, POOLING.tokens_at_once):
        offsets = first + tl.arange(0, POOLING.tokens_at_once)
        is_token = offsets < POOLING.tokens_per_entry
        values = _load_series(first_token + offsets, is_token, step, value_cache, INDEX, BUFFER, SERIES)
        gates = _load_series(first_token + offsets, is_token, step, gate_cache, SERIES + INDEX, BUFFER, SERIES)
        biases = position_bias + (offsets[:, None] * SERIES + INDEX) * BUFFER.size + dims
        gates += tl.load(biases, is_token[:, None] & (dims < BUFFER.size), 0.0)
        gates = tl.where(is_token[:, None], gates, NO_SCORE)
        new_highest = tl.maximum(highest, tl.max(gates, 0))
        weights = tl.exp(gates - new_highest[None, :])
        decay = tl.exp(highest - new_highest)
        mixed = mixed * decay + tl.sum(weights * values, 0)
        total = total * decay + tl.sum(weights, 0)
        highest = new_highest
    return mixed, highest, total


@triton.jit
def _load_series(
    positions: tl.tensor,
    is_token: tl.tensor,
    step: tl.tuple,
    cache: tl.tuple,
    INDEX: tl.constexpr,
    BUFFER: tl.constexpr,
    SERIES: tl.constexpr,
) -> tl.tensor:
    """`step` has the program's own row of `series`, its position, and the sequence's first position in the step."""
    own_series, own_position, step_start = step
    dims = tl.arange(0, BUFFER.padded)[None, :]
    is_earlier = is_token & (positions < step_start)
    is_new = is_token & (positions >= step_start)
    rows, _ = find_rows(cache, positions, is_earlier, BUFFER)
    earlier = tl.load(rows[:, None] + dims, is_earlier[:, None] & (dims < BUFFER.size), 0.0)
    new_rows = own_series + ((positions - own_position) * (2 * SERIES) + INDEX) * BUFFER.size
    new = tl.load(new_rows[:, None] + dims, is_new[:, None] & (dims < BUFFER.size), 0.0)
    return tl.where(is_earlier[:, None], earlier, new.to(earlier.dtype)).to(tl.float32)


@triton.jit
def _rotated(entry: tl.tensor, angles: tl.tensor, SIZE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, entry.shape[0])
    is_rotated = (dims >= SIZE - 2 * HALF) & (dims < SIZE)
    is_first = dims < SIZE - HALF
    pairs = tl.where(is_first, dims - (SIZE - 2 * HALF), dims - (SIZE - HALF))
    cos = tl.load(angles + pairs, is_rotated, 1.0)
    sin = tl.load(angles + HALF + pairs, is_rotated, 0.0)
    partners = tl.gather(entry, tl.where(is_first, dims + HALF, dims - HALF), 0)
    return entry * cos + partners * tl.where(is_first, -sin, sin)


@triton.jit
def _write_entry(entry: tl.tensor, cache: tl.tuple, number: tl.tensor, SHAPE: tl.constexpr) -> None:
    row, is_scratch = find_rows(cache, number + tl.zeros((1, 1), tl.int32), True, SHAPE)
    values = entry[None, :]
    dims = tl.arange(0, entry.shape[0])[None, :]
    is_inside = dims < SHAPE.size
    if SHAPE.element is None:
        tl.store(row + dims, values.to(row.dtype.element_ty), is_inside & ~is_scratch)
    else:
        narrow = tl.where(is_inside, values, 0.0)
        store_codes(row, ~is_scratch, (narrow,), ((dims, is_inside),), None, SHAPE, SHAPE.size)
        if SHAPE.tail:
            is_tail = (dims >= SHAPE.size) & (dims < SHAPE.size + SHAPE.tail)
            tl.store(tails_of(row, SHAPE) + (dims - SHAPE.size), to_bfloat16(values), is_tail & ~is_scratch)
