"""SmolVLM, which is Idefics 3: a Llama that takes each image as a grid of tiles, and then once more as a whole."""

from transom.services.models.families import llama
from transom.services.models.family import Config, Family, require
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_siglip
from transom.services.models.vision import TowerSpec


def compose(config: Config) -> DecoderSpec:
    require(config, model_type="llama")
    return llama.compose(config)


def read_tower(config: Config) -> TowerSpec:
    return read_siglip(config, "pixel_shuffle", merged_patches=config.scale_factor, is_bidirectional=False)


FAMILY = Family(
    {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"},
    compose,
    TensorNames(ignored=(r"^(vision_model|connector)\.",)),
    read_tower=read_tower,
)
