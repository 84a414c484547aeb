"""One token's step, which reads and writes each matrix once.

Value heads share their key head's tail, so no program may advance it while another still convolves. The delta rule has
few value heads for each key head: one program takes them in turn, and does the whole layer. Mamba-2 has up to 32, and
normalizes them together: programs share out its matrices, and a second kernel normalizes and advances the shared tail.

A matrix goes through a stream's drafts in registers. With Mamba-2 the program of the stream's own row does that, and
advances the tail afterwards. The delta rule's has no registers to spare, so a second kernel follows it.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.recurrent.drafts import Drafts, count_drafts, note_inputs, note_update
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
    drafts: Drafts | None,
    SHAPE: tl.constexpr,
) -> None:
    """There is a program for each key head of each sequence."""
    WIDTH: tl.constexpr = SHAPE.value_heads * SHAPE.value_size
    key_head = tl.program_id(0)
    sequence = tl.program_id(1)
    offsets = states.table_offsets + group_start
    offset = tl.load(offsets + sequence)
    if offset < 0:
        return
    if drafts is not None:  # noqa: SIM102 (only this condition is known to the compiler)
        if tl.load(drafts.depths + sequence) > 0:
            note_inputs(drafts, projected, sequence, first_tail, key_head, SHAPE)
            return
    first_padding = decodes
    while tl.load(offsets + first_padding - 1) == -1 - sequence:
        first_padding -= 1

    inputs = _inputs_of(states, offset, first_tail + key_head, projected, sequence, SHAPE)
    query, key = _query_and_key(inputs, 0, key_head, weights, SHAPE)
    columns = tl.arange(0, SHAPE.padded_value)
    inside = (columns < SHAPE.value_size)[None, :]
    for head in range(key_head * SHAPE.heads_per_key, (key_head + 1) * SHAPE.heads_per_key):
        matrix = matrix_of(states, offset, first_matrix + head, SHAPE)
        y = _step_matrix(matrix, inputs, query, key, head, columns, weights, True, SHAPE)
        own = (head * SHAPE.value_size + columns)[None, :]
        result = gated_norm(y, inputs.projected, own, inside, SHAPE.value_size, weights, SHAPE).to(out.dtype.element_ty)
        tl.store(out + sequence * WIDTH + own, result, inside)
        for row in range(first_padding, decodes):
            tl.store(out + row * WIDTH + own, result, inside)
    _advance_shared_tail(inputs, key_head, SHAPE)


@triton.jit(do_not_specialize=SLOT_ARGUMENTS)
def step_delta_drafts(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    out: tl.tensor,
    drafts: Drafts,
    SHAPE: tl.constexpr,
) -> None:
    """There is a program for each value head of each sequence. That of a stream's first draft does all its drafts."""
    head = tl.program_id(0)
    first_row = tl.program_id(1)
    if tl.load(drafts.depths + first_row) != 1:
        return
    offset = tl.load(states.table_offsets + group_start + first_row)
    inputs = _inputs_of(states, offset, first_tail + head // SHAPE.heads_per_key, projected, first_row, SHAPE)
    matrix = matrix_of(states, offset, first_matrix + head, SHAPE)
    columns = tl.arange(0, SHAPE.padded_value)
    inside = (columns < SHAPE.value_size)[None, :]
    own = (head * SHAPE.value_size + columns)[None, :]
    state = _blank_state(columns, SHAPE)
    for token in range(count_drafts(drafts, first_row - 1, tl.num_programs(1))):
        row = first_row + token
        state, y = _step_draft(state, matrix, inputs, token, drafts, row, first_matrix, head, columns, weights, SHAPE)
        result = gated_norm(y, projected + row * SHAPE.projected_width, own, inside, SHAPE.value_size, weights, SHAPE)
        tl.store(out + row * (SHAPE.value_heads * SHAPE.value_size) + own, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=SLOT_ARGUMENTS)
def step_mamba2(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    y: tl.tensor,
    drafts: Drafts | None,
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
    if drafts is not None:  # noqa: SIM102
        if tl.load(drafts.depths + sequence) > 0:
            return
    key_head = head // SHAPE.heads_per_key
    inputs = _inputs_of(states, offset, first_tail + key_head, projected, sequence, SHAPE)
    query, key = _query_and_key(inputs, 0, key_head, weights, SHAPE)
    matrix = matrix_of(states, offset, first_matrix + head, SHAPE)
    result = _step_matrix(matrix, inputs, query, key, head, columns, weights, drafts is None, SHAPE)
    places = (y + (sequence * SHAPE.value_heads + head) * SHAPE.value_size + columns)[None, :]
    inside = (columns < SHAPE.value_size)[None, :]
    tl.store(places, result, inside)
    if drafts is not None:
        state = _blank_state(columns, SHAPE)
        for draft in range(1, 1 + count_drafts(drafts, sequence, tl.num_programs(1))):
            row = sequence + draft
            state, result = _step_draft(
                state, matrix, inputs, draft, drafts, row, first_matrix, head, columns, weights, SHAPE
            )
            tl.store(places + draft * (SHAPE.value_heads * SHAPE.value_size), result, inside)
        advance_tail(inputs, value_channels(head, columns, SHAPE), SHAPE)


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
    drafts: Drafts | None,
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
    if drafts is not None:  # noqa: SIM102
        if tl.load(drafts.depths + sequence) > 0:
            note_inputs(drafts, projected, sequence, first_tail, key_head, SHAPE)
            return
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
    inputs: Inputs, token: tl.tensor, key_head: tl.tensor, weights: Weights, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return them as columns."""
    query = convolve_token(inputs, token, key_channels(key_head, 0, SHAPE), weights, SHAPE)
    key = convolve_token(inputs, token, key_channels(key_head, 1, SHAPE), weights, SHAPE)
    return tl.trans(scale_keys(query, 0, SHAPE)), tl.trans(scale_keys(key, 1, SHAPE))


@triton.jit
def _advance_shared_tail(inputs: Inputs, key_head: tl.tensor, SHAPE: tl.constexpr) -> None:
    for which in tl.static_range(2):
        advance_tail(inputs, key_channels(key_head, which, SHAPE), SHAPE)


@triton.jit
def _elements_of(matrix: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, SHAPE.padded_key)[:, None]
    inside = (rows < SHAPE.key_size) & (columns < SHAPE.value_size)[None, :]
    return matrix + rows * SHAPE.value_size + columns[None, :], inside


@triton.jit
def _step_matrix(
    matrix: tl.tensor,
    inputs: Inputs,
    query: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    weights: Weights,
    ADVANCES_TAIL: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Advance some columns of a matrix, and perhaps their channels of the tail. Returns their y, as a row."""
    places, inside = _elements_of(matrix, columns, SHAPE)
    state = tl.load(places, inside & inputs.has_past, 0.0)
    state, y, _, _ = _step_token(state, inputs, 0, query, key, head, columns, weights, SHAPE)

    # Several threads have each loaded the elements of a small matrix. The tail's barrier serves for that too.
    if ADVANCES_TAIL:
        advance_tail(inputs, value_channels(head, columns, SHAPE), SHAPE)
    else:
        tl.debug_barrier()
    tl.store(places, state, inside)
    return y


@triton.jit
def _blank_state(columns: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """What stands in for some columns of a matrix, until the first draft loads them."""
    return tl.zeros((tl.arange(0, SHAPE.padded_key).shape[0], columns.shape[0]), tl.float32)


@triton.jit
def _step_draft(
    state: tl.tensor,
    matrix: tl.tensor,
    inputs: Inputs,
    token: tl.tensor,
    drafts: Drafts,
    row: tl.tensor,
    first_matrix: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    weights: Weights,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Advance some columns only in registers, and note how. Returns them, and their y."""
    so_far = Inputs(inputs.projected, token + inputs.length, inputs.tail, inputs.has_past)
    query, key = _query_and_key(so_far, token, head // SHAPE.heads_per_key, weights, SHAPE)
    # Were it loaded before the loop, Triton would lay it out as it does the key, and sum it by far more shuffles.
    if tl.load(drafts.depths + row) == 1:
        places, inside = _elements_of(matrix, columns, SHAPE)
        tl.debug_barrier()  # Other threads may just have stored it.
        state = tl.load(places, inside, 0.0)
    state, y, decay, update = _step_token(state, so_far, token, query, key, head, columns, weights, SHAPE)
    note_update(drafts, row, first_matrix + head, columns, decay, key, update, SHAPE)
    return state, y


@triton.jit
def _step_token(
    state: tl.tensor,
    inputs: Inputs,
    token: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    weights: Weights,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the new state, y, the decay and the update."""
    value = convolve_tokens(inputs, token + tl.arange(0, 1), value_channels(head, columns, SHAPE), weights, SHAPE)
    log_decay, rate = gates_of(inputs.projected + token * SHAPE.projected_width, head, weights, SHAPE)
    decay = tl.exp(log_decay)
    state *= decay
    update = value
    if SHAPE.is_delta:
        update -= tl.sum(key * state, 0)[None, :]
    update *= rate
    state += key * update
    y = tl.sum(query * state, 0)[None, :]
    if weights.skip is not None:
        y += tl.load(weights.skip + head) * value
    return state, y, decay, update
