"""The chunked scan: the WY form of the delta rule, and Mamba-2's SSD.

Here a chunk is a tile of a sequence's tokens. Let d[i, j] be the decay from after token j to after token i, 0 if j > i,
and let S be the state before the chunk. With a row for each token:

    U = V                                                   for Mamba-2, whose rates go into d instead
    U = solve @ (V - from_start * (K @ S))                  for the delta rule, where
        solve = inverse(I + rates * below_diagonal(d * (K @ K.T))) * rates.T
    Y = from_start * (Q @ S) + (d * (Q @ K.T) + skip * I) @ U
    S = from_start[-1] * S + K.T @ (to_end * U)

`convolve` and `weigh_chunks` do all that needs no state, for all chunks at once. `scan_chunks` then takes each state
through its chunks, in float32 registers. Only decays over spans are formed, so none is above 1, however fast they are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.prefill import owner_of_tile
from transom.services.kernels.triton.recurrent.state import SLOT_ARGUMENTS, States, matrix_of, tail_of
from transom.services.kernels.triton.recurrent.tokens import (
    Channels,
    Inputs,
    Weights,
    advance_tail,
    convolve_tokens,
    gated_norm,
    gates_of,
    key_channels,
    scale_keys,
    value_channels,
)

# A faster decay leaves nothing either, but its logarithm would swamp those of later tokens in their running sum.
_LEAST_LOG_DECAY = tl.constexpr(-24.0)
_DEPTH = tl.constexpr(32)  # of the products of queries and keys


class Chunks(NamedTuple):
    """What the kernels hand on. Each has a row for each token of the step."""

    qkv: tl.tensor
    scores: tl.tensor
    """(tokens, value heads, tokens of a chunk): what U is multiplied by for Y."""
    solve: tl.tensor | None
    """The same shape, but float32. For repeated keys its rows cancel, and bfloat16's errors would add up instead."""
    decays: tl.tensor
    """Float32, (tokens, value heads, 2): from_start and to_end."""
    y: tl.tensor


@triton.jit
def _locate_tile(
    query_starts: tl.tensor, decodes: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's sequence, its first row and its length, and the first of its tokens that the tile has."""
    tile = tl.program_id(0) + decodes // ROWS + decodes
    sequence = owner_of_tile(tile, query_starts, decodes, sequences, ROWS)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    return sequence, start.to(tl.int64), length, (tile - start // ROWS - sequence) * ROWS


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "decodes", "sequences"])
def convolve(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    qkv: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """There is a program for each tile of tokens, and each head of q, of k and of v.

    A tile is at least as long as the tail. So only a sequence's first tile reads the tail, and that one advances it.
    """
    sequence, start, length, first = _locate_tile(states.query_starts, decodes, sequences, ROWS)
    if first >= length:
        return
    head = tl.program_id(1) - 2 * SHAPE.key_heads
    key_head = tl.where(head < 0, tl.program_id(1) % SHAPE.key_heads, head // SHAPE.heads_per_key)
    tail = tail_of(states, tl.load(states.table_offsets + group_start + sequence), first_tail + key_head, SHAPE)
    inputs = Inputs(projected + start * SHAPE.projected_width, length, tail, tl.load(states.positions + start) > 0)
    tokens = first + tl.arange(0, ROWS)
    out = qkv + start * SHAPE.channels
    if head < 0:
        which = tl.program_id(1) // SHAPE.key_heads
        of_key = key_channels(key_head, which, SHAPE)
        keys = scale_keys(convolve_tokens(inputs, tokens, of_key, weights, SHAPE), which, SHAPE)
        _keep(out, keys, inputs, first, of_key, SHAPE)
    else:
        of_value = value_channels(head, tl.arange(0, SHAPE.padded_value), SHAPE)
        values = convolve_tokens(inputs, tokens, of_value, weights, SHAPE)
        _keep(out, values, inputs, first, of_value, SHAPE)


@triton.jit
def _keep(
    out: tl.tensor, results: tl.tensor, inputs: Inputs, first: tl.tensor, channels: Channels, SHAPE: tl.constexpr
) -> None:
    tokens = first + tl.arange(0, results.shape[0])[:, None]
    places = out + tokens.to(tl.int64) * SHAPE.channels + channels.in_row[None, :]
    tl.store(places, results.to(out.dtype.element_ty), (tokens < inputs.length) & channels.inside[None, :])
    if first == 0:
        advance_tail(inputs, channels, SHAPE)


@triton.jit
def _load_channels(
    qkv: tl.tensor, rows: tl.tensor, is_token: tl.tensor, channels: Channels, SHAPE: tl.constexpr
) -> tl.tensor:
    places = qkv + rows[:, None] * SHAPE.channels + channels.in_row[None, :]
    return tl.load(places, is_token[:, None] & channels.inside[None, :], 0.0)


@triton.jit(do_not_specialize=["decodes", "sequences"])
def weigh_chunks(
    chunks: Chunks,
    projected: tl.tensor,
    weights: Weights,
    query_starts: tl.tensor,
    decodes: tl.tensor,
    sequences: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fill `scores`, `solve` and `decays`, with a program for each chunk and value head."""
    _, start, length, first = _locate_tile(query_starts, decodes, sequences, CHUNK)
    if first >= length:
        return
    head = tl.program_id(1)
    tokens = tl.arange(0, CHUNK)
    is_token = first + tokens < length
    rows = start + tl.minimum(first + tokens, length - 1)
    log_decays, rates = gates_of(projected + rows * SHAPE.projected_width, head, weights, SHAPE)
    log_decays = tl.where(is_token, tl.maximum(log_decays, _LEAST_LOG_DECAY), 0.0)
    running = tl.cumsum(log_decays, 0)
    is_seen = tokens[:, None] >= tokens[None, :]
    spans = tl.exp(tl.where(is_seen, running[:, None] - running[None, :], float("-inf")))
    to_end = tl.exp(tl.min(running, 0) - running)
    if not SHAPE.is_delta:
        spans *= rates[None, :]
        to_end *= rates
    heads = rows * SHAPE.value_heads + head
    tl.store(chunks.decays + 2 * heads, tl.exp(running), is_token)
    tl.store(chunks.decays + 2 * heads + 1, to_end, is_token)

    DEPTH: tl.constexpr = min(SHAPE.padded_key, _DEPTH)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    overlaps = tl.zeros((CHUNK, CHUNK), tl.float32)
    own_queries = chunks.qkv + rows[:, None] * SHAPE.channels + head // SHAPE.heads_per_key * SHAPE.key_size
    for first_dim in range(0, SHAPE.key_size, DEPTH):
        dims = first_dim + tl.arange(0, DEPTH)[None, :]
        inside = is_token[:, None] & (dims < SHAPE.key_size)
        queries = tl.load(own_queries + dims, inside, 0.0)
        keys = tl.load(own_queries + SHAPE.key_heads * SHAPE.key_size + dims, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision=PRECISION)
        if SHAPE.is_delta:
            overlaps = tl.dot(keys, tl.trans(keys), overlaps, input_precision=PRECISION)

    scores *= spans
    if weights.skip is not None:
        scores += tl.where(tokens[:, None] == tokens[None, :], tl.load(weights.skip + head), 0.0)
    square = heads[:, None] * CHUNK + tokens[None, :]
    tl.store(chunks.scores + square, scores, is_token[:, None])
    if SHAPE.is_delta:
        solve = _inverse(rates[:, None] * spans * overlaps, CHUNK, PRECISION) * rates[None, :]
        tl.store(chunks.solve + square, solve, is_token[:, None])


@triton.jit
def _inverse(lower: tl.tensor, SIZE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Invert the identity plus what `lower` has below its diagonal, in diagonal blocks that double in size:

        inverse [A 0]  =  [ A'       0 ]
                [C B]     [-B' C A'  B']

    Summing the powers of `lower` would take as many products, but for repeated keys they reach 1e8 before they cancel.
    """
    rows = tl.arange(0, SIZE)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    # The highest bit in which a row and a column differ is the size of the blocks that their element joins.
    differences = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(differences == 1, -lower, 0.0))
    size = 2
    while size < SIZE:
        corners = tl.where((differences >= size) & (differences < 2 * size), lower, 0.0)
        product = tl.dot(corners, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, product, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, "decodes"])
def scan_chunks(
    states: States,
    group_start: tl.tensor,
    first_matrix: tl.tensor,
    first_tail: tl.tensor,
    chunks: Chunks,
    decodes: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fill `y`, with a program for each `COLUMNS` of each matrix of the sequences after the first `decodes`."""
    TILES: tl.constexpr = (SHAPE.value_size + COLUMNS - 1) // COLUMNS
    OPERAND: tl.constexpr = chunks.qkv.dtype.element_ty
    head = tl.program_id(0) // TILES
    key_head = head // SHAPE.heads_per_key
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    is_column = (columns < SHAPE.value_size)[None, :]
    sequence = decodes + tl.program_id(1)
    start = tl.load(states.query_starts + sequence)
    end = tl.load(states.query_starts + sequence + 1)

    dims = tl.arange(0, SHAPE.padded_key)[:, None]
    matrix = matrix_of(states, tl.load(states.table_offsets + group_start + sequence), first_matrix + head, SHAPE)
    places = dims * SHAPE.value_size + columns[None, :]
    inside = (dims < SHAPE.key_size) & is_column
    state = tl.load(matrix + places, inside & (tl.load(states.positions + start) > 0), 0.0)

    tokens = tl.arange(0, CHUNK)
    heads = tokens * SHAPE.value_heads + head
    square = heads[:, None] * CHUNK + tokens[None, :]
    for first in range(start, end, CHUNK):
        is_token = first + tokens < end
        first_row = tl.cast(first, tl.int64)
        first_head = first_row * SHAPE.value_heads
        qkv = chunks.qkv + first_row * SHAPE.channels
        decays = chunks.decays + 2 * first_head
        queries = _load_channels(qkv, tokens, is_token, key_channels(key_head, 0, SHAPE), SHAPE)
        keys = _load_channels(qkv, tokens, is_token, key_channels(key_head, 1, SHAPE), SHAPE)
        values = _load_channels(qkv, tokens, is_token, value_channels(head, columns, SHAPE), SHAPE)
        from_start = tl.load(decays + 2 * heads, is_token, 0.0)[:, None]
        to_end = tl.load(decays + 2 * heads + 1, is_token, 0.0)[:, None]
        last_head = (tl.minimum(end - first, CHUNK) - 1) * SHAPE.value_heads + head

        rounded = state.to(OPERAND)
        updates = values.to(tl.float32)
        if SHAPE.is_delta:
            surprises = updates - from_start * _read(rounded, keys, PRECISION)
            solve = tl.load(chunks.solve + first_head * CHUNK + square, is_token[:, None], 0.0)
            updates = tl.dot(solve, surprises, input_precision=PRECISION)
        scores = tl.load(chunks.scores + first_head * CHUNK + square, is_token[:, None], 0.0)
        y = from_start * _read(rounded, queries, PRECISION)
        y = tl.dot(scores, updates.to(OPERAND), y, input_precision=PRECISION)
        results = chunks.y + first_head * SHAPE.value_size + heads[:, None] * SHAPE.value_size + columns[None, :]
        tl.store(results, y.to(OPERAND), is_token[:, None] & is_column)
        state *= tl.load(decays + 2 * last_head)
        state = tl.dot(tl.trans(keys), (to_end * updates).to(OPERAND), state, input_precision=PRECISION)
    tl.store(matrix + places, state, inside)


@triton.jit
def _read(state: tl.tensor, keys: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return keys @ state. In float32 a warp has no registers for whole keys, so each takes a slice of them."""
    SLICES: tl.constexpr = state.shape[0] // _DEPTH
    if state.dtype == tl.float32 and SLICES > 1:
        key_slices = tl.permute(tl.reshape(keys, (keys.shape[0], SLICES, _DEPTH)), (1, 0, 2))
        state_slices = tl.reshape(state, (SLICES, _DEPTH, state.shape[1]))
        product = tl.sum(tl.dot(key_slices, state_slices, input_precision=PRECISION), 0)
    else:
        product = tl.dot(keys, state, input_precision=PRECISION)
    return product


@triton.jit(do_not_specialize=["decodes"])
def normalize(
    y: tl.tensor,
    projected: tl.tensor,
    weights: Weights,
    out: tl.tensor,
    decodes: tl.tensor,
    SHAPE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """Apply the gated norm to each `SIZE` elements. A program takes `NORMS` of those, of one token."""
    WIDTH: tl.constexpr = SHAPE.value_heads * SHAPE.value_size
    row = (decodes + tl.program_id(0)).to(tl.int64)
    norms = tl.program_id(1) * NORMS + tl.arange(0, NORMS)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    columns = norms * SIZE + dims
    inside = (norms < WIDTH // SIZE) & (dims < SIZE)
    values = tl.load(y + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    result = gated_norm(values, projected + row * SHAPE.projected_width, columns, inside, SIZE, weights, SHAPE)
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), inside)
