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
) -> None:
    """Apply the activation `KIND` to the first `WIDTH` columns of x, with one program for each `COLUMNS` of each row.

    Unless `ups` is None it is gated, and the up projection is the columns of `ups` from `first_up` on.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(x + row * X_WIDTH + columns, inside, 0.0).to(tl.float32)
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
