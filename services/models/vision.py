"""What Transom knows of a model's vision tower before it reads the weights. This module imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transom.services.kernels.activations import Activation
from transom.services.models.loading.checkpoint import read_json

CHANNELS = 3
Connector = Literal["pixel_shuffle", "average_pool"]


@dataclass(frozen=True)
class TowerSpec:
    """A SigLIP encoder, and the connector that makes one token of each square of its patches."""

    tile_size: int
    """In pixels, along each side."""
    patch_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    activation: Activation
    norm_epsilon: float
    connector: Connector
    merged_patches: int
    """How many patches go into a token, along each side."""
    placeholder_token: int
    is_bidirectional: bool
    """In the decoder a tile's tokens all see each other, so they must be computed in one step."""

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def connector_inputs(self) -> int:
        return self.hidden_size * (self.merged_patches**2 if self.connector == "pixel_shuffle" else 1)

    def parameters(self, text_size: int) -> int:
        """Of its matrices, for a decoder whose hidden size is `text_size`."""
        embeddings = CHANNELS * self.patch_size**2 + self.patches_per_side**2
        layer = 4 * self.hidden_size + 2 * self.mlp_size
        return (embeddings + self.layers * layer) * self.hidden_size + self.connector_inputs * text_size


class Normalization(NamedTuple):
    """A channel's byte becomes (byte * rescale_factor - mean) / std."""

    rescale_factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class VisionSpec(TowerSpec):
    """How square tiles of pixels become the embeddings of a prompt's placeholders."""

    normalization: Normalization

    @property
    def tokens_per_tile(self) -> int:
        return (self.patches_per_side // self.merged_patches) ** 2

    @property
    def tile_bytes(self) -> int:
        return CHANNELS * self.tile_size**2

    @property
    def identity(self) -> bytes:
        """For `tile_digest`, and frozen as the model's identity is. That one covers the tower's weights."""
        encoder = (self.tile_size, self.patch_size, self.layers, self.heads, self.activation, self.norm_epsilon)
        connector = (self.connector, self.merged_patches, self.is_bidirectional)
        return str((*encoder, *connector, *self.normalization)).encode()


def read_vision(folder: Path, read_tower: Callable[[Any], TowerSpec], config: Any) -> VisionSpec | None:
    """None if the checkpoint has no image processor, as is common after fine-tuning on text."""
    settings = _read_image_processor(folder)
    if settings is None:
        return None
    # As in transformers, a setting that is null has its default. Those are the same for all processors here.
    settings = {name: value for name, value in settings.items() if value is not None}
    rescale_factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = 0, 1
    if settings.get("do_normalize", True):
        mean, std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    normalization = Normalization(float(rescale_factor), _per_channel(mean), _per_channel(std))
    if 0 in normalization.std:
        raise ValueError("image_std has a 0")
    return VisionSpec(**vars(read_tower(config)), normalization=normalization)


def _read_image_processor(folder: Path) -> dict[str, Any] | None:
    """transformers saves it inside the processor's file, and used to give it a file of its own."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    settings: dict[str, Any] | None = read_json(whole).get("image_processor") if whole.exists() else None
    if settings is None and own.exists():
        return read_json(own)
    return settings


def _per_channel(value: float | list[float]) -> tuple[float, ...]:
    red, green, blue = value if isinstance(value, list) else [value] * CHANNELS
    return float(red), float(green), float(blue)
