"""A decoder's shape and variations, free of any checkpoint format."""

from dataclasses import dataclass, fields
from typing import Literal

from transom import TransomError
from transom.services.kernels.activations import Activation
from transom.transceiver.windows import Window

RopeParameters = dict[str, float | str | bool | None]


@dataclass(frozen=True)
class Latent:
    """The cache has one row for all heads: `size` elements that expand to their K and V, then the rotary part of K."""

    size: int
    rotary_size: int
    key_size: int
    """Of a head, without the rotary part."""
    value_size: int
    query_rank: int | None
    is_interleaved: bool


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    size: int
    is_normalized: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared_size: int = 0
    first_layer: int = 0


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    windows: tuple[Window, ...]
    """One for each layer."""
    attention_scale: float
    norm_epsilon: float
    activation: Activation
    tied_embeddings: bool
    checkpoint_dtype: str
    full_rope: RopeParameters | None = None
    """None for learned positions."""
    window_rope: RopeParameters | None = None
    gated_mlp: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False
    """Layer norm with a bias, rather than RMS norm."""
    norm_offset: float = 0.0
    """Added to each stored norm weight."""
    qk_norm: bool = False
    post_norms: bool = False
    """Attention and MLP outputs are normalized before they join the residual."""
    embedding_scale: float = 1.0
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    has_sinks: bool = False
    latent: Latent | None = None
    experts: Experts | None = None
    draft_layers: int = 0
    """Stored after the others for speculative decoding, and not used."""

    def identity(self) -> dict[str, str]:
        """The fields that two workers must share, as text. It also names the disk cache's entries.

        Defaults are left out, so that adding a field changes no existing model's identity.
        """
        return {
            field.name: str(sorted(value.items()) if isinstance(value, dict) else value)
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default and field.name != "checkpoint_dtype"
        }

    def length_limit(self, requested: int | None) -> int:
        if requested is not None and requested > self.max_positions:
            raise TransomError(f"--max-model-len is {requested}, but the model has {self.max_positions} positions")
        return requested or self.max_positions

    def check_ranks(self, ranks: int) -> None:
        def divides(size: int) -> bool:
            return not self.query_heads % size and not (self.kv_heads % size and size % self.kv_heads)

        if not divides(ranks):
            sizes = ", ".join(str(size) for size in range(1, self.query_heads + 1) if divides(size))
            raise TransomError(
                f"--tensor-parallel-size {ranks} does not divide the model's {self.query_heads} query heads and "
                f"{self.kv_heads} KV heads; these sizes would: {sizes}"
            )

    def parameters(self, ranks: int) -> int:
        """How many each rank has in matrices. Norms and biases add about a thousandth."""
        hidden, layers, heads, latent = self.hidden_size, len(self.windows), self.query_heads, self.latent
        shared = self.vocab_size * hidden * (1 if self.tied_embeddings else 2)
        whole = 0 if self.full_rope else self.max_positions * hidden
        if latent is None:
            shared += layers * 2 * heads * self.head_size * hidden
            whole += layers * 2 * max(1, self.kv_heads // ranks) * self.head_size * hidden
        else:
            queries = (latent.key_size + latent.rotary_size) * (latent.query_rank or hidden)
            shared += layers * heads * (queries + (latent.key_size + latent.value_size) * latent.size)
            shared += layers * heads * latent.value_size * hidden
            whole += layers * ((latent.query_rank or 0) + self.head_size) * hidden
        sparse = max(0, layers - self.experts.first_layer) if self.experts else 0
        shared += (layers - sparse) * (3 if self.gated_mlp else 2) * self.mlp_size * hidden
        if self.experts:
            shared += sparse * 3 * (self.experts.count * self.experts.size + self.experts.shared_size) * hidden
            whole += sparse * self.experts.count * hidden
        return shared // ranks + whole

    def describe_windows(self) -> str:
        return ", ".join(
            f"{self.windows.count(window)} layers with "
            + ("full attention" if window is None else f"a {window}-token window")
            for window in dict.fromkeys(self.windows)
        )
