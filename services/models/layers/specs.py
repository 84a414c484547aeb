"""What each layer computes, as plain values that a family composes. This module imports no torch.

A spec's `matrices` method lists its weights, other than norms and biases, so that they can be sized without being read.

A new field that changes the model's KV or its answers needs a place in identity.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from transom.services.kernels.activations import Activation
from transom.services.models.layers.recurrent_spec import RecurrentSpec
from transom.services.models.quantization.matrices import MatrixSpec
from transom.transceiver.cache_specs import CacheSpec, KvSpec
from transom.transceiver.slices import Sharding
from transom.transceiver.windows import Window

# RoPE's type, base and scaling, under the names that `rope_parameters` has for them in a config.
RopeParameters = Mapping[str, float | str | bool | None]


def kv_heads_per_rank(kv_heads: int, ranks: int) -> int:
    """Ranks hold the heads that a transfer brings them, whatever the size of a block."""
    return Sharding(ranks, tokens_per_block=1).heads_per_rank(kv_heads)


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    is_layer_norm: bool = False
    """Layer norm with a bias, rather than RMS norm."""
    weight_offset: float = 0.0
    """Added to each stored weight."""
    has_weight: bool = True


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

    @property
    def cache(self) -> KvSpec | None:
        if self.kv_source is not None:
            return None
        return KvSpec(self.kv_heads, self.head_size, self.window, self.is_chunked)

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
    """A mixture of experts: a router picks `top_k` MLPs for each token, and weights their outputs."""

    experts: int
    top_k: int
    expert_size: int
    activation: Activation
    renormalize: bool
    """The weights of a token's experts are divided by their sum."""
    scoring: Literal["softmax", "sigmoid", "input_sigmoid"] = "softmax"
    """With "sigmoid" comes a learned bias, which selects experts but does not weight them. "input_sigmoid" has no
    bias, and weights an expert's input rather than its output."""
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """A token's experts all come from this many of the groups."""
    shared_expert: MlpSpec | None = None
    has_bias: bool = False
    """In the router and in each routed expert."""
    is_gated: bool = True
    """Of the routed experts."""
    latent_size: int | None = None
    """The routed experts' inputs and outputs are this wide, between two projections that they all share."""
    has_shared_gate: bool = False
    """The shared expert's output is multiplied by the sigmoid of one more logit."""

    @property
    def expert(self) -> MlpSpec:
        return MlpSpec(self.expert_size, self.activation, self.is_gated)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        """The first expert stands for all."""
        yield MatrixSpec(f"{prefix}.gate", "wide", self.experts, hidden_size)
        for matrix in self.expert.matrices(f"{prefix}.experts.0", self.latent_size or hidden_size):
            yield matrix._replace(copies=self.experts)
        if self.latent_size:
            yield MatrixSpec(f"{prefix}.to_latent", "attention", self.latent_size, hidden_size)
            yield MatrixSpec(f"{prefix}.from_latent", "attention", hidden_size, self.latent_size)
        if self.shared_expert is not None:
            yield from self.shared_expert.matrices(f"{prefix}.shared_expert", hidden_size)
        if self.has_shared_gate:
            yield MatrixSpec(f"{prefix}.shared_expert_gate", "wide", 1, hidden_size)


@dataclass(frozen=True)
class SideMoeSpec:
    """An MoE beside a layer's MLP. Each reads the residual through its own norm, and their normed outputs are added.

    The router has a third norm, and a learned factor for each expert's weight.
    """

    moe: MoeSpec
    norm: NormSpec


@dataclass(frozen=True)
class LayerInputSpec:
    """Per-layer embeddings: a token brings a small vector for each layer, which the residual gates and takes in."""

    size: int
    vocab_size: int
    activation: Activation
    norm: NormSpec

    def embedding_matrices(self, layers: int, hidden_size: int) -> Iterator[MatrixSpec]:
        yield MatrixSpec("embed_tokens_per_layer", "embedding", self.vocab_size, layers * self.size, "outputs")
        yield MatrixSpec("per_layer_model_projection", "attention", layers * self.size, hidden_size)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        yield MatrixSpec(f"{prefix}.per_layer_input_gate", "attention", self.size, hidden_size)
        yield MatrixSpec(f"{prefix}.per_layer_projection", "attention", hidden_size, self.size)


MixerSpec = AttentionSpec | MlaSpec | RecurrentSpec


def mixer_prefix(layer_prefix: str, mixer: MixerSpec) -> str:
    return f"{layer_prefix}.{'linear_attn' if isinstance(mixer, RecurrentSpec) else 'self_attn'}"


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer. It computes those of these lines that it has the parts for:

    x += mixer_output_norm(mixer(mixer_norm(x)))
    x += mlp_output_norm(mlp(mlp_norm(x)))          with `side_moe` beside the MLP
    x += its `own_input`, gated by x
    x *= a learned scale
    """

    mixer_norm: NormSpec | None = None
    mixer: MixerSpec | None = None
    """What lets a token see earlier ones."""
    mlp_norm: NormSpec | None = None
    mlp: MlpSpec | MoeSpec | None = None
    mixer_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None
    side_moe: SideMoeSpec | None = None
    own_input: LayerInputSpec | None = None
    has_scale: bool = False

    @property
    def cache(self) -> CacheSpec | None:
        return None if self.mixer is None else self.mixer.cache

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        if self.mixer is not None:
            yield from self.mixer.matrices(mixer_prefix(prefix, self.mixer), hidden_size, ranks)
        if self.mlp is not None:
            yield from self.mlp.matrices(f"{prefix}.mlp", hidden_size)
        if self.side_moe is not None:
            yield from self.side_moe.moe.matrices(prefix, hidden_size)
        if self.own_input is not None:
            yield from self.own_input.matrices(prefix, hidden_size)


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

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer is not None]

    @property
    def attentions(self) -> list[AttentionSpec | MlaSpec]:
        return [mixer for mixer in self.mixers if not isinstance(mixer, RecurrentSpec)]

    @property
    def last_cache_writer(self) -> int:
        """The index of the last layer that keeps something. No later token depends on what comes after its mixer."""
        return max(index for index, layer in enumerate(self.layers) if layer.cache is not None)

    @property
    def layer_input(self) -> LayerInputSpec | None:
        """All layers have the same."""
        return self.layers[0].own_input

    def matrices(self, ranks: int) -> Iterator[MatrixSpec]:
        yield MatrixSpec("embed_tokens", "embedding", self.vocab_size, self.hidden_size, "outputs")
        if self.learned_positions:
            yield MatrixSpec("embed_positions", "wide", self.max_positions, self.hidden_size)
        if self.layer_input is not None:
            yield from self.layer_input.embedding_matrices(len(self.layers), self.hidden_size)
        for index, layer in enumerate(self.layers):
            yield from layer.matrices(f"layers.{index}", self.hidden_size, ranks)
        if not self.tied_embeddings:
            yield MatrixSpec("lm_head", "head", self.vocab_size, self.hidden_size, "outputs")
