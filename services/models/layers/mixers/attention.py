"""Multi-head and grouped-query attention over the paged KV cache. Each rank has a share of the heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, Norm
from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.models.layers.mixers.context_parallel import over_all_stripes, stripe_of
from transom.services.models.layers.mixers.rope import RopeTables, paired_as_halves
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.specs import AttentionSpec, NormSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks

# `Backend.attend`, completed across context ranks if there are several.
Attend = Callable[[Array, Attention[Array], Batch[Array], Array], Array]


@dataclass(frozen=True)
class PagedAttention(Generic[Array]):
    """Attention up to its output projection. It takes two calls, since a layer may be run for its KV alone."""

    backend: Backend[Array]
    qkv: Projection[Array]
    settings: Attention[Array]
    attention: Attend[Array]

    def store(self, x: Array, step: Pass) -> Array:
        """Write the batch's K and V to the pool, and return its queries."""
        return self.backend.store(self.qkv(x), self.settings, step.batch, step.pools[self.settings.slot.group])

    def attend(self, queries: Array, step: Pass) -> Array:
        return self.attention(queries, self.settings, step.batch, step.pools[self.settings.slot.group])


@dataclass(frozen=True)
class GatedAttention(Generic[Array]):
    """Attention whose output is multiplied by a sigmoid gate. A row of `qkv` has the gate's logits after V."""

    backend: Backend[Array]
    qkv: Projection[Array]
    settings: Attention[Array]
    attention: Attend[Array]

    def store(self, x: Array, step: Pass) -> tuple[Array, Array]:
        qkv = self.qkv(x)
        return self.backend.store(qkv, self.settings, step.batch, step.pools[self.settings.slot.group]), qkv

    def attend(self, stored: tuple[Array, Array], step: Pass) -> Array:
        queries, qkv = stored
        attended = self.attention(queries, self.settings, step.batch, step.pools[self.settings.slot.group])
        return self.backend.gate(attended, qkv)


@dataclass(frozen=True)
class JointlyNormalized(Generic[Array]):
    """Projects to Q, K and V, and normalizes all of Q as one vector, and all of K, though other ranks have parts."""

    backend: Backend[Array]
    ranks: Ranks
    projection: Projection[Array]
    widths: tuple[int, int]
    """Of this rank's Q and K. Where ranks have copies of a KV head, each copy counts in the sum and in the width."""
    norm: Norm[Array]

    def __call__(self, x: Array) -> Array:
        qkv = self.projection(x)
        sums = self.backend.sum_squares(qkv, self.widths)
        if self.ranks.count > 1:
            self.ranks.all_reduce(self.backend.tensor(sums))
        self.backend.normalize_by(qkv, sums, self.widths, self.ranks.count, self.norm)
        return qkv


class _Rows(NamedTuple):
    """Some rows of a stored matrix out of the hidden state."""

    name: str
    outputs: int
    own: slice | Tensor


def load_attention(
    shard: Shard[Array], spec: AttentionSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]
) -> PagedAttention[Array] | GatedAttention[Array]:
    """If the layer has a `kv_source`, `slot` is that layer's."""
    if spec.kv_source is not None:
        for name in ("k_proj", "v_proj", "k_norm"):  # which some checkpoints have all the same
            shard.weights.skip(f"{prefix}.{name}")
    settings = _load_settings(shard, spec, prefix, slot, ropes)
    parts = [_query_rows(shard, spec, prefix), *(_kv_rows(shard, spec, prefix, name) for name in spec.kv_names)]
    if spec.has_output_gate:
        parts.append(_query_rows(shard, spec, prefix, first_element=spec.head_size))
    qkv = _load_fused(shard, parts, spec.qkv_bias)
    if spec.joint_qk_norm is not None:
        qkv = _jointly_normalized(shard, qkv, spec.joint_qk_norm, prefix, queries=parts[0], keys=parts[1])
    kind = GatedAttention if spec.has_output_gate else PagedAttention
    return kind(shard.backend, qkv, settings, over_all_stripes(shard, shard.backend.attend, settings.sinks))


def load_attention_output(shard: Shard[Array], spec: AttentionSpec, prefix: str) -> Projection[Array]:
    return shard.row_parallel(f"{prefix}.o_proj", spec.query_heads, spec.head_size, spec.output_bias)


def _load_settings(
    shard: Shard[Array], spec: AttentionSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]
) -> Attention[Array]:
    def head_norm(norm: NormSpec | None, name: str) -> Norm[Array] | None:
        return None if norm is None else load_norm(shard, norm, f"{prefix}.{name}", spec.head_size)

    stores_kv = spec.kv_source is None
    return Attention(
        slot=slot,
        window=spec.window,
        is_chunked=spec.is_chunked,
        query_heads=spec.query_heads // shard.ranks.count,
        scale=spec.scale,
        soft_cap=spec.soft_cap,
        rotation=None if spec.rope is None else ropes.table(spec.rope, spec.rotary_size or spec.head_size),
        query_scales=None if spec.query_scaling is None else ropes.query_scales(spec.query_scaling),
        query_norm=head_norm(spec.qk_norm, "q_norm"),
        key_norm=head_norm(spec.qk_norm, "k_norm") if stores_kv else None,
        value_norm=head_norm(spec.value_norm, "v_norm") if stores_kv else None,
        stores_kv=stores_kv,
        projects_values=spec.projects_values,
        sinks=_load_sinks(shard, spec, f"{prefix}.sinks"),
        kv_format=shard.kv_format(spec.head_size),
        kv_scales=shard.kv_scales(prefix),
        stripe=stripe_of(shard),
    )


def _query_rows(shard: Shard[Array], spec: AttentionSpec, prefix: str, first_element: int = 0) -> _Rows:
    """This rank's queries, or what follows each of them from `first_element` on."""
    own: slice | Tensor = shard.ranks.share(spec.query_heads, spec.head_size)
    if spec.has_output_gate or spec.is_rope_interleaved:
        by_head = torch.arange(spec.query_outputs).view(spec.query_heads, -1)
        own = by_head[shard.ranks.share(spec.query_heads), first_element + _element_order(spec)].flatten()
    return _Rows(f"{prefix}.q_proj", spec.query_outputs, own)


def _kv_rows(shard: Shard[Array], spec: AttentionSpec, prefix: str, name: str) -> _Rows:
    outputs = spec.kv_heads * spec.head_size
    own: slice | Tensor = shard.ranks.share(spec.kv_heads, spec.head_size)
    if name == "k_proj" and spec.is_rope_interleaved:
        own = torch.arange(outputs)[own].view(-1, spec.head_size)[:, _element_order(spec)].flatten()
    return _Rows(f"{prefix}.{name}", outputs, own)


def _element_order(spec: AttentionSpec) -> Tensor:
    """The order in which to load the elements of a head's query and key."""
    if not spec.is_rope_interleaved:
        return torch.arange(spec.head_size)
    has_norm_weights = spec.qk_norm is not None and spec.qk_norm.has_weight
    is_plain = spec.projects_values and not (has_norm_weights or spec.has_output_gate or spec.rotary_size)
    assert is_plain, "only the rows of Q and K are reordered for interleaved RoPE"
    return paired_as_halves(spec.head_size)


def _load_fused(shard: Shard[Array], parts: list[_Rows], has_bias: bool) -> Projection[Array]:
    matrices = []
    biases = []
    for name, outputs, own in parts:
        matrices.append(shard.rounded(shard.open(name, outputs, shard.hidden_size).take_rows(own), "attention"))
        if has_bias:
            biases.append(shard.vector(f"{name}.bias", outputs)[own])
    return shard.fuse(matrices, biases)


def _jointly_normalized(
    shard: Shard[Array], qkv: Projection[Array], spec: NormSpec, prefix: str, queries: _Rows, keys: _Rows
) -> Projection[Array]:
    query_weight = shard.vector(f"{prefix}.q_norm.weight", queries.outputs)[queries.own]
    key_weight = shard.vector(f"{prefix}.k_norm.weight", keys.outputs)[keys.own]
    weight = shard.backend.array(torch.cat([query_weight, key_weight]) + spec.weight_offset)
    widths = (len(query_weight), len(key_weight))
    return JointlyNormalized(shard.backend, shard.ranks, qkv, widths, Norm(weight, None, spec.epsilon))


def _load_sinks(shard: Shard[Array], spec: AttentionSpec, name: str) -> Array | None:
    if not spec.has_sinks:
        return None
    own_heads = shard.ranks.share(spec.query_heads)
    return shard.backend.array(shard.vector(name, spec.query_heads)[own_heads].clone())
