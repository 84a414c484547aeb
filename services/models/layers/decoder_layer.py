"""Loads the sublayers of one decoder layer, choosing the code that runs each of its specs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Norm
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.kernels.hyper_connections import Reader
from transom.services.kernels.recurrent import DraftUpdates, StateSlot
from transom.services.models.layers.layer_inputs import load_layer_input
from transom.services.models.layers.mixers.attention import load_attention, load_attention_output
from transom.services.models.layers.mixers.compressed.attention import load_compressed_attention
from transom.services.models.layers.mixers.compressed.output import load_grouped_output
from transom.services.models.layers.mixers.mla import load_mla, load_mla_output
from transom.services.models.layers.mixers.recurrent import load_recurrent, load_recurrent_output
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.layers.mixers.sparse_mla import load_sparse_mla
from transom.services.models.layers.mlp import load_mlp
from transom.services.models.layers.moe import load_hashed_moe, load_moe, load_side_moe
from transom.services.models.layers.projection import completed, load_norm
from transom.services.models.layers.residual import Residual
from transom.services.models.layers.specs import (
    AttentionSpec,
    CompressedAttentionSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RecurrentSpec,
    mixer_prefix,
)
from transom.services.models.layers.sublayers import (
    FeedForward,
    HashedFeedForward,
    Mixer,
    MixerFront,
    Mixing,
    Scaling,
    Sublayer,
    WithSideMoe,
)
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard

Slot = LayerSlot | StateSlot | None


@dataclass(frozen=True)
class LayerLoader(Generic[Array]):
    """A layer can be loaded in three parts, since a decoder may need only the first."""

    shard: Shard[Array]
    spec: LayerSpec
    index: int
    index_in_stage: int
    slots: tuple[Slot, ...]
    """One for each of the mixer's caches."""
    ropes: RopeTables[Array]
    residual: Residual[Array]
    vocab_size: int
    drafts: DraftUpdates[Array] | None = None

    @property
    def _prefix(self) -> str:
        return f"layers.{self.index}"

    @property
    def _layer_slots(self) -> list[LayerSlot]:
        return [slot for slot in self.slots if isinstance(slot, LayerSlot)]

    def whole(self) -> Iterator[Sublayer[Array]]:
        if self.spec.mixer is not None:
            yield Mixing(self.front(), self.mixer_output())
        yield from self.after_mixer()

    def front(self) -> MixerFront[Array]:
        spec = self.spec.mixer
        assert spec is not None
        shard = self.shard.for_mixers
        prefix = mixer_prefix(self._prefix, spec)
        mixer: Mixer[Array]
        match spec, self.slots:
            case AttentionSpec(), [LayerSlot() as slot]:
                mixer = load_attention(shard, spec, prefix, slot, self.ropes)
            case MlaSpec(is_sparse=True), _:
                mixer = load_sparse_mla(shard, spec, prefix, self._layer_slots, self.ropes)
            case MlaSpec(), [LayerSlot() as slot]:
                mixer = load_mla(shard, spec, prefix, slot, self.ropes)
            case CompressedAttentionSpec(), _:
                mixer = load_compressed_attention(shard, spec, prefix, self._layer_slots, self.ropes)
            case RecurrentSpec(), [StateSlot() as slot]:
                mixer = load_recurrent(shard, spec, prefix, slot, self.drafts)
            case _:
                raise AssertionError(f"layer {self.index} cannot keep its cache in {self.slots}")
        return MixerFront(self._reader(self.spec.mixer_norm, "attention_norm", "hc_attn"), mixer)

    def mixer_output(self) -> Projection[Array]:
        spec = self.spec.mixer
        assert spec is not None
        shard = self.shard.for_mixers
        prefix = mixer_prefix(self._prefix, spec)
        match spec:
            case AttentionSpec():
                output = load_attention_output(shard, spec, prefix)
            case MlaSpec():
                output = load_mla_output(shard, spec, prefix)
            case CompressedAttentionSpec():
                output = load_grouped_output(shard, spec, prefix)
            case RecurrentSpec():
                output = load_recurrent_output(shard, spec, prefix)
        return completed(shard, output, self.spec.mixer_output_norm, f"{self._prefix}.attention_output_norm")

    def after_mixer(self) -> Iterator[Sublayer[Array]]:
        """The sublayers that treat each token on its own."""
        if self.spec.mlp is not None:
            yield self._feed_forward(self.spec.mlp)
        if self.spec.own_input is not None:
            yield load_layer_input(self.shard, self.spec.own_input, self._prefix, self.index_in_stage)
        if self.spec.has_scale:
            yield Scaling(self.shard.backend, float(self.shard.vector(f"{self._prefix}.layer_scalar", 1)))

    def _feed_forward(self, spec: MlpSpec | MoeSpec) -> Sublayer[Array]:
        shard = self.shard
        prefix = f"{self._prefix}.mlp"
        read = self._reader(self.spec.mlp_norm, "mlp_norm", "hc_ffn")
        if isinstance(spec, MoeSpec) and spec.is_hashed:
            complete = self._completed(lambda term: term, self.spec.mlp_output_norm, "mlp_output_norm")
            return HashedFeedForward(read, load_hashed_moe(shard, spec, prefix, self.vocab_size), complete)

        mlp = load_mlp(shard, spec, prefix) if isinstance(spec, MlpSpec) else load_moe(shard, spec, prefix)
        side = self.spec.side_moe
        if side is None:
            return FeedForward(read, self._completed(mlp, self.spec.mlp_output_norm, "mlp_output_norm"))

        dense = FeedForward(read, self._completed(mlp, side.norm, "dense_output_norm"))
        experts = self._completed(load_side_moe(shard, side, self._prefix), side.norm, "experts_output_norm")
        return WithSideMoe(shard.backend, dense, experts, self._norm(self.spec.mlp_output_norm, "mlp_output_norm"))

    def _reader(self, norm: NormSpec | None, norm_name: str, connection: str) -> Reader[Array]:
        return self.residual.reader(f"{self._prefix}.{connection}", self._norm(norm, norm_name))

    def _norm(self, spec: NormSpec | None, name: str) -> Norm[Array]:
        assert spec is not None, f"layer {self.index} needs a {name}"
        return load_norm(self.shard, spec, f"{self._prefix}.{name}", self.shard.hidden_size)

    def _completed(self, row_parallel: Projection[Array], norm: NormSpec | None, name: str) -> Projection[Array]:
        return completed(self.shard, row_parallel, norm, f"{self._prefix}.{name}")
