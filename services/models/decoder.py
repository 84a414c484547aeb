"""The one forward pass behind every supported architecture.

Each rank has a share of the heads, of each MLP's width and of the vocabulary, and all of the residual.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, Matrix, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.models.ranks import Ranks
from transom.services.models.spec import ModelSpec


@dataclass(frozen=True)
class LayerTail(Generic[Array]):
    """The part of a layer that comes after its K and V have been stored."""

    output: Callable[[Array], Array]
    post_attention_norm: Norm[Array] | None
    mlp_norm: Norm[Array]
    mlp: Callable[[Array], Array]
    post_mlp_norm: Norm[Array] | None


@dataclass(frozen=True)
class Layer(Generic[Array]):
    norm: Norm[Array]
    qkv: Callable[[Array], Array]
    attention: Attention[Array]
    tail: LayerTail[Array] | None
    """None in the last layer of a decoder that only makes KV."""


@dataclass(frozen=True)
class Decoder(Generic[Array]):
    spec: ModelSpec
    backend: Backend[Array]
    ranks: Ranks
    embedding: Matrix[Array]
    embedding_scale: float
    position_embedding: Matrix[Array] | None
    layers: list[Layer[Array]]
    head: tuple[Norm[Array], Matrix[Array]] | None
    """None in a decoder that only makes KV."""

    def forward(self, batch: Batch[Any], pool: Array) -> Array | None:
        """Write the batch's KV to the pool, and return the hidden state of its output rows, if it has any."""
        backend = self.backend
        x: Any = self._embed(batch.tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        update = self.position_embedding.rows(batch.positions) if self.position_embedding else None
        for layer in self.layers:
            is_last = layer is self.layers[-1]
            queries = backend.store(layer.qkv(backend.norm(x, layer.norm, update)), layer.attention, batch, pool)
            if layer.tail is None or (is_last and not len(batch.output_rows)):
                return None
            mixed: Any = backend.attend(queries, layer.attention, batch, pool)
            if is_last and len(batch.output_rows) < len(x):
                x, mixed = x[batch.output_rows], mixed[batch.output_rows]
            update = self._finish_layer(x, mixed, layer.tail)
        assert self.head is not None
        return backend.norm(x, self.head[0], update)

    def logits(self, hidden: Array) -> Tensor:
        """In float32, for the whole vocabulary."""
        assert self.head is not None
        logits = self.backend.tensor(self.head[1].multiply(hidden))
        if (count := self.ranks.count) > 1:
            shares = [Ranks(index, count).share(self.spec.vocab_size) for index in range(count)]
            widths = [share.stop - share.start for share in shares]
            padded = self.ranks.gather(torch.nn.functional.pad(logits, (0, max(widths) - logits.shape[1])))
            logits = torch.cat([part[:, :width] for part, width in zip(padded, widths, strict=True)], dim=1)
        cap = self.spec.logit_soft_cap
        return logits.float() if cap is None else torch.tanh(logits.float() / cap) * cap

    def _embed(self, tokens: Array) -> Array:
        if self.ranks.count == 1:
            return self.embedding.rows(tokens)
        ids, own = self.backend.tensor(tokens), self.ranks.share(self.spec.vocab_size)
        nearest = ids.clamp(own.start, own.stop - 1)
        x = self.embedding.rows(self.backend.array(nearest - own.start))
        self.backend.tensor(x).masked_fill_((nearest != ids)[:, None], 0)
        return self._added_up(x)

    def _finish_layer(self, x: Array, mixed: Array, tail: LayerTail[Array]) -> Array:
        """Add the attention's output to x, and return the MLP's, which the next norm adds."""
        backend = self.backend
        update = self._added_up(tail.output(mixed))
        if tail.post_attention_norm is not None:
            update = backend.norm(update, tail.post_attention_norm)
        update = self._added_up(tail.mlp(backend.norm(x, tail.mlp_norm, update)))
        return update if tail.post_mlp_norm is None else backend.norm(update, tail.post_mlp_norm)

    def _added_up(self, x: Array) -> Array:
        if self.ranks.count > 1:
            self.ranks.add_up(self.backend.tensor(x))
        return x
