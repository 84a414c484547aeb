"""URLs of images: good files of every kind, damaged ones, and URLs that are odd in themselves."""

from PIL import Image

from fuzzing.mutations import TEXTS, damaged
from support.images import data_url, file_of, png_header
from transom.services.router.images.data_urls import read_data_url
from transom.services.router.images.decoding import decode, read_size
from transom.services.router.images.errors import ImageError

MOST_PIXELS = 1 << 20
_MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "JPEG": ["L", "RGB", "CMYK"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["P"],
    "BMP": ["RGB"],
}
_ORIENTATION = 0x0112
# The service allows no host, so none of these is fetched.
_URL_STARTS = ["", "data:", "data:;base64,", "data:,%", "http://", "http://127.0.0.1:", "http://[", "//", "file:///"]


def _file(rng):
    if rng.random() < 0.05:
        return png_header(*rng.choices([0, 1, 1000, 40_000, 2**31 - 1], k=2))
    kind = rng.choice(list(_MODES))
    size = rng.choices([1, 2, 3, 24, 25, 300], k=2)
    image = Image.frombytes("RGBA", size, rng.randbytes(4 * size[0] * size[1]))
    exif = Image.Exif()
    exif[_ORIENTATION] = rng.randrange(10)
    file = file_of(image.convert(rng.choice(_MODES[kind])), kind, exif=exif)
    return damaged(rng, file[:300]) + file[300:] if rng.random() < 0.3 else file


def image_url(rng):
    if rng.random() < 0.15:
        return rng.choice(_URL_STARTS) + rng.choice(TEXTS)
    return data_url(_file(rng))


def decode_image(rng, _):
    url = data_url(damaged(rng, _file(rng)))
    yield url
    file = read_data_url(url)
    try:
        size = read_size(file, MOST_PIXELS)
        image = decode(file)
    except ImageError:
        return
    assert image.mode == "RGB" and sorted(image.size) == sorted(size), "it is not of the size that was checked"
