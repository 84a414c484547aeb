"""Truncates distributions and draws from them. The engine's `random_sampling` module explains the method.

No kernel uses atomics, and none cuts a row in a way that depends on the batch, so a row always gives the same token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TRUNCATE_BLOCK = 4096
_TRUNCATE_WARPS = 16
_DRAW_BLOCK = 2048
_BITS = tl.constexpr(30)  # of a probability, which is at most 1
# A pass compares each candidate with each digit, so longer digits would cost more than the passes that they save.
_DIGIT_BITS = tl.constexpr(3)
_DIGITS = tl.constexpr(8)
_LEAST_BUDGET = tl.constexpr(torch.finfo(torch.float32).tiny)  # which only the likeliest token is within


def truncate(probabilities: Tensor, rows: Tensor, limits: Tensor) -> None:
    vocabulary = probabilities.shape[1]
    scratch = probabilities.new_empty(len(rows), vocabulary)
    truncate_rows[len(rows),](
        probabilities, rows, limits, scratch, vocabulary, _TRUNCATE_BLOCK, num_warps=_TRUNCATE_WARPS
    )


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    rows, vocabulary = probabilities.shape
    blocks = triton.cdiv(vocabulary, _DRAW_BLOCK)
    sums = probabilities.new_empty(rows, blocks, dtype=torch.float64)
    tokens = probabilities.new_empty(rows, dtype=torch.int64)
    sum_blocks[rows, blocks](probabilities, sums, vocabulary, _DRAW_BLOCK)
    draw_tokens[rows,](
        probabilities, sums, uniforms, tokens, vocabulary, _DRAW_BLOCK, blocks, triton.next_power_of_2(blocks)
    )
    return tokens


@triton.jit(do_not_specialize_on_alignment=["rows", "limits"])
def truncate_rows(
    probabilities: tl.tensor,
    rows: tl.tensor,
    limits: tl.tensor,
    scratch: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply top_k, top_p and min_p in place, with one program for each of `rows`."""
    index = tl.program_id(0).to(tl.int64)
    row = probabilities + tl.load(rows + index).to(tl.int64) * VOCABULARY
    candidates = scratch + index * VOCABULARY
    top_k = tl.load(limits + 3 * index)
    top_p = tl.load(limits + 3 * index + 1)
    min_p = tl.load(limits + 3 * index + 2)
    if top_k < VOCABULARY:
        _keep_within(row, top_k, candidates, VOCABULARY, BLOCK, BY_PROBABILITY=False)
    if top_p <= 1:
        budget = tl.maximum(top_p * _total(row, VOCABULARY, BLOCK).to(tl.float32), _LEAST_BUDGET)
        _keep_within(row, budget, candidates, VOCABULARY, BLOCK, BY_PROBABILITY=True)
    if min_p > 0:
        threshold = min_p * _highest(row, VOCABULARY, BLOCK)
        for first in range(0, VOCABULARY, BLOCK):
            values = _load_block(row, first, VOCABULARY, BLOCK)
            _store_block(row, first, VOCABULARY, tl.where(values < threshold, 0.0, values))


@triton.jit
def sum_blocks(probabilities: tl.tensor, sums: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Add up each `BLOCK` tokens of each row, with a program for each."""
    index = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    values = _load_block(probabilities + index * VOCABULARY, block * BLOCK, VOCABULARY, BLOCK)
    tl.store(sums + index * tl.num_programs(1) + block, tl.sum(values.to(tl.float64), 0))


@triton.jit(do_not_specialize_on_alignment=["uniforms"])
def draw_tokens(
    probabilities: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Find the block that a row's uniform number falls in, and then the token, with one program for each row."""
    index = tl.program_id(0).to(tl.int64)
    block_sums = _load_block(sums + index * BLOCKS, 0, BLOCKS, PADDED_BLOCKS)
    target = tl.sum(block_sums, 0) * tl.load(uniforms + index)
    block = tl.minimum(_first_to_reach(block_sums, target), BLOCKS - 1)
    before = tl.sum(tl.where(tl.arange(0, PADDED_BLOCKS) < block, block_sums, 0.0), 0)
    values = _load_block(probabilities + index * VOCABULARY, block * BLOCK, VOCABULARY, BLOCK)
    token = block * BLOCK + _first_to_reach(values.to(tl.float64), target - before)
    tl.store(tokens + index, tl.minimum(token, VOCABULARY - 1))


@triton.jit
def _first_to_reach(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Find where the running sum reaches `target`. In a row of NaN, that is beyond the end.

    Rounding may leave the sum just short, and must never lead to a weight of zero: that token was ruled out.
    """
    SIZE: tl.constexpr = weights.shape[0]
    places = tl.arange(0, SIZE)
    is_possible = weights > 0
    first = tl.min(tl.where(is_possible & (tl.cumsum(weights, 0) >= target), places, SIZE), 0)
    last = tl.max(tl.where(is_possible, places, -1), 0)
    return tl.where(last < 0, SIZE, tl.minimum(first, last))


@triton.jit
def _keep_within(
    row: tl.tensor,
    budget: tl.tensor,
    scratch: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_PROBABILITY: tl.constexpr,
) -> None:
    """Zero each token that has `budget` or more of weight before it."""
    digits = tl.arange(0, _DIGITS)
    candidates = row
    count = tl.full((), VOCABULARY, tl.int32)
    before = tl.zeros((), tl.float64)
    threshold_bits = tl.zeros((), tl.int32)
    for shift in range(_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        up_to = before + _weigh_from_each_digit(candidates, count, shift, BLOCK, BY_PROBABILITY)
        digit = tl.max(tl.where(up_to.to(tl.float32) >= budget, digits, 0), 0)
        before = tl.max(tl.where(digits > digit, up_to, before), 0)
        threshold_bits |= digit << shift
        count = _gather_digit(candidates, count, shift, digit, scratch, BLOCK)
        candidates = scratch

    threshold = threshold_bits.to(tl.float32, bitcast=True)
    weight = threshold.to(tl.float64) if BY_PROBABILITY else 1.0
    for first in range(0, VOCABULARY, BLOCK):
        values = _load_block(row, first, VOCABULARY, BLOCK)
        goes = values < threshold
        # The candidates that are left all equal the threshold, and the budget may run out among them.
        if count > 1:
            ties = (values == threshold).to(tl.int32)
            before_each = before + (tl.cumsum(ties, 0) - ties).to(tl.float64) * weight
            goes |= (values == threshold) & (before_each.to(tl.float32) >= budget)
            before += tl.sum(ties, 0).to(tl.float64) * weight
        _store_block(row, first, VOCABULARY, tl.where(goes, 0.0, values))
    tl.debug_barrier()  # Each thread goes on to read what others wrote.


@triton.jit
def _weigh_from_each_digit(
    candidates: tl.tensor, count: tl.tensor, shift: tl.tensor, BLOCK: tl.constexpr, BY_PROBABILITY: tl.constexpr
) -> tl.tensor:
    """For each digit, add up the weights of the candidates that have it or a higher one."""
    digits = tl.arange(0, _DIGITS)[:, None]
    totals = tl.zeros((_DIGITS,), tl.float64)
    for first in range(0, count, BLOCK):
        values = _load_block(candidates, first, count, BLOCK)
        weights = values.to(tl.float64) if BY_PROBABILITY else (values > 0).to(tl.int32)
        is_counted = _digit_of(values, shift)[None, :] >= digits
        totals += tl.sum(tl.where(is_counted, weights[None, :], 0), 1)
    return totals


@triton.jit
def _gather_digit(
    candidates: tl.tensor, count: tl.tensor, shift: tl.tensor, digit: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Write the positive candidates that have this digit to `out`, which may be where they are. Returns how many."""
    gathered = tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        values = _load_block(candidates, first, count, BLOCK)
        is_gathered = (_digit_of(values, shift) == digit) & (values > 0)
        running_count = tl.cumsum(is_gathered.to(tl.int32), 0)
        tl.debug_barrier()  # All threads have read this block before any overwrites it.
        tl.store(out + gathered + running_count - 1, values, is_gathered)
        gathered += tl.max(running_count, 0)
    tl.debug_barrier()  # Each thread goes on to read what others wrote.
    return gathered


@triton.jit
def _digit_of(values: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) >> shift) & (_DIGITS - 1)


@triton.jit
def _total(row: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, VOCABULARY, BLOCK):
        totals += _load_block(row, first, VOCABULARY, BLOCK).to(tl.float64)
    return tl.sum(totals, 0)


@triton.jit
def _highest(row: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    highest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        highest = tl.maximum(highest, _load_block(row, first, VOCABULARY, BLOCK))
    return tl.max(highest, 0)


@triton.jit
def _load_block(values: tl.tensor, first: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    places = first + tl.arange(0, BLOCK)
    return tl.load(values + places, places < count, 0.0)


@triton.jit
def _store_block(values: tl.tensor, first: tl.tensor, count: tl.tensor, block: tl.tensor) -> None:
    places = first + tl.arange(0, block.shape[0])
    tl.store(values + places, block, places < count)
