"""The fused operations on single tokens. Arithmetic is float32, and results are rounded once."""

import triton
import triton.language as tl

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE

_SLOPE, _LIMIT = tl.constexpr(CLAMPED_SLOPE), tl.constexpr(CLAMPED_LIMIT)


@triton.jit
def norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One program for each row. `update` and `bias` may be None."""
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + places, inside, 0.0)
    if update is not None:
        row = (row.to(tl.float32) + tl.load(update + places, inside, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(x + places, row, inside)
    values = row.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, values.to(row.dtype), inside)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GATED: tl.constexpr, KIND: tl.constexpr
) -> None:
    """One program for each `COLUMNS` of each row of `out`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gates = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    if KIND == "clamped":
        gate = tl.minimum(gate, _LIMIT)
        result = gate * tl.sigmoid(gate * _SLOPE)
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        result = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    else:
        result = gate * tl.sigmoid(gate)
    if GATED:
        up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
        result *= tl.maximum(tl.minimum(up, _LIMIT), -_LIMIT) + 1 if KIND == "clamped" else up
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["group_start", "pages_per_block", "column", "layer"])
def store(
    qkv: tl.tensor,
    queries: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    epsilon: tl.tensor,
    rotation: tl.tensor,
    sequence_of_token: tl.tensor,
    positions: tl.tensor,
    pool: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_TAIL: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """One program for each `HEADS` of a token's Q, K and V heads. The weights and `rotation` may be None."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    WIDTH: tl.constexpr = SIZE + TAIL
    SIDES: tl.constexpr = 1 if TAIL else 2
    HALF: tl.constexpr = (TAIL if TAIL else SIZE) // 2
    pairs = tl.arange(0, (PADDED_TAIL if TAIL else PADDED) // 2)[None, :]
    rotated = WIDTH - 2 * HALF + pairs
    is_pair, is_head = pairs < HALF, heads < QUERY_HEADS + SIDES * KV_HEADS
    inside = is_pair & is_head
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    source = qkv + (token * (QUERY_HEADS + SIDES * KV_HEADS) + heads) * WIDTH
    plain_first, plain_second = tl.load(source + rotated, inside, 0.0), tl.load(source + rotated + HALF, inside, 0.0)
    first, second = plain_first.to(tl.float32), plain_second.to(tl.float32)
    position = tl.load(positions + token)
    if query_weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + epsilon)
        first *= factor * _either(is_query, query_weight, key_weight, pairs, is_pair)
        second *= factor * _either(is_query, query_weight, key_weight, pairs + HALF, is_pair)
    if rotation is not None:
        angles = rotation + position.to(tl.int64) * (2 * HALF) + pairs
        cos, sin = tl.load(angles, is_pair, 0.0), tl.load(angles + HALF, is_pair, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    first = tl.where(is_value, plain_first, first.to(plain_first.dtype))
    second = tl.where(is_value, plain_second, second.to(plain_first.dtype))

    target = queries + (token * QUERY_HEADS + heads) * WIDTH
    tl.store(target + rotated, first, inside & is_query)
    tl.store(target + rotated + HALF, second, inside & is_query)

    table = page_table + tl.load(table_offsets + group_start + tl.load(sequence_of_token + token)) + column
    place = locate(tl.load(table + position // BLOCK * pages_per_block), layer, KV_HEADS, LAYERS).to(tl.int64)
    kv_head = tl.where(is_value, heads - QUERY_HEADS - KV_HEADS, heads - QUERY_HEADS)
    plane = (place + kv_head * LAYERS) * SIDES + is_value.to(tl.int32)
    slot = pool + (plane * BLOCK + position % BLOCK) * WIDTH
    tl.store(slot + rotated, first, inside & (heads >= QUERY_HEADS))
    tl.store(slot + rotated + HALF, second, inside & (heads >= QUERY_HEADS))
    if TAIL:
        dims = tl.arange(0, PADDED)[None, :]
        is_latent = is_head & (dims < SIZE)
        latent = tl.load(source + dims, is_latent, 0.0)
        tl.store(target + dims, latent, is_latent & is_query)
        tl.store(slot + dims, latent, is_latent & (heads >= QUERY_HEADS))


@triton.jit
def locate(entries: tl.tensor, layer: tl.tensor, KV_HEADS: tl.constexpr, LAYERS: tl.constexpr) -> tl.tensor:
    """Where page table entries are for KV head 0, counting each layer of each head of each page as one."""
    slots = -1 - entries
    return tl.where(
        entries < 0, slots // LAYERS * (KV_HEADS * LAYERS) + slots % LAYERS, entries * (KV_HEADS * LAYERS) + layer
    )


@triton.jit
def _either(choice: tl.tensor, one: tl.tensor, other: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(choice, tl.load(one + places, mask, 0.0), tl.load(other + places, mask, 0.0))
