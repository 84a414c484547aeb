"""Loads a model's layers, and runs them. What differs between families is inside the layers.

Each rank has a share of the heads, of each MLP's width and of the vocabulary, and all of the residual.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Layers, ReplayingBackend
from transom.services.kernels.batch import Array, Batch
from transom.services.kernels.hyper_connections import Reader
from transom.services.models.layers.decoder_layer import LayerLoader, Slot
from transom.services.models.layers.embedding import (
    OutputHead,
    TokenTable,
    load_embedding,
    load_learned_positions,
    load_output_head,
)
from transom.services.models.layers.layer_inputs import LayerInput, load_layer_input_embedding
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.residual import Residual, residual_of
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec
from transom.services.models.layers.sublayers import HashedFeedForward, MixerFront, Mixing, Pass, Sublayer
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks

# It makes the layers' `extra` from the batch and the tokens' embeddings.
ExtraEmbedding = Callable[[Batch[Array], Array], Array]


@dataclass(frozen=True)
class Ending(Generic[Array]):
    """All that follows the last write to the cache. Only the rows whose hidden state is wanted need it."""

    backend: Backend[Array]
    mixer_output: Projection[Array]
    sublayers: list[Sublayer[Array]]
    read: Reader[Array]
    """With the final norm."""
    reads_pass: bool
    """Some sublayer needs more of a token than its residual: another layer's KV, its own input, or its id."""

    def __call__(self, residual: Any, mixed: Any, step: Pass) -> Any:
        batch = step.batch
        rows = batch.output_rows
        is_every_row_in_order = batch.decodes == len(rows) == len(residual)
        if is_every_row_in_order:
            return self._run(residual, mixed, step)
        if not self.reads_pass:
            return self._run(residual[rows], mixed[rows], step)
        # A scored prompt wants all of its rows, and they attend faster together than each on its own.
        if len(rows) >= len(batch.query_starts):
            return self._run(residual, mixed, step)[rows]
        extra = None if step.extra is None else step.extra[rows]
        return self._run(residual[rows], mixed[rows], Pass(self._as_decodes(batch), step.pools, extra))

    def _run(self, residual: Array, mixed: Array, step: Pass) -> Any:
        update: Array | None = self.mixer_output(mixed)
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        return self.read(residual, update)

    def _as_decodes(self, batch: Batch[Any]) -> Batch[Array]:
        """Make each output row a sequence with a single token, which reads the pages that it would have read."""
        rows = batch.output_rows
        table_offsets = self.backend.tensor(batch.table_offsets)
        sequences = self.backend.tensor(batch.sequence_of_token[rows])
        starts: Any = self.backend.array(torch.arange(len(rows) + 1, dtype=torch.int32, device=sequences.device))
        return Batch(
            tokens=batch.tokens[rows],
            positions=batch.positions[rows],
            sequence_of_token=starts[:-1],
            query_starts=starts,
            output_rows=starts[:-1],
            table_offsets=self.backend.array(table_offsets.index_select(1, sequences)),
            page_table=batch.page_table,
            decodes=len(rows),
        )


@dataclass(frozen=True)
class LayerStack(Generic[Array]):
    """All layers, cut at the last write to the cache. A decoder that only makes KV has no ending."""

    sublayers: list[Sublayer[Array]]
    last_writer: MixerFront[Array]
    ending: Ending[Array] | None

    def __call__(self, residual: Array, extra: Array | None, batch: Batch[Any], pools: Sequence[Array]) -> Any:
        step = Pass(batch, pools, extra)
        update = None
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        stored = self.last_writer.store(residual, update, step)
        if self.ending is None or len(batch.output_rows) == 0:
            return None
        return self.ending(residual, self.last_writer.mixer.attend(stored, step), step)


@dataclass(frozen=True)
class Decoder(Generic[Array]):
    """One rank's part of a model. One that only makes KV has no head."""

    backend: Backend[Array]
    ranks: Ranks
    embedding: TokenTable[Array]
    extra_embedding: ExtraEmbedding[Array] | None
    layers: Layers[Array]
    head: OutputHead[Array] | None

    def forward(
        self, batch: Batch[Any], pools: Sequence[Array], images: Iterable[tuple[slice, Tensor]]
    ) -> Array | None:
        """Write the batch's KV to its groups' views of the pool, and return the hidden state of any output rows.

        `images` has the rows of placeholders, with the embeddings that replace theirs.
        """
        residual = self.embedding(batch.tokens)
        for rows, embeddings in images:
            self.backend.tensor(residual)[rows] = embeddings
        extra = None if self.extra_embedding is None else self.extra_embedding(batch, residual)
        return self.layers(residual, extra, batch, pools)

    def logits(self, hidden: Array) -> Tensor:
        """Return float32 logits for the whole vocabulary. Every rank must call it."""
        assert self.head is not None
        return self.head.logits(hidden)


def load_decoder(
    shard: Shard[Array], spec: DecoderSpec, slots: Iterable[Slot], max_length: int, kv_only: bool
) -> Decoder[Array]:
    """Load a decoder for sequences of up to `max_length` tokens, with a slot for each of `ModelSpec.caches`.

    With `kv_only`, leave out the weights that no K or V depends on.
    """
    embedding = load_embedding(shard, spec)
    extra_embedding = _load_extra_embedding(shard, spec, kv_only)
    residual = residual_of(shard, spec)
    loaders = _layer_loaders(shard, spec, slots, RopeTables(shard.backend, max_length, spec.max_positions), residual)

    sublayers: list[Sublayer[Array]] = [_take_positions] if spec.learned_positions else []
    for loader in islice(loaders, spec.last_cache_writer):
        sublayers += loader.whole()
    last_writer = next(loaders)
    front = last_writer.front()

    head = None
    ending = None
    unread = [f"layers.{len(spec.layers) + draft}" for draft in range(spec.draft_layers)]
    if kv_only:
        unread += [f"layers.{index}" for index in range(spec.last_cache_writer, len(spec.layers))]
        unread += ["norm", "lm_head"]
        residual.skip_head()
    else:
        ending = _load_ending(spec, last_writer, loaders)
        head = load_output_head(shard, spec, embedding)
    for module in unread:
        shard.weights.skip(module)
    shard.weights.refuse_unused()

    layers = residual.around(LayerStack(sublayers, front, ending))
    if head is not None and isinstance(shard.backend, ReplayingBackend):
        layers = shard.backend.replaying(layers)
    return Decoder(shard.backend, shard.ranks, embedding, extra_embedding, layers, head)


def _layer_loaders(
    shard: Shard[Array], spec: DecoderSpec, slots: Iterable[Slot], ropes: RopeTables[Array], residual: Residual[Array]
) -> Iterator[LayerLoader[Array]]:
    """Give each layer the slots that it reads, which may be an earlier layer's."""
    remaining = iter(slots)
    by_layer: list[tuple[Slot, ...]] = []
    for index, layer in enumerate(spec.layers):
        by_layer.append(tuple(islice(remaining, len(layer.caches) or 1)))
        source = layer.mixer.kv_source if isinstance(layer.mixer, AttentionSpec) else None
        read_slots = by_layer[index if source is None else source]
        yield LayerLoader(shard, layer, index, read_slots, ropes, residual, spec.vocab_size)


def _load_ending(
    spec: DecoderSpec, last_writer: LayerLoader[Array], later_layers: Iterable[LayerLoader[Array]]
) -> Ending[Array]:
    shard = last_writer.shard
    mixer_output = last_writer.mixer_output()
    sublayers = list(last_writer.after_mixer())
    for loader in later_layers:
        sublayers += loader.whole()
    reads_pass = any(isinstance(sublayer, Mixing | LayerInput | HashedFeedForward) for sublayer in sublayers)
    final_norm = load_norm(shard, spec.final_norm, "norm", spec.hidden_size)
    return Ending(shard.backend, mixer_output, sublayers, last_writer.residual.head_reader(final_norm), reads_pass)


def _load_extra_embedding(shard: Shard[Array], spec: DecoderSpec, kv_only: bool) -> ExtraEmbedding[Array] | None:
    if spec.learned_positions:
        table = load_learned_positions(shard, spec)
        return lambda batch, _: table.rows(batch.positions)
    if spec.layer_input is None:
        return None
    # The last writer's own input comes after its write, but a table needs at least one layer's columns.
    used_layers = max(1, spec.last_cache_writer) if kv_only else len(spec.layers)
    return load_layer_input_embedding(shard, spec.layer_input, len(spec.layers), used_layers)


def _take_positions(residual: Array, update: Array | None, step: Pass) -> Any:
    """The first sublayer of a model with learned positions."""
    return step.extra
