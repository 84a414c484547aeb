"""The model's Hugging Face processor, which resizes an image, cuts it into tiles and writes its placeholders."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from transom import TransomError
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.vision import VisionSpec
from transom.services.router.images.limits import ImageLimits

log = logging.getLogger(__name__)

# Workers do these, so that a value takes one byte on its way there.
_LEFT_TO_WORKERS = {"do_rescale": False, "do_normalize": False}
_SAMPLE_SIZE = (96, 64)


class TiledImage(NamedTuple):
    text: str
    """What stands for the image in the prompt. It has a run of placeholders for each tile."""
    tiles: list[bytes]


@dataclass(frozen=True)
class NoImages:
    """Stands in for the processor of a model that is served with text alone."""

    reason: str = "this model takes only text"


class ImageProcessor(ABC):
    """What the families' processors have in common. Only their PIL backend is used, which needs no torchvision."""

    settable: ClassVar[tuple[str, ...]]
    """What `--mm-processor-kwargs` may have."""
    has_own_template: ClassVar[bool] = False
    """Its `chat_template.json` overrules the tokenizer's template."""

    def __init__(self, processor: Any, model_type: str, vision: VisionSpec, limits: ImageLimits) -> None:
        self._processor = processor
        self.model_type = model_type
        self.vision = vision
        self.limits = limits
        self.marker: str = processor.image_token
        """What a chat template writes for an image."""
        self.placeholder: str = processor.tokenizer.convert_ids_to_tokens(vision.placeholder_token) or ""
        """How the tokens of a tile are spelled."""

    @staticmethod
    @abstractmethod
    def load(folder: Path, model_type: str, tokens_per_tile: int, tokenizer: Any, settings: Mapping[str, Any]) -> Any:
        """Return the Hugging Face processor."""

    @abstractmethod
    def fewest_tiles(self, width: int, height: int) -> int:
        """Tell from its size alone how many tiles an image gets at least."""

    @abstractmethod
    def _resize(self, image: Image.Image) -> tuple[Any, list[np.ndarray]]:
        """Return the Hugging Face image processor's output, and the tiles in it."""

    def tile(self, image: Image.Image) -> TiledImage:
        output, tiles = self._resize(image)
        return TiledImage(self._processor.replace_image_token(output, 0), [tile.tobytes() for tile in tiles])

    def check_fits_the_tower(self) -> None:
        text, tiles = self.tile(Image.new("RGB", _SAMPLE_SIZE))
        side = self.vision.tile_size
        if any(len(tile) != self.vision.tile_bytes for tile in tiles):
            raise ValueError(f"its tiles are not of {side} x {side} pixels, as the vision tower's are")
        tokens = self._processor.tokenizer.encode(text, add_special_tokens=False)
        if tokens.count(self.vision.placeholder_token) != len(tiles) * self.vision.tokens_per_tile:
            raise ValueError(f"its placeholder is not the token {self.vision.placeholder_token} that the config names")


class _SmolVlmProcessor(ImageProcessor):
    settable = ("size", "do_image_splitting")
    has_own_template = True  # The tokenizer may have kept that of the text model from which this one was trained.

    @staticmethod
    def load(folder: Path, model_type: str, tokens_per_tile: int, tokenizer: Any, settings: Mapping[str, Any]) -> Any:
        from transformers import Idefics3ImageProcessorPil, Idefics3Processor, SmolVLMImageProcessorPil

        resizer: Any = SmolVLMImageProcessorPil if model_type == "smolvlm" else Idefics3ImageProcessorPil
        # SmolVLMProcessor writes the same text for an image, but cannot be made without what videos need.
        return Idefics3Processor(resizer.from_pretrained(folder, **settings), tokenizer, image_seq_len=tokens_per_tile)

    def fewest_tiles(self, width: int, height: int) -> int:
        resizer = self._processor.image_processor
        tiles = resizer.get_number_of_image_patches(height, width, {})[0] if resizer.do_resize else 0
        return max(1, int(tiles))

    def _resize(self, image: Image.Image) -> tuple[Any, list[np.ndarray]]:
        output = self._processor.image_processor([[image]], do_pad=False, return_row_col_info=True, **_LEFT_TO_WORKERS)
        return output, output["pixel_values"][0]


class _Gemma3Processor(ImageProcessor):
    settable = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    @staticmethod
    def load(folder: Path, model_type: str, tokens_per_tile: int, tokenizer: Any, settings: Mapping[str, Any]) -> Any:
        from transformers import Gemma3ImageProcessorPil, Gemma3Processor

        # Published files have nulls for these, which the processor replaces with its own defaults.
        defaults = {
            "do_pan_and_scan": False,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        }
        resizer = Gemma3ImageProcessorPil.from_pretrained(folder, **{**defaults, **settings})
        return Gemma3Processor(resizer, tokenizer, image_seq_length=tokens_per_tile)

    def fewest_tiles(self, width: int, height: int) -> int:
        return 1

    def _resize(self, image: Image.Image) -> tuple[Any, list[np.ndarray]]:
        output = self._processor.image_processor([image], **_LEFT_TO_WORKERS)
        return output, output["pixel_values"]


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "gemma3": _Gemma3Processor,
    "idefics3": _SmolVlmProcessor,
    "smolvlm": _SmolVlmProcessor,
}


def prefers_processor_template(folder: Path) -> bool:
    """It does not depend on whether images are served, so neither does a prompt of text."""
    kind = _PROCESSORS.get(_read_model_type(folder))
    return kind is not None and kind.has_own_template


def load_image_processor(
    folder: Path, vision: VisionSpec | None, tokenizer: Any, limits: ImageLimits, settings: Mapping[str, Any]
) -> ImageProcessor | NoImages:
    """Return the processor, or why the model takes no images. `tokenizer` is the transformers object."""
    model_type = _read_model_type(folder)
    this_model = f"this model, of the family {model_type},"
    kind = _PROCESSORS.get(model_type)
    if kind is None:
        return NoImages(f"{this_model} is served with text only; images work with {', '.join(_PROCESSORS)}")
    if vision is None:
        cause = "its folder has no vision tower, or no processor files that can be used"
        return NoImages(f"{this_model} is served with text only: {cause}")
    if limits.images == 0:
        return NoImages(f"{this_model} is served with text only: --limit-mm-per-prompt allows no images")
    _check_settings(settings, kind.settable)
    try:
        pretrained = kind.load(folder, model_type, vision.tokens_per_tile, tokenizer, settings)
        processor = kind(pretrained, model_type, vision, limits)
        processor.check_fits_the_tower()
    except Exception as error:  # transformers raises many types for a bad file or setting
        if settings:
            raise TransomError(f"the image processor does not work with --mm-processor-kwargs: {error}") from None
        # The model's text does not depend on these files.
        log.warning("this model will take no images, since its image processor does not work: %s", error)
        return NoImages(f"{this_model} is served with text only, since its image processor does not work: {error}")
    return processor


def _read_model_type(folder: Path) -> str:
    """A spec has the type of the text model inside."""
    return str(read_json(folder / "config.json")["model_type"])


def _check_settings(settings: Mapping[str, Any], settable: tuple[str, ...]) -> None:
    for name, value in settings.items():
        if name not in settable:
            raise TransomError(f"--mm-processor-kwargs has {name}; it may have {', '.join(settable)}")
        # The processors would take "false" for true.
        if name.startswith("do_") and not isinstance(value, bool):
            raise TransomError(f"in --mm-processor-kwargs, {name} must be true or false")
