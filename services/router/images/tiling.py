"""Turns all images of a request into tiles. No image is decoded until the headers of all are within the limits."""

from collections.abc import Mapping, Sequence

from transom.proto.images import MAX_PIXEL_BYTES, MAX_TILES
from transom.services.router.errors import LimitError
from transom.services.router.images.data_urls import is_data_url, read_data_url
from transom.services.router.images.decoding import decode, read_size
from transom.services.router.images.errors import blaming_image
from transom.services.router.images.fetching import Download, RemoteImage
from transom.services.router.images.limits import MAX_TOTAL_FILE_BYTES, MAX_TOTAL_PIXELS
from transom.services.router.images.processor import ImageProcessor, TiledImage

Downloads = Mapping[str, Download]
"""By URL."""


class HasImages(Exception):
    """Ends the preprocessing of a body, which is to start again where images may be decoded, once `remote` are here."""

    def __init__(self, remote: list[RemoteImage], count: int, field: str) -> None:
        super().__init__(remote, count, field)
        self.remote = remote
        self.count = count
        self.field = field


def tile_images(
    urls: Sequence[str], processor: ImageProcessor, downloads: Downloads | None, field: str
) -> list[TiledImage]:
    """Raises HasImages if `downloads` is None. `field` is the part of the body that errors blame."""
    count = len(urls)
    if count > processor.limits.images:
        message = f"{field}: there are {count} images; the limit is {processor.limits.images} (--limit-mm-per-prompt)"
        raise LimitError(message, field)
    if downloads is None:
        first_positions = {url: urls.index(url) for url in urls if not is_data_url(url)}
        raise HasImages([RemoteImage(url, position) for url, position in first_positions.items()], count, field)

    files = _read_files(urls, downloads, field)
    _check_headers(files, processor, field)
    tiled = []
    for position, file in enumerate(files):
        with blaming_image(position, count, field):
            tiled.append(processor.tile(decode(file)))
        _check_tile_count(sum(len(each.tiles) for each in tiled), processor, field)
    return tiled


def _read_files(urls: Sequence[str], downloads: Downloads, field: str) -> list[bytes]:
    files = []
    for position, url in enumerate(urls):
        with blaming_image(position, len(urls), field):
            files.append(read_data_url(url) if is_data_url(url) else downloads[url].file())
        if sum(map(len, files)) > MAX_TOTAL_FILE_BYTES:
            message = f"{field}: the images' files have more than the limit of {MAX_TOTAL_FILE_BYTES} bytes together"
            raise LimitError(message, field)
    return files


def _check_headers(files: list[bytes], processor: ImageProcessor, field: str) -> None:
    sizes = []
    for position, file in enumerate(files):
        with blaming_image(position, len(files), field):
            sizes.append(read_size(file, processor.limits.pixels))
    pixels = sum(width * height for width, height in sizes)
    if pixels > MAX_TOTAL_PIXELS:
        raise LimitError(f"{field}: the images have {pixels} pixels together; the limit is {MAX_TOTAL_PIXELS}", field)
    _check_tile_count(sum(processor.fewest_tiles(width, height) for width, height in sizes), processor, field)


def _check_tile_count(count: int, processor: ImageProcessor, field: str) -> None:
    side = processor.vision.tile_size
    limit = min(MAX_TILES, MAX_PIXEL_BYTES // processor.vision.tile_bytes)
    if count > limit:
        message = f"{field}: the images make at least {count} tiles of {side} x {side} pixels; the limit is {limit}"
        raise LimitError(message, field)
