"""The matrix products, dense and grouped. A program computes its tile transposed, as weights times activations.

Few tokens make too few tiles to fill a chip, so several programs may share a tile's columns (split-K). Each writes its
sums to memory, and the last to arrive adds them up in a fixed order, so the result does not depend on which that was.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.quantized.packing import Packed
from transom.services.kernels.triton.quantized.unpacking import load_tile, scale_values, unpack
from transom.services.kernels.triton.runs import find_tile

_VARYING = ("tokens", "splits", "split_steps")


class Results(NamedTuple):
    """Where a product goes."""

    out: tl.tensor
    """(tokens, the weight's rows)."""
    partial: tl.tensor
    """Float32, (splits, tokens, the weight's rows). Not used with one split."""
    arrivals: tl.tensor
    """Int32: how many of each tile's splits have ended. All are zero between launches."""


@triton.jit(do_not_specialize=_VARYING)
def multiply_packed(
    x: tl.tensor,
    packed: Packed,
    starts: tl.tensor,
    results: Results,
    tokens: tl.tensor,
    splits: tl.tensor,
    split_steps: tl.tensor,
    RUNS: tl.constexpr,
    CODING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiply wide activations by weights that are unpacked to their type. `starts` is None for one matrix.

    The grid is that of `multiply_runs`, but its second axis counts each tile of the weight's rows `splits` times.
    """
    ROWS: tl.constexpr = TILE.rows
    TOKENS: tl.constexpr = TILE.tokens
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    matrix, first_token, end_token = _tokens_of(tile, starts, tokens, RUNS, TOKENS)
    if first_token >= end_token:
        return
    own_tokens = first_token + tl.arange(0, TOKENS)
    is_token = own_tokens < end_token
    row_tile = tl.program_id(1) // splits
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    inputs = x + own_tokens.to(tl.int64)[None, :] * packed.columns

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    first_step, end_step = _steps_of(packed, splits, split_steps, TILE.depth)
    for step in range(first_step, end_step):
        codes = load_tile(packed, matrix, row_tile * ROWS, step, ROWS, TILE.depth, CODING.bits)
        weights = unpack(codes, packed, matrix, rows, step, CODING, x.dtype.element_ty)
        columns = step * TILE.depth + tl.arange(0, TILE.depth)[:, None]
        activations = tl.load(inputs + columns, is_token[None, :] & (columns < packed.columns), 0.0)
        if TILE.thread_columns > 2:
            weights = _regrouped(weights, TILE.thread_columns)
            activations = _regrouped(activations.T, TILE.thread_columns).T
        total = tl.dot(weights, activations, total, input_precision="ieee")
    _finish(total, packed, matrix, rows, first_token, is_token, results, tokens, splits, TILE.most_splits)


@triton.jit(do_not_specialize=_VARYING)
def multiply_fp8(
    x: tl.tensor_descriptor,
    token_scales: tl.tensor,
    weights: tl.tensor_descriptor,
    packed: Packed,
    starts: tl.tensor,
    results: Results,
    tokens: tl.tensor,
    splits: tl.tensor,
    split_steps: tl.tensor,
    RUNS: tl.constexpr,
    CODING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The same on FP8 tensor cores, for the codes and scales that `round_tokens` made. No step may cross a group.

    wgmma keeps only about 14 bits of an FP8 sum, so each step starts from zero and is added up in float32. That takes
    a second set of registers. They fit because TMA needs none for addresses, and a tall tile is done half at a time.
    TMA does not stop at a matrix's last row or token, but what it reads beyond goes to sums that are never stored.
    """
    ROWS: tl.constexpr = weights.block_shape[0]
    TOKENS: tl.constexpr = TILE.tokens
    STAGES: tl.constexpr = TILE.stages
    SPLITS: tl.constexpr = TILE.most_splits
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    matrix, first_token, end_token = _tokens_of(tile, starts, tokens, RUNS, TOKENS)
    if first_token >= end_token:
        return
    first_row = tl.program_id(1) // splits * TILE.rows

    upper = tl.zeros((ROWS, TOKENS), tl.float32)
    lower = tl.zeros((ROWS, TOKENS), tl.float32)
    first_step, end_step = _steps_of(packed, splits, split_steps, TILE.depth)
    # Only a loop that is given its stages fetches ahead the scales too.
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        activations = x.load([first_token, step * TILE.depth]).T
        upper = _add_fp8_product(upper, weights, packed, matrix, first_row, step, activations, CODING)
        if TILE.rows > ROWS:
            lower = _add_fp8_product(lower, weights, packed, matrix, first_row + ROWS, step, activations, CODING)

    own_tokens = first_token + tl.arange(0, TOKENS)
    is_token = own_tokens < end_token
    scales = tl.load(token_scales + own_tokens, is_token, 0.0)[None, :]
    rows = first_row + tl.arange(0, ROWS)
    _finish(upper * scales, packed, matrix, rows, first_token, is_token, results, tokens, splits, SPLITS)
    if TILE.rows > ROWS:
        tl.static_assert(SPLITS == 1, "a tile has one counter of arrivals")
        _finish(lower * scales, packed, matrix, rows + ROWS, first_token, is_token, results, tokens, splits, SPLITS)


@triton.jit
def _steps_of(
    packed: Packed, splits: tl.tensor, split_steps: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = tl.program_id(1) % splits * split_steps
    end = tl.minimum(first + split_steps, tl.cdiv(packed.columns, DEPTH))
    # If the loop might be skipped, ptxas waits for each wgmma to end before it unpacks for the next.
    tl.assume(first < end)
    return first, end


@triton.jit
def _tokens_of(
    tile: tl.tensor, starts: tl.tensor, tokens: tl.tensor, RUNS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's matrix, its first token, and the end of that matrix's tokens."""
    if starts is None:
        matrix, first, end = tl.full((), 0, tl.int32), tile * TOKENS, tokens
    else:
        matrix, first, end = find_tile(tile, starts, RUNS, TOKENS)
    return matrix.to(tl.int64), first, end


@triton.jit
def _regrouped(operand: tl.tensor, THREAD_COLUMNS: tl.constexpr) -> tl.tensor:
    """Bring together the columns that a thread holds. Both operands get the same order, so the product is the same."""
    ROWS: tl.constexpr = operand.shape[0]
    DEPTH: tl.constexpr = operand.shape[1]
    pairs = tl.reshape(operand, (ROWS, DEPTH // (4 * THREAD_COLUMNS), THREAD_COLUMNS // 2, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), (ROWS, DEPTH))


@triton.jit
def _add_fp8_product(
    total: tl.tensor,
    weights: tl.tensor_descriptor,
    packed: Packed,
    matrix: tl.tensor,
    first_row: tl.tensor,
    step: tl.tensor,
    activations: tl.tensor,
    CODING: tl.constexpr,
) -> tl.tensor:
    DEPTH: tl.constexpr = activations.shape[0]
    codes = weights.load([matrix.to(tl.int32) * packed.padded_rows + first_row, step * DEPTH])
    if packed.scales is None:
        total = tl.dot(codes, activations, total, max_num_imprecise_acc=DEPTH)
    else:
        group = matrix * packed.groups + step * DEPTH // CODING.group
        rows = first_row + tl.arange(0, total.shape[0])
        stored = tl.load(packed.scales + group * packed.padded_rows + rows, rows < packed.padded_rows, 0)
        scales = scale_values(stored, CODING, tl.float32).to(tl.float32)
        total += tl.dot(codes, activations) * scales[:, None]
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    packed: Packed,
    matrix: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    is_token: tl.tensor,
    results: Results,
    tokens: tl.tensor,
    splits: tl.tensor,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Write a tile of the result, once all of its splits have ended."""
    is_row = rows < packed.rows
    inside = is_row[:, None] & is_token[None, :]
    places = tl.arange(0, total.shape[1])[None, :] * packed.rows + rows[:, None]
    start = first_token.to(tl.int64) * packed.rows
    split = tl.program_id(1) % splits
    if packed.row_scales is not None:
        total *= tl.load(packed.row_scales + matrix * packed.padded_rows + rows, is_row, 0.0)[:, None]
    if packed.bias is not None:
        total += tl.load(packed.bias + matrix * packed.padded_rows + rows, is_row & (split == 0), 0.0)[:, None]
    if MOST_SPLITS == 1 or splits == 1:
        tl.store(results.out + start + places, total.to(results.out.dtype.element_ty), inside)
    else:
        split_size = tokens * packed.rows
        tl.store(results.partial + start + split * split_size + places, total, inside)
        tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        counter = results.arrivals + (tile * tl.num_programs(1) + tl.program_id(1)) // splits
        # One thread counts for the program, so all must have written by then.
        tl.debug_barrier()
        if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
            tl.store(counter, 0)
            whole = tl.zeros(total.shape, tl.float32)
            # A small tile has registers to wait for all splits at once.
            AT_ONCE: tl.constexpr = MOST_SPLITS if total.shape[1] <= 8 else 1
            for other in tl.range(MOST_SPLITS, loop_unroll_factor=AT_ONCE):
                sums = results.partial + start + other * split_size + places
                whole += tl.load(sums, inside & (other < splits), 0.0, cache_modifier=".cg")
            tl.store(results.out + start + places, whole.to(results.out.dtype.element_ty), inside)
