"""The `HyperConnectionKernels` in Triton: two launches, which read the streams twice and write them once.

The first adds the update and projects. It cuts the columns into slices, so that even a few tokens occupy many
processors. The second adds up the slices' sums, and does the rest with one program for each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from transom.services.kernels.hyper_connections import HyperConnection
from transom.services.kernels.torch.hyper_connections import TorchReader, gates_of, spread

__all__ = ["reader", "spread"]

_SMALLEST_DOT = 16
_TOKENS_AT_ONCE = 16
_COLUMNS_AT_ONCE = 32  # with 64, registers spill
_SLICE_COLUMNS = 128
_INFINITY = tl.constexpr(float("inf"))


class Sizes(NamedTuple):
    streams: int
    width: int
    logits: int
    slices: int
    row_stride: int
    gates_stride: int


class TritonReader(TorchReader):
    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        tokens = len(residual)
        streams, width = self._row
        logits = len(self._projection)
        slices = cdiv(width, _SLICE_COLUMNS)
        gates = gates_of(residual, self._row)
        sizes = Sizes(streams, width, logits, slices, residual.stride(0), gates.stride(0))
        products = gates.new_empty(tokens, slices, logits)
        squares = gates.new_empty(tokens, slices)
        expand_and_project[cdiv(tokens, _TOKENS_AT_ONCE), slices](
            residual,
            gates,
            update,
            self._projection,
            products,
            squares,
            tokens,
            sizes,
            PADDED_LOGITS=max(_SMALLEST_DOT, next_power_of_2(logits)),
            TOKENS=_TOKENS_AT_ONCE,
            COLUMNS=_COLUMNS_AT_ONCE,
            SLICE=_SLICE_COLUMNS,
            num_stages=1,
        )
        out = residual.new_empty(tokens, width)
        padded_width = next_power_of_2(width)
        collapse_streams[tokens,](
            residual,
            None if self._is_head else gates,
            products,
            squares,
            (self._scales, self._bias),
            self._norm_weight,
            out,
            (float(self._input_epsilon), float(self._epsilon), float(self._norm_epsilon)),
            sizes,
            ROUNDS=self._sinkhorn_rounds,
            PADDED_STREAMS=next_power_of_2(streams),
            PADDED_SLICES=next_power_of_2(slices),
            PADDED_WIDTH=padded_width,
            num_warps=min(8, cdiv(padded_width, 512)),
        )
        return out


def reader(connection: HyperConnection, norm_weight: Tensor, norm_epsilon: float) -> TritonReader:
    return TritonReader(connection, norm_weight, norm_epsilon)


@triton.jit(do_not_specialize=["tokens"])
def expand_and_project(
    residual: tl.tensor,
    gates: tl.tensor,
    update: tl.tensor,
    projection: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    tokens: tl.tensor,
    SIZES: tl.constexpr,
    PADDED_LOGITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Add `update`, which may be None, to a `SLICE` of columns of every stream. Write its products and its squares."""
    STREAMS: tl.constexpr = SIZES.streams
    WIDTH: tl.constexpr = SIZES.width
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    is_row = rows < tokens
    logits = tl.arange(0, PADDED_LOGITS)[None, :]
    is_logit = logits < SIZES.logits
    own_gates = gates + rows * SIZES.gates_stride
    total = tl.zeros((TOKENS, PADDED_LOGITS), tl.float32)
    total_squares = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, SLICE, COLUMNS):
        columns = tl.program_id(1) * SLICE + first + tl.arange(0, COLUMNS)
        inside = is_row & (columns < WIDTH)[None, :]
        first_stream = residual + rows * SIZES.row_stride + columns[None, :]
        if update is not None:
            own_update = tl.load(update + rows * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
            before: tl.tuple = ()
            for source in tl.static_range(STREAMS):
                before += (tl.load(first_stream + source * WIDTH, inside, 0.0),)
        # Unrolled, this loop would keep all gates and all addresses of weights in registers, and spill.
        for stream in range(STREAMS):
            if update is None:
                after = tl.load(first_stream + stream * WIDTH, inside, 0.0)
            else:
                mixed = tl.load(own_gates + stream, is_row, 0.0) * own_update
                for source in tl.static_range(STREAMS):
                    mixed += tl.load(own_gates + (1 + source) * STREAMS + stream, is_row, 0.0) * before[source]
                after = mixed.to(residual.dtype.element_ty)
                tl.store(first_stream + stream * WIDTH, after, inside)
            values = after.to(tl.float32)
            places = (logits * STREAMS + stream) * WIDTH + columns[:, None]
            weights = tl.load(projection + places, is_logit & (columns < WIDTH)[:, None], 0.0)
            total = tl.dot(values, weights, total, input_precision="tf32x3")
            total_squares += values * values
    sums = rows * SIZES.slices + tl.program_id(1)
    tl.store(products + sums * SIZES.logits + logits, total, is_row & is_logit)
    tl.store(squares + sums, tl.sum(total_squares, 1, keep_dims=True), is_row)


@triton.jit
def collapse_streams(
    residual: tl.tensor,
    gates: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    affine: tl.tuple,
    norm_weight: tl.tensor,
    out: tl.tensor,
    epsilons: tl.tuple,
    SIZES: tl.constexpr,
    ROUNDS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    PADDED_SLICES: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Write a token's input to `out`, and its gates unless those are None. `affine` is the logits' scales and bias."""
    STREAMS: tl.constexpr = SIZES.streams
    WIDTH: tl.constexpr = SIZES.width
    input_epsilon, epsilon, norm_epsilon = epsilons
    token = tl.program_id(0).to(tl.int64)
    slices = tl.arange(0, PADDED_SLICES)
    own_squares = tl.load(squares + token * SIZES.slices + slices, slices < SIZES.slices, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(own_squares) / (STREAMS * WIDTH) + input_epsilon)
    own_products = products + token * SIZES.slices * SIZES.logits
    streams = tl.arange(0, PADDED_STREAMS)
    is_stream = streams < STREAMS

    pre = tl.sigmoid(_logits(own_products, inverse_rms, affine, streams, is_stream, SIZES, PADDED_SLICES)) + epsilon
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    collapsed = tl.zeros((PADDED_WIDTH,), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(residual + token * SIZES.row_stride + stream * WIDTH + columns, inside, 0.0)
        collapsed += tl.sum(tl.where(streams == stream, pre, 0.0)) * values.to(tl.float32)
    collapsed *= tl.rsqrt(tl.sum(collapsed * collapsed) / WIDTH + norm_epsilon)
    collapsed *= tl.load(norm_weight + columns, inside, 0.0)
    tl.store(out + token * WIDTH + columns, collapsed.to(out.dtype.element_ty), inside)

    if gates is not None:
        own_gates = gates + token * SIZES.gates_stride
        post_logits = _logits(own_products, inverse_rms, affine, STREAMS + streams, is_stream, SIZES, PADDED_SLICES)
        tl.store(own_gates + streams, 2 * tl.sigmoid(post_logits), is_stream)
        cells = streams[:, None] * STREAMS + streams[None, :]
        is_cell = is_stream[:, None] & is_stream[None, :]
        mixing_logits = _logits(own_products, inverse_rms, affine, 2 * STREAMS + cells, is_cell, SIZES, PADDED_SLICES)
        tl.store(own_gates + STREAMS + cells, _sinkhorn(mixing_logits, is_stream, epsilon, ROUNDS), is_cell)


@triton.jit
def _logits(
    products: tl.tensor,
    inverse_rms: tl.tensor,
    affine: tl.tuple,
    wanted: tl.tensor,
    is_wanted: tl.tensor,
    SIZES: tl.constexpr,
    PADDED_SLICES: tl.constexpr,
) -> tl.tensor:
    """Add up a token's slices for the logits `wanted`, a tile of any shape."""
    scales, bias = affine
    slices = tl.arange(0, PADDED_SLICES)
    places = tl.expand_dims(wanted, -1) + slices * SIZES.logits
    total = tl.sum(tl.load(products + places, tl.expand_dims(is_wanted, -1) & (slices < SIZES.slices), 0.0), -1)
    return total * inverse_rms * tl.load(scales + wanted, is_wanted, 0.0) + tl.load(bias + wanted, is_wanted, 0.0)


@triton.jit
def _sinkhorn(logits: tl.tensor, is_stream: tl.tensor, epsilon: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    is_row, is_column = is_stream[:, None], is_stream[None, :]
    logits = tl.where(is_column, logits, -_INFINITY)
    powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    mixing = tl.where(is_row & is_column, powers / tl.sum(powers, 1, keep_dims=True) + epsilon, 0.0)
    # The padding is divided by 1, since epsilon may be 0.
    row_epsilon, column_epsilon = tl.where(is_row, epsilon, 1.0), tl.where(is_column, epsilon, 1.0)
    mixing /= tl.sum(mixing, 0, keep_dims=True) + column_epsilon
    for _ in range(ROUNDS - 1):
        mixing /= tl.sum(mixing, 1, keep_dims=True) + row_epsilon
        mixing /= tl.sum(mixing, 0, keep_dims=True) + column_epsilon
    return mixing
