"""Launches the Triton kernels. Nothing here reads device memory, so a step can be captured in a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.runtime import driver

from transom.services.kernels.activations import Activation
from transom.services.kernels.backend import Attention, Norm
from transom.services.kernels.batch import Batch
from transom.services.kernels.torch.backend import TorchBackend, TorchStack
from transom.services.kernels.triton import attention, rows, runs, tiles
from transom.services.kernels.triton.tiles import Chip

_NO_WINDOW = 1 << 30
_COLUMNS_AT_ONCE = 1024
_HEADS_AT_ONCE = 8
_SPLITS_AT_ONCE = 16
_RUN_ROWS, _RUN_COLUMNS, _RUN_DEPTH_BYTES = 64, 128, 128
# Few processors, since the interpreter runs programs one after another.
_INTERPRETER = Chip(shared_bytes=99 << 10, processors=2)


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    properties = driver.active.utils.get_device_properties(device.index)
    return Chip(properties["max_shared_mem"], properties["multiprocessor_count"])


class TritonStack(TorchStack):
    def multiply_runs(self, x: Tensor, starts: Tensor) -> Tensor:
        count, outputs, inputs = self.weights.shape
        out = x.new_empty(len(x), outputs)
        most_tiles = min(len(x), len(x) // _RUN_ROWS + count)
        runs.multiply_runs[most_tiles, cdiv(outputs, _RUN_COLUMNS)](
            *(x, self.weights, self.bias, starts, out),
            *(count, next_power_of_2(count), outputs, inputs),
            *(_RUN_ROWS, _RUN_COLUMNS, _RUN_DEPTH_BYTES // x.itemsize),
        )
        return out


class TritonBackend(TorchBackend):
    """Plain matrix products stay with torch, and so with cuBLAS. All arrays are contiguous."""

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> TritonStack:
        plain = super().stack(count, parts_of, bias)
        return TritonStack(plain.weights, plain.bias)

    def norm(self, x: Tensor, norm: Norm[Tensor], update: Tensor | None = None) -> Tensor:
        out, (tokens, width) = torch.empty_like(x), x.shape
        padded = next_power_of_2(width)
        warps = min(16, cdiv(padded, 256))
        rows.norm[tokens,](x, update, norm.weight, norm.bias, out, norm.epsilon, width, padded, num_warps=warps)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        tokens, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
        out, grid = x.new_empty(tokens, width), (tokens, cdiv(width, _COLUMNS_AT_ONCE))
        rows.activate[grid](x, out, width, _COLUMNS_AT_ONCE, gated, activation)
        return out

    def store(self, qkv: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        queries = qkv.new_empty(len(qkv), layer.query_heads * pool.shape[-1])
        norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if layer.query_norm is not None and layer.key_norm is not None:
            norms = (layer.query_norm.weight, layer.key_norm.weight, layer.query_norm.epsilon)
        grid = (len(qkv), cdiv(layer.query_heads + pool.shape[3] * pool.shape[1], _HEADS_AT_ONCE))
        paging = _paging(layer, batch, pool)
        rows.store[grid](qkv, queries, *norms, layer.rotation, batch.sequence_of_token, *paging, _HEADS_AT_ONCE)
        return queries

    def attend(self, queries: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        out = queries.new_empty(len(queries), layer.query_heads * _value_size(layer, pool))
        if batch.decodes:
            self._decode(queries, out, layer, batch, pool)
        if batch.decodes < len(queries):
            self._prefill(queries, out, layer, batch, pool)
        return out

    def _decode(
        self, queries: Tensor, out: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        kv_heads, size, heads = pool.shape[1], _value_size(layer, pool), batch.decodes * layer.query_heads
        tile = tiles.decode_tiles(self._chip, _padded(size), pool.itemsize, layer.query_heads // kv_heads)
        head_tiles = kv_heads * cdiv(layer.query_heads // kv_heads, tile.rows)
        splits = tiles.decode_splits(self._chip, batch.decodes * head_tiles, layer.window, tile.keys)
        parts = queries.new_empty(heads, splits, size, dtype=torch.float32)
        log_totals = queries.new_empty(heads, splits, dtype=torch.float32)
        attention.decode[batch.decodes, head_tiles, splits](
            queries, parts, log_totals, *_scoring(layer), *_paging(layer, batch, pool), **_launch_options(tile)
        )
        attention.combine[heads,](
            *(parts, log_totals, out, layer.sinks, splits),
            *(layer.query_heads, size, _padded(size), tiles.MOST_SPLITS, _SPLITS_AT_ONCE),
        )

    def _prefill(
        self, queries: Tensor, out: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        tile = tiles.prefill_tiles(self._chip, _padded(_value_size(layer, pool)), pool.itemsize)
        decodes, sequences = batch.decodes, len(batch.query_starts) - 1
        tile_count = len(queries) // tile.rows + sequences - (decodes // tile.rows + decodes)
        attention.prefill[tile_count * layer.query_heads,](
            *(queries, out, layer.sinks, batch.query_starts, decodes, sequences),
            *_scoring(layer),
            *_paging(layer, batch, pool),
            **_launch_options(tile),
        )


def _value_size(layer: Attention[Tensor], pool: Tensor) -> int:
    return layer.latent_size or pool.shape[-1]


def _padded(head_size: int) -> int:
    return max(tiles.SMALLEST_TILE, 1 << (head_size - 1).bit_length())


def _scoring(layer: Attention[Tensor]) -> tuple[int, float, float | None]:
    soft_cap = None if layer.soft_cap is None else float(layer.soft_cap)
    return min(layer.window or _NO_WINDOW, _NO_WINDOW), float(layer.scale), soft_cap


def _paging(layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> tuple[Any, ...]:
    """The arguments from `positions` to `PADDED_TAIL`, which every kernel that touches the pool takes."""
    slot, (_, kv_heads, layers, _, block, width) = layer.slot, pool.shape
    size = _value_size(layer, pool)
    return (
        *(batch.positions, pool, batch.table_offsets, batch.page_table),
        *(slot.group * batch.table_offsets.shape[1], slot.pages_per_block, slot.column, slot.layer),
        *(layer.query_heads, kv_heads, layers, block, size, _padded(size), width - size, _padded(width - size)),
    )


def _launch_options(tile: tiles.Tiles) -> dict[str, int]:
    # Triton shares its stages between two dependent loads: the pages' numbers, and then the pages.
    return {"ROWS": tile.rows, "KEYS": tile.keys, "num_warps": tile.warps, "num_stages": 2 * tile.buffers - 1}
