"""Qwen3-Next: the gated delta rule in most layers, gated attention in the others, and MoEs with a shared expert."""

from collections.abc import Sequence

from transom.services.models.families import qwen3_moe
from transom.services.models.family import Config, Family, check_routing, require, require_at_least, unsupported
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, MoeSpec, NormSpec
from transom.services.models.layers.specs.recurrent import InputLayout, RecurrentSpec
from transom.services.models.readers import (
    read_activation,
    read_attention,
    read_decoder,
    read_mlp,
    read_rope,
    read_rotary_size,
)


def compose(config: Config) -> DecoderSpec:
    if config.decoder_sparse_step < 1:
        raise unsupported("decoder_sparse_step", config.decoder_sparse_step)
    mlps = [
        read_moe(config, config.norm_topk_prob) if qwen3_moe.is_moe_layer(config, index) else read_mlp(config)
        for index in range(config.num_hidden_layers)
    ]
    return compose_around(config, mlps, "by_key_head")


def compose_around(config: Config, mlps: Sequence[MlpSpec | MoeSpec], input_layout: InputLayout) -> DecoderSpec:
    """All that Qwen3.5 has in common with this family, given each layer's MLP."""
    norm = NormSpec(config.rms_norm_eps, weight_offset=1.0)
    mixers: dict[str, AttentionSpec | RecurrentSpec] = {
        "linear_attention": _read_delta_rule(config, input_layout),
        "full_attention": _read_gated_attention(config, norm),
    }
    layers = []
    for layer_type, mlp in zip(config.layer_types, mlps, strict=True):
        if layer_type not in mixers:
            raise unsupported("layer_types", layer_type)
        layers.append(LayerSpec(mixer_norm=norm, mixer=mixers[layer_type], mlp_norm=norm, mlp=mlp))
    return read_decoder(config, layers, final_norm=norm)


def read_moe(config: Config, renormalize: bool) -> MoeSpec:
    activation = read_activation(config)
    moe = MoeSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        activation=activation,
        renormalize=renormalize,
        shared_expert=MlpSpec(config.shared_expert_intermediate_size, activation),
        has_shared_gate=True,
    )
    require_at_least(config, shared_expert_intermediate_size=1)
    check_routing(moe)
    return moe


def _read_delta_rule(config: Config, input_layout: InputLayout) -> RecurrentSpec:
    # The first is also the convolution's activation. transformers ignores the second, but other servers do not.
    for name in ("hidden_act", "output_gate_type"):
        if getattr(config, name, None) not in ("silu", "swish", None):
            raise unsupported(name, getattr(config, name))
    require_at_least(config, linear_num_key_heads=1, linear_num_value_heads=1, linear_conv_kernel_dim=2)
    require_at_least(config, linear_key_head_dim=1, linear_value_head_dim=1)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise unsupported("linear_num_key_heads", config.linear_num_key_heads)
    return RecurrentSpec(
        rule="delta",
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        convolution_width=config.linear_conv_kernel_dim,
        norm_epsilon=config.rms_norm_eps,
        input_layout=input_layout,
    )


def _read_gated_attention(config: Config, norm: NormSpec) -> AttentionSpec:
    require(config, attn_output_gate=True, use_sliding_window=False)
    rotary_size = read_rotary_size(config)
    # M-RoPE gives sections of the channels a position each, and in text those positions are all equal.
    rope = read_rope(config, is_windowed=False, handled=("partial_rotary_factor", "mrope_section", "mrope_interleaved"))
    return read_attention(config, None, rope=rope, rotary_size=rotary_size, qk_norm=norm, has_output_gate=True)


FAMILY = Family({"qwen3_next": "Qwen3NextForCausalLM"}, compose, mtp_layout="qwen")
