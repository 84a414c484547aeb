"""Mistral and Ministral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec
from transom.services.models.readers import read_attention, read_declaring_decoder, read_mlp, read_windows


def compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.rms_norm_eps)
    layers = []
    for window in read_windows(config):
        attention = read_attention(config, window)
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=read_mlp(config)))
    return read_declaring_decoder(config, layers, final_norm=norm)


FAMILY = Family({"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}, compose)
