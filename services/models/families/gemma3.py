"""Gemma 3: Gemma 2 with a QK norm in place of attention's soft cap. It takes each image as one tile."""

from dataclasses import replace
from math import isqrt

from transom.services.models.families import gemma2
from transom.services.models.family import Config, Family, unsupported
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec
from transom.services.models.readers import read_siglip
from transom.services.models.vision import TowerSpec


def compose(config: Config) -> DecoderSpec:
    if config.attn_logit_softcapping:
        raise unsupported("attn_logit_softcapping", config.attn_logit_softcapping)
    decoder = gemma2.compose(config)
    layers = []
    for layer in decoder.layers:
        assert isinstance(layer.mixer, AttentionSpec)
        attention = replace(layer.mixer, qk_norm=layer.mixer_norm)
        layers.append(replace(layer, mixer=attention))
    return replace(decoder, layers=tuple(layers))


def read_tower(config: Config) -> TowerSpec:
    patches_per_side = config.vision_config.image_size // config.vision_config.patch_size
    merged_patches = patches_per_side // isqrt(config.mm_tokens_per_image)
    return read_siglip(config, "average_pool", merged_patches, is_bidirectional=True)


FAMILY = Family(
    {"gemma3": "Gemma3ForConditionalGeneration", "gemma3_text": "Gemma3ForCausalLM"},
    compose,
    gemma2.TENSOR_NAMES,
    read_tower=read_tower,
)
