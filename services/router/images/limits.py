"""The limits on a request's images. docs/images.md states them."""

from dataclasses import dataclass

DEFAULT_MAX_IMAGES = 64
DEFAULT_MAX_PIXELS = 1 << 26
"""A photo of 50 megapixels fits."""
HIGHEST_MAX_PIXELS = 160_000_000
"""Pillow itself refuses a little more."""
MAX_SIDE = 1 << 15
"""Resizing takes memory for each pixel of a side, however thin the image is."""
MAX_FILE_BYTES = 20 << 20
MAX_REDIRECTS = 5

# Of all images of a request together.
MAX_TOTAL_FILE_BYTES = 64 << 20
MAX_TOTAL_PIXELS = 400_000_000


@dataclass(frozen=True)
class ImageLimits:
    """Those that options can change."""

    images: int = DEFAULT_MAX_IMAGES
    pixels: int = DEFAULT_MAX_PIXELS
