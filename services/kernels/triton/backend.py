"""Launches the Triton kernels. Nothing here reads device memory, so a step can be captured in a graph."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.runtime import driver

from transom.services.kernels.activations import Activation
from transom.services.kernels.backend import Attention, Norm, Stack
from transom.services.kernels.batch import Batch
from transom.services.kernels.hyper_connections import HyperConnectionKernels
from transom.services.kernels.moe import MoeKernels
from transom.services.kernels.quantization.weights import QuantizedWeight
from transom.services.kernels.torch.backend import TorchBackend, TorchStack, head_size_of
from transom.services.kernels.triton import (
    attention,
    cache_write,
    decode,
    expanded,
    hyper_connections,
    moe,
    prefill,
    rows,
    runs,
    tiles,
)
from transom.services.kernels.triton.lora import TritonLora
from transom.services.kernels.triton.paging import Geometry, paging_arguments
from transom.services.kernels.triton.partials import empty_output, merge_stripes
from transom.services.kernels.triton.quantized.matrices import PackedExperts, PackedMatrix
from transom.services.kernels.triton.recurrent import TritonRecurrent
from transom.services.kernels.triton.rotation import rotate_heads
from transom.services.kernels.triton.sparse import TritonSparse
from transom.services.kernels.triton.tiles import MOST_REGISTERS, Chip, launch_options

_NO_WINDOW = 1 << 30
_COLUMNS_AT_ONCE = 1024
_HEADS_AT_ONCE = 8
_KEYS_IN_A_SLICE = 2048  # 128 MiB, expanded into DeepSeek V3's 128 heads
# Few processors, since the interpreter runs programs one after another.
_INTERPRETER = Chip(shared_bytes=99 << 10, processors=2)


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    properties = driver.active.utils.get_device_properties(device.index)
    major, _ = torch.cuda.get_device_capability(device)
    return Chip(properties["max_shared_mem"], properties["multiprocessor_count"], has_wgmma=major == 9)


class TritonStack(TorchStack):
    def multiply_runs(self, x: Tensor, starts: Tensor) -> Tensor:
        count, outputs, inputs = self.weights.shape
        out = x.new_empty(len(x), outputs)
        tile = runs.choose_tile(len(x), count, outputs)
        band, bands = runs.bands_of(runs.most_tiles(len(x), count, tile.rows))
        runs.multiply_runs[band, cdiv(outputs, tile.columns), bands](
            x,
            self.weights,
            self.bias,
            starts,
            out,
            RUNS=count,
            OUTPUTS=outputs,
            INPUTS=inputs,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth_bytes // x.itemsize,
            maxnreg=MOST_REGISTERS if x.itemsize > 2 else None,
        )
        return out


class TritonBackend(TorchBackend):
    """Plain matrix products stay with torch, and so with cuBLAS. All arrays but the pool are contiguous."""

    moe: MoeKernels[Tensor] = moe
    hyper_connections: HyperConnectionKernels[Tensor] = hyper_connections

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip
        self.recurrent = TritonRecurrent(dtype)
        self.sparse = TritonSparse(device, chip)
        self.lora = TritonLora(device, dtype)

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> TritonStack:
        plain = super().stack(count, parts_of, bias)
        return TritonStack(plain.weights, plain.bias)

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> PackedMatrix:
        return PackedMatrix(weight, bias, self.device, self.dtype, self._chip)

    def quantized_experts(
        self, count: int, weight_of: Callable[[int], QuantizedWeight], bias: Tensor | None
    ) -> PackedExperts:
        return PackedExperts(count, weight_of, bias, self.device, self.dtype, self._chip)

    def norm(self, x: Tensor, norm: Norm[Tensor], update: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        out = torch.empty_like(x)
        padded = next_power_of_2(width)
        warps = min(16, cdiv(padded, 256))
        rows.norm[tokens,](x, update, norm.weight, norm.bias, out, norm.epsilon, width, padded, num_warps=warps)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool, limit: float | None = None) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        return _activated(x, width, activation, x if gated else None, first_up=width, limit=limit)

    def activate_times(self, x: Tensor, activation: Activation, factors: Tensor, first_column: int) -> Tensor:
        return _activated(x, x.shape[1], activation, factors, first_column)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        out = torch.empty_like(x)
        rows.gate[_grid_over(x)](x, logits, out, x.shape[1], logits.shape[1], _COLUMNS_AT_ONCE)
        return out

    def add(self, x: Tensor, update: Tensor, scale: float) -> None:
        rows.add[_grid_over(x)](x, update, float(scale), x.shape[1], _COLUMNS_AT_ONCE)

    def sum_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        sums = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        rows.sum_squares[len(qkv), 2](qkv, sums, qkv.shape[1], *widths, _COLUMNS_AT_ONCE)
        return sums

    def normalize_by(self, qkv: Tensor, sums: Tensor, widths: tuple[int, int], ranks: int, norm: Norm[Tensor]) -> None:
        grid = (len(qkv), cdiv(sum(widths), _COLUMNS_AT_ONCE))
        rows.normalize_by[grid](qkv, sums, norm.weight, norm.epsilon, ranks, qkv.shape[1], *widths, _COLUMNS_AT_ONCE)

    def store(self, qkv: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        queries = qkv.new_empty(len(qkv), layer.query_heads * head_size_of(layer, pool))
        norms = (layer.query_norm, layer.key_norm, layer.value_norm)
        shape = _geometry(layer, pool)
        heads = shape.query_heads + (shape.sides * shape.kv_heads if layer.stores_kv else 0)
        rotated_pairs = 0 if layer.rotation is None else layer.rotation.shape[1] // 2
        codes = 0 if layer.kv_format is None else layer.kv_format.codes
        cache_write.store[len(qkv), cdiv(heads, _HEADS_AT_ONCE)](
            *paging_arguments(layer.slot, batch, pool),
            qkv,
            queries,
            *[None if norm is None else norm.weight for norm in norms],
            0.0 if layer.query_norm is None else layer.query_norm.epsilon,
            layer.rotation,
            layer.query_scales,
            layer.kv_scales,
            batch.sequence_of_token,
            shape,
            cache_write.Projected(qkv.shape[1], heads, layer.projects_values, rotated_pairs, codes),
            _HEADS_AT_ONCE,
            maxnreg=MOST_REGISTERS if shape.is_cut else None,
        )
        return queries

    def attend(self, queries: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        value_size = layer.latent_size or head_size_of(layer, pool)
        out = empty_output(queries, layer.query_heads, value_size, layer.stripe)
        if layer.stripe is not None:
            layer = replace(layer, sinks=None)  # The merge adds them.
        if batch.decodes:
            self._decode(queries, out, layer, batch, pool)
        if batch.decodes < len(queries):
            self._prefill(queries, out, layer, batch, pool)
        return out

    def merge_partials(self, partials: Tensor, sinks: Tensor | None) -> Tensor:
        ranks, tokens, heads, width = partials.shape
        size = width - 1
        out = partials.new_empty(tokens, heads * size, dtype=self.dtype)
        padded = tiles.padded(size)
        heads_at_once = cdiv(_COLUMNS_AT_ONCE, padded)
        merge_stripes[cdiv(tokens * heads, heads_at_once),](
            out, partials, sinks, tokens * heads, ranks, heads, size, padded, heads_at_once
        )
        return out

    def store_latents(
        self, queries: Tensor, cached: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        self.store(cached, replace(layer, query_heads=0), batch, pool)
        assert layer.rotation is not None
        rotate_heads(queries, layer.rotation, batch.positions)

    def attend_expanded(
        self,
        queries: Tensor,
        absorbed_keys: Stack[Tensor],
        values: Stack[Tensor],
        layer: Attention[Tensor],
        batch: Batch[Tensor],
        pool: Tensor,
    ) -> Tensor:
        assert isinstance(absorbed_keys, TritonStack) and isinstance(values, TritonStack)
        value_size = values.weights.shape[1]
        means = queries.new_zeros(len(queries), layer.query_heads, value_size, dtype=torch.float32)
        log_totals = queries.new_full(queries.shape[:2], attention.NO_SCORE.value, dtype=torch.float32)
        sizes = _head_sizes(queries.shape[2], head_size_of(layer, pool) - layer.latent_size, value_size)
        tile = tiles.expanded_tiles(
            self._chip, sizes.padded_key + sizes.padded_tail, sizes.padded_value, queries.itemsize
        )
        first_row = 0
        for sequence, (start, end) in enumerate(batch.prefill_spans, start=batch.decodes):
            tokens = end - start
            chunk = slice(first_row, first_row + tokens)
            first_row += tokens
            for first_key in range(0, end, _KEYS_IN_A_SLICE):
                keys = min(_KEYS_IN_A_SLICE, end - first_key)
                latents, tails = _gather(sequence, first_key, keys, layer, batch, pool, queries.dtype)
                latents = latents.expand(layer.query_heads, -1, -1)
                expanded.attend_slice[cdiv(tokens, tile.rows), layer.query_heads](
                    means[chunk],
                    log_totals[chunk],
                    queries[chunk],
                    (latents.bmm(absorbed_keys.weights), latents.bmm(values.weights.mT), tails),
                    tokens,
                    keys,
                    start - first_key,
                    float(layer.scale),
                    sizes,
                    tile,
                    **launch_options(tile, dependent_loads=1),
                )
        return means.to(queries.dtype).flatten(1)

    def _decode(
        self, queries: Tensor, out: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        """Attend for the batch's first sequences, which have one token each, by splitting their keys."""
        shape = _geometry(layer, pool)
        heads_sharing = shape.query_heads // shape.kv_heads
        tile = tiles.decode_tiles(self._chip, shape, queries.itemsize)
        head_tiles = shape.kv_heads * cdiv(heads_sharing, tile.rows)
        splits = tiles.decode_splits(self._chip, tile, head_tiles, batch.decodes, layer.window)
        parts = queries.new_empty(splits.most, shape.query_heads, shape.size, dtype=torch.float32)
        log_totals = queries.new_empty(splits.most, shape.query_heads, dtype=torch.float32)
        splits_of = queries.new_empty(batch.decodes, 2, dtype=torch.int32)
        partial = (parts, log_totals, splits_of)
        decode.decode[splits.most * head_tiles,](
            *paging_arguments(layer.slot, batch, pool),
            out,
            queries,
            layer.sinks,
            partial,
            batch.decodes,
            splits.shares,
            *_scoring(layer),
            shape,
            tile,
            splits.least_tiles,
            maxnreg=MOST_REGISTERS if shape.is_chunked or shape.is_cut else None,
            **launch_options(tile),
        )
        decode.combine[batch.decodes * shape.query_heads,](out, layer.sinks, partial, shape)

    def _prefill(
        self, queries: Tensor, out: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        """Attend for the sequences after the decodes."""
        shape = _geometry(layer, pool)
        tile = tiles.prefill_tiles(self._chip, shape, queries.itemsize)
        sequences = len(batch.query_starts) - 1
        # The kernel's docstring says how tiles are numbered.
        first_tile = batch.decodes // tile.rows + batch.decodes
        end_tile = len(queries) // tile.rows + sequences
        prefill.prefill[(end_tile - first_tile) * shape.query_heads,](
            *paging_arguments(layer.slot, batch, pool),
            out,
            queries,
            layer.sinks,
            batch.query_starts,
            batch.decodes,
            sequences,
            batch.visible_ends,
            *_scoring(layer),
            shape,
            tile,
            maxnreg=MOST_REGISTERS if batch.visible_ends is not None or shape.is_cut else None,
            **launch_options(tile),
        )


def _grid_over(x: Tensor) -> tuple[int, int]:
    tokens, width = x.shape
    return tokens, cdiv(width, _COLUMNS_AT_ONCE)


def _activated(
    x: Tensor, width: int, activation: Activation, ups: Tensor | None, first_up: int, limit: float | None = None
) -> Tensor:
    out = x.new_empty(len(x), width)
    ups_width = 0 if ups is None else ups.shape[1]
    sizes = (x.shape[1], ups_width, width, _COLUMNS_AT_ONCE)
    rows.activate[_grid_over(out)](x, ups, first_up, out, *sizes, activation, limit)
    return out


def _gather(
    sequence: int,
    first_key: int,
    keys: int,
    layer: Attention[Tensor],
    batch: Batch[Tensor],
    pool: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the latents and the tails of some of a sequence's keys."""
    shape = _geometry(layer, pool)
    latents = pool.new_empty(keys, shape.size, dtype=dtype)
    tails = pool.new_empty(keys, shape.tail, dtype=dtype)
    expanded.gather[keys,](*paging_arguments(layer.slot, batch, pool), latents, tails, sequence, first_key, shape)
    return latents, tails


def _head_sizes(query: int, tail: int, value: int) -> expanded.HeadSizes:
    key = query - tail
    return expanded.HeadSizes(key, tiles.padded(key), tail, tiles.padded(tail), value, tiles.padded(value))


def _geometry(layer: Attention[Tensor], pool: Tensor) -> Geometry:
    _, kv_heads, layers, sides, block, row_items = pool.shape
    width = head_size_of(layer, pool)
    size = layer.latent_size or width
    tail = width - size
    sizes = (size, tiles.padded(size), tail, tiles.padded(tail))
    narrow = layer.kv_format
    element, tail_offset = (None, size) if narrow is None else (narrow.element, narrow.tail_offset)
    row = (row_items, element, tail_offset)
    page_gap = pool.stride(0) - kv_heads * layers * sides * block * row_items
    shape = Geometry(layer.query_heads, kv_heads, layers, sides, block, *sizes, *row, page_gap, layer.is_chunked)
    return shape.striped(layer.stripe)


def _scoring(layer: Attention[Tensor]) -> tuple[int, tuple[float, float | None]]:
    """Return the attention kernels' arguments `window` and `scoring`."""
    window = min(layer.window or _NO_WINDOW, _NO_WINDOW)
    soft_cap = None if layer.soft_cap is None else float(layer.soft_cap)
    return window, (float(layer.scale), soft_cap)
