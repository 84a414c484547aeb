"""SmolVLM, which is Idefics 3: a Llama that takes each image as a grid of tiles, and then once more as a whole."""

from transom.services.models.family import Config, Family
from transom.services.models.readers import read_siglip
from transom.services.models.vision import TowerSpec


def read_tower(config: Config) -> TowerSpec:
    return read_siglip(config, "pixel_shuffle", merged_patches=config.scale_factor, is_bidirectional=False)


FAMILY = Family(
    {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"},
    read_tower=read_tower,
)
