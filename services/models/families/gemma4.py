"""Gemma 4. Of a multimodal model, only the text half runs.

Its norms multiply by their weight, not by one more, and its full layers have larger heads than its windowed ones. The
small models have per-layer embeddings, and last layers that read earlier ones' KV. The large ones take the full layers'
V from K's matrix, and one has an MoE beside each MLP.
"""

from dataclasses import replace

from transom.services.models.families import gemma2
from transom.services.models.family import Config, Family, check_routing, unsupported
from transom.services.models.layers.specs import (
    AttentionSpec,
    DecoderSpec,
    LayerInputSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    SideMoeSpec,
)
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_attention, read_decoder, read_windows
from transom.transceiver.cache_specs import Window

_SIDE_MOE_NAMES = {
    "gate": "router.proj",
    "router_scale": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "dense_output_norm": "post_feedforward_layernorm_1",
    "experts_output_norm": "post_feedforward_layernorm_2",
}
TENSOR_NAMES = TensorNames({**gemma2.TENSOR_NAMES.parts, **_SIDE_MOE_NAMES})
# All that transformers' layers read from their own config, rather than from the model's.
_PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}


def compose(config: Config) -> DecoderSpec:
    # With "vision", only the tokens of images see later ones.
    if config.use_bidirectional_attention == "all":
        raise unsupported("use_bidirectional_attention", "all")
    other_fields = set(config.per_layer_attributes or ()) - _PER_LAYER_FIELDS
    if other_fields:
        raise unsupported("per_layer_config", sorted(other_fields))

    norm = NormSpec(config.rms_norm_eps)
    activation = read_activation(config, "hidden_activation")
    layers = []
    for attention in _read_attentions(config, norm):
        is_double_wide = config.use_double_wide_mlp and attention.kv_source is not None
        layer = LayerSpec(
            mixer_norm=norm,
            mixer=attention,
            mixer_output_norm=norm,
            mlp_norm=norm,
            mlp=MlpSpec(config.intermediate_size * (2 if is_double_wide else 1), activation),
            side_moe=_read_side_moe(config, norm) if config.enable_moe_block else None,
            mlp_output_norm=norm,
            own_input=_read_layer_input(config, norm) if config.hidden_size_per_layer_input else None,
            has_scale=True,
        )
        layers.append(layer)
    decoder = read_decoder(config, layers, final_norm=norm)
    return replace(decoder, embedding_scale=config.hidden_size**0.5, logit_soft_cap=config.final_logit_softcapping)


def _read_attentions(config: Config, norm: NormSpec) -> list[AttentionSpec]:
    """Each of the last `num_kv_shared_layers` reads the KV of the last layer of its type before them."""
    windows = read_windows(config)
    first_shared = len(windows) - config.num_kv_shared_layers
    sources = {window: index for index, window in enumerate(windows[: max(first_shared, 0)])}
    if config.num_kv_shared_layers < 0 or sources.keys() != set(windows):
        raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers)

    by_window = {window: _read_attention(config, window, norm) for window in sources}
    own = [by_window[window] for window in windows[:first_shared]]
    return own + [replace(by_window[window], kv_source=sources[window]) for window in windows[first_shared:]]


def _read_attention(config: Config, window: Window, norm: NormSpec) -> AttentionSpec:
    """transformers refuses a `per_layer_config` in which layers of one type differ."""
    own_config = config.per_layer_config["full_attention" if window is None else "sliding_attention"]
    return read_attention(
        own_config,
        window,
        scale=1.0,
        qk_norm=norm,
        value_norm=replace(norm, has_weight=False),
        projects_values=not (config.attention_k_eq_v and window is None),
    )


def _read_side_moe(config: Config, norm: NormSpec) -> SideMoeSpec:
    for name in ("num_experts", "moe_intermediate_size", "top_k_experts"):
        if getattr(config, name) is None:
            raise unsupported(name, None)
    moe = MoeSpec(
        experts=config.num_experts,
        top_k=config.top_k_experts,
        expert_size=config.moe_intermediate_size,
        activation=read_activation(config, "hidden_activation"),
        renormalize=True,
    )
    check_routing(moe, top_k_field="top_k_experts")
    return SideMoeSpec(moe, norm)


def _read_layer_input(config: Config, norm: NormSpec) -> LayerInputSpec:
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
    activation = read_activation(config, "hidden_activation")
    return LayerInputSpec(config.hidden_size_per_layer_input, config.vocab_size_per_layer_input, activation, norm)


FAMILY = Family(
    {"gemma4": "Gemma4ForConditionalGeneration", "gemma4_text": "Gemma4ForCausalLM"},
    compose,
    TENSOR_NAMES,
    own_fields=("per_layer_config", "use_bidirectional_attention"),
)
