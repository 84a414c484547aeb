"""What Transom knows of a model's vision tower before it reads the weights. This module imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VisionSpec:
    """How square tiles of pixels become the embeddings of a prompt's placeholders."""

    tile_size: int
    """In pixels, along each side."""
    tokens_per_tile: int
    placeholder_token: int
    is_bidirectional: bool
    """A tile's tokens all see each other, so they must be computed in one step."""
    rescale_factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """A channel's byte becomes (byte * rescale_factor - mean) / std."""

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile_size**2

    @property
    def identity(self) -> bytes:
        """For `tile_digest`. The tower's weights are in the model's own identity."""
        settings = (self.tile_size, self.tokens_per_tile, self.is_bidirectional, self.rescale_factor)
        return f"{settings} {self.mean} {self.std}".encode()
