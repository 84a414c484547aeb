"""The specs of compressed attention: a short window of tokens, beside entries that each stand for several."""

from collections.abc import Iterator
from dataclasses import dataclass

from transom.services.models.layers.specs.attention import RopeParameters
from transom.services.models.quantization.matrices import MatrixSpec
from transom.transceiver.cache_specs import BufferSpec, CacheSpec, EntrySpec, KvSpec


@dataclass(frozen=True)
class CompressorSpec:
    """How tokens are pooled into entries. `Compressor`, in kernels/sparse.py, has the rule."""

    tokens_per_entry: int
    overlaps: bool
    """An entry also takes in the tokens of the one before it."""

    @property
    def series(self) -> int:
        """How many series of values a token brings. It brings as many of gates."""
        return 2 if self.overlaps else 1

    def caches(self, size: int, wide_tail: int, is_indexer: bool) -> tuple[CacheSpec, ...]:
        """The entries, and then a buffer for each series."""
        entries = EntrySpec(size, self.tokens_per_entry, wide_tail, is_indexer)
        buffer = BufferSpec(size, self.tokens_per_entry, self.overlaps, is_indexer)
        return (entries, *[buffer] * (2 * self.series))

    def matrices(self, prefix: str, size: int, hidden_size: int) -> Iterator[MatrixSpec]:
        """They are wide even in quantized checkpoints."""
        for name in ("wkv", "wgate"):
            yield MatrixSpec(f"{prefix}.{name}", "wide", self.series * size, hidden_size)


@dataclass(frozen=True)
class EntryIndexerSpec:
    """Chooses the entries that a token attends to, by keys that a compressor of its own makes for them."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True)
class CompressedAttentionSpec:
    """All heads share one row for each token or entry, which is both its K and its V. Each head has a sink.

    Since V is rotated too, RoPE is undone on the output. It pairs neighbours among the last elements of a head.
    """

    query_heads: int
    query_rank: int
    """The size of the compressed query."""
    head_size: int
    rope_size: int
    window: int
    rope: RopeParameters
    output_groups: int
    output_rank: int
    """Each group of heads is projected to this size on its own, and then all together to the hidden state."""
    norm_epsilon: float
    compressor: CompressorSpec | None = None
    """Without one, the layer has only its window."""
    indexer: EntryIndexerSpec | None = None
    """Without one, a token attends to all finished entries."""

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def group_inputs(self) -> int:
        """How many elements of the heads' outputs are in a group."""
        return self.query_heads * self.head_size // self.output_groups

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The window, then the compressor's caches, and then the indexer's."""
        window = KvSpec(self.kv_heads, self.head_size, self.window, is_latent=True, rope_size=self.rope_size)
        caches: tuple[CacheSpec, ...] = (window,)
        if self.compressor is not None:
            caches += self.compressor.caches(self.head_size, self.rope_size, is_indexer=False)
            if self.indexer is not None:
                caches += self.compressor.caches(self.indexer.head_size, wide_tail=0, is_indexer=True)
        return caches

    def describe_heads(self) -> str:
        return f"{self.query_heads} query heads in {self.output_groups} output groups"

    def suits(self, ranks: int) -> bool:
        """A rank has whole groups, or a part of just one."""
        splits_groups_evenly = self.output_groups % ranks == 0 or ranks % self.output_groups == 0
        return self.query_heads % ranks == 0 and splits_groups_evenly

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        queries = self.query_heads * self.head_size
        yield MatrixSpec(f"{prefix}.wq_a", "attention", self.query_rank, hidden_size)
        yield MatrixSpec(f"{prefix}.wq_b", "attention", queries, self.query_rank, "outputs")
        yield MatrixSpec(f"{prefix}.wkv", "attention", self.head_size, hidden_size)

        own_groups = max(1, self.output_groups // ranks)
        own_outputs = own_groups * self.output_rank
        yield MatrixSpec(f"{prefix}.wo_a", "attention", own_outputs, queries // ranks // own_groups)
        yield MatrixSpec(f"{prefix}.wo_b", "attention", hidden_size, own_outputs)

        if self.compressor is None:
            return
        yield from self.compressor.matrices(f"{prefix}.compressor", self.head_size, hidden_size)
        if self.indexer is not None:
            heads, size = self.indexer.heads, self.indexer.head_size
            yield from self.compressor.matrices(f"{prefix}.indexer.compressor", size, hidden_size)
            yield MatrixSpec(f"{prefix}.indexer.wq_b", "attention", heads * size, self.query_rank)
            yield MatrixSpec(f"{prefix}.indexer.weights_proj", "wide", heads, hidden_size)
