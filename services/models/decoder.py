"""The one forward pass behind every supported architecture."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, Matrix, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.models.spec import ModelSpec


@dataclass(frozen=True)
class LayerTail(Generic[Array]):
    """The part of a layer that comes after its K and V have been stored."""

    output: Matrix[Array]
    post_attention_norm: Norm[Array] | None
    mlp_norm: Norm[Array]
    up: Matrix[Array]
    down: Matrix[Array]
    post_mlp_norm: Norm[Array] | None


@dataclass(frozen=True)
class Layer(Generic[Array]):
    norm: Norm[Array]
    qkv: Matrix[Array]
    attention: Attention[Array]
    tail: LayerTail[Array] | None
    """None in the last layer of a decoder that only makes KV."""


@dataclass(frozen=True)
class Decoder(Generic[Array]):
    spec: ModelSpec
    backend: Backend[Array]
    embedding: Matrix[Array]
    embedding_scale: float
    position_embedding: Matrix[Array] | None
    layers: list[Layer[Array]]
    head: tuple[Norm[Array], Matrix[Array]] | None
    """None in a decoder that only makes KV."""

    def forward(self, batch: Batch[Any], pool: Array) -> Array | None:
        """Write the batch's KV to the pool, and return the hidden state of its output rows, if it has any."""
        backend = self.backend
        x: Any = self.embedding.rows(batch.tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        update = self.position_embedding.rows(batch.positions) if self.position_embedding else None
        for layer in self.layers:
            is_last = layer is self.layers[-1]
            qkv = layer.qkv.multiply(backend.norm(x, layer.norm, update))
            queries = backend.store(qkv, layer.attention, batch, pool)
            if layer.tail is None or (is_last and not len(batch.output_rows)):
                return None
            mixed: Any = backend.attend(queries, layer.attention, batch, pool)
            if is_last and len(batch.output_rows) < len(x):
                x, mixed = x[batch.output_rows], mixed[batch.output_rows]
            update = self._finish_layer(x, mixed, layer.tail)
        assert self.head is not None
        return backend.norm(x, self.head[0], update)

    def logits(self, hidden: Array) -> Tensor:
        """In float32."""
        assert self.head is not None
        logits = self.backend.float_tensor(self.head[1].multiply(hidden))
        cap = self.spec.logit_soft_cap
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def _finish_layer(self, x: Array, mixed: Array, tail: LayerTail[Array]) -> Array:
        """Add the attention's output to x, and return the MLP's, which the next norm adds."""
        backend = self.backend
        update = tail.output.multiply(mixed)
        if tail.post_attention_norm is not None:
            update = backend.norm(update, tail.post_attention_norm)
        hidden = tail.up.multiply(backend.norm(x, tail.mlp_norm, update))
        update = tail.down.multiply(backend.activate(hidden, self.spec.activation, self.spec.gated_mlp))
        return update if tail.post_mlp_norm is None else backend.norm(update, tail.post_mlp_norm)
