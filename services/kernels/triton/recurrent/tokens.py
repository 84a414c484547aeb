"""What prefill and decode both compute for a token: its convolution, its gates, and its gated norm."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.recurrent import L2NORM_EPSILON

_L2NORM_EPSILON = tl.constexpr(L2NORM_EPSILON)


class Weights(NamedTuple):
    """Those of a Recurrence."""

    convolution: Tensor
    convolution_bias: Tensor | None
    decay_rate: Tensor
    step_bias: Tensor
    least_step: float
    skip: Tensor | None
    norm_weight: Tensor
    norm_epsilon: float


class Inputs(NamedTuple):
    """One sequence's inputs to the convolution. Token 0 is the step's first, and the tail has those before it."""

    projected: tl.tensor
    """Points to the row of token 0."""
    length: tl.tensor
    tail: tl.tensor
    has_past: tl.tensor


class Channels(NamedTuple):
    """Some channels of one key head."""

    in_row: tl.tensor
    in_tail: tl.tensor
    inside: tl.tensor


@triton.jit
def key_channels(key_head: tl.tensor, which: tl.tensor, SHAPE: tl.constexpr) -> Channels:
    """Those of q if `which` is 0, and of k if it is 1."""
    dims = tl.arange(0, SHAPE.padded_key)
    in_row = (which * SHAPE.key_heads + key_head) * SHAPE.key_size + dims
    return Channels(in_row, which * SHAPE.key_size + dims, dims < SHAPE.key_size)


@triton.jit
def value_channels(head: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> Channels:
    in_row = 2 * SHAPE.key_heads * SHAPE.key_size + head * SHAPE.value_size + columns
    in_tail = 2 * SHAPE.key_size + head % SHAPE.heads_per_key * SHAPE.value_size + columns
    return Channels(in_row, in_tail, columns < SHAPE.value_size)


@triton.jit
def _load_inputs(inputs: Inputs, tokens: tl.tensor, channels: Channels, SHAPE: tl.constexpr) -> tl.tensor:
    """Load (tokens, channels), from the step or from the tail. Before and after the sequence they are zeros."""
    tokens = tokens[:, None]
    inside = channels.inside[None, :]
    rows = inputs.projected + tokens.to(tl.int64) * SHAPE.projected_width
    fresh = tl.load(rows + channels.in_row[None, :], inside & (tokens >= 0) & (tokens < inputs.length), 0.0)
    tail_rows = inputs.tail + (tokens + SHAPE.tail_tokens) * SHAPE.tail_channels
    kept = tl.load(tail_rows + channels.in_tail[None, :], inside & (tokens < 0) & inputs.has_past, 0.0)
    return tl.where(tokens < 0, kept, fresh)


@triton.jit
def convolve_tokens(
    inputs: Inputs, tokens: tl.tensor, channels: Channels, weights: Weights, SHAPE: tl.constexpr
) -> tl.tensor:
    """Return float32 (tokens, channels), with zeros in the channels that pad it."""
    total = tl.zeros((tokens.shape[0], channels.in_row.shape[0]), tl.float32)
    for tap in tl.static_range(SHAPE.tail_tokens + 1):
        factors = tl.load(weights.convolution + tap * SHAPE.channels + channels.in_row, channels.inside, 0.0)
        earlier = tokens + (tap - SHAPE.tail_tokens)
        total += factors[None, :] * _load_inputs(inputs, earlier, channels, SHAPE).to(tl.float32)
    return _activated(total, channels, weights)


@triton.jit
def convolve_token(
    inputs: Inputs, token: tl.tensor, channels: Channels, weights: Weights, SHAPE: tl.constexpr
) -> tl.tensor:
    """The same for a single token. It loads all taps as one tile: given single rows, Triton would have each
    thread repeat the work for all the channels that it needs later.
    """
    taps = tl.arange(0, SHAPE.padded_width)
    places = weights.convolution + taps[:, None] * SHAPE.channels + channels.in_row[None, :]
    factors = tl.load(places, (taps <= SHAPE.tail_tokens)[:, None] & channels.inside[None, :], 0.0)
    window = _load_inputs(inputs, token + taps - SHAPE.tail_tokens, channels, SHAPE).to(tl.float32)
    return _activated(tl.sum(factors * window, 0)[None, :], channels, weights)


@triton.jit
def _activated(total: tl.tensor, channels: Channels, weights: Weights) -> tl.tensor:
    if weights.convolution_bias is not None:
        total += tl.load(weights.convolution_bias + channels.in_row, channels.inside, 0.0)[None, :]
    return _silu(total)


@triton.jit
def scale_keys(keys: tl.tensor, which: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Scale rows of q or k, as `key_channels` chooses, if the rule does."""
    if SHAPE.is_delta:
        squared_norms = tl.sum(keys * keys, 1) + _L2NORM_EPSILON
        keys *= tl.rsqrt(tl.where(which == 0, squared_norms * SHAPE.key_size, squared_norms))[:, None]
    return keys


@triton.jit
def advance_tail(inputs: Inputs, channels: Channels, SHAPE: tl.constexpr) -> None:
    """Keep the sequence's last inputs. No other program may be reading these channels of the tail."""
    rows = tl.arange(0, SHAPE.padded_width)
    newest = _load_inputs(inputs, inputs.length - SHAPE.tail_tokens + rows, channels, SHAPE)
    tl.debug_barrier()  # Other threads have been reading what this one overwrites.
    places = inputs.tail + rows[:, None] * SHAPE.tail_channels + channels.in_tail[None, :]
    tl.store(places, newest, (rows < SHAPE.tail_tokens)[:, None] & channels.inside[None, :])


@triton.jit
def gates_of(rows: tl.tensor, head: tl.tensor, weights: Weights, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the logarithm of a head's decay, and the rate at which it writes. `rows` points to projected rows."""
    a = tl.load(rows + SHAPE.gates_start + head).to(tl.float32)
    step = _softplus(a + tl.load(weights.step_bias + head))
    if SHAPE.is_delta:
        rate = tl.sigmoid(tl.load(rows + SHAPE.gates_start + SHAPE.value_heads + head).to(tl.float32))
    else:
        step = tl.maximum(step, weights.least_step)
        rate = step
    return step * tl.load(weights.decay_rate + head), rate


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round away most of a very small number.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def gated_norm(
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    size: int,
    weights: Weights,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Gate y, and normalize each of its rows, which have `size` elements and then zeros. All is in two dimensions."""
    gates = _silu(tl.load(rows + SHAPE.channels + columns, inside, 0.0).to(tl.float32))
    if not SHAPE.is_delta:
        y *= gates
    y *= tl.rsqrt(tl.sum(y * y, 1) / size + weights.norm_epsilon)[:, None]
    y *= tl.load(weights.norm_weight + columns, inside, 0.0)
    if SHAPE.is_delta:
        y *= gates
    return y
