"""RoPE on heads that are not written to the cache, and its undoing on attention's output."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

_HEADS_AT_ONCE = 8


def rotate_heads(x: Tensor, rotation: Tensor, positions: Tensor, *, undo: bool = False) -> None:
    """Turn the last elements of each head in place. `x` is (tokens, heads, head size)."""
    tokens, heads, width = x.shape
    half = rotation.shape[1] // 2
    rotate_tails[tokens, cdiv(heads, _HEADS_AT_ONCE)](
        x, rotation, positions, heads, width, half, next_power_of_2(half), _HEADS_AT_ONCE, undo
    )


@triton.jit
def rotate_tails(
    x: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    AT_ONCE: tl.constexpr,
    UNDO: tl.constexpr,
) -> None:
    """A program takes `AT_ONCE` heads of a token. Undoing turns each pair back, and leaves it as neighbours."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    angles = rotation + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    sin = tl.load(angles + HALF, pairs < HALF, 0.0)
    tails = x + (token * HEADS + heads) * WIDTH + (WIDTH - 2 * HALF)
    firsts, seconds = pairs, pairs + HALF
    first = tl.load(tails + firsts, inside, 0.0)
    second = tl.load(tails + seconds, inside, 0.0)
    if UNDO:
        sin = -sin
        firsts, seconds = 2 * pairs, 2 * pairs + 1
    tl.debug_barrier()  # A thread overwrites elements that others load.
    tl.store(tails + firsts, (first * cos - second * sin).to(first.dtype), inside)
    tl.store(tails + seconds, (second * cos + first * sin).to(first.dtype), inside)
