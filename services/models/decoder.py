"""Loads a model's layers, and runs them. What differs between families is inside the layers.

Each rank has a share of the heads, of each MLP's width and of the vocabulary, and all of the residual.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from torch import Tensor

from transom.services.kernels.backend import Backend, Layers, Norm, ReplayingBackend
from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.models.layers.decoder_layer import LayerFront, LayerTail, load_front, load_tail
from transom.services.models.layers.embedding import Embedding, OutputHead, load_embedding, load_output_head
from transom.services.models.layers.rope import RopeTables
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks


@dataclass(frozen=True)
class LayerStack(Generic[Array]):
    """All layers, and the final norm. A decoder that only makes KV has no such norm, and its last layer has no tail."""

    backend: Backend[Array]
    fronts: list[LayerFront[Array]]
    tails: list[LayerTail[Array]]
    final_norm: Norm[Array] | None

    def __call__(self, residual: Any, update: Array | None, batch: Batch[Any], pools: Sequence[Array]) -> Array | None:
        norm = self.backend.norm
        *fronts, last = self.fronts
        for front, tail in zip(fronts, self.tails, strict=False):
            pool = pools[front.group]
            queries = front.attention.store(norm(residual, front.norm, update), batch, pool)
            attended: Any = front.attention.attend(queries, batch, pool)
            update = tail(residual, attended)

        # Once the last layer has stored its KV, only the output rows are worth computing.
        pool = pools[last.group]
        queries = last.attention.store(norm(residual, last.norm, update), batch, pool)
        if self.final_norm is None or len(batch.output_rows) == 0:
            return None
        attended = last.attention.attend(queries, batch, pool)
        is_every_row_in_order = batch.decodes == len(batch.output_rows) == len(residual)
        if not is_every_row_in_order:
            residual = residual[batch.output_rows]
            attended = attended[batch.output_rows]
        update = self.tails[-1](residual, attended)
        return norm(residual, self.final_norm, update)


@dataclass(frozen=True)
class Decoder(Generic[Array]):
    """One rank's part of a model. One that only makes KV has no head."""

    backend: Backend[Array]
    ranks: Ranks
    embedding: Embedding[Array]
    layers: Layers[Array]
    head: OutputHead[Array] | None

    def forward(self, batch: Batch[Any], pools: Sequence[Array]) -> Array | None:
        """Write the batch's KV to its groups' views of the pool, and return the hidden state of any output rows."""
        residual, update = self.embedding(batch)
        return self.layers(residual, update, batch, pools)

    def logits(self, hidden: Array) -> Tensor:
        """Return float32 logits for the whole vocabulary. Every rank must call it."""
        assert self.head is not None
        return self.head.logits(hidden)


def load_decoder(
    shard: Shard[Array], spec: DecoderSpec, slots: Iterable[LayerSlot], max_length: int, kv_only: bool
) -> Decoder[Array]:
    """Load a decoder for sequences of up to `max_length` tokens, whose layers keep their KV in `slots`.

    With `kv_only`, leave out the weights that no K or V depends on.
    """
    embedding = load_embedding(shard, spec)
    ropes = RopeTables(shard.backend, max_length, spec.max_positions)
    last = len(spec.layers) - 1
    fronts = []
    tails = []
    for index, (layer, slot) in enumerate(zip(spec.layers, slots, strict=True)):
        fronts.append(load_front(shard, layer, f"layers.{index}", slot, ropes))
        if index < last or not kv_only:
            tails.append(load_tail(shard, layer, f"layers.{index}"))
    head = None if kv_only else load_output_head(shard, spec, embedding)

    unread = [f"layers.{last + 1 + draft}" for draft in range(spec.draft_layers)]
    if kv_only:
        unread += [f"layers.{last}", "norm", "lm_head"]
    for module in unread:
        shard.weights.skip(module)
    shard.weights.refuse_unused()

    layers: Layers[Array] = LayerStack(shard.backend, fronts, tails, None if head is None else head.norm)
    if head is not None and isinstance(shard.backend, ReplayingBackend):
        layers = shard.backend.replaying(layers)
    return Decoder(shard.backend, shard.ranks, embedding, layers, head)
