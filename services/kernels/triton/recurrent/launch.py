"""Launches the recurrent kernels. Nothing here reads device memory, so a step can be captured in a graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from transom.services.kernels.batch import Batch
from transom.services.kernels.recurrent import DraftRuns, DraftUpdates, Recurrence
from transom.services.kernels.triton.recurrent import decode, prefill
from transom.services.kernels.triton.recurrent.drafts import Drafts, keep_drafts
from transom.services.kernels.triton.recurrent.prefill import Chunks
from transom.services.kernels.triton.recurrent.state import BlockShape, Geometry, States
from transom.services.kernels.triton.recurrent.tokens import Weights
from transom.services.kernels.triton.tiles import SMALLEST_TILE, padded

_STATE_IN_A_WARP = 2048  # 64 registers of each thread
_STEP_WARPS = 4
_WEIGHING_REGISTERS = 168  # Left to itself, ptxas spills to stay within 128.
_SCAN_STAGES = 2
_CONVOLVED_ROWS = 16
_NORMALIZED_AT_ONCE = 1024

_Slot = tuple[States, int, int, int]


class _Tiles(NamedTuple):
    """How a prefill is cut. A test reads ptxas's report, and fails if a choice spills registers."""

    operand: torch.dtype
    precision: str
    """Of products whose operands are float32."""
    chunk: int
    columns: int
    warps: int


def _prefill_tiles(dtype: torch.dtype, shape: Geometry) -> _Tiles:
    if dtype == torch.bfloat16:
        warps = 4 if shape.padded_key <= 128 else 8
        return _Tiles(dtype, "tf32", chunk=32, columns=min(32, shape.padded_value), warps=warps)
    # A state can outgrow float16's range, so that type multiplies in TF32, which is as precise.
    precision = "tf32" if dtype == torch.float16 else "ieee"
    return _Tiles(torch.float32, precision, chunk=16, columns=16, warps=8)


class TritonRecurrent:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def scan(self, projected: Tensor, layer: Recurrence[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        pools = (pool.view(torch.float32), pool.view(self._dtype))
        states = States(*pools, batch.page_table, batch.table_offsets, batch.positions, batch.query_starts)
        group_start = layer.slot.group * batch.table_offsets.shape[1]
        slot = (states, group_start, layer.slot.first_matrix, layer.slot.first_tail)
        shape = _geometry(layer, states, projected)
        weights = Weights(*(getattr(layer, name) for name in Weights._fields))
        out = projected.new_empty(len(projected), layer.value_heads * layer.value_size)
        if batch.decodes:
            drafts = (
                None
                if layer.drafts is None or batch.draft_depths is None
                else _drafts(layer.drafts, batch.draft_depths)
            )
            _decode(slot, projected, weights, batch.decodes, drafts, shape, out)
        if batch.decodes < len(projected):
            _prefill(slot, projected, weights, batch, shape, out)
        return out

    def keep_drafts(
        self, drafts: DraftUpdates[Tensor], runs: DraftRuns[Tensor], last_rows: Tensor, pool: Tensor
    ) -> None:
        states = States(pool.view(torch.float32), pool.view(self._dtype), runs.pages)
        shape = _block_shape(drafts, states)
        streams, pages_per_block = runs.pages.shape
        columns = _step_columns(shape)
        tiles = drafts.updates.shape[1] * cdiv(shape.value_size, columns)
        keep_drafts[tiles, streams](
            states, pages_per_block, _drafts(drafts), runs.first_rows, last_rows, shape, columns, num_warps=_STEP_WARPS
        )


def _drafts(drafts: DraftUpdates[Tensor], depths: Tensor | None = None) -> Drafts:
    return Drafts(depths, drafts.inputs, drafts.keys, drafts.updates, drafts.decays, tails=drafts.keys.shape[1])


def _block_shape(drafts: DraftUpdates[Tensor], states: States) -> BlockShape:
    _, tails, key_size = drafts.keys.shape
    _, matrices, value_size = drafts.updates.shape
    return BlockShape(
        heads_per_key=matrices // tails,
        key_size=key_size,
        padded_key=padded(key_size),
        value_size=value_size,
        padded_value=padded(value_size),
        tail_tokens=drafts.tail_tokens,
        padded_width=next_power_of_2(drafts.tail_tokens + 1),
        tail_channels=drafts.inputs.shape[2],
        page_floats=states.matrices.stride(0),
        page_items=states.tails.stride(0),
        matrices_per_page=drafts.slot.matrices_per_page,
        tails_per_page=drafts.slot.tails_per_page,
        tail_column=drafts.slot.tail_column,
    )


def _step_columns(shape: Geometry | BlockShape) -> int:
    return min(shape.padded_value, max(SMALLEST_TILE, _STEP_WARPS * _STATE_IN_A_WARP // shape.padded_key))


def _geometry(layer: Recurrence[Tensor], states: States, projected: Tensor) -> Geometry:
    width, channels = layer.convolution.shape
    return Geometry(
        is_delta=layer.rule == "delta",
        key_heads=layer.key_heads,
        value_heads=layer.value_heads,
        heads_per_key=layer.heads_per_key,
        key_size=layer.key_size,
        padded_key=padded(layer.key_size),
        value_size=layer.value_size,
        padded_value=padded(layer.value_size),
        tail_tokens=width - 1,
        padded_width=next_power_of_2(width),
        tail_channels=layer.tail_channels,
        channels=channels,
        gates_start=channels + layer.value_heads * layer.value_size,
        projected_width=projected.shape[1],
        page_floats=states.matrices.stride(0),
        page_items=states.tails.stride(0),
        matrices_per_page=layer.slot.matrices_per_page,
        tails_per_page=layer.slot.tails_per_page,
        tail_column=layer.slot.tail_column,
    )


def _decode(
    slot: _Slot, projected: Tensor, weights: Weights, decodes: int, drafts: Drafts | None, shape: Geometry, out: Tensor
) -> None:
    if shape.is_delta:
        warps = min(16, cdiv(shape.padded_key * shape.padded_value, _STATE_IN_A_WARP))
        decode.step_delta[shape.key_heads, decodes](
            *slot, projected, weights, out, decodes, drafts, shape, num_warps=warps
        )
        if drafts is not None:
            grid = (shape.value_heads, decodes)
            decode.step_delta_drafts[grid](*slot, projected, weights, out, drafts, shape, num_warps=warps)
        return
    y = out.new_empty((decodes, out.shape[1]), dtype=torch.float32)
    columns = _step_columns(shape)
    tiles = shape.value_heads * cdiv(shape.value_size, columns)
    warps = _STEP_WARPS if drafts is None else 2 * _STEP_WARPS  # The loop over drafts takes registers too.
    decode.step_mamba2[tiles, decodes](*slot, projected, weights, y, drafts, shape, columns, num_warps=warps)
    norm_size = next_power_of_2(shape.heads_per_key * shape.value_size)
    decode.finish_mamba2[shape.key_heads, decodes](*slot, projected, weights, y, out, drafts, shape, norm_size)


def _prefill(
    slot: _Slot, projected: Tensor, weights: Weights, batch: Batch[Tensor], shape: Geometry, out: Tensor
) -> None:
    tokens = len(projected)
    decodes = batch.decodes
    sequences = len(batch.query_starts) - 1
    tiles = _prefill_tiles(projected.dtype, shape)
    scores = out.new_empty((tokens, shape.value_heads, tiles.chunk), dtype=tiles.operand)
    chunks = Chunks(
        qkv=scores.new_empty(tokens, shape.channels),
        scores=scores,
        solve=torch.empty_like(scores, dtype=torch.float32) if shape.is_delta else None,
        decays=scores.new_empty((tokens, shape.value_heads, 2), dtype=torch.float32),
        y=scores.new_empty(out.shape),
    )

    def most_tiles(rows: int) -> int:
        """As in attention's prefill, sequence s owns the tiles from `query_starts[s] // rows + s`."""
        return tokens // rows + sequences - (decodes // rows + decodes)

    rows = max(_CONVOLVED_ROWS, shape.padded_width)
    prefill.convolve[most_tiles(rows), 2 * shape.key_heads + shape.value_heads](
        *slot, projected, weights, chunks.qkv, decodes, sequences, shape, rows
    )
    prefill.weigh_chunks[most_tiles(tiles.chunk), shape.value_heads](
        chunks,
        projected,
        weights,
        batch.query_starts,
        decodes,
        sequences,
        shape,
        tiles.chunk,
        tiles.precision,
        maxnreg=_WEIGHING_REGISTERS,
    )
    prefill.scan_chunks[shape.value_heads * cdiv(shape.value_size, tiles.columns), sequences - decodes](
        *slot,
        chunks,
        decodes,
        shape,
        tiles.chunk,
        tiles.columns,
        tiles.precision,
        num_warps=tiles.warps,
        num_stages=_SCAN_STAGES,
    )
    norm_size = shape.value_size * (1 if shape.is_delta else shape.heads_per_key)
    padded_norm = next_power_of_2(norm_size)
    norms = cdiv(_NORMALIZED_AT_ONCE, padded_norm)
    prefill.normalize[tokens - decodes, cdiv(out.shape[1], norms * norm_size)](
        chunks.y, projected, weights, out, decodes, shape, norm_size, padded_norm, norms
    )
