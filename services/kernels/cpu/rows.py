"""Kernels that treat each token's row by itself: norms, activations, gates and sums."""

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation
from transom.services.kernels.cpu.intrinsics import fma, power_of_two, total
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.team import UNSPLIT, Team, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

# Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
ROUNDER = float32(1.5 * 2**23 + 127)
_LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(np.log(2))
_LN2_LOW = float32(np.log(2) - float(_LN2_HIGH))
_EXP_SERIES = tuple(float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
_EXP_LIMIT = float32(80)  # keeps clear of infinity, and of slow subnormal numbers
_GELU_LINEAR = float32(2 * np.sqrt(2 / np.pi))
_GELU_CUBIC = float32(2 * np.sqrt(2 / np.pi) * 0.044715)
_SILU, _GELU, _CLAMPED, _RELU2 = range(4)
ACTIVATIONS: dict[Activation, int] = {"silu": _SILU, "gelu_tanh": _GELU, "clamped": _CLAMPED, "relu2": _RELU2}


@helper
def exp(x: float32) -> float32:
    """Compute e**x in plain arithmetic, so that loops over it vectorize and give the same bits in every lane.

    It writes x as n * ln(2) + rest, and multiplies 2**n by the Taylor series of the rest. NaN stays NaN.
    """
    x = -_EXP_LIMIT if x < -_EXP_LIMIT else x
    x = _EXP_LIMIT if x > _EXP_LIMIT else x
    biased = fma(x, _LOG2_E, ROUNDER)
    rest = fma(ROUNDER - biased, _LN2_LOW, fma(ROUNDER - biased, _LN2_HIGH, x))
    series = float32(1 / 5040)
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, coefficient)
    return float32(series * power_of_two(biased))


@helper
def rms_norm(x: Array, weight: Array, epsilon: float32, out: Array) -> None:
    for i in range(len(x)):
        out[i] = x[i] * x[i]
    scale = float32(1) / np.sqrt(total(out) / float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@helper
def _layer_norm(x: Array, weight: Array, bias: Array, epsilon: float32, out: Array) -> None:
    mean = total(x) / float32(len(x))
    for i in range(len(x)):
        out[i] = (x[i] - mean) * (x[i] - mean)
    scale = float32(1) / np.sqrt(total(out) / float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = (x[i] - mean) * scale * weight[i] + bias[i]


@kernel
def norm(
    part: int,
    team: Array,
    threads: int,
    x: Array,
    update: Array,
    weight: Array,
    bias: Array,
    epsilon: float,
    out: Array,
) -> None:
    """Add `update` to x, and write the normalized x to `out`. `update` and `bias` may be empty."""
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(x), part, parts):
        row = x[token]
        if len(update):
            for i in range(len(row)):
                row[i] += update[token, i]
        if len(bias):
            _layer_norm(row, weight, bias, float32(epsilon), out[token])
        else:
            rms_norm(row, weight, float32(epsilon), out[token])


@kernel
def sum_squares(part: int, team: Array, threads: int, qkv: Array, q_width: int, scratch: Array, sums: Array) -> None:
    """`scratch` has a row for each part, which is as wide as Q and K together."""
    parts = min(threads, len(qkv))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    squares = scratch[part]
    for token in share(len(qkv), part, parts):
        for i in range(len(squares)):
            squares[i] = qkv[token, i] * qkv[token, i]
        sums[token, 0] = total(squares[:q_width])
        sums[token, 1] = total(squares[q_width:])


@helper
def _normalize_in_place(x: Array, all_squares: float32, ranks: int, weight: Array, epsilon: float32) -> None:
    scale = float32(1) / np.sqrt(all_squares / float32(len(weight) * ranks) + epsilon)
    for i in range(len(weight)):
        x[i] = x[i] * scale * weight[i]


@kernel
def normalize_by(
    part: int,
    team: Array,
    threads: int,
    qkv: Array,
    q_width: int,
    sums: Array,
    ranks: int,
    weight: Array,
    epsilon: float,
) -> None:
    parts = min(threads, len(qkv))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(qkv), part, parts):
        _normalize_in_place(qkv[token], sums[token, 0], ranks, weight[:q_width], float32(epsilon))
        _normalize_in_place(qkv[token, q_width:], sums[token, 1], ranks, weight[q_width:], float32(epsilon))


@kernel
def activate(
    part: int, team: Array, threads: int, x: Array, kind: int, limit: float, ups: Array, first_up: int, out: Array
) -> None:
    """Apply the activation `kind`, one of `ACTIVATIONS`, to the first columns of x.

    Unless `ups` is empty it is gated, and the up projection is the columns of `ups` from `first_up` on. `limit` may
    be infinite.
    """
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    width = out.shape[1]
    # SiLU and GELU are each x times a sigmoid of a polynomial in x.
    linear = _GELU_LINEAR if kind == _GELU else float32(1)
    cubic = _GELU_CUBIC if kind == _GELU else float32(0)
    most = float32(min(limit, CLAMPED_LIMIT) if kind == _CLAMPED else limit)
    slope = float32(CLAMPED_SLOPE)
    for token in share(len(x), part, parts):
        gate = x[token]
        up = ups[token, first_up : first_up + width] if len(ups) else gate[:0]
        result = out[token]
        if kind == _CLAMPED:
            for i in range(width):
                value = min(gate[i], most)
                factor = max(min(up[i], most), -most) + float32(1)
                result[i] = value / (float32(1) + exp(-slope * value)) * factor
            continue
        if kind == _RELU2:
            for i in range(width):
                value = most if gate[i] > most else gate[i]
                result[i] = float32(0) if value < 0 else value * value
        else:
            for i in range(width):
                value = most if gate[i] > most else gate[i]
                result[i] = value / (float32(1) + exp(-value * fma(cubic * value, value, linear)))
        for i in range(len(up)):
            factor = most if up[i] > most else up[i]
            result[i] *= -most if factor < -most else factor


@kernel
def gate(part: int, team: Array, threads: int, x: Array, logits: Array, out: Array) -> None:
    """Multiply x by the sigmoid of the last columns of `logits`, or of its only one."""
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    width = x.shape[1]
    for token in share(len(x), part, parts):
        row = x[token]
        result = out[token]
        if logits.shape[1] == 1:
            divisor = float32(1) + exp(-logits[token, 0])
            for i in range(width):
                result[i] = row[i] / divisor
        else:
            own = logits[token, -width:]
            for i in range(width):
                result[i] = row[i] / (float32(1) + exp(-own[i]))


@kernel
def add(part: int, team: Array, threads: int, x: Array, update: Array, scale: float) -> None:
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(x), part, parts):
        for i in range(x.shape[1]):
            x[token, i] = (x[token, i] + update[token, i]) * float32(scale)


@kernel
def split(part: int, team: Array, threads: int, x: Array, out: Array) -> None:
    """Copy x to `out`, whose axes are (piece of the columns, token, column)."""
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    pieces, _, width = out.shape
    for token in share(len(x), part, parts):
        for piece in range(pieces):
            source = x[token, piece * width :]
            for i in range(width):
                out[piece, token, i] = source[i]


def first_columns(x: NDArray[float32], count: int, team: Team) -> NDArray[float32]:
    """Drop the columns with which a product was padded. A kernel copies the others, so that it can be replayed."""
    if x.shape[1] == count:
        return x
    out = np.empty((len(x), count), np.float32)
    team.launch(copy_columns, x, out, 0)
    return out


@kernel
def copy_columns(part: int, team: Array, threads: int, x: Array, out: Array, first_column: int) -> None:
    """Copy x into the columns of `out` from `first_column` on, as far as it fits."""
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(x), part, parts):
        target = out[token, first_column : first_column + x.shape[1]]
        for i in range(len(target)):
            target[i] = x[token, i]
