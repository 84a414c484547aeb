"""Multi-head latent attention (MLA). The cache has one row for all heads: the latent, and then the rotary part.

There are two ways to attend to it. In the absorbed form, the matrix that would expand the latent into a head's keys is
applied to its query instead, and the one for its values to its output. That leaves attention with one KV head, which
is the cached row itself. The expanded form makes each head's K and V first. That costs as much for a key as absorbing
does for a query, but each pair of a query and a key then takes a third of the arithmetic. So it wins for long chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, ExpandingBackend, Stack
from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.models.layers.mixers.context_parallel import Merger, stripe_of
from transom.services.models.layers.mixers.rope import RopeTables, paired_as_halves
from transom.services.models.layers.projection import Normalized, load_norm
from transom.services.models.layers.specs import MlaSpec, NormSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.kv_scales import skip_kv_scales
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.stored import StoredMatrix

# Expanding launches several kernels for each chunk, which shorter chunks would not repay.
LEAST_MEAN_CHUNK_TO_EXPAND = 256

# It multiplies (tokens, heads, inputs) by a matrix for each head.
ByHead = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _StackByHead(Generic[Array]):
    backend: Backend[Array]
    matrices: Stack[Array]

    def __call__(self, x: Tensor) -> Tensor:
        by_head = self.backend.array(x.transpose(0, 1))
        return self.backend.tensor(self.matrices.multiply_each(by_head)).transpose(0, 1)


@dataclass(frozen=True)
class Mla(Generic[Array]):
    """The absorbed form, up to the output projection. It takes two calls, as `PagedAttention` does.

    Its tensors have the axes (token, head, element).
    """

    backend: Backend[Array]
    spec: MlaSpec
    settings: Attention[Array]
    compress_query: Projection[Array] | None
    query: Projection[Array]
    latent: Projection[Array]
    rotary_key: Projection[Array]
    absorb_keys: ByHead
    """From the unrotated part of a head's query into the space of the latent."""
    values: ByHead
    """From the latent to a head's value."""

    def store(self, x: Array, step: Pass) -> Array:
        return self.store_absorbed(x, self.query_input(x), step)

    def attend(self, queries: Array, step: Pass) -> Array:
        return self.values_of(self.backend.attend(queries, self.settings, step.batch, self._pool(step)))

    def query_input(self, x: Array) -> Array:
        return x if self.compress_query is None else self.compress_query(x)

    def store_absorbed(self, x: Array, query_input: Array, step: Pass) -> Array:
        heads = self._absorbed(self._queries(query_input))
        qkv = torch.cat([heads.flatten(1), *self._cached_parts(x)], dim=1)
        return self.backend.store(self.backend.array(qkv), self.settings, step.batch, self._pool(step))

    def values_of(self, attended: Array) -> Array:
        """Turn each head's mean of the latents into its value."""
        latents = self.backend.tensor(attended)
        values = self.values(latents.view(len(latents), -1, self.spec.latent_size))
        return self.backend.array(values.flatten(1).contiguous())

    def _pool(self, step: Pass) -> Any:
        return step.pools[self.settings.slot.group]

    def _queries(self, query_input: Array) -> Tensor:
        queries = self.backend.tensor(self.query(query_input))
        return queries.view(len(queries), -1, self.spec.nope_size + self.spec.rope_size)

    def _absorbed(self, queries: Tensor) -> Tensor:
        unrotated, rotary = queries.tensor_split([self.spec.nope_size], dim=2)
        return torch.cat([self.absorb_keys(unrotated), rotary], dim=2)

    def _cached_parts(self, x: Array) -> list[Tensor]:
        return [self.backend.tensor(self.latent(x)), self.backend.tensor(self.rotary_key(x))]


@dataclass(frozen=True)
class StripedMla(Mla[Array]):
    """On a context rank. A value is linear in the latent and smaller, so the ranks merge values."""

    merge: Merger[Array]

    def values_of(self, attended: Array) -> Array:
        latents, log_sums = self.backend.tensor(attended).tensor_split([self.spec.latent_size], dim=2)
        values = self.values(latents.to(self.backend.activation_dtype))
        partial = torch.cat([values.float(), log_sums], dim=2)
        return self.merge(self.backend.array(partial.contiguous()))


@dataclass(frozen=True)
class ExpandingMla(Mla[Any]):
    """Runs a step's prefill in the expanded form where that is cheaper. Decodes are always absorbed."""

    expanding: ExpandingBackend
    """The backend again, as one that can."""
    stacks: tuple[Stack[Tensor], Stack[Tensor]]
    """Those of `absorb_keys` and of `values`."""

    def store(self, x: Tensor, step: Pass) -> Any:
        batch = step.batch
        if not self._expands(batch):
            return super().store(x, step)
        queries = self._queries(self.query_input(x))
        cached = torch.cat(self._cached_parts(x), dim=1)
        self.expanding.store_latents(queries, cached, self.settings, batch, self._pool(step))
        return queries

    def attend(self, queries: Tensor, step: Pass) -> Any:
        batch = step.batch
        if not self._expands(batch):
            return super().attend(queries, step)
        decodes, prefill = queries.tensor_split([batch.decodes])
        pool = self._pool(step)
        attended = self.expanding.attend_expanded(prefill, *self.stacks, self.settings, batch, pool)
        if not batch.decodes:
            return attended
        decoded = super().attend(self._absorbed(decodes).flatten(1), step)
        return torch.cat([decoded, attended])

    def _expands(self, batch: Batch[Any]) -> bool:
        """Expanding knows only the base's matrices, so a step with adapters stays absorbed."""
        return batch.adapter_slots is None and is_cheaper_expanded(self.spec, batch.prefill_spans)


def is_cheaper_expanded(spec: MlaSpec, spans: tuple[tuple[int, int], ...]) -> bool:
    """Compare the two forms' multiplications for one head, in a step whose prefill has these spans of positions."""
    queries = sum(end - start for start, end in spans)
    if not spans or queries < LEAST_MEAN_CHUNK_TO_EXPAND * len(spans):
        return False
    keys = sum(end for _, end in spans)
    pairs = sum((end - start) * (start + end + 1) // 2 for start, end in spans)
    head_size = spec.nope_size + spec.value_size
    absorbed = queries * spec.latent_size * head_size + pairs * (2 * spec.latent_size + spec.rope_size)
    expanded = keys * spec.latent_size * head_size + pairs * (head_size + spec.rope_size)
    return expanded < absorbed


def load_mla(shard: Shard[Array], spec: MlaSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]) -> Mla[Array]:
    settings = Attention(
        slot=slot,
        latent_size=spec.latent_size,
        window=spec.window,
        query_heads=spec.query_heads // shard.ranks.count,
        scale=spec.scale,
        rotation=ropes.table(spec.rope, spec.rope_size),
        soft_cap=None,
        query_norm=None,
        key_norm=None,
        kv_format=shard.kv_format(spec.head_size, wide_tail=spec.rope_size),
        stripe=stripe_of(shard),
    )
    # A checkpoint's KV scales are calibrated on the expanded keys and values. They would clip the latent.
    skip_kv_scales(shard.weights, prefix)
    compress_query, query = _load_query(shard, spec, prefix)
    latent, rotary_key = _load_cached_row(shard, spec, prefix)
    expansion = _open_expansion(shard, spec, prefix)
    by_head = expansion.read().reshape(settings.query_heads, -1, spec.latent_size)
    keys, values = by_head.tensor_split([spec.nope_size], dim=1)
    stacks: Any = (_stack(shard, keys.mT), _stack(shard, values))
    projections = (compress_query, query, latent, rotary_key, *_by_head(shard, spec, expansion, *stacks))
    if settings.stripe is not None:
        return StripedMla(shard.backend, spec, settings, *projections, Merger(shard.backend, shard.mesh.context, None))
    if isinstance(shard.backend, ExpandingBackend) and spec.window is None and not spec.is_sparse:
        return ExpandingMla(shard.backend, spec, settings, *projections, shard.backend, stacks)
    return Mla(shard.backend, spec, settings, *projections)


def load_mla_output(shard: Shard[Array], spec: MlaSpec, prefix: str) -> Projection[Array]:
    return shard.row_parallel(f"{prefix}.o_proj", spec.query_heads, spec.value_size, spec.has_bias)


def _load_query(shard: Shard[Array], spec: MlaSpec, prefix: str) -> tuple[Projection[Array] | None, Projection[Array]]:
    """Load the projection to the compressed query, if there is one, and the matrix that makes the heads' queries."""
    compress: Projection[Array] | None = None
    name = f"{prefix}.q_proj"
    if spec.query_rank:
        bias = shard.vector(f"{prefix}.q_a_proj.bias", spec.query_rank) if spec.has_bias else None
        projection = shard.project(shard.open(f"{prefix}.q_a_proj", spec.query_rank, shard.hidden_size), bias)
        norm = load_norm(shard, NormSpec(spec.norm_epsilon), f"{prefix}.q_a_layernorm", spec.query_rank)
        compress = Normalized(shard.backend, projection, norm)
        name = f"{prefix}.q_b_proj"

    rows = torch.cat([torch.arange(spec.nope_size), spec.nope_size + _rotary_order(spec)])
    stored = shard.open(name, spec.query_heads * len(rows), spec.query_rank or shard.hidden_size)
    own_heads = torch.arange(spec.query_heads)[shard.ranks.share(spec.query_heads)]
    return compress, shard.project(stored.take_rows((own_heads[:, None] * len(rows) + rows).flatten()))


def _load_cached_row(shard: Shard[Array], spec: MlaSpec, prefix: str) -> tuple[Projection[Array], Projection[Array]]:
    """Load the projections to the latent and the rotary key. One tensor holds both; only the first has a norm."""
    name = f"{prefix}.kv_a_proj_with_mqa"
    stored = shard.open(name, spec.head_size, shard.hidden_size)
    bias = shard.vector(f"{name}.bias", spec.head_size) if spec.has_bias else None

    def matrix_of(rows: Tensor) -> Projection[Array]:
        return shard.project(stored.take_rows(rows), None if bias is None else bias[rows])

    latent = matrix_of(torch.arange(spec.latent_size))
    rotary_key = matrix_of(spec.latent_size + _rotary_order(spec))
    norm = load_norm(shard, NormSpec(spec.norm_epsilon), f"{prefix}.kv_a_layernorm", spec.latent_size)
    return Normalized(shard.backend, latent, norm), rotary_key


def _rotary_order(spec: MlaSpec) -> Tensor:
    return paired_as_halves(spec.rope_size) if spec.is_rope_interleaved else torch.arange(spec.rope_size)


def _open_expansion(shard: Shard[Array], spec: MlaSpec, prefix: str) -> StoredMatrix:
    """For each of this rank's heads, the matrix from the latent to its key and then its value.

    It is wide in any model: absorbing multiplies by its transpose, across the groups that share a scale.
    """
    outputs = spec.nope_size + spec.value_size
    stored = shard.open(f"{prefix}.kv_b_proj", spec.query_heads * outputs, spec.latent_size)
    return stored.take_rows(shard.ranks.share(spec.query_heads, outputs)).unpacked()


def _by_head(
    shard: Shard[Array], spec: MlaSpec, expansion: StoredMatrix, keys: Stack[Array], values: Stack[Array]
) -> tuple[ByHead, ByHead]:
    absorb_keys, to_values = _StackByHead(shard.backend, keys), _StackByHead(shard.backend, values)
    if shard.adapters is None or expansion.cut is None:
        return absorb_keys, to_values
    cut = expansion.cut
    size = spec.nope_size + spec.value_size
    heads = [cut.take_rows(slice(first, first + size)) for first in range(0, len(cut.rows), size)]
    key_cuts = [head.take_rows(slice(spec.nope_size)) for head in heads]
    value_cuts = [head.take_rows(slice(spec.nope_size, size)) for head in heads]
    return (
        shard.adapters.adaptable_by_head(absorb_keys, key_cuts, is_transposed=True),
        shard.adapters.adaptable_by_head(to_values, value_cuts, is_transposed=False),
    )


def _stack(shard: Shard[Array], matrices: Tensor) -> Stack[Array]:
    return shard.backend.stack(len(matrices), lambda head: [matrices[head]], None)
