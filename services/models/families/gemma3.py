"""Gemma 3: Gemma 2 with a QK norm in place of attention's soft cap. Of a multimodal model, only the text half runs."""

from dataclasses import replace

from transom.services.models.families import gemma2
from transom.services.models.family import Config, Family, unsupported
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec


def compose(config: Config) -> DecoderSpec:
    if config.attn_logit_softcapping:
        raise unsupported("attn_logit_softcapping", config.attn_logit_softcapping)
    decoder = gemma2.compose(config)
    layers = []
    for layer in decoder.layers:
        assert isinstance(layer.attention, AttentionSpec)
        attention = replace(layer.attention, qk_norm=layer.attention_norm)
        layers.append(replace(layer, attention=attention))
    return replace(decoder, layers=tuple(layers))


FAMILY = Family(
    {"gemma3": "Gemma3ForConditionalGeneration", "gemma3_text": "Gemma3ForCausalLM"}, compose, gemma2.TENSOR_NAMES
)
