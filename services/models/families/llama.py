"""Llama, and the many models that keep its architecture. The other families are described by how they differ."""

from transom.services.models.family import Config, Family, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec
from transom.services.models.readers import read_attention, read_declaring_decoder, read_mlp, read_windows


def compose(config: Config) -> DecoderSpec:
    windows = read_windows(config)
    if any(windows):
        raise unsupported("sliding_window", config.sliding_window)
    norm = NormSpec(config.rms_norm_eps)
    layer = LayerSpec(
        mixer_norm=norm,
        mixer=read_attention(config, window=None),
        mlp_norm=norm,
        mlp=read_mlp(config),
    )
    return read_declaring_decoder(config, [layer] * len(windows), final_norm=norm)


FAMILY = Family({"llama": "LlamaForCausalLM"}, compose)
