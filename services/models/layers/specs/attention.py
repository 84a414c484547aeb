"""The specs of attention: with K and V for each head, or with a latent (MLA)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from transom.services.models.layers.specs.norm import NormSpec
from transom.services.models.quantization.matrices import MatrixSpec
from transom.transceiver.cache_specs import CacheSpec, EntrySpec, KvSpec, Window
from transom.transceiver.sharding import Sharding

# RoPE's type, base and scaling, under the names that `rope_parameters` has for them in a config.
RopeParameters = Mapping[str, float | str | bool | None]


def kv_heads_per_rank(kv_heads: int, ranks: int) -> int:
    """Ranks hold the heads that a transfer brings them, whatever the size of a block."""
    return Sharding(ranks, tokens_per_block=1).heads_per_rank(kv_heads)


@dataclass(frozen=True)
class QueryScaling:
    """The query at position p is multiplied by 1 + strength * ln(1 + (p + offset) // period)."""

    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class AttentionSpec:
    """Multi-head or grouped-query attention."""

    query_heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: Window
    rope: RopeParameters | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None
    """Applied to each head's query and key, before RoPE."""
    soft_cap: float | None = None
    has_sinks: bool = False
    is_chunked: bool = False
    """The window does not slide: a token sees back to the last multiple of `window`."""
    rotary_size: int | None = None
    """How many of a head's first elements RoPE rotates, if not all."""
    is_rope_interleaved: bool = False
    """RoPE pairs neighbouring elements, rather than the two halves."""
    query_scaling: QueryScaling | None = None
    value_norm: NormSpec | None = None
    projects_values: bool = True
    """Otherwise V is K as it was before its norm and RoPE."""
    has_output_gate: bool = False
    """`q_proj` has each head's query, and then the logits of a sigmoid gate on its output."""
    kv_source: int | None = None
    """The earlier layer whose K and V this one reads, if it has none of its own."""
    joint_qk_norm: NormSpec | None = None
    """Applied to all heads' queries as one vector, and likewise to their keys, before RoPE."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        if self.kv_source is not None:
            return ()
        return (KvSpec(self.kv_heads, self.head_size, self.window, self.is_chunked),)

    @property
    def query_outputs(self) -> int:
        """Of `q_proj`."""
        return self.query_heads * self.head_size * (2 if self.has_output_gate else 1)

    @property
    def kv_names(self) -> tuple[str, ...]:
        """The matrices that K and V come from."""
        if self.kv_source is not None:
            return ()
        return ("k_proj", "v_proj") if self.projects_values else ("k_proj",)

    def describe_heads(self) -> str:
        return f"{self.query_heads} query heads and {self.kv_heads} KV heads"

    def suits(self, ranks: int) -> bool:
        splits_or_copies_kv = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return self.query_heads % ranks == 0 and splits_or_copies_kv

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        yield MatrixSpec(f"{prefix}.q_proj", "attention", self.query_outputs, hidden_size, "outputs")
        own_keys = kv_heads_per_rank(self.kv_heads, ranks) * self.head_size
        for name in self.kv_names:
            yield MatrixSpec(f"{prefix}.{name}", "attention", own_keys, hidden_size)
        yield MatrixSpec(f"{prefix}.o_proj", "attention", hidden_size, self.query_heads * self.head_size, "inputs")


@dataclass(frozen=True)
class IndexerSpec:
    """Chooses the tokens that sparse MLA attends to, by small keys that it caches itself.

    Its queries come from MLA's compressed query. It has MLA's RoPE, on the first elements of a head.
    """

    heads: int
    head_size: int
    top_k: int
    is_rope_interleaved: bool
    key_norm: NormSpec

    def matrices(self, prefix: str, hidden_size: int, query_rank: int) -> Iterator[MatrixSpec]:
        """Every rank has them whole, so that all choose alike without a word between them."""
        yield MatrixSpec(f"{prefix}.wq_b", "attention", self.heads * self.head_size, query_rank)
        yield MatrixSpec(f"{prefix}.wk", "attention", self.head_size, hidden_size)
        yield MatrixSpec(f"{prefix}.weights_proj", "wide", self.heads, hidden_size)


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention. The cache has one row for all heads: the latent, then the rotary part of the key."""

    query_heads: int
    query_rank: int | None
    """The size of the compressed query, or None if queries come straight from the hidden state."""
    latent_size: int
    rope_size: int
    """The part of a head's query and key that RoPE rotates."""
    nope_size: int
    """The part that it does not."""
    value_size: int
    scale: float
    window: Window
    rope: RopeParameters
    is_rope_interleaved: bool
    """RoPE pairs neighbouring elements, rather than the two halves."""
    norm_epsilon: float
    """Of the RMS norms on the latent and on the compressed query."""
    has_bias: bool
    indexer: IndexerSpec | None = None
    shares_choice: bool = False
    """It has no indexer, and attends to the tokens that the latest one before it chose."""

    @property
    def is_sparse(self) -> bool:
        return self.indexer is not None or self.shares_choice

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """The size of the cached row."""
        return self.latent_size + self.rope_size

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        latents = KvSpec(self.kv_heads, self.head_size, self.window, is_latent=True, rope_size=self.rope_size)
        if self.indexer is None:
            return (latents,)
        return (latents, EntrySpec(self.indexer.head_size, is_indexer=True))

    def describe_heads(self) -> str:
        return f"{self.query_heads} query heads and {self.kv_heads} KV heads"

    def suits(self, ranks: int) -> bool:
        return self.query_heads % ranks == 0

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        queries = self.query_heads * (self.nope_size + self.rope_size)
        if self.query_rank:
            yield MatrixSpec(f"{prefix}.q_a_proj", "attention", self.query_rank, hidden_size)
            yield MatrixSpec(f"{prefix}.q_b_proj", "attention", queries, self.query_rank, "outputs")
        else:
            yield MatrixSpec(f"{prefix}.q_proj", "attention", queries, hidden_size, "outputs")
        expanded = self.query_heads * (self.nope_size + self.value_size)
        yield MatrixSpec(f"{prefix}.kv_a_proj_with_mqa", "attention", self.head_size, hidden_size)
        yield MatrixSpec(f"{prefix}.kv_b_proj", "wide", expanded, self.latent_size, "outputs")
        yield MatrixSpec(f"{prefix}.o_proj", "attention", hidden_size, self.query_heads * self.value_size, "inputs")
        if self.indexer is not None:
            yield from self.indexer.matrices(f"{prefix}.indexer", hidden_size, self.query_rank or hidden_size)
