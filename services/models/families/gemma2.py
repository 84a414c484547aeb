"""Gemma 2: a norm on both sides of attention and of the MLP, a scaled embedding, and soft caps."""

from dataclasses import replace

from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_attention, read_declaring_decoder, read_mlp, read_windows

TENSOR_NAMES = TensorNames(
    {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
)


def compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.rms_norm_eps, weight_offset=1.0)
    scale = config.query_pre_attn_scalar**-0.5
    layers = [
        LayerSpec(
            mixer_norm=norm,
            mixer=read_attention(config, window, scale=scale, soft_cap=config.attn_logit_softcapping),
            mixer_output_norm=norm,
            mlp_norm=norm,
            mlp=read_mlp(config, activation_field="hidden_activation"),
            mlp_output_norm=norm,
        )
        for window in read_windows(config)
    ]
    decoder = read_declaring_decoder(config, layers, final_norm=norm)
    return replace(decoder, embedding_scale=config.hidden_size**0.5, logit_soft_cap=config.final_logit_softcapping)


FAMILY = Family({"gemma2": "Gemma2ForCausalLM"}, compose, TENSOR_NAMES)
