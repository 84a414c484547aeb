"""The kernel before attention: the heads' norms and RoPE, with the cache write.

RoPE turns elements in pairs, so a head is handled as two tiles: the pairs' first elements, and their second ones.
If only the head's start is rotated, the rest is paired up too, and turned by no angle:

    element   0 1 2 3 | 4 5 6 7 8 9
    first     0 1     | 4 5 6
    second        2 3 |       7 8 9

With MLA the pairs are the row's tail, and the latent before them is not turned. A norm spans both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.narrow_kv import store_codes, tails_of, to_bfloat16
from transom.services.kernels.triton.paging import (
    SLOT_ARGUMENTS,
    Paging,
    block_table,
    is_in_stripe,
    items_before,
    locate,
)


class Projected(NamedTuple):
    """What a row of `qkv` has, and what becomes of it."""

    width: int
    heads: int
    """Those of Q, and those of K and V to write."""
    projects_values: bool
    rotated_pairs: int
    codes: int
    """With 8-bit KV, how many of a head's elements become codes. An indexer's keys are like MLA's, but all do."""


@triton.jit(do_not_specialize=SLOT_ARGUMENTS)
def store(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    qkv: tl.tensor,
    queries: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    query_scales: tl.tensor,
    kv_scales: tl.tuple,
    sequence_of_token: tl.tensor,
    SHAPE: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Normalize and rotate Q and K, and write Q to `queries` and K and V to the pool.

    There is one program for each `HEADS` of a token's Q, K and V heads. The weights, `rotation` and the scales
    may be None.
    """
    QUERY_HEADS: tl.constexpr = SHAPE.query_heads
    WIDTH: tl.constexpr = SHAPE.size + SHAPE.tail
    HALF: tl.constexpr = (SHAPE.tail if SHAPE.tail else SHAPE.size) // 2
    PADDED_HALF: tl.constexpr = (SHAPE.padded_tail if SHAPE.tail else SHAPE.padded) // 2
    ROTATED: tl.constexpr = ROW.rotated_pairs
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(paging.positions + token)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    is_head = heads < ROW.heads
    is_query = heads < QUERY_HEADS
    is_cached = is_head & (heads >= QUERY_HEADS)
    is_value = heads >= QUERY_HEADS + SHAPE.kv_heads
    if SHAPE.is_cut:
        is_cached &= is_in_stripe(position, SHAPE)

    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < HALF
    firsts = WIDTH - 2 * HALF + pairs
    seconds = firsts + HALF
    if ROTATED > 0 and ROTATED < HALF:
        firsts = tl.where(pairs < ROTATED, pairs, pairs + ROTATED)
        seconds = tl.where(pairs < ROTATED, pairs + ROTATED, seconds)

    source_heads = heads if ROW.projects_values else tl.where(is_value, heads - SHAPE.kv_heads, heads)
    source = qkv + token * ROW.width + source_heads * WIDTH
    first = tl.load(source + firsts, is_head & is_pair, 0.0).to(tl.float32)
    second = tl.load(source + seconds, is_head & is_pair, 0.0).to(tl.float32)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    is_latent = dims < SHAPE.size
    if query_weight is not None:
        squares = tl.sum(first * first + second * second, 1)
        if SHAPE.tail:
            latent = tl.load(source + dims, is_head & is_latent, 0.0).to(tl.float32)
            squares += tl.sum(latent * latent, 1)
        factor = tl.rsqrt(squares[:, None] / WIDTH + epsilon)
        if SHAPE.tail:
            latent *= _norm_factors(factor, query_weight, key_weight, None, is_query, is_value, dims, is_latent)
        first *= _norm_factors(factor, query_weight, key_weight, value_weight, is_query, is_value, firsts, is_pair)
        second *= _norm_factors(factor, query_weight, key_weight, value_weight, is_query, is_value, seconds, is_pair)
    if rotation is not None:
        angles = rotation + position.to(tl.int64) * (2 * ROTATED) + pairs
        cos = tl.load(angles, pairs < ROTATED, 1.0)
        sin = tl.load(angles + ROTATED, pairs < ROTATED, 0.0)
        turned = (first * cos - second * sin, second * cos + first * sin)
        first = tl.where(is_value, first, turned[0])
        second = tl.where(is_value, second, turned[1])
    if query_scales is not None:
        scale = tl.where(is_query, tl.load(query_scales + position), 1.0)
        first *= scale
        second *= scale

    target = queries + (token * QUERY_HEADS + heads) * WIDTH
    rounded = (first.to(qkv.dtype.element_ty), second.to(qkv.dtype.element_ty))
    tl.store(target + firsts, rounded[0], is_query & is_pair)
    tl.store(target + seconds, rounded[1], is_query & is_pair)

    table = block_table(paging, group_start, tl.load(sequence_of_token + token), column)
    entry = tl.load(table + position // (SHAPE.block * SHAPE.context_ranks) * pages_per_block)
    kv_head = tl.where(is_value, heads - QUERY_HEADS - SHAPE.kv_heads, heads - QUERY_HEADS)
    place = locate(entry, layer, SHAPE).to(tl.int64)
    plane = (place + kv_head * SHAPE.layers) * SHAPE.sides + is_value.to(tl.int32)
    slot = paging.pool + items_before(plane * SHAPE.block + position % SHAPE.block, entry, SHAPE)
    if SHAPE.element is None:
        tl.store(slot + firsts, rounded[0], is_cached & is_pair)
        tl.store(slot + seconds, rounded[1], is_cached & is_pair)
    elif ROW.codes < WIDTH:
        tl.store(tails_of(slot, SHAPE) + pairs, to_bfloat16(first), is_cached & is_pair)
        tl.store(tails_of(slot, SHAPE) + pairs + HALF, to_bfloat16(second), is_cached & is_pair)

    if SHAPE.tail:
        if query_weight is None:  # Loaded any earlier, it would spill registers.
            latent = tl.load(source + dims, is_head & is_latent, 0.0)
        rounded_latent = latent.to(qkv.dtype.element_ty)
        tl.store(target + dims, rounded_latent, is_latent & is_query)
        if SHAPE.element is None:
            tl.store(slot + dims, rounded_latent, is_latent & is_cached)

    if SHAPE.element is not None and (tl.program_id(1) + 1) * HEADS > QUERY_HEADS:
        scales = None if kv_scales is None else tl.where(is_value, kv_scales[1], kv_scales[0])
        halves = ((firsts, is_pair), (seconds, is_pair))
        if ROW.codes < WIDTH:
            store_codes(slot, is_cached, (latent.to(tl.float32),), ((dims, is_latent),), scales, SHAPE, ROW.codes)
        elif SHAPE.tail:
            places = ((dims, is_latent), halves[0], halves[1])
            store_codes(slot, is_cached, (latent.to(tl.float32), first, second), places, scales, SHAPE, ROW.codes)
        else:
            store_codes(slot, is_cached, (first, second), halves, scales, SHAPE, ROW.codes)


@triton.jit
def _norm_factors(
    factor: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    is_query: tl.tensor,
    is_value: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return what each head's norm multiplies its elements at `places` by. `factor` is the inverse of its RMS."""
    weights = tl.load(query_weight + places, mask, 0.0)
    if key_weight is not None:
        weights = tl.where(is_query, weights, tl.load(key_weight + places, mask, 0.0))
    for_values = 1.0 if value_weight is None else factor * tl.load(value_weight + places, mask, 0.0)
    return tl.where(is_value, for_values, factor * weights)
