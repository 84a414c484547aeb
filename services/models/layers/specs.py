"""What each layer computes, as plain values that a family composes. This module imports no torch.

A spec's `parameters` method counts the matrix elements that one rank holds. Norms and biases are left out, and would
add about a thousandth. The count is a fraction where ranks get uneven shares.

A new field that changes the model's KV or its answers needs a place in identity.py.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from transom.services.kernels.activations import Activation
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

    def parameters(self, hidden_size: int, ranks: int) -> Fraction:
        one_head = self.head_size * hidden_size
        query_and_output = 2 * self.query_heads * one_head
        key_and_value = 2 * kv_heads_per_rank(self.kv_heads, ranks) * one_head
        return Fraction(query_and_output, ranks) + key_and_value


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

    def parameters(self, hidden_size: int, ranks: int) -> Fraction:
        query = (self.nope_size + self.rope_size) * (self.query_rank or hidden_size)
        key_and_value = (self.nope_size + self.value_size) * self.latent_size
        output = self.value_size * hidden_size
        replicated = ((self.query_rank or 0) + self.head_size) * hidden_size
        return Fraction(self.query_heads * (query + key_and_value + output), ranks) + replicated


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP."""

    size: int
    activation: Activation
    is_gated: bool = True
    has_bias: bool = False

    def parameters(self, hidden_size: int, ranks: int) -> Fraction:
        matrices = 3 if self.is_gated else 2
        return Fraction(matrices * self.size * hidden_size, ranks)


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

    def parameters(self, hidden_size: int, ranks: int) -> Fraction:
        routed = self.experts * MlpSpec(self.expert_size, self.activation).parameters(hidden_size, ranks)
        shared = self.shared_expert.parameters(hidden_size, ranks) if self.shared_expert else 0
        router = self.experts * hidden_size
        return routed + shared + router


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

    def parameters(self, hidden_size: int, ranks: int) -> Fraction:
        return self.attention.parameters(hidden_size, ranks) + self.mlp.parameters(hidden_size, ranks)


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

    def parameters(self, ranks: int) -> int:
        vocabularies = 1 if self.tied_embeddings else 2
        total = Fraction(vocabularies * self.vocab_size * self.hidden_size, ranks)
        if self.learned_positions:
            total += self.max_positions * self.hidden_size
        total += sum(layer.parameters(self.hidden_size, ranks) for layer in self.layers)
        return math.floor(total)
