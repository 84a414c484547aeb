"""Mixtral: Mistral's attention, and in every layer an MoE that always renormalizes its top-k weights."""

from transom.services.models.family import Config, Family, check_routing
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, MoeSpec, NormSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_attention, read_declaring_decoder, read_uniform_window

TENSOR_NAMES = TensorNames({"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})


def compose(config: Config) -> DecoderSpec:
    # Unlike in Ministral, a window is for all layers.
    window = read_uniform_window(config)
    attention = read_attention(config, window, qkv_bias=False, output_bias=False)
    moe = MoeSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        activation=read_activation(config),
        renormalize=True,
    )
    check_routing(moe)

    norm = NormSpec(config.rms_norm_eps)
    layer = LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=moe)
    return read_declaring_decoder(config, [layer] * config.num_hidden_layers, final_norm=norm)


FAMILY = Family({"mixtral": "MixtralForCausalLM"}, compose, TENSOR_NAMES)
