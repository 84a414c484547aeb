"""The fused operations on single tokens. Arithmetic is float32, and results are rounded once."""

import triton
import triton.language as tl

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE

_SLOPE = tl.constexpr(CLAMPED_SLOPE)
_LIMIT = tl.constexpr(CLAMPED_LIMIT)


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
    """Add `update` to x and normalize it, with one program for each row. `update` and `bias` may be None."""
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
def sum_squares(
    qkv: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add up with one program for each row's Q, and one for its K."""
    row = tl.program_id(0).to(tl.int64)
    is_k = tl.program_id(1)
    end = Q_WIDTH + is_k * K_WIDTH
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(is_k * Q_WIDTH, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values = tl.load(qkv + row * WIDTH + columns, columns < end, 0.0).to(tl.float32)
        total += values * values
    tl.store(sums + 2 * row + is_k, tl.sum(total))


@triton.jit
def normalize_by(
    qkv: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalize Q and K in place, with one program for each `COLUMNS` of each row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < Q_WIDTH + K_WIDTH
    q_scale = tl.rsqrt(tl.load(sums + 2 * row) / (Q_WIDTH * RANKS) + epsilon)
    k_scale = tl.rsqrt(tl.load(sums + 2 * row + 1) / (K_WIDTH * RANKS) + epsilon)
    values = tl.load(qkv + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    values *= tl.where(columns < Q_WIDTH, q_scale, k_scale) * tl.load(weight + columns, inside, 0.0)
    tl.store(qkv + row * WIDTH + columns, values.to(qkv.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tl.tensor,
    ups: tl.tensor,
    first_up: tl.tensor,
    out: tl.tensor,
    X_WIDTH: tl.constexpr,
    UPS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Apply the activation `KIND` to the first `WIDTH` columns of x, with one program for each `COLUMNS` of each row.

    Unless `ups` is None it is gated, and the up projection is the columns of `ups` from `first_up` on. `LIMIT` may
    be None.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(x + row * X_WIDTH + columns, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike a minimum, it keeps NaN
    if KIND == "clamped":
        gate = tl.minimum(gate, _LIMIT)
        result = gate * tl.sigmoid(gate * _SLOPE)
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        result = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif KIND == "relu2":
        result = tl.where(gate < 0, 0.0, gate * gate)
    else:
        result = gate * tl.sigmoid(gate)
    if ups is not None:
        up = tl.load(ups + row * UPS_WIDTH + first_up + columns, inside, 0.0).to(tl.float32)
        if LIMIT is not None:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if KIND == "clamped":
            up = tl.maximum(tl.minimum(up, _LIMIT), -_LIMIT) + 1
        result *= up
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), inside)


@triton.jit
def gate(
    x: tl.tensor, logits: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LOGITS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Multiply x by the sigmoid of the last `WIDTH` of each row's `LOGITS`, or of its only one."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    own = tl.load(logits + row) if LOGITS == 1 else tl.load(logits + (row + 1) * LOGITS - WIDTH + columns, inside, 0.0)
    result = tl.load(x + row * WIDTH + columns, inside, 0.0) * tl.sigmoid(own.to(tl.float32))
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), inside)


@triton.jit
def add(x: tl.tensor, update: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Overwrite x with (x + update) * scale."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(update + places, inside, 0.0).to(tl.float32)
    tl.store(x + places, (total * scale).to(x.dtype.element_ty), inside)
