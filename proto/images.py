"""Images, as they travel: in the square tiles that a vision tower takes, each with its place in the prompt."""

from hashlib import sha256

from pydantic import Field, NonNegativeInt, PositiveInt

from transom.proto.codec import Message

MAX_TILES = 1024
MAX_PIXEL_BYTES = 56 << 20
"""Of all tiles of a prompt, so that they fit in one message with its tokens."""


class Tile(Message):
    """What the tokens from `start` on stand for. Gemma 3 makes one tile of an image, and SmolVLM several."""

    start: NonNegativeInt
    tokens: PositiveInt
    pixels: bytes = Field(repr=False)
    """Resized, but not normalized: a byte for each of (channel, row, column)."""
    digest: bytes = Field(min_length=32, max_length=32)
    """From `tile_digest`. It stands in for the tile's tokens in the keys of blocks."""

    @property
    def end(self) -> int:
        return self.start + self.tokens


def tile_digest(pixels: bytes, vision_identity: bytes) -> bytes:
    """Name a tile by its content, and by all settings that decide what becomes of it on a worker."""
    digest = sha256(sha256(vision_identity).digest())
    digest.update(pixels)
    return digest.digest()
