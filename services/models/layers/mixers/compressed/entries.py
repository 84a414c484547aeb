"""The compressor, which makes a layer's entries, and the indexer, which chooses among them.

Every rank runs the whole of both, so all ranks hold the same entries and choose the same ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic

import torch

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.sparse import Compressor, Entries
from transom.services.models.layers.mixers.compressed.heads import element_order, load_head_norm_weight
from transom.services.models.layers.specs import CompressedAttentionSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class EntryWriter(Generic[Array]):
    backend: Backend[Array]
    series: Projection[Array]
    compressor: Compressor[Array]

    def __call__(self, x: Array, step: Pass) -> None:
        self.backend.sparse.compress(self.series(x), self.compressor, step.batch, step.pools)


@dataclass(frozen=True)
class EntryIndexer(Generic[Array]):
    backend: Backend[Array]
    write_keys: EntryWriter[Array]
    query: Projection[Array]
    head_weights: Projection[Array]
    """The model scales these by a positive constant, which changes no choice."""
    top_k: int

    def choose(self, x: Array, compressed_query: Array, step: Pass) -> Array:
        sparse = self.backend.sparse
        compressor = self.write_keys.compressor
        queries = self.query(compressed_query)
        sparse.rotate(queries, compressor.entries.size, compressor.rotation, step.batch)
        return sparse.select(queries, self.head_weights(x), compressor.entries, self.top_k, step.batch, step.pools)


@dataclass(frozen=True)
class EntryLoader(Generic[Array]):
    """Loads those parts that a layer has. They take `slots` in turn, so call it in the order of the spec's caches."""

    shard: Shard[Array]
    spec: CompressedAttentionSpec
    prefix: str
    slots: Iterator[LayerSlot]
    rotation: Array

    def compressor(self) -> EntryWriter[Array] | None:
        if self.spec.compressor is None:
            return None
        size = self.spec.head_size
        return self._writer(f"{self.prefix}.compressor", size, self.shard.kv_format(size, self.spec.rope_size))

    def indexer(self) -> EntryIndexer[Array] | None:
        shard, indexer = self.shard, self.spec.indexer
        if indexer is None:
            return None
        prefix = f"{self.prefix}.indexer"
        rows = element_order(indexer.head_size, self.spec.rope_size, slice(0, indexer.heads))
        query = shard.open(f"{prefix}.wq_b", len(rows), self.spec.query_rank)
        head_weights = shard.open(f"{prefix}.weights_proj", indexer.heads, shard.hidden_size)
        write_keys = self._writer(f"{prefix}.compressor", indexer.head_size, shard.kv_format(indexer.head_size))
        return EntryIndexer(
            backend=shard.backend,
            write_keys=write_keys,
            query=shard.project(query.take_rows(rows)),
            head_weights=shard.wide([head_weights]),
            # A choice takes room for all `top_k`, which a config may set very high in order to choose everything.
            top_k=min(indexer.top_k, write_keys.compressor.entries.most_tokens),
        )

    def next_entries(self, size: int, tokens_per_entry: int, kv_format: KvFormat | None) -> Entries:
        rotation: Any = self.rotation
        return Entries(next(self.slots), size, tokens_per_entry, self.shard.tokens_per_block, kv_format, len(rotation))

    def _writer(self, prefix: str, size: int, kv_format: KvFormat | None) -> EntryWriter[Array]:
        shard, spec = self.shard, self.spec.compressor
        assert spec is not None
        order = element_order(size, self.spec.rope_size, slice(0, spec.series))
        matrices = [shard.open(f"{prefix}.{name}", len(order), shard.hidden_size) for name in ("wkv", "wgate")]
        series = shard.wide([matrix.take_rows(order) for matrix in matrices])
        position_bias = shard.weights.read(f"{prefix}.ape", spec.tokens_per_entry, len(order))
        compressor = Compressor(
            entries=self.next_entries(size, spec.tokens_per_entry, kv_format),
            buffers=tuple(islice(self.slots, 2 * spec.series)),
            position_bias=shard.backend.array(position_bias[:, order].to(torch.float32).contiguous()),
            norm_weight=load_head_norm_weight(shard, f"{prefix}.norm", size, self.spec.rope_size),
            norm_epsilon=self.spec.norm_epsilon,
            rotation=self.rotation,
        )
        return EntryWriter(shard.backend, series, compressor)
