"""One softmax over a window, the entries that a token sees or has chosen, and a sink. Ranks share the query heads.

Context ranks split the window. Each has all entries, and reads a share of those that a token attends to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch

from transom.services.kernels.backend import Attention, Backend, Norm
from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.kernels.sparse import Entries, SparseAttention, Window
from transom.services.models.layers.mixers.compressed.entries import EntryIndexer, EntryLoader, EntryWriter
from transom.services.models.layers.mixers.compressed.heads import element_order, load_head_norm_weight
from transom.services.models.layers.mixers.context_parallel import over_all_stripes, stripe_of
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.layers.projection import Normalized, load_norm
from transom.services.models.layers.specs import CompressedAttentionSpec, NormSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.kv_scales import skip_kv_scales
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard

# `SparseKernels.attend`, completed across context ranks if there are several.
Attend = Callable[[Array, SparseAttention[Array], Array | None, Batch[Array], Sequence[Array]], Array]


@dataclass(frozen=True)
class WindowWriter(Generic[Array]):
    backend: Backend[Array]
    row: Projection[Array]
    settings: Attention[Array]

    def __call__(self, x: Array, step: Pass) -> None:
        self.backend.store(self.row(x), self.settings, step.batch, step.pools[self.settings.slot.group])


@dataclass(frozen=True)
class CompressedAttention(Generic[Array]):
    """Up to the output projection. Only `attend` makes queries, so a layer that is run for its caches makes none."""

    backend: Backend[Array]
    writers: list[WindowWriter[Array] | EntryWriter[Array]]
    compress_query: Projection[Array]
    query: Projection[Array]
    query_norm: Norm[Array]
    indexer: EntryIndexer[Array] | None
    rotation: Array
    settings: SparseAttention[Array]
    attention: Attend[Array]

    def store(self, x: Array, step: Pass) -> Array:
        for write in self.writers:
            write(x, step)
        return x

    def attend(self, x: Array, step: Pass) -> Array:
        compressed_query = self.compress_query(x)
        chosen = None if self.indexer is None else self.indexer.choose(x, compressed_query, step)
        output = self.attention(self._queries(compressed_query, step), self.settings, chosen, step.batch, step.pools)
        self.backend.sparse.unrotate(output, self.settings.value_size, self.rotation, step.batch)
        return output

    def _queries(self, compressed_query: Array, step: Pass) -> Array:
        head_size = self.settings.value_size
        projected: Any = self.query(compressed_query)
        by_head: Any = self.backend.norm(projected.reshape(-1, head_size), self.query_norm)
        queries: Array = by_head.reshape(len(projected), -1)
        self.backend.sparse.rotate(queries, head_size, self.rotation, step.batch)
        return queries


def load_compressed_attention(
    shard: Shard[Array],
    spec: CompressedAttentionSpec,
    prefix: str,
    slots: Sequence[LayerSlot],
    ropes: RopeTables[Array],
) -> CompressedAttention[Array]:
    """There is a slot for each of the spec's caches."""
    skip_kv_scales(shard.weights, prefix)  # Rows get their own, as entries do.
    stripe = stripe_of(shard)
    rotation = ropes.table(spec.rope, spec.rope_size)
    entry_loader = EntryLoader(shard, spec, prefix, iter(slots), rotation)
    window_rows = entry_loader.next_entries(spec.head_size, 1, shard.kv_format(spec.head_size, spec.rope_size))
    window = _load_window_writer(shard, spec, prefix, window_rows, rotation)
    compressor = entry_loader.compressor()
    indexer = entry_loader.indexer()

    own_heads = shard.ranks.share(spec.query_heads)
    sinks = shard.weights.read(f"{prefix}.attn_sink", spec.query_heads)[own_heads]
    settings = SparseAttention(
        query_heads=len(sinks),
        value_size=spec.head_size,
        scale=spec.scale,
        entries=None if compressor is None else compressor.compressor.entries,
        window=Window(window_rows._replace(is_cut=stripe is not None), spec.window),
        sinks=shard.backend.array(sinks.to(torch.float32, copy=True)),
        stripe=stripe,
    )
    query = shard.open(f"{prefix}.wq_b", spec.query_heads * spec.head_size, spec.query_rank)
    writers = (window, compressor, None if indexer is None else indexer.write_keys)
    return CompressedAttention(
        backend=shard.backend,
        writers=[writer for writer in writers if writer is not None],
        compress_query=_load_query_compression(shard, spec, prefix),
        query=shard.project(query.take_rows(element_order(spec.head_size, spec.rope_size, own_heads))),
        query_norm=Norm(shard.backend.array(torch.ones(spec.head_size)), None, spec.norm_epsilon),
        indexer=indexer,
        rotation=rotation,
        settings=settings,
        attention=over_all_stripes(shard, shard.backend.sparse.attend, settings.sinks),
    )


def _load_query_compression(shard: Shard[Array], spec: CompressedAttentionSpec, prefix: str) -> Projection[Array]:
    projection = shard.project(shard.open(f"{prefix}.wq_a", spec.query_rank, shard.hidden_size))
    norm = load_norm(shard, NormSpec(spec.norm_epsilon), f"{prefix}.q_norm", spec.query_rank)
    return Normalized(shard.backend, projection, norm)


def _load_window_writer(
    shard: Shard[Array], spec: CompressedAttentionSpec, prefix: str, rows: Entries, rotation: Array
) -> WindowWriter[Array]:
    stored = shard.open(f"{prefix}.wkv", spec.head_size, shard.hidden_size)
    projection = shard.project(stored.take_rows(element_order(spec.head_size, spec.rope_size)))
    norm_weight = load_head_norm_weight(shard, f"{prefix}.kv_norm", spec.head_size, spec.rope_size)
    row = Normalized(shard.backend, projection, Norm(norm_weight, None, spec.norm_epsilon))
    settings = Attention(
        slot=rows.slot,
        latent_size=spec.head_size - spec.rope_size,
        window=spec.window,
        query_heads=0,
        scale=spec.scale,
        rotation=rotation,
        soft_cap=None,
        query_norm=None,
        key_norm=None,
        kv_format=rows.kv_format,
        stripe=stripe_of(shard),
    )
    return WindowWriter(shard.backend, row, settings)
