"""What each layer computes, as plain values that a family composes. This module imports no torch.

A spec's `matrices` method lists its weights, other than norms and biases, so that they can be sized without being read.

A new field that changes the model's KV or its answers needs a place in identity.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from transom.services.kernels.activations import Activation
from transom.services.models.quantization.matrices import MatrixSpec
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.slices import Sharding
from transom.transceiver.windows import Window

# RoPE's type, base and scaling, under the names that `rope_parameters` has for them in a config.
RopeParameters = Mapping[str, float | str | bool | None]


def kv_heads_per_rank(kv_heads: int, ranks: int) -> int:
    """Ranks hold the heads that a transfer brings them, whatever the size of a block."""
    return len(Sharding(kv_heads, ranks, tokens_per_block=1).heads_of(0))


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    is_layer_norm: bool = False
    """Layer norm with a bias, rather than RMS norm."""
    weight_offset: float = 0.0
    """Added to each stored weight."""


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

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.window)

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        queries = self.query_heads * self.head_size
        own_keys = kv_heads_per_rank(self.kv_heads, ranks) * self.head_size
        yield MatrixSpec(f"{prefix}.q_proj", "attention", queries, hidden_size, "outputs")
        yield MatrixSpec(f"{prefix}.k_proj", "attention", own_keys, hidden_size)
        yield MatrixSpec(f"{prefix}.v_proj", "attention", own_keys, hidden_size)
        yield MatrixSpec(f"{prefix}.o_proj", "attention", hidden_size, queries, "inputs")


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

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """The size of the cached row."""
        return self.latent_size + self.rope_size

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.window, is_latent=True, rope_size=self.rope_size)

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


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP."""

    size: int
    activation: Activation
    is_gated: bool = True
    has_bias: bool = False

    @property
    def up_names(self) -> tuple[str, ...]:
        """The matrices out of the hidden state."""
        return ("gate_proj", "up_proj") if self.is_gated else ("up_proj",)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        for name in self.up_names:
            yield MatrixSpec(f"{prefix}.{name}", "mlp", self.size, hidden_size, "outputs")
        yield MatrixSpec(f"{prefix}.down_proj", "mlp", hidden_size, self.size, "inputs")


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts: a router picks `top_k` gated MLPs for each token, and weights their outputs."""

    experts: int
    top_k: int
    expert_size: int
    activation: Activation
    renormalize: bool
    """The weights of a token's experts are divided by their sum."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """Sigmoid scores come with a learned bias, which selects experts but does not weight them."""
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """A token's experts all come from this many of the groups."""
    shared_expert: MlpSpec | None = None
    has_bias: bool = False
    """In the router and in each routed expert."""

    @property
    def expert(self) -> MlpSpec:
        return MlpSpec(self.expert_size, self.activation)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        """The first expert stands for all."""
        yield MatrixSpec(f"{prefix}.gate", "wide", self.experts, hidden_size)
        for matrix in self.expert.matrices(f"{prefix}.experts.0", hidden_size):
            yield matrix._replace(copies=self.experts)
        if self.shared_expert is not None:
            yield from self.shared_expert.matrices(f"{prefix}.shared_expert", hidden_size)


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer, which computes

    x += attention_output_norm(attention(attention_norm(x)))
    x += mlp_output_norm(mlp(mlp_norm(x)))
    """

    attention_norm: NormSpec
    attention: AttentionSpec | MlaSpec
    mlp_norm: NormSpec
    mlp: MlpSpec | MoeSpec
    attention_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        yield from self.attention.matrices(f"{prefix}.self_attn", hidden_size, ranks)
        yield from self.mlp.matrices(f"{prefix}.mlp", hidden_size)


@dataclass(frozen=True)
class DeclaredSettings:
    """Values that the identity takes from the config, even if no layer uses them. They decide nothing else.

    For example, Llama's identity has a `window_rope` although no layer has a window. Dropping it would keep
    workers of different releases from pairing.
    """

    full_rope: RopeParameters | None = None
    window_rope: RopeParameters | None = None
    mlp_size: int | None = None
    mlp_bias: bool = False
    first_moe_layer: int = 0


@dataclass(frozen=True)
class DecoderSpec:
    """A whole model: the embedding, the layers, and the output head."""

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    max_positions: int
    """As the config has it. `ModelSpec.max_positions` also counts what YaRN adds."""
    final_norm: NormSpec
    tied_embeddings: bool
    embedding_scale: float = 1.0
    learned_positions: bool = False
    """An embedding of each position is added to the token's."""
    logit_soft_cap: float | None = None
    draft_layers: int = 0
    """Stored after the others for speculative decoding, and not used."""
    declared: DeclaredSettings = DeclaredSettings()

    def matrices(self, ranks: int) -> Iterator[MatrixSpec]:
        yield MatrixSpec("embed_tokens", "embedding", self.vocab_size, self.hidden_size, "outputs")
        if self.learned_positions:
            yield MatrixSpec("embed_positions", "wide", self.max_positions, self.hidden_size)
        for index, layer in enumerate(self.layers):
            yield from layer.matrices(f"layers.{index}", self.hidden_size, ranks)
        if not self.tied_embeddings:
            yield MatrixSpec("lm_head", "head", self.vocab_size, self.hidden_size, "outputs")
