"""Qwen2 and Qwen2.5: Q, K and V always have a bias, and the output projection never has one."""

from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec
from transom.services.models.readers import read_attention, read_declaring_decoder, read_mlp, read_windows


def compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.rms_norm_eps)
    layers = []
    for window in read_windows(config):
        attention = read_attention(config, window, qkv_bias=True, output_bias=False)
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=read_mlp(config)))
    return read_declaring_decoder(config, layers, final_norm=norm)


FAMILY = Family({"qwen2": "Qwen2ForCausalLM"}, compose)
