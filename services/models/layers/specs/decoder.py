"""The specs of a whole layer, and of a whole model."""

from collections.abc import Iterator
from dataclasses import dataclass

from transom.services.kernels.activations import Activation
from transom.services.models.layers.specs.attention import AttentionSpec, MlaSpec, RopeParameters
from transom.services.models.layers.specs.compressed import CompressedAttentionSpec
from transom.services.models.layers.specs.hyper_connections import HyperConnectionSpec
from transom.services.models.layers.specs.mlp import MlpSpec, MoeSpec, SideMoeSpec
from transom.services.models.layers.specs.norm import NormSpec
from transom.services.models.layers.specs.recurrent import RecurrentSpec
from transom.services.models.quantization.matrices import MatrixSpec
from transom.transceiver.cache_specs import CacheSpec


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


MixerSpec = AttentionSpec | MlaSpec | CompressedAttentionSpec | RecurrentSpec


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
    def caches(self) -> tuple[CacheSpec, ...]:
        return () if self.mixer is None else self.mixer.caches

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
    is_head_optional: bool = False
    """Even without `tied_embeddings`, the embedding is the head of a checkpoint that stores none."""
    embedding_scale: float = 1.0
    learned_positions: bool = False
    """An embedding of each position is added to the token's."""
    logit_soft_cap: float | None = None
    draft_layers: int = 0
    """Stored after the others for speculative decoding, and not used."""
    declared: DeclaredSettings = DeclaredSettings()
    hyper_connections: HyperConnectionSpec | None = None
    """They take the place of each `x +=` in the layers, which may then have only a mixer and an MLP."""

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer is not None]

    @property
    def attentions(self) -> list[AttentionSpec | MlaSpec | CompressedAttentionSpec]:
        return [mixer for mixer in self.mixers if not isinstance(mixer, RecurrentSpec)]

    @property
    def last_cache_writer(self) -> int:
        """The index of the last layer that keeps something. No later token depends on what comes after its mixer."""
        return max(index for index, layer in enumerate(self.layers) if layer.caches)

    @property
    def layer_input(self) -> LayerInputSpec | None:
        """All layers have the same."""
        return self.layers[0].own_input

    @property
    def moes(self) -> list[MoeSpec]:
        beside_mlps = [layer.side_moe.moe for layer in self.layers if layer.side_moe is not None]
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)] + beside_mlps

    def matrices(self, ranks: int, stage: range | None = None, kv_only: bool = False) -> Iterator[MatrixSpec]:
        """Those of a stage's layers, or else of all. With `kv_only`, none after the last mixer that writes KV."""
        stage = stage or range(len(self.layers))
        is_first = stage.start == 0
        has_head = stage.stop == len(self.layers) and not kv_only
        layers = {index: self.layers[index] for index in stage if not kv_only or index <= self.last_cache_writer}
        if kv_only and self.last_cache_writer in layers:
            layers[self.last_cache_writer] = LayerSpec(mixer=layers[self.last_cache_writer].mixer)

        if is_first or (has_head and self.tied_embeddings):
            yield MatrixSpec("embed_tokens", "embedding", self.vocab_size, self.hidden_size, "outputs")
        if is_first and self.learned_positions:
            yield MatrixSpec("embed_positions", "wide", self.max_positions, self.hidden_size)
        if self.layer_input is not None:
            yield from self.layer_input.embedding_matrices(len(layers), self.hidden_size)
        for index, layer in layers.items():
            yield from layer.matrices(f"layers.{index}", self.hidden_size, ranks)
        if self.hyper_connections is not None:
            yield from self.hyper_connections.matrices(len(layers), self.hidden_size, has_head)
        if has_head and not self.tied_embeddings:
            yield MatrixSpec("lm_head", "head", self.vocab_size, self.hidden_size, "outputs")
