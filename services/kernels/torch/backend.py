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
from transom.services.kernels.moe import MoeKernels
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.weights import QuantizedWeight
from transom.services.kernels.recurrent import RecurrentKernels
from transom.services.kernels.torch import moe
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
        products = []
        for index, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                bias = None if self.bias is None else self.bias[index]
                products.append(functional.linear(x[start:end], self.weights[index], bias))
        return torch.cat(products)


class TorchBackend:
    moe: MoeKernels = moe

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.recurrent: RecurrentKernels[Tensor] = TorchRecurrent(dtype)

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

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.chunk(2, dim=-1) if gated else (x, None)
        if activation == "clamped" and up is not None:
            gate = gate.clamp(max=CLAMPED_LIMIT)
            return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT) + 1)
        gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        return gate if up is None else gate * up

    def store(self, qkv: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        kv_heads = pool.shape[1]
        heads = qkv.view(len(qkv), -1, head_size_of(layer, pool))
        q, k, v = heads.tensor_split([layer.query_heads, layer.query_heads + kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            q = _normalized(q, layer.query_norm)
            k = _normalized(k, layer.key_norm)
        if layer.rotation is not None:
            cos, sin = layer.rotation[batch.positions, None].chunk(2, dim=-1)
            q = _rotated(q, cos, sin)
            k = _rotated(k, cos, sin)
        pages, layers, rows = _locate(layer, batch, batch.sequence_of_token, batch.positions, pool)
        key_scale, value_scale = layer.kv_scales or (None, None)
        pool[pages, :, layers, 0, rows] = _as_stored(k, layer, key_scale, pool)
        if not layer.latent_size:
            pool[pages, :, layers, 1, rows] = _as_stored(v, layer, value_scale, pool)
        return torch.flatten(q.to(qkv.dtype), 1)

    def attend(self, queries: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        value_size = layer.latent_size or head_size_of(layer, pool)
        output = queries.new_empty(len(queries), layer.query_heads * value_size)
        positions = batch.positions.tolist()
        for sequence, (first, last) in enumerate(pairwise(batch.query_starts.tolist())):
            for start in range(first, last, QUERIES_AT_ONCE):
                end = min(last, start + QUERIES_AT_ONCE)
                first_key = 0 if layer.window is None else max(0, positions[start] + 1 - layer.window)
                key_positions = torch.arange(first_key, positions[end - 1] + 1, device=self.device)
                pages, layers, rows = _locate(layer, batch, sequence, key_positions, pool)
                stored = pool[pages, :, layers, :, rows]
                cached = stored.float() if layer.kv_format is None else kv_rows.decode(stored, layer.kv_format)
                keys = cached[:, :, 0]
                values = cached[:, :, -1, :value_size]  # With MLA the last side is K.
                distances = batch.positions[start:end, None] - key_positions
                output[start:end] = _attention(queries[start:end].float(), keys, values, distances, layer)
        return output

    def tensor(self, x: Tensor) -> Tensor:
        return x


def head_size_of(layer: Attention[Tensor], pool: Tensor) -> int:
    return pool.shape[-1] if layer.kv_format is None else layer.kv_format.head_size


def _as_stored(heads: Tensor, layer: Attention[Tensor], scale: float | None, pool: Tensor) -> Tensor:
    return heads.to(pool.dtype) if layer.kv_format is None else kv_rows.encode(heads, layer.kv_format, scale)


def _normalized(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the last elements of each head, which are all of them but with MLA."""
    plain, first, second = x.tensor_split([-2 * cos.shape[-1], -cos.shape[-1]], dim=-1)
    return torch.cat([plain, first * cos - second * sin, second * cos + first * sin], dim=-1)


def _locate(
    layer: Attention[Tensor], batch: Batch[Tensor], sequences: Tensor | int, positions: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the page of each position, and its layer and row there. Batch's docstring gives the rule."""
    slot = layer.slot
    _, _, layers_in_page, _, tokens_per_block, _ = pool.shape
    entries = batch.table_offsets[slot.group, sequences] + positions // tokens_per_block * slot.pages_per_block
    pages = batch.page_table[entries + slot.column]
    places = torch.where(pages < 0, ~pages, pages * layers_in_page + slot.layer)
    return places // layers_in_page, places % layers_in_page, positions % tokens_per_block


def _attention(queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, layer: Attention[Tensor]) -> Tensor:
    """Attend for some queries of one sequence. `distances[q, k]` is how many tokens key k is before query q."""
    _, kv_heads, head_size = keys.shape
    grouped = queries.view(len(queries), kv_heads, -1, head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * layer.scale
    if layer.soft_cap is not None:
        scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
    hidden = distances < 0
    if layer.window is not None:
        hidden |= distances >= layer.window
    scores = scores.masked_fill(hidden, -torch.inf)
    if layer.sinks is not None:
        sink_scores = layer.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
