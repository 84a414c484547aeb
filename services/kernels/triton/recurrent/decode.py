"""One token's step, which reads and writes each matrix once.

Value heads share their key head's tail, so no program may advance it while another still convolves. The delta rule has
few value heads for each key head: one program takes them in turn, and does the whole layer. Mamba-2 has up to 32, and
normalizes them together: programs share out its matrices, and a second kernel normalizes and advances the shared tail.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.recurrent.state import SLOT_ARGUMENTS, States, matrix_of, tail_of
from transom.services.kernels.triton.recurrent.tokens import (
    Inputs,
    Weights,
    advance_tail,
    convolve_token,
    convolve_tokens,
    gated_norm,
    gates_of,
    key_channels,
    scale_keys,
    value_channels,
)


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "decodes"])
def step_delta(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    out: tl.tensor,
    decodes: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """There is a program for each key head of each sequence."""
    key_head = tl.program_id(0)
    sequence = tl.program_id(1)
    offsets = states.table_offsets + group_start
    offset = tl.load(offsets + sequence)
    if offset < 0:
        return
    first_padding = decodes
    while tl.load(offsets + first_padding - 1) == -1 - sequence:
        first_padding -= 1

    inputs = _inputs_of(states, offset, first_tail + key_head, projected, sequence, SHAPE)
    query, key = _query_and_key(inputs, key_head, weights, SHAPE)
    columns = tl.arange(0, SHAPE.padded_value)
    inside = (columns < SHAPE.value_size)[None, :]
    for head in range(key_head * SHAPE.heads_per_key, (key_head + 1) * SHAPE.heads_per_key):
        matrix = matrix_of(states, offset, first_matrix + head, SHAPE)
        y = _step_matrix(matrix, inputs, query, key, head, columns, weights, SHAPE)
        own = (head * SHAPE.value_size + columns)[None, :]
        result = gated_norm(y, inputs.projected, own, inside, SHAPE.value_size, weights, SHAPE).to(out.dtype.element_ty)
        tl.store(out + sequence * (SHAPE.value_heads * SHAPE.value_size) + own, result, inside)
        for row in range(first_padding, decodes):
            tl.store(out + row * (SHAPE.value_heads * SHAPE.value_size) + own, result, inside)
    _advance_shared_tail(inputs, key_head, SHAPE)


@triton.jit(do_not_specialize=SLOT_ARGUMENTS)
def step_mamba2(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    y: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """There is a program for each `COLUMNS` of each matrix."""
    TILES: tl.constexpr = (SHAPE.value_size + COLUMNS - 1) // COLUMNS
    head = tl.program_id(0) // TILES
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    sequence = tl.program_id(1)
    offset = tl.load(states.table_offsets + group_start + sequence)
    if offset < 0:
        return
    key_head = head // SHAPE.heads_per_key
    inputs = _inputs_of(states, offset, first_tail + key_head, projected, sequence, SHAPE)
    query, key = _query_and_key(inputs, key_head, weights, SHAPE)
    matrix = matrix_of(states, offset, first_matrix + head, SHAPE)
    result = _step_matrix(matrix, inputs, query, key, head, columns, weights, SHAPE)
    places = y + (sequence * SHAPE.value_heads + head) * SHAPE.value_size + columns
    tl.store(places[None, :], result, (columns < SHAPE.value_size)[None, :])


@triton.jit(do_not_specialize=SLOT_ARGUMENTS)
def finish_mamba2(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    y: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """There is a program for each key head of each sequence."""
    SIZE: tl.constexpr = SHAPE.heads_per_key * SHAPE.value_size
    key_head = tl.program_id(0)
    sequence = tl.program_id(1)
    offset = tl.load(states.table_offsets + group_start + sequence)
    source = tl.where(offset < 0, -1 - offset, sequence)
    dims = tl.arange(0, PADDED)[None, :]
    inside = dims < SIZE
    own = key_head * SIZE + dims
    values = tl.load(y + source * (SHAPE.key_heads * SIZE) + own, inside, 0.0)
    result = gated_norm(values, projected + source * SHAPE.projected_width, own, inside, SIZE, weights, SHAPE)
    tl.store(out + sequence * (SHAPE.key_heads * SIZE) + own, result.to(out.dtype.element_ty), inside)
    if offset >= 0:
        inputs = _inputs_of(states, offset, first_tail + key_head, projected, sequence, SHAPE)
        _advance_shared_tail(inputs, key_head, SHAPE)


@triton.jit
def _inputs_of(
    states: States, offset: tl.tensor, tail: tl.tensor, projected: tl.tensor, sequence: tl.tensor, SHAPE: tl.constexpr
) -> Inputs:
    row = projected + sequence * SHAPE.projected_width
    has_past = tl.load(states.positions + sequence) > 0
    return Inputs(row, tl.full((), 1, tl.int32), tail_of(states, offset, tail, SHAPE), has_past)


@triton.jit
def _query_and_key(
    inputs: Inputs, key_head: tl.tensor, weights: Weights, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return them as columns."""
    query = convolve_token(inputs, key_channels(key_head, 0, SHAPE), weights, SHAPE)
    key = convolve_token(inputs, key_channels(key_head, 1, SHAPE), weights, SHAPE)
    return tl.trans(scale_keys(query, 0, SHAPE)), tl.trans(scale_keys(key, 1, SHAPE))


@triton.jit
def _advance_shared_tail(inputs: Inputs, key_head: tl.tensor, SHAPE: tl.constexpr) -> None:
    for which in tl.static_range(2):
        advance_tail(inputs, key_channels(key_head, which, SHAPE), SHAPE)


@triton.jit
def _step_matrix(
    matrix: tl.tensor,
    inputs: Inputs,
    query: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    weights: Weights,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Advance some columns of a matrix, and their channels of the tail. Returns their y, as a row."""
    rows = tl.arange(0, SHAPE.padded_key)[:, None]
    places = matrix + rows * SHAPE.value_size + columns[None, :]
    inside = (rows < SHAPE.key_size) & (columns < SHAPE.value_size)[None, :]
    state = tl.load(places, inside & inputs.has_past, 0.0)

    channels = value_channels(head, columns, SHAPE)
    value = convolve_tokens(inputs, tl.arange(0, 1), channels, weights, SHAPE)
    log_decay, rate = gates_of(inputs.projected, head, weights, SHAPE)
    state *= tl.exp(log_decay)
    update = value
    if SHAPE.is_delta:
        update -= tl.sum(key * state, 0)[None, :]
    state += key * (rate * update)
    y = tl.sum(query * state, 0)[None, :]
    if weights.skip is not None:
        y += tl.load(weights.skip + head) * value

    # Its barrier also serves a small matrix, whose elements several threads have each loaded.
    advance_tail(inputs, channels, SHAPE)
    tl.store(places, state, inside)
    return y
