"""Qwen3's MoE models: Qwen3's attention, and an MoE in place of the MLP in all layers or some."""

from transom.services.models.family import Config, Family, check_routing, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, MoeSpec, NormSpec
from transom.services.models.readers import (
    read_activation,
    read_attention,
    read_declaring_decoder,
    read_mlp,
    read_uniform_window,
)


def compose(config: Config) -> DecoderSpec:
    # Unlike in Qwen3's dense models, a window is for all layers, whatever `max_window_layers` says.
    window = read_uniform_window(config)
    if config.decoder_sparse_step < 1:
        raise unsupported("decoder_sparse_step", config.decoder_sparse_step)

    norm = NormSpec(config.rms_norm_eps)
    attention = read_attention(config, window, qk_norm=norm)
    layers = []
    for index in range(config.num_hidden_layers):
        mlp = _read_moe(config) if is_moe_layer(config, index) else read_mlp(config)
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=mlp))
    return read_declaring_decoder(config, layers, final_norm=norm)


def is_moe_layer(config: Config, index: int) -> bool:
    if config.num_experts == 0 or index in config.mlp_only_layers:
        return False
    return bool((index + 1) % config.decoder_sparse_step == 0)


def _read_moe(config: Config) -> MoeSpec:
    moe = MoeSpec(
        experts=config.num_experts,  # which transformers also reads from `num_local_experts`
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        expert_size=config.moe_intermediate_size,
        activation=read_activation(config),
    )
    check_routing(moe)
    return moe


FAMILY = Family({"qwen3_moe": "Qwen3MoeForCausalLM"}, compose)
