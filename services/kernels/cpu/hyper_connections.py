"""The `HyperConnectionKernels` with Numba. Each stream is projected by itself, so that one token occupies threads."""

import numpy as np
import torch
from numpy import float32
from torch.nn import functional

from transom.services.kernels.cpu.intrinsics import PANEL, TILE_ROWS, fma, largest, multiply_tile, total
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.rows import copy_columns, exp, rms_norm
from transom.services.kernels.cpu.team import UNSPLIT, Team, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.hyper_connections import HyperConnection, ResidualRow

_COLUMNS_AT_ONCE = 512  # of every stream, whose copies stay in the first-level cache


class CpuReader:
    def __init__(self, connection: HyperConnection, norm_weight: Array, norm_epsilon: float, team: Team) -> None:
        self._team = team
        self._row = connection.row(len(norm_weight))
        streams, width = self._row
        padded = functional.pad(connection.projection, (0, 0, 0, -len(connection.projection) % PANEL))
        by_stream = padded.reshape(-1, PANEL, streams, width).permute(2, 0, 3, 1)
        self._panels = by_stream.flatten(2).numpy().copy()
        self._affine = torch.stack([connection.scale_of_each_logit(streams), connection.bias]).numpy()
        self._norm_weight = norm_weight
        self._epsilons = (float(connection.input_epsilon), float(connection.epsilon), float(norm_epsilon))
        self._sinkhorn_rounds = connection.sinkhorn_rounds

    def __call__(self, residual: Array, update: Array | None) -> Array:
        team = self._team
        tokens = len(residual)
        streams, width = self._row
        first_gate = self._row.first_gate
        if update is not None:
            copies = np.empty((team.most_threads, streams, _COLUMNS_AT_ONCE), np.float32)
            team.launch(_expand, residual, first_gate, update, copies)
        products = np.empty((tokens, streams, self._panels.shape[1] * PANEL), np.float32)
        team.launch(_project, residual, self._panels, products)
        out = np.empty((tokens, width), np.float32)
        team.launch(
            _collapse,
            residual,
            first_gate,
            products,
            self._affine,
            self._norm_weight,
            self._epsilons,
            self._sinkhorn_rounds,
            np.empty((team.most_threads, width), np.float32),
            out,
        )
        return out


class CpuHyperConnections:
    def __init__(self, team: Team) -> None:
        self._team = team

    def spread(self, embeddings: Array, streams: int) -> Array:
        tokens, width = embeddings.shape
        residual = np.empty((tokens, ResidualRow(streams, width).size(embeddings.itemsize)), np.float32)
        for stream in range(streams):
            self._team.launch(copy_columns, embeddings, residual, stream * width)
        return residual

    def reader(self, connection: HyperConnection, norm_weight: Array, norm_epsilon: float) -> CpuReader:
        return CpuReader(connection, norm_weight, norm_epsilon, self._team)


@kernel
def _expand(
    part: int, team: Array, threads: int, residual: Array, first_gate: int, update: Array, copies: Array
) -> None:
    """Mix the streams in place, and add the update. `copies` is scratch for each part."""
    tokens, width = update.shape
    pieces = (width + _COLUMNS_AT_ONCE - 1) // _COLUMNS_AT_ONCE
    parts = min(threads, tokens * pieces)
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    before = copies[part]
    streams = len(before)
    for task in share(tokens * pieces, part, parts):
        token = task // pieces
        first = task % pieces * _COLUMNS_AT_ONCE
        own_update = update[token, first : first + _COLUMNS_AT_ONCE]
        gates = residual[token, first_gate:]
        for stream in range(streams):
            values = residual[token, stream * width + first :]
            for i in range(len(own_update)):
                before[stream, i] = values[i]
        for stream in range(streams):
            values = residual[token, stream * width + first :]
            post = gates[stream]
            for i in range(len(own_update)):
                values[i] = post * own_update[i]
            for source in range(streams):
                mixing = gates[(1 + source) * streams + stream]
                for i in range(len(own_update)):
                    values[i] = fma(mixing, before[source, i], values[i])


@kernel
def _project(part: int, team: Array, threads: int, residual: Array, panels: Array, products: Array) -> None:
    """Multiply each stream by its columns of the projection. `panels` has the axes (stream, panel, weight)."""
    tokens, streams, padded_logits = products.shape
    tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
    parts = min(threads, streams * tiles)
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    width = panels.shape[2] // PANEL
    for task in share(streams * tiles, part, parts):
        stream = task // tiles
        token = task % tiles * TILE_ROWS
        rows = min(TILE_ROWS, tokens - token)
        values = residual[token, stream * width :]
        for panel in range(panels.shape[1]):
            weights = panels[stream, panel]
            result = products[token, stream, panel * PANEL :]
            multiply_tile(
                rows, width, values, residual.shape[1], weights, PANEL, result, streams * padded_logits, False
            )


@helper
def _sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


@helper
def _divide_by_sum(values: Array, epsilon: float32) -> None:
    divisor = float32(0)
    for value in values:
        divisor += value
    for i in range(len(values)):
        values[i] /= divisor + epsilon


@helper
def _sinkhorn(logits: Array, streams: int, epsilon: float32, rounds: int, mixing: Array) -> None:
    """`logits` and `mixing` are flat, row after row."""
    cells = streams * streams
    for first in range(0, cells, streams):
        peak = largest(logits[first : first + streams])
        for cell in range(first, first + streams):
            mixing[cell] = exp(logits[cell] - peak)
        _divide_by_sum(mixing[first : first + streams], float32(0))
    for cell in range(cells):
        mixing[cell] += epsilon
    for done in range(max(1, rounds)):
        if done:
            for first in range(0, cells, streams):
                _divide_by_sum(mixing[first : first + streams], epsilon)
        for column in range(streams):
            _divide_by_sum(mixing[column:cells:streams], epsilon)


@helper
def _inverse_rms(row: Array, streams: int, epsilon: float32, scratch: Array) -> float32:
    """Of all streams together. `scratch` is as wide as one."""
    width = len(scratch)
    squares = float32(0)
    for stream in range(streams):
        values = row[stream * width :]
        for i in range(width):
            scratch[i] = values[i] * values[i]
        squares += total(scratch)
    return float32(float32(1) / np.sqrt(squares / float32(streams * width) + epsilon))


@kernel
def _collapse(
    part: int,
    team: Array,
    threads: int,
    residual: Array,
    first_gate: int,
    products: Array,
    affine: Array,
    norm_weight: Array,
    epsilons: tuple[float, float, float],
    sinkhorn_rounds: int,
    scratch: Array,
    out: Array,
) -> None:
    """Write each token's gates and its input. `affine` has the logits' scales and their bias. Overwrites `products`."""
    tokens, streams, _ = products.shape
    parts = min(threads, tokens)
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    width = len(norm_weight)
    input_epsilon, epsilon, norm_epsilon = float32(epsilons[0]), float32(epsilons[1]), float32(epsilons[2])
    collapsed = scratch[part]
    for token in share(tokens, part, parts):
        row = residual[token]
        inverse_rms = _inverse_rms(row, streams, input_epsilon, collapsed)
        logits = products[token, 0, : affine.shape[1]]
        for i in range(len(logits)):
            for stream in range(1, streams):
                logits[i] += products[token, stream, i]
            logits[i] = fma(logits[i] * inverse_rms, affine[0, i], affine[1, i])

        if len(logits) > streams:
            for stream in range(streams):
                row[first_gate + stream] = float32(2) * _sigmoid(logits[streams + stream])
            _sinkhorn(logits[2 * streams :], streams, epsilon, sinkhorn_rounds, row[first_gate + streams :])

        for i in range(width):
            collapsed[i] = 0
        for stream in range(streams):
            pre = _sigmoid(logits[stream]) + epsilon
            values = row[stream * width :]
            for i in range(width):
                collapsed[i] = fma(pre, values[i], collapsed[i])
        rms_norm(collapsed, norm_weight, norm_epsilon, out[token])
