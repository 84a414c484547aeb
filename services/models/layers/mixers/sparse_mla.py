"""Sparse MLA (DeepSeek sparse attention): a token attends only to the few that an indexer chooses for it.

The indexer scores every earlier token, but by a key that is a fraction of a latent's size. So a decode step reads all
of those keys, and only the chosen latents. Any latent may be chosen later, which is why all are kept and sent.

Context ranks split the latents. Each has all of the indexer's keys, so they choose alike without talking.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, Norm
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.kernels.sparse import Entries, SparseAttention
from transom.services.models.layers.mixers.mla import Mla, load_mla
from transom.services.models.layers.mixers.rope import RopeTables, paired_as_halves
from transom.services.models.layers.projection import Normalized
from transom.services.models.layers.specs import IndexerSpec, MlaSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class Indexer(Generic[Array]):
    backend: Backend[Array]
    top_k: int
    query: Projection[Array]
    key: Projection[Array]
    head_weights: Projection[Array]
    """The model also scales these by a positive constant, which changes no choice."""
    storing: Attention[Array]
    """Its keys are rotated and cached as MLA's rows are."""
    keys: Entries

    def store(self, x: Array, query_input: Array, step: Pass) -> Array:
        """Cache the step's keys, and return its queries."""
        both = self.backend.concatenate([self.query(query_input), self.key(x)])
        return self.backend.store(both, self.storing, step.batch, step.pools[self.keys.slot.group])

    def choose(self, x: Array, queries: Array, step: Pass) -> Array:
        return self.backend.sparse.select(queries, self.head_weights(x), self.keys, self.top_k, step.batch, step.pools)


@dataclass(frozen=True)
class SparseMla(Generic[Array]):
    """A layer without an indexer attends to what the latest one has left in the pass."""

    mla: Mla[Array]
    settings: SparseAttention[Array]
    indexer: Indexer[Array] | None

    def store(self, x: Array, step: Pass) -> tuple[Array, Array, Array | None]:
        query_input = self.mla.query_input(x)
        queries = self.mla.store_absorbed(x, query_input, step)
        return x, queries, None if self.indexer is None else self.indexer.store(x, query_input, step)

    def attend(self, stored: tuple[Array, Array, Any], step: Pass) -> Array:
        x, queries, indexer_queries = stored
        if self.indexer is not None:
            step.chosen = self.indexer.choose(x, indexer_queries, step)
        attended = self.mla.backend.sparse.attend(queries, self.settings, step.chosen, step.batch, step.pools)
        return self.mla.values_of(attended)


def load_sparse_mla(
    shard: Shard[Array], spec: MlaSpec, prefix: str, slots: Sequence[LayerSlot], ropes: RopeTables[Array]
) -> SparseMla[Array]:
    """`slots` has that of the latents, and then that of the indexer's keys, if the layer has one."""
    mla = load_mla(shard, spec, prefix, slots[0], ropes)
    latents = _entries(shard, mla.settings, spec.head_size)
    heads = mla.settings.query_heads
    settings = SparseAttention[Array](heads, spec.latent_size, spec.scale, latents, stripe=mla.settings.stripe)
    if spec.indexer is None:
        shard.weights.skip(f"{prefix}.indexer")  # A config can turn sharing on for weights that have every indexer.
        return SparseMla(mla, settings, None)
    return SparseMla(mla, settings, _load_indexer(shard, spec, spec.indexer, f"{prefix}.indexer", slots[1], ropes))


def _load_indexer(
    shard: Shard[Array], mla: MlaSpec, spec: IndexerSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]
) -> Indexer[Array]:
    backend = shard.backend
    size = spec.head_size
    order = _rotary_part_last(spec, mla.rope_size)
    query_rows = (torch.arange(spec.heads)[:, None] * size + order).flatten()
    query = shard.open(f"{prefix}.wq_b", spec.heads * size, mla.query_rank or shard.hidden_size)
    key = shard.project(shard.open(f"{prefix}.wk", size, shard.hidden_size).take_rows(order))
    weight, bias = (backend.array(shard.vector(f"{prefix}.k_norm.{part}", size)[order]) for part in ("weight", "bias"))
    # These stay in float32, as a router does, since rounded scores would choose other tokens.
    head_weights = shard.open(f"{prefix}.weights_proj", spec.heads, shard.hidden_size)

    storing = Attention(
        slot=slot,
        latent_size=size - mla.rope_size,
        window=None,
        query_heads=spec.heads,
        scale=1.0,
        rotation=ropes.table(mla.rope, mla.rope_size),
        soft_cap=None,
        query_norm=None,
        key_norm=None,
        kv_format=shard.kv_format(size),
    )
    keys = _entries(shard, storing, size)
    return Indexer(
        backend=backend,
        top_k=min(spec.top_k, keys.most_tokens),  # Each token's choice takes this many places, however few it sees.
        query=shard.project(query.take_rows(query_rows)),
        key=Normalized(backend, key, Norm(weight, bias, spec.key_norm.epsilon)),
        head_weights=shard.wide([head_weights], dtype=torch.float32),
        storing=storing,
        keys=keys,
    )


def _rotary_part_last(spec: IndexerSpec, rope_size: int) -> Tensor:
    """The order in which to load a head's elements, for the kernels. Queries and keys keep their dot products."""
    rotary = paired_as_halves(rope_size) if spec.is_rope_interleaved else torch.arange(rope_size)
    return torch.cat([torch.arange(rope_size, spec.head_size), rotary])


def _entries(shard: Shard[Array], storing: Attention[Any], size: int) -> Entries:
    """Describe the rows that `store` writes, which are an entry for each token."""
    assert storing.rotation is not None
    is_cut = storing.stripe is not None
    return Entries(storing.slot, size, 1, shard.tokens_per_block, storing.kv_format, len(storing.rotation), is_cut)
