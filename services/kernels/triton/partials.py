"""Writes a context rank's partial attention, and merges those of all ranks. `kernels.stripes` describes a partial."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.stripes import Stripe
from transom.services.kernels.triton.attention import NO_SCORE

_LN_2 = tl.constexpr(0.6931471805599453)


def empty_output(queries: Tensor, heads: int, value_size: int, stripe: Stripe | None) -> Tensor:
    """Allocate what attention returns, which with a stripe is a partial."""
    if stripe is None:
        return queries.new_empty(len(queries), heads * value_size)
    return queries.new_empty(len(queries), heads, value_size + 1, dtype=torch.float32)


@triton.jit
def finish_partial(highest: tl.tensor, total: tl.tensor) -> tl.tuple:
    """End the online softmax. Return the factor that makes a row's sums its means, and its natural log-sum-exp.

    A row that has seen no key gets 0 and -inf, though hidden keys may have added to its total. NaN stays NaN.
    """
    total = tl.where(total == 0, 1.0, total)
    log_total = highest + tl.log2(total)
    is_blind = log_total < NO_SCORE / 2
    return tl.where(is_blind, 0.0, 1 / total), tl.where(is_blind, float("-inf"), log_total * _LN_2)


@triton.jit
def store_partial(
    out: tl.tensor, first_head: tl.tensor, heads: tl.tensor, is_row: tl.tensor, partial: tl.tuple, SHAPE: tl.constexpr
) -> None:
    """Write the means and the log-sum-exp of each of `heads`.

    They count from `first_head`, since a 64-bit address for each row would spill registers.
    """
    means, log_sums = partial
    rows = out + first_head * (SHAPE.size + 1) + heads * (SHAPE.size + 1)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    tl.store(rows[:, None] + dims, means, is_row[:, None] & (dims < SHAPE.size))
    tl.store(rows + SHAPE.size, log_sums, is_row)


@triton.jit(do_not_specialize=["all_heads"])
def merge_stripes(
    out: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    all_heads: tl.tensor,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add up the partials in rank order, with a program for `ROWS` of all tokens' heads. `sinks` may be None."""
    heads = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = heads < all_heads
    dims = tl.arange(0, PADDED)[None, :]
    inside = is_row & (dims < SIZE)
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    highest = tl.full((ROWS, 1), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    if sinks is not None:
        highest = tl.maximum(tl.load(sinks + heads % HEADS), highest)
        total += 1.0
    for rank in range(RANKS):
        rows = partials + (rank * all_heads.to(tl.int64) + heads) * (SIZE + 1)
        log_sums = tl.load(rows + SIZE, is_row, 0.0)
        new_highest = tl.maximum(highest, log_sums)
        weights = tl.exp(log_sums - new_highest)
        decay = tl.exp(highest - new_highest)
        mixed = mixed * decay + weights * tl.load(rows + dims, inside, 0.0)
        total = total * decay + weights
        highest = new_highest
    means = mixed / tl.where(total == 0, 1.0, total)
    tl.store(out + heads * SIZE + dims, means.to(out.dtype.element_ty), inside)
