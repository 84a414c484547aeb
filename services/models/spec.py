"""A decoder's shape and variations, free of any checkpoint format."""

from dataclasses import dataclass, fields
from typing import Literal

from transom import TransomError
from transom.transceiver.windows import Window

RopeParameters = dict[str, float | str | bool | None]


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
    activation: Literal["silu", "gelu_tanh"]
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

    def describe_windows(self) -> str:
        return ", ".join(
            f"{self.windows.count(window)} layers with "
            + ("full attention" if window is None else f"a {window}-token window")
            for window in dict.fromkeys(self.windows)
        )
