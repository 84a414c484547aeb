"""The `torch` backend: plain enough to be obviously right, and the reference for the others."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation
from transom.services.kernels.backend import Attention, Experts, Matrix, Norm
from transom.services.kernels.batch import Batch
from transom.services.kernels.hyper_connections import HyperConnectionKernels
from transom.services.kernels.lora import LoraKernels
from transom.services.kernels.moe import MoeKernels
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.weights import QuantizedWeight
from transom.services.kernels.recurrent import RecurrentKernels
from transom.services.kernels.sparse import SparseKernels
from transom.services.kernels.torch import hyper_connections, moe, sparse, stripes
from transom.services.kernels.torch.lora import TorchLora
from transom.services.kernels.torch.quantized import DequantizingExperts, DequantizingMatrix
from transom.services.kernels.torch.recurrent import TorchRecurrent

QUERIES_AT_ONCE = 256  # bounds the matrix of scores


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor
    bias: Tensor | None

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


@dataclass(frozen=True)
class TorchStack:
    weights: Tensor
    bias: Tensor | None

    def multiply_each(self, x: Tensor) -> Tensor:
        return x @ self.weights.mT

    def multiply_runs(self, x: Tensor, starts: Tensor) -> Tensor:
        products = [x.new_empty(0, self.weights.shape[1])]  # Every run may be empty.
        for index, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                bias = None if self.bias is None else self.bias[index]
                products.append(functional.linear(x[start:end], self.weights[index], bias))
        return torch.cat(products)


class TorchBackend:
    moe: MoeKernels[Tensor] = moe
    hyper_connections: HyperConnectionKernels[Tensor] = hyper_connections

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype
        self.recurrent: RecurrentKernels[Tensor] = TorchRecurrent(dtype)
        self.sparse: SparseKernels[Tensor] = sparse
        self.lora: LoraKernels[Tensor] = TorchLora(device, dtype)

    def array(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def matrix(self, parts: list[Tensor], bias: Tensor | None, dtype: torch.dtype | None = None) -> TorchMatrix:
        heights = [len(part) for part in parts]
        weight = torch.empty(sum(heights), parts[0].shape[1], device=self.device, dtype=dtype or self.dtype)
        for rows, part in zip(weight.split_with_sizes(heights), parts, strict=True):
            rows.copy_(part)
        return TorchMatrix(weight, None if bias is None else bias.to(self.device, weight.dtype))

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> TorchStack:
        weights = self.matrix(parts_of(0), None).weight.repeat(count, 1, 1)
        for index in range(1, count):
            weights[index] = self.matrix(parts_of(index), None).weight
        return TorchStack(weights, None if bias is None else bias.to(self.device, self.dtype))

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix[Tensor]:
        own = weight.map(lambda tensor: tensor.to(self.device, copy=True, memory_format=torch.contiguous_format))
        return DequantizingMatrix(own, None if bias is None else bias.to(self.device, self.dtype), self.dtype)

    def quantized_experts(
        self, count: int, weight_of: Callable[[int], QuantizedWeight], bias: Tensor | None
    ) -> Experts[Tensor]:
        biases = [None] * count if bias is None else list(bias)
        return DequantizingExperts([self.quantized_matrix(weight_of(i), biases[i]) for i in range(count)])

    def norm(self, x: Tensor, norm: Norm[Tensor], update: Tensor | None = None) -> Tensor:
        if update is not None:
            x += update
        return _normalized(x, norm).to(x.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool, limit: float | None = None) -> Tensor:
        gate, up = x.chunk(2, dim=-1) if gated else (x, None)
        if limit is not None:
            gate = gate.clamp(max=limit)
            up = None if up is None else up.clamp(-limit, limit)
        return _activated(gate, up, activation)

    def activate_times(self, x: Tensor, activation: Activation, factors: Tensor, first_column: int) -> Tensor:
        return _activated(x, factors.narrow(1, first_column, x.shape[1]), activation)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return (x * logits[:, -x.shape[1] :].float().sigmoid()).to(x.dtype)

    def add(self, x: Tensor, update: Tensor, scale: float) -> None:
        x.copy_((x.float() + update) * scale)

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def copy_columns(self, x: Tensor, out: Tensor, first_column: int) -> None:
        out.narrow(1, first_column, x.shape[1]).copy_(x)

    def split(self, x: Tensor, parts: int) -> list[Tensor]:
        return list(torch.unflatten(x, 1, (parts, -1)).transpose(0, 1).contiguous())

    def sum_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        squares = qkv[:, : sum(widths)].float().square()
        return torch.stack([part.sum(dim=1) for part in squares.split_with_sizes(widths, dim=1)], dim=1)

    def normalize_by(self, qkv: Tensor, sums: Tensor, widths: tuple[int, int], ranks: int, norm: Norm[Tensor]) -> None:
        for index, columns in enumerate([slice(widths[0]), slice(widths[0], sum(widths))]):
            scales = torch.rsqrt(sums[:, index, None] / (widths[index] * ranks) + norm.epsilon)
            qkv[:, columns] = qkv[:, columns] * scales * norm.weight[columns]

    def store(self, qkv: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        kv_heads = pool.shape[1]
        heads = qkv.view(len(qkv), -1, head_size_of(layer, pool))
        q, k, v, _ = heads.tensor_split([layer.query_heads + side * kv_heads for side in range(3)], dim=1)
        if layer.stores_kv:
            _write(k, v if layer.projects_values else k, layer, batch, pool)
        q = _rotated(_normalized(q, layer.query_norm), layer, batch)
        if layer.query_scales is not None:
            q = q * layer.query_scales[batch.positions, None, None]
        return torch.flatten(q.to(qkv.dtype), 1)

    def attend(self, queries: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        value_size = layer.latent_size or head_size_of(layer, pool)
        if layer.stripe is None:
            output = queries.new_empty(len(queries), layer.query_heads * value_size)
        else:
            output = queries.new_empty(len(queries), layer.query_heads, value_size + 1, dtype=torch.float32)
        first_keys = _first_keys(batch.positions, layer)
        end_keys = batch.positions + 1 if batch.visible_ends is None else batch.visible_ends
        key_spans = list(zip(first_keys.tolist(), end_keys.tolist(), strict=True))
        for sequence, (first, last) in enumerate(pairwise(batch.query_starts.tolist())):
            for start in range(first, last, QUERIES_AT_ONCE):
                end = min(last, start + QUERIES_AT_ONCE)
                key_positions = torch.arange(key_spans[start][0], key_spans[end - 1][1], device=self.device)
                if layer.stripe is not None:
                    key_positions = key_positions[stripes.is_in_stripe(key_positions, layer.stripe)]
                pages, layers, rows = _locate(layer, batch, sequence, key_positions, pool)
                stored = pool[pages, :, layers, :, rows]
                cached = stored.float() if layer.kv_format is None else kv_rows.decode(stored, layer.kv_format)
                keys = cached[:, :, 0]
                values = cached[:, :, -1, :value_size]  # With MLA the last side is K.
                hidden = (key_positions < first_keys[start:end, None]) | (key_positions >= end_keys[start:end, None])
                output[start:end] = _attention(queries[start:end].float(), keys, values, hidden, layer)
        return output

    def merge_partials(self, partials: Tensor, sinks: Tensor | None) -> Tensor:
        return stripes.merge_partials(partials, sinks).to(self.dtype)

    def tensor(self, x: Tensor) -> Tensor:
        return x


def head_size_of(layer: Attention[Tensor], pool: Tensor) -> int:
    return pool.shape[-1] if layer.kv_format is None else layer.kv_format.head_size


def _activated(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    if activation == "clamped" and up is not None:
        gate = gate.clamp(max=CLAMPED_LIMIT)
        return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1)
    if activation == "relu2":
        gate = gate.relu().square()
    else:
        gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return gate if up is None else gate * up


def _write(k: Tensor, v: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> None:
    pages, layers, rows = _locate(layer, batch, batch.sequence_of_token, batch.positions, pool)
    key_scale, value_scale = layer.kv_scales or (None, None)
    keys = _rotated(_normalized(k, layer.key_norm), layer, batch)
    if layer.stripe is not None:
        is_own = stripes.is_in_stripe(batch.positions, layer.stripe)
        pages, layers, rows, keys, v = (each[is_own] for each in (pages, layers, rows, keys, v))
    pool[pages, :, layers, 0, rows] = _as_stored(keys, layer, key_scale, pool)
    if not layer.latent_size:
        pool[pages, :, layers, 1, rows] = _as_stored(_normalized(v, layer.value_norm), layer, value_scale, pool)


def _as_stored(heads: Tensor, layer: Attention[Tensor], scale: float | None, pool: Tensor) -> Tensor:
    return heads.to(pool.dtype) if layer.kv_format is None else kv_rows.encode(heads, layer.kv_format, scale)


def _normalized(x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _rotated(x: Tensor, layer: Attention[Tensor], batch: Batch[Tensor]) -> Tensor:
    """Apply RoPE to the first elements of each head, or with MLA to those after the latent."""
    if layer.rotation is None:
        return x
    cos, sin = layer.rotation[batch.positions, None].chunk(2, dim=-1)
    cuts = [layer.latent_size + halves * cos.shape[-1] for halves in range(3)]
    before, first, second, after = x.tensor_split(cuts, dim=-1)
    return torch.cat([before, first * cos - second * sin, second * cos + first * sin, after], dim=-1)


def _first_keys(positions: Tensor, layer: Attention[Tensor]) -> Tensor:
    """Find the position of the first key that each query sees."""
    if layer.window is None:
        return torch.zeros_like(positions)
    window = min(layer.window, torch.iinfo(positions.dtype).max)
    if layer.is_chunked:
        return positions - positions % window
    return (positions + 1 - window).clamp(min=0)


def _locate(
    layer: Attention[Tensor], batch: Batch[Tensor], sequences: Tensor | int, positions: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the page of each position, and its layer and row there. Batch's docstring gives the rule."""
    slot = layer.slot
    _, _, layers_in_page, _, rows_per_block, _ = pool.shape
    tokens_per_block = rows_per_block if layer.stripe is None else layer.stripe.tokens_per_block
    entries = batch.table_offsets[slot.group, sequences] + positions // tokens_per_block * slot.pages_per_block
    pages = batch.page_table[entries + slot.column]
    places = torch.where(pages < 0, ~pages, pages * layers_in_page + slot.layer)
    return places // layers_in_page, places % layers_in_page, positions % rows_per_block


def _attention(queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, layer: Attention[Tensor]) -> Tensor:
    """Attend for some queries of one sequence. `hidden[q, k]` is true if query q does not see key k."""
    _, kv_heads, head_size = keys.shape
    grouped = queries.view(len(queries), kv_heads, -1, head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * layer.scale
    if layer.soft_cap is not None:
        scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
    scores = scores.masked_fill(hidden, -torch.inf)
    if layer.stripe is not None:
        weights, log_sums = stripes.softmax_and_log_sum(scores)
        means = torch.einsum("hgqk,khd->qhgd", weights, values)
        return torch.cat([means, log_sums.permute(2, 0, 1, 3)], dim=-1).flatten(1, 2)
    if layer.sinks is not None:
        sink_scores = layer.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
