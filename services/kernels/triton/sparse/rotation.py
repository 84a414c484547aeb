"""Undoes RoPE on attention's output, whose values were rotated rows."""

import triton
import triton.language as tl


@triton.jit
def unrotate_tails(
    x: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Turn back what `expanded.rotate_tails` turns, with the same grid, and leave each pair as neighbours."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    angles = rotation + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    sin = tl.load(angles + HALF, pairs < HALF, 0.0)
    tails = x + (token * HEADS + heads) * WIDTH + (WIDTH - 2 * HALF)
    first = tl.load(tails + pairs, inside, 0.0)
    second = tl.load(tails + HALF + pairs, inside, 0.0)
    tl.debug_barrier()  # A thread overwrites elements that others load.
    tl.store(tails + 2 * pairs, (first * cos + second * sin).to(first.dtype), inside)
    tl.store(tails + 2 * pairs + 1, (second * cos - first * sin).to(first.dtype), inside)
