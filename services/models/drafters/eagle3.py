"""Loads an EAGLE-3 head. Its first attention reads the embedding and the state side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from transom import TransomError
from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.models.drafters.head import Head, Vocabulary
from transom.services.models.drafters.spec import Eagle3Spec
from transom.services.models.drafters.stack import HeadLoader
from transom.services.models.layers.decoder_layer import LayerLoader, Slot
from transom.services.models.layers.embedding import OutputHead, TokenTable, is_stored, load_output_head
from transom.services.models.layers.mixers.attention import load_attention
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec, mixer_prefix
from transom.services.models.layers.sublayers import MixerFront, Pass
from transom.services.models.loading.projections import Projection


@dataclass(frozen=True)
class _Merge(Generic[Array]):
    """The state alone goes on as the residual, and the attention's input is the `extra`."""

    backend: Backend[Array]
    embedding_norm: Norm[Array]
    state_norm: Norm[Array]
    norm_before_residual: bool

    def __call__(self, embeddings: Array, states: Array) -> tuple[Array, Array]:
        backend = self.backend
        normalized = backend.norm(states, self.state_norm)
        both = backend.concatenate([backend.norm(embeddings, self.embedding_norm), normalized])
        return normalized if self.norm_before_residual else backend.concatenate([states]), both


class _FirstFront(MixerFront[Array]):
    def store(self, residual: Array, update: Array | None, step: Pass) -> Any:
        return self.mixer.store(step.extra, step)


class _FirstLayer(LayerLoader[Array]):
    def front(self) -> MixerFront[Array]:
        [slot] = self.slots
        attention = self.spec.mixer
        assert isinstance(attention, AttentionSpec) and isinstance(slot, LayerSlot)
        twice_as_wide = replace(self.shard.for_mixers, hidden_size=2 * self.shard.hidden_size)
        mixer = load_attention(twice_as_wide, attention, mixer_prefix("layers.0", attention), slot, self.ropes)
        return _FirstFront(lambda residual, update: residual, mixer)


@dataclass(frozen=True)
class _Fusion(Generic[Array]):
    """Projects the features, after any norms: one for all of them, and one for each tap."""

    backend: Backend[Array]
    joint_norm: Norm[Array] | None
    tap_norms: list[Norm[Array]]
    projection: Projection[Array]

    def __call__(self, features: Array) -> Array:
        backend = self.backend
        if self.joint_norm is not None:
            features = backend.norm(features, self.joint_norm)
        if self.tap_norms:
            taps = backend.split(features, len(self.tap_norms))
            features = backend.concatenate(list(map(backend.norm, taps, self.tap_norms)))
        return self.projection(features)


def load_eagle3(
    loader: HeadLoader[Array],
    spec: Eagle3Spec,
    slots: Sequence[Slot],
    target: DecoderSpec,
    embedding: TokenTable[Array],
    targets_output_head: OutputHead[Array] | None,
) -> Head[Array]:
    backend = loader.shard.backend
    norms = loader.norm("layers.0.attention_norm"), loader.norm("layers.0.hidden_norm")
    merge = _Merge(backend, *norms, spec.norm_before_residual)
    layers = [
        loader.layer(LayerLoader if index else _FirstLayer, index, index, [slot]) for index, slot in enumerate(slots)
    ]
    final_norm = loader.norm("norm")

    def add_update(residual: Array, update: Any) -> Array:
        backend.add(residual, update, 1.0)
        return residual

    stack = loader.stack(layers, loader.residual.head_reader(final_norm) if spec.norm_output else add_update)
    vocabulary = None
    if targets_output_head is None:
        loader.shard.weights.skip("lm_head")
        loader.shard.weights.skip_tensors("d2t")
    else:
        vocabulary = Vocabulary(
            (lambda states: states) if spec.norm_output else (lambda states: backend.norm(states, final_norm)),
            _load_output_head(loader, target, targets_output_head),
            _load_target_ids(loader, target.vocab_size),
        )
    return Head(backend, _load_fusion(loader, spec, target.hidden_size), embedding, merge, stack, vocabulary)


def _load_fusion(loader: HeadLoader[Array], spec: Eagle3Spec, tap_size: int) -> _Fusion[Array]:
    shard = loader.shard
    taps = spec.taps.count
    joint_norm = loader.norm("input_norm", taps * tap_size) if spec.norm_before_fc else None
    tap_norms = [loader.norm(f"fc_norm.{tap}", tap_size) for tap in range(taps) if spec.norm_each_tap]
    projection = shard.project(shard.open("fc", shard.hidden_size, taps * tap_size))
    return _Fusion(shard.backend, joint_norm, tap_norms, projection)


def _load_output_head(loader: HeadLoader[Array], target: DecoderSpec, targets: OutputHead[Array]) -> OutputHead[Array]:
    own = loader.spec
    can_share = (own.vocab_size, own.hidden_size) == (target.vocab_size, target.hidden_size)
    if can_share and not is_stored(loader.shard, "lm_head"):
        return targets
    return load_output_head(loader.shard, own, None)


def _load_target_ids(loader: HeadLoader[Array], target_vocab_size: int) -> Tensor | None:
    """`d2t` has what to add to each of the head's ids. Kernels do not check ids, so a wrong one is refused here."""
    shard = loader.shard
    size = loader.spec.vocab_size
    if size == target_vocab_size and "d2t" not in shard.weights:
        return None
    ids = torch.arange(size) + shard.weights.read("d2t", size, dtypes=("I64", "I32"))
    wrong = ((ids < 0) | (ids >= target_vocab_size)).nonzero()
    if len(wrong):
        own = int(wrong[0])
        raise TransomError(f"d2t maps token {own} to {int(ids[own])}, but the target has {target_vocab_size} tokens")
    return shard.backend.tensor(shard.backend.array(ids.to(torch.int32)))
