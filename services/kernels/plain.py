"""The `torch` backend: plain enough to be obviously right, and the reference for the others."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Activation, Attention, Norm
from transom.services.kernels.batch import Batch

QUERIES_AT_ONCE = 256  # bounds the matrix of scores


@dataclass(frozen=True)
class TorchMatrix:
    weight: Tensor
    bias: Tensor | None

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class TorchBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def array(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def matrix(self, parts: list[Tensor], bias: Tensor | None) -> TorchMatrix:
        heights = [len(part) for part in parts]
        weight = torch.empty(sum(heights), parts[0].shape[1], device=self.device, dtype=self.dtype)
        for rows, part in zip(weight.split_with_sizes(heights), parts, strict=True):
            rows.copy_(part)
        return TorchMatrix(weight, None if bias is None else bias.to(self.device, self.dtype))

    def norm(self, x: Tensor, norm: Norm[Tensor], update: Tensor | None = None) -> Tensor:
        if update is not None:
            x += update
        return _normalized(x, norm).to(x.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.chunk(2, dim=-1) if gated else (x, None)
        gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        return gate if up is None else gate * up

    def store(self, qkv: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        kv_heads, head_size = pool.shape[1], pool.shape[-1]
        q, k, v = qkv.view(len(qkv), -1, head_size).split_with_sizes([layer.query_heads, kv_heads, kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            q, k = _normalized(q, layer.query_norm), _normalized(k, layer.key_norm)
        if layer.rotation is not None:
            cos, sin = layer.rotation[batch.positions, None].chunk(2, dim=-1)
            q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        pages, layers, rows = _locate(layer, batch, batch.sequence_of_token, batch.positions, pool)
        pool[pages, :, layers, 0, rows] = k.to(pool.dtype)
        pool[pages, :, layers, 1, rows] = v
        return torch.flatten(q.to(qkv.dtype), 1)

    def attend(self, queries: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        output = torch.empty_like(queries)
        positions = batch.positions.tolist()
        for sequence, (first, last) in enumerate(pairwise(batch.query_starts.tolist())):
            for start in range(first, last, QUERIES_AT_ONCE):
                end = min(last, start + QUERIES_AT_ONCE)
                first_key = 0 if layer.window is None else max(0, positions[start] + 1 - layer.window)
                key_positions = torch.arange(first_key, positions[end - 1] + 1, device=self.device)
                pages, layers, rows = _locate(layer, batch, sequence, key_positions, pool)
                keys, values = pool[pages, :, layers, :, rows].float().unbind(2)
                distances = batch.positions[start:end, None] - key_positions
                output[start:end] = _attention(queries[start:end].float(), keys, values, distances, layer)
        return output

    def float_tensor(self, x: Tensor) -> Tensor:
        return x.float()


def _normalized(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _locate(
    layer: Attention[Tensor], batch: Batch[Tensor], sequences: Tensor | int, positions: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The page of each position, and its layer and row there."""
    slot, tokens_per_block = layer.slot, pool.shape[-2]
    entries = batch.table_offsets[slot.group, sequences] + positions // tokens_per_block * slot.pages_per_block
    pages, layers_in_page = batch.page_table[entries + slot.column], pool.shape[2]
    places = torch.where(pages < 0, ~pages, pages * layers_in_page + slot.layer)
    return places // layers_in_page, places % layers_in_page, positions % tokens_per_block


def _attention(queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, layer: Attention[Tensor]) -> Tensor:
    _, kv_heads, head_size = keys.shape
    grouped = queries.view(len(queries), kv_heads, -1, head_size)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * layer.scale
    if layer.soft_cap is not None:
        scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
    hidden = distances < 0 if layer.window is None else (distances < 0) | (distances >= layer.window)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=-1)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
