"""Decodes an image's file to the upright RGB picture that a viewer would show on a white page."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from transom.services.router.images.errors import ImageError, ImageLimitError
from transom.services.router.images.limits import MAX_FILE_BYTES, MAX_SIDE

# Pillow has dozens more, with less tried decoders. One of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_WHITE = 255
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_HEAD = struct.Struct(">I4s")
_PNG_CHECKSUM_BYTES = 4
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")


def read_size(file: bytes, max_pixels: int) -> tuple[int, int]:
    """Return the width and the height from the header, unless the image is over a limit."""
    if not file:
        raise ImageError("is empty")
    if len(file) > MAX_FILE_BYTES:
        raise ImageLimitError(f"has {len(file)} bytes; the limit is {MAX_FILE_BYTES}")
    pixel_limit = f"the limit is {max_pixels} pixels (--max-image-pixels)"
    with _explaining_faults():
        try:
            width, height = _open(file).size
        except Image.DecompressionBombError:
            raise ImageLimitError(f"has too many pixels; {pixel_limit}") from None
    if width * height > max_pixels:
        raise ImageLimitError(f"has {width} x {height} pixels; {pixel_limit}")
    if max(width, height) > MAX_SIDE:
        raise ImageLimitError(f"has {width} x {height} pixels; the limit for a side is {MAX_SIDE}")
    return width, height


def decode(file: bytes) -> Image.Image:
    """Decode a file that `read_size` has passed. Of an animation, that gives the first frame."""
    with _explaining_faults():
        image = _open(file)
        image.load()
        # Viewers show a picture whose metadata is broken. Pillow rotates it before it tries to rewrite that.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def _open(file: bytes) -> Image.Image:
    if file.startswith(_PNG_SIGNATURE):
        file = _without_png_metadata(file)
    return Image.open(BytesIO(file), formats=_FORMATS)


def _without_png_metadata(file: bytes) -> bytes:
    """Pillow refuses a PNG over a text or a colour profile that is damaged, or as large as photo editors write them."""
    kept = bytearray(_PNG_SIGNATURE)
    start = len(_PNG_SIGNATURE)
    while start + _PNG_CHUNK_HEAD.size <= len(file):
        length, kind = _PNG_CHUNK_HEAD.unpack_from(file, start)
        end = start + _PNG_CHUNK_HEAD.size + length + _PNG_CHECKSUM_BYTES
        if kind in _PNG_PICTURE_CHUNKS:
            kept += file[start:end]
        start = end
    return bytes(kept)


@contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        # Pillow warns of large sizes and odd metadata, which would let clients write to the log.
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP or GIF file, or its header is broken") from None
    except Exception as error:  # decoders raise many types for a bad file
        raise ImageError(f"is broken or truncated: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        return _narrow_grey(image).convert("RGB")
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _narrow_grey(image: Image.Image) -> Image.Image:
    """Scale 16 bits to 8. Pillow would clip them, which turns nearly all of a picture white."""
    levels = np.asarray(image)
    narrow = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        narrow[levels == image.info["transparency"]] = _WHITE
    return Image.fromarray(narrow)
