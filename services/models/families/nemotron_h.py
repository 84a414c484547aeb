"""Nemotron-H and Nemotron 3. A layer is just one of these: Mamba-2, attention without RoPE, an MLP or an MoE."""

import math

from transom.services.models.family import Config, Family, check_routing, require, require_at_least, unsupported
from transom.services.models.layers.specs import (
    AttentionSpec,
    DecoderSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RecurrentSpec,
)
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_attention, read_decoder

TENSOR_NAMES = TensorNames(
    {
        "embed_tokens": "embeddings",
        "norm": "norm_f",
        "attention_norm": "norm",
        "mlp_norm": "norm",
        "linear_attn": "mixer",
        "self_attn": "mixer",
        "mlp": "mixer",
        "shared_expert": "shared_experts",
        "selection_bias": "e_score_correction_bias",
        "to_latent": "fc1_latent_proj",
        "from_latent": "fc2_latent_proj",
    }
)


def compose(config: Config) -> DecoderSpec:
    layer_types = config.layers_block_type  # which transformers also reads from `hybrid_override_pattern`
    if {"linear_attention", "full_attention"}.isdisjoint(layer_types):
        raise unsupported("layers_block_type", layer_types)
    norm = NormSpec(config.layer_norm_epsilon)
    return read_decoder(config, [_read_layer(config, each, norm) for each in layer_types], final_norm=norm)


def _read_layer(config: Config, layer_type: str, norm: NormSpec) -> LayerSpec:
    match layer_type:
        case "linear_attention":
            return LayerSpec(mixer_norm=norm, mixer=_read_mamba(config))
        case "full_attention":
            return LayerSpec(mixer_norm=norm, mixer=_read_attention(config))
        case "mlp":
            return LayerSpec(mlp_norm=norm, mlp=_read_mlp(config, config.intermediate_size))
        case "moe":
            return LayerSpec(mlp_norm=norm, mlp=_read_moe(config))
    raise unsupported("layers_block_type", layer_type)


def _read_mamba(config: Config) -> RecurrentSpec:
    require(config, use_bias=False, mamba_proj_bias=False)
    require_at_least(config, n_groups=1, mamba_num_heads=1, ssm_state_size=1, mamba_head_dim=1, conv_kernel=2)
    if config.mamba_num_heads % config.n_groups:
        raise unsupported("n_groups", config.n_groups)
    if read_activation(config, "mamba_hidden_act") != "silu":
        raise unsupported("mamba_hidden_act", config.mamba_hidden_act)
    # Only this limits a step. `time_step_min` and `time_step_max` say how training set `dt_bias` at its start.
    least_step, greatest_step = config.time_step_limit
    if greatest_step != math.inf:
        raise unsupported("time_step_limit", config.time_step_limit)
    return RecurrentSpec(
        rule="mamba2",
        key_heads=config.n_groups,
        value_heads=config.mamba_num_heads,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        convolution_width=config.conv_kernel,
        norm_epsilon=config.layer_norm_epsilon,
        input_layout="mamba2",
        has_convolution_bias=config.use_conv_bias,
        least_step=float(least_step),
    )


def _read_attention(config: Config) -> AttentionSpec:
    """Positions are left to the Mamba layers, although some configs have a `rope_theta`.

    As in transformers, `attention_head_dim` is not read. Weights that follow it rather than `head_dim` fail to load.
    """
    require(config, attention_bias=False, sliding_window=None)
    return read_attention(config, None, rope=None)


def _read_mlp(config: Config, size: int) -> MlpSpec:
    return MlpSpec(size, read_activation(config, "mlp_hidden_act"), is_gated=False, has_bias=config.mlp_bias)


def _read_moe(config: Config) -> MoeSpec:
    require(config, mlp_bias=False, n_shared_experts=1)
    require_at_least(config, moe_shared_expert_intermediate_size=1)
    shared_expert = _read_mlp(config, config.moe_shared_expert_intermediate_size)
    moe = MoeSpec(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        activation=shared_expert.activation,
        is_gated=False,
        renormalize=config.norm_topk_prob,
        scoring="sigmoid",
        routed_scale=float(config.routed_scaling_factor),
        groups=config.n_group,
        top_groups=config.topk_group,
        shared_expert=shared_expert,
        latent_size=config.moe_latent_size,
    )
    check_routing(moe)
    return moe


FAMILY = Family({"nemotron_h": "NemotronHForCausalLM"}, compose, TENSOR_NAMES)
