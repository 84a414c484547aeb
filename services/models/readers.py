"""Readers for the config fields that most families spell alike. Each refuses by name what the layers cannot do."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transom.services.kernels.activations import Activation
from transom.services.models.family import Config, require, unsupported
from transom.services.models.layers.specs import (
    AttentionSpec,
    DeclaredSettings,
    DecoderSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RopeParameters,
)
from transom.services.models.vision import CHANNELS, Connector, TowerSpec
from transom.transceiver.cache_specs import Window

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_ROPE_FIELDS = {
    "default": set(),
    "linear": {"factor"},
    # Dynamic scaling only starts past max_position_embeddings, which no request may exceed.
    "dynamic": {"factor"},
    "proportional": {"factor", "partial_rotary_factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
}


def read_activation(config: Config, name: str = "hidden_act") -> Activation:
    activation = getattr(config, name)
    if activation not in _ACTIVATIONS:
        raise unsupported(name, activation)
    return _ACTIVATIONS[activation]


def read_windows(
    config: Config,
    types_field: str = "layer_types",
    size_field: str = "sliding_window",
    full: str = "full_attention",
    sliding: str = "sliding_attention",
) -> list[Window]:
    """Each layer's window. If the config lists no layer types, its window, if it has one, is for all layers."""
    size = getattr(config, size_field, None)
    layer_types = getattr(config, types_field, None)
    if not layer_types:
        layer_types = [full if size is None else sliding] * config.num_hidden_layers
    for layer_type in layer_types:
        if layer_type not in (full, sliding):
            raise unsupported(types_field, layer_type)
    if sliding in layer_types and not (isinstance(size, int) and size > 0):
        raise unsupported(size_field, size)
    return [None if layer_type == full else size for layer_type in layer_types]


def read_uniform_window(config: Config) -> Window:
    """The window of a family in which `sliding_window` is for all layers, so that `layer_types` may not differ."""
    if any(window != config.sliding_window for window in read_windows(config)):
        raise unsupported("layer_types", config.layer_types)
    window: Window = config.sliding_window
    return window


def read_rope(config: Config, is_windowed: bool, handled: Collection[str] = ()) -> RopeParameters:
    """The RoPE of one type of layer. A config has either one set of parameters, or a set for each type.

    `handled` names the fields that the family deals with itself.
    """
    layer_type = "sliding_attention" if is_windowed else "full_attention"
    return read_rope_parameters(config.rope_parameters.get(layer_type, config.rope_parameters), handled)


def read_rope_parameters(parameters: Mapping[str, Any], handled: Collection[str] = ()) -> RopeParameters:
    rope_type = parameters["rope_type"]
    # Proportional RoPE gives `partial_rotary_factor` another meaning than a family that handles it does.
    if rope_type not in _ROPE_FIELDS or not _ROPE_FIELDS[rope_type].isdisjoint(handled):
        raise unsupported("rope_type", rope_type)

    known = _ROPE_FIELDS[rope_type] | {"rope_type", "rope_theta", "original_max_position_embeddings"}
    rope = {}
    for name, value in parameters.items():
        changes_nothing = name == "type" or name in handled or (name, value) == ("partial_rotary_factor", 1)
        if name in known:
            # 10000 and 10000.0 must give one identity.
            rope[name] = float(value) if type(value) is int else value
        elif not changes_nothing:
            raise unsupported(f"RoPE field {name}", value)
    if rope_type == "yarn":
        _check_yarn(rope)
    return rope


def _check_yarn(rope: RopeParameters) -> None:
    """People add these fields by hand, and they decide the model's length. A null factor is left to be derived."""
    for name in ("factor", "original_max_position_embeddings"):
        value = rope[name]
        is_positive = isinstance(value, float) and 0 < value < math.inf
        if not is_positive and (name, value) != ("factor", None):
            raise unsupported(f"RoPE field {name}", value)


def read_rotary_size(config: Config) -> int:
    """How many of a head's first elements RoPE rotates. `read_rope` must be told that the factor is handled."""
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    rotary_size = int(config.head_dim * share)
    if rotary_size % 2 or not 0 < rotary_size <= config.head_dim:
        raise unsupported("partial_rotary_factor", share)
    return rotary_size


def read_attention(config: Config, window: Window, **changes: Any) -> AttentionSpec:
    """Llama's attention: grouped queries with RoPE. `changes` are the spec's fields in which a family differs."""
    if config.num_attention_heads % config.num_key_value_heads:
        raise unsupported("num_key_value_heads", config.num_key_value_heads)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_bias = bool(getattr(config, "attention_bias", False))
    usual: dict[str, Any] = {"scale": head_size**-0.5, "qkv_bias": has_bias, "output_bias": has_bias}
    if "rope" not in changes:
        usual["rope"] = read_rope(config, is_windowed=window is not None)
    return AttentionSpec(
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        window=window,
        **usual | changes,
    )


def read_mlp(config: Config, activation_field: str = "hidden_act") -> MlpSpec:
    """Llama's gated MLP."""
    return MlpSpec(config.intermediate_size, read_activation(config, activation_field), has_bias=_has_mlp_bias(config))


def _has_mlp_bias(config: Config) -> bool:
    return bool(getattr(config, "mlp_bias", False))


def read_decoder(config: Config, layers: Sequence[LayerSpec], final_norm: NormSpec) -> DecoderSpec:
    """Put Llama's embedding and output head around a family's layers."""
    soft_cap = getattr(config, "attn_logit_softcapping", None)
    if soft_cap and any(getattr(layer.mixer, "soft_cap", None) != soft_cap for layer in layers):
        raise unsupported("attn_logit_softcapping", soft_cap)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        layers=tuple(layers),
        final_norm=final_norm,
        tied_embeddings=config.tie_word_embeddings,
    )


def read_declaring_decoder(config: Config, layers: Sequence[LayerSpec], final_norm: NormSpec) -> DecoderSpec:
    """As `read_decoder`, for the families whose identities have `DeclaredSettings`. A new family needs none."""
    decoder = read_decoder(config, layers, final_norm)
    declared = DeclaredSettings(
        full_rope=read_rope(config, is_windowed=False),
        window_rope=read_rope(config, is_windowed=True),
        mlp_size=config.intermediate_size,
        mlp_bias=_has_mlp_bias(config),
    )
    return replace(decoder, declared=declared)


def read_siglip(config: Config, connector: Connector, merged_patches: int, is_bidirectional: bool) -> TowerSpec:
    """Read the vision tower of a multimodal model's outer config."""
    vision = config.vision_config
    require(vision, num_channels=CHANNELS)
    if vision.image_size % (vision.patch_size * merged_patches):
        raise unsupported("image_size", vision.image_size)
    if not 0 <= config.image_token_id < config.text_config.vocab_size:
        raise unsupported("image_token_id", config.image_token_id)
    return TowerSpec(
        tile_size=vision.image_size,
        patch_size=vision.patch_size,
        hidden_size=vision.hidden_size,
        mlp_size=vision.intermediate_size,
        layers=vision.num_hidden_layers,
        heads=vision.num_attention_heads,
        activation=read_activation(vision),
        norm_epsilon=vision.layer_norm_eps,
        connector=connector,
        merged_patches=merged_patches,
        placeholder_token=config.image_token_id,
        is_bidirectional=is_bidirectional,
    )
