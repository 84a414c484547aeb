"""Loads one stage of a model, and runs it. What differs between families is inside the layers.

Each rank has a share of its stage's heads, of each MLP's width and of the vocabulary, and all of the residual. The
first stage has the embedding, and the last has the head. Without a pipeline, one stage is both.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic

from torch import Tensor

from transom.services.kernels.backend import Backend, Layers, ReplayingBackend
from transom.services.kernels.batch import Array, Batch
from transom.services.kernels.hyper_connections import Reader, ResidualRow
from transom.services.kernels.recurrent import DraftUpdates
from transom.services.models.adapters.device_slots import DeviceSlots
from transom.services.models.draft_states import DraftStates, draft_states_for
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.layers.decoder_layer import LayerLoader, Slot
from transom.services.models.layers.embedding import (
    OutputHead,
    TokenTable,
    load_embedding,
    load_learned_positions,
    load_output_head,
)
from transom.services.models.layers.features import Features, WithFeaturesHandedOn
from transom.services.models.layers.layer_inputs import LayerInput, WithLayerInputs, load_layer_input_embedding
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.residual import Residual, residual_of
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec
from transom.services.models.layers.stacks import EarlierStack, Ending, LayerStack, UncutStack
from transom.services.models.layers.sublayers import HashedFeedForward, Mixing, Pass, Sublayer
from transom.services.models.layers.taps import Taps
from transom.services.models.loading.shard import Shard

# It runs a stage's layers on the embeddings, or on what the stage before has handed over, and overwrites those.
Body = Callable[[Array, Batch[Array], Sequence[Array]], Array | None]


@dataclass(frozen=True)
class Decoder(Generic[Array]):
    """One rank's part of a model. One that only makes KV has no head."""

    backend: Backend[Array]
    embedding: TokenTable[Array] | None
    body: Body[Array]
    head: OutputHead[Array] | None
    exchange: ExpertExchange | None
    draft_states: DraftStates[Array] | None = None
    """Set if a forward pass leaves something undone for drafts, which must be made up for those that are accepted."""
    features: Features[Array] | None = None
    """Set if it was loaded with taps, for a head."""
    adapters: DeviceSlots[Array] | None = None

    def forward(
        self,
        batch: Batch[Any],
        pools: Sequence[Array],
        images: Iterable[tuple[slice, Tensor]],
        received: Tensor | None = None,
    ) -> Array | None:
        """Write the batch's KV to its groups' views of the pool, and return the hidden state of any output rows.

        `images` has the rows of placeholders, with the embeddings that replace theirs. A stage before the last returns
        a row of `handed_width` for every token instead, which the next stage is given as `received`.
        """
        inputs = self._embed(batch.tokens, images) if received is None else self.backend.array(received)
        if self.adapters is None or batch.adapter_slots is None:
            hidden = self.body(inputs, batch, pools)
        else:
            with self.adapters.applied(batch.adapter_slots):
                hidden = self.body(inputs, batch, pools)
        self.serve_other_replicas()
        return hidden

    def serve_other_replicas(self) -> None:
        """Run their tokens through this rank's experts, in the layers that the pass has left out."""
        if self.exchange is not None:
            self.exchange.finish_pass()

    def logits(self, hidden: Array, adapter_slots: Array | None = None) -> Tensor:
        """Return float32 logits for the whole vocabulary. Every rank of the last stage must call it."""
        assert self.head is not None
        if self.adapters is None or adapter_slots is None:
            return self.head.logits(hidden)
        with self.adapters.applied(adapter_slots):
            return self.head.logits(hidden)

    def _embed(self, tokens: Array, images: Iterable[tuple[slice, Tensor]]) -> Array:
        assert self.embedding is not None
        embeddings = self.embedding(tokens)
        for rows, of_image in images:
            self.backend.tensor(embeddings)[rows] = of_image
        return embeddings


def handed_width(spec: DecoderSpec, element_bytes: int, taps: Taps | None = None) -> int:
    """How many elements a stage hands on for each token: its residual, and perhaps its embedding and its features."""
    if spec.hyper_connections is not None:
        return ResidualRow(spec.hyper_connections.streams, spec.hidden_size).size(element_bytes)
    features = taps.count if taps is not None and taps.layers else 0
    return (1 + (spec.layer_input is not None) + features) * spec.hidden_size


@dataclass(frozen=True)
class _Stage:
    """Which parts of a model a rank loads."""

    spec: DecoderSpec
    layers: range
    kv_only: bool
    taps: Taps | None

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.spec.layers)

    @property
    def has_head(self) -> bool:
        return self.is_last and not self.kv_only

    @property
    def has_final_norm(self) -> bool:
        return self.has_head or (self.is_last and self.taps is not None and self.taps.final_state)

    @property
    def layers_of_every_token(self) -> int:
        """How many of the model's layers must be run whole, even for a token whose hidden state is not wanted."""
        tapped = 0 if self.taps is None else self.taps.depth(len(self.spec.layers))
        return max(self.spec.last_cache_writer, tapped)

    @property
    def whole_layers(self) -> range:
        """Without a head, the last layer that writes to the cache runs no further than that, unless for features."""
        return range(self.layers.start, self.layers_of_every_token) if self.is_last and self.kv_only else self.layers

    def modules_left_out(self) -> list[str]:
        """A tied matrix is still read, by whichever name it is stored."""
        spec = self.spec
        all_layers = range(len(spec.layers) + spec.draft_layers)
        modules = [f"layers.{index}" for index in all_layers if index not in self.whole_layers]
        if not self.is_first:
            modules += ["embed_tokens", "embed_positions"]
        if not self.has_head:
            modules.append("lm_head")
        if not self.has_final_norm:
            modules.append("norm")
        return modules


def load_decoder(
    shard: Shard[Array],
    spec: DecoderSpec,
    slots: Sequence[Slot],
    max_length: int,
    kv_only: bool,
    layers: range | None = None,
    taps: Taps | None = None,
    most_rows: int = 0,
    adapters: DeviceSlots[Array] | None = None,
) -> Decoder[Array]:
    """Load a decoder for sequences of up to `max_length` tokens, with a slot for each of `ModelSpec.caches`.

    With `kv_only`, leave out the weights that no K or V depends on. `layers` are the stage's, and by default all.
    With `taps`, it keeps the features of each pass, which may have up to `most_rows` tokens.
    """
    shard = replace(shard, adapters=adapters)
    stage = _Stage(spec, layers or range(len(spec.layers)), kv_only, taps)
    features = None if taps is None else Features(shard.backend, taps, spec.hidden_size, most_rows)
    residual = residual_of(shard, spec)
    shard.weights.skip(*stage.modules_left_out())
    if not stage.has_head:
        residual.skip_head()

    embedding = load_embedding(shard, spec) if stage.is_first else None
    ropes = RopeTables(shard.backend, max_length, spec.max_positions)
    draft_states = draft_states_for(shard, spec, slots)
    drafts = None if draft_states is None else draft_states.updates
    stack = _load_stack(stage, _layer_loaders(shard, stage, slots, ropes, residual, drafts), residual, features)
    if stage.is_first:
        stack = residual.around(stack)
    if adapters is not None:
        stack = adapters.selecting(stack)
    if not kv_only and isinstance(shard.backend, ReplayingBackend):
        stack = shard.backend.replaying(stack)
    body = _load_body(shard, stage, stack)
    if features is not None and features.taps.layers and not (stage.is_first and stage.is_last):
        body = WithFeaturesHandedOn(shard.backend, features, body, stage.is_first, stage.is_last)
    head = load_output_head(shard, spec, embedding) if stage.has_head else None
    shard.weights.refuse_unused()
    return Decoder(shard.backend, embedding, body, head, shard.exchange, draft_states, features, adapters)


def _layer_loaders(
    shard: Shard[Array],
    stage: _Stage,
    slots: Iterable[Slot],
    ropes: RopeTables[Array],
    residual: Residual[Array],
    drafts: DraftUpdates[Array] | None,
) -> Iterator[LayerLoader[Array]]:
    """Give each of the stage's layers the slots that it reads, which may be an earlier layer's."""
    spec = stage.spec
    remaining = iter(slots)
    by_layer: list[tuple[Slot, ...]] = []
    for index, layer in enumerate(spec.layers):
        by_layer.append(tuple(islice(remaining, len(layer.caches) or 1)))
        source = layer.mixer.kv_source if isinstance(layer.mixer, AttentionSpec) else None
        read_slots = by_layer[index if source is None else source]
        if index in stage.layers:
            yield LayerLoader(
                shard, layer, index, stage.layers.index(index), read_slots, ropes, residual, spec.vocab_size, drafts
            )


def _load_stack(
    stage: _Stage, loaders: Iterator[LayerLoader[Array]], residual: Residual[Array], features: Features[Array] | None
) -> Layers[Array]:
    def tap_before(layer: int) -> list[Sublayer[Array]]:
        return [] if features is None else features.before_layer(layer)

    spec = stage.spec
    is_uncut = stage.is_last and stage.layers_of_every_token > spec.last_cache_writer
    end = stage.layers_of_every_token if is_uncut else spec.last_cache_writer
    sublayers: list[Sublayer[Array]] = [_take_positions] if spec.learned_positions and stage.is_first else []
    for loader in islice(loaders, end - stage.layers.start):
        sublayers += [*tap_before(loader.index), *loader.whole()]
    if not stage.is_last:
        return EarlierStack(sublayers, residual.update_adder())
    sublayers += tap_before(end)
    if is_uncut:
        assert features is not None
        later = [sublayer for loader in loaders for sublayer in loader.whole()] if stage.has_head else []
        read = features.after(_load_final_reader(spec, residual)) if stage.has_final_norm else None
        return UncutStack(sublayers, later, read, features.taps.final_state)
    last_writer = next(loaders)
    front = last_writer.front()
    return LayerStack(sublayers, front, _load_ending(spec, last_writer, loaders) if stage.has_head else None)


def _load_ending(
    spec: DecoderSpec, last_writer: LayerLoader[Array], later_layers: Iterable[LayerLoader[Array]]
) -> Ending[Array]:
    shard = last_writer.shard
    mixer_output = last_writer.mixer_output()
    sublayers = list(last_writer.after_mixer())
    for loader in later_layers:
        sublayers += loader.whole()
    reads_pass = any(isinstance(sublayer, Mixing | LayerInput | HashedFeedForward) for sublayer in sublayers)
    read = _load_final_reader(spec, last_writer.residual)
    return Ending(shard.backend, mixer_output, sublayers, read, reads_pass, shard.adapters)


def _load_final_reader(spec: DecoderSpec, residual: Residual[Array]) -> Reader[Array]:
    return residual.head_reader(load_norm(residual.shard, spec.final_norm, "norm", spec.hidden_size))


def _load_body(shard: Shard[Array], stage: _Stage, stack: Layers[Array]) -> Body[Array]:
    """Give the layers their `extra`, in a model that has one."""
    spec = stage.spec
    if spec.layer_input is not None:
        # The last writer's own input comes after its write, but a table needs at least one layer's columns.
        used_layers = stage.whole_layers or stage.layers[:1]
        embedding = load_layer_input_embedding(shard, spec.layer_input, len(spec.layers), used_layers)
        return WithLayerInputs(shard.backend, embedding, stack, stage.is_first, stage.is_last)
    if spec.learned_positions and stage.is_first:
        table = load_learned_positions(shard, spec)
        return lambda embeddings, batch, pools: stack(embeddings, table.rows(batch.positions), batch, pools)
    return lambda residual, batch, pools: stack(residual, None, batch, pools)


def _take_positions(residual: Array, update: Array | None, step: Pass) -> Any:
    """The first sublayer of a model with learned positions."""
    return step.extra
