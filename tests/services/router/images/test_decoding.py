"""Files of every kind become the picture that a viewer shows, or are refused with the cause."""

import base64
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from support.images import file_of, png_chunk, png_header
from transom.services.router.images.data_urls import is_data_url, read_data_url
from transom.services.router.images.decoding import decode, read_size
from transom.services.router.images.errors import ImageError, ImageLimitError
from transom.services.router.images.limits import DEFAULT_MAX_PIXELS, MAX_FILE_BYTES

ROWS, COLUMNS = np.mgrid[:32, :48]
RGB = np.stack([ROWS * 8, COLUMNS * 5, 255 - ROWS * 4], -1).astype(np.uint8)
PICTURE = Image.fromarray(RGB)
GREY = RGB[..., 1]
IS_CLEAR = COLUMNS == 0
ORIENTATION = 0x0112


def pixels_of(file):
    read_size(file, DEFAULT_MAX_PIXELS)
    image = decode(file)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def on_white(pixels):
    return np.where(IS_CLEAR[..., None], 255, pixels)


def with_alpha(pixels):
    return Image.fromarray(np.dstack([pixels, np.where(IS_CLEAR, 0, 255).astype(np.uint8)]))


def sideways(kind, **settings):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return file_of(Image.fromarray(np.rot90(RGB)), kind, exif=exif, **settings)


def png_with(chunk, before=b"IDAT"):
    file = file_of(PICTURE)
    place = file.index(before) - 4
    return file[:place] + chunk + file[place:]


LARGE_METADATA = b"name\0\0" + zlib.compress(bytes(2 << 20))
GREY_RGB = np.dstack([GREY] * 3)
DEEP_GREY = Image.fromarray(GREY.astype(np.uint16) * 257)
PALETTE = Image.fromarray(GREY).convert("P")
# Each file, what it shows, and how much its compression may change a value.
FILES = {
    "png": (file_of(PICTURE), RGB, 0),
    "jpeg": (file_of(PICTURE, "JPEG", quality=95), RGB, 10),
    "progressive-jpeg": (file_of(PICTURE, "JPEG", quality=95, progressive=True), RGB, 10),
    "two-jpegs": (file_of(PICTURE, "MPO", quality=95, save_all=True, append_images=[PICTURE.rotate(180)]), RGB, 10),
    "cmyk": (file_of(PICTURE.convert("CMYK"), "JPEG", quality=95), RGB, 10),
    "webp": (file_of(PICTURE, "WEBP", lossless=True), RGB, 0),
    "gif": (file_of(PALETTE, "GIF", save_all=True, append_images=[PALETTE.rotate(180)]), GREY_RGB, 0),
    "rotated-jpeg": (sideways("JPEG", quality=95), RGB, 10),
    "rotated-png": (sideways("PNG"), RGB, 0),
    "rotated-webp": (sideways("WEBP", lossless=True), RGB, 0),
    "broken-exif": (file_of(PICTURE, exif=b"Exif\0\0nonsense"), RGB, 0),
    "large-profile": (png_with(png_chunk(b"iCCP", LARGE_METADATA)), RGB, 0),
    "large-text-at-the-end": (png_with(png_chunk(b"zTXt", LARGE_METADATA), before=b"IEND"), RGB, 0),
    "edited-text": (png_with(png_chunk(b"tEXt", b"Author\0Ann").replace(b"Ann", b"Bob")), RGB, 0),
    "trailing-bytes": (file_of(PICTURE) + b"\r\n--boundary--\r\n", RGB, 0),
    "animated-png": (file_of(PICTURE, save_all=True, append_images=[PICTURE.rotate(180)]), RGB, 0),
    "grey": (file_of(Image.fromarray(GREY)), GREY_RGB, 0),
    "bilevel": (file_of(Image.fromarray(IS_CLEAR)), on_white(0 * RGB), 0),
    "16-bit": (file_of(DEEP_GREY), GREY_RGB, 0),
    "palette": (file_of(PALETTE), GREY_RGB, 0),
    "clear": (file_of(with_alpha(RGB)), on_white(RGB), 0),
    "half-clear": (file_of(Image.new("RGBA", (48, 32), (0, 0, 0, 128))), 127 + 0 * RGB, 0),
    "clear-webp": (file_of(with_alpha(RGB), "WEBP", lossless=True), on_white(RGB), 0),
    "clear-grey": (file_of(with_alpha(GREY)), on_white(GREY_RGB), 0),
    "clear-palette": (file_of(PALETTE, transparency=0), on_white(GREY_RGB), 0),
    "clear-16-bit": (file_of(DEEP_GREY, transparency=0), on_white(GREY_RGB), 0),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_shows_what_a_viewer_shows(name):
    file, shown, tolerance = FILES[name]
    pixels = pixels_of(file)
    assert pixels.shape == shown.shape and np.abs(pixels - shown).max() <= tolerance


@pytest.mark.parametrize("name", ["png", "jpeg", "progressive-jpeg", "webp"])
def test_a_truncated_file_is_refused_wherever_it_is_cut(name):
    file = FILES[name][0]
    for length in range(1, len(file) * 3 // 4, 7):
        with pytest.raises(ImageError, match="broken"):
            pixels_of(file[:length])


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "ICO", "PPM"])
def test_other_formats_are_not_opened(kind):
    for read in (pixels_of, decode):
        with pytest.raises(ImageError, match="is not a JPEG, PNG, WebP or GIF file"):
            read(file_of(PICTURE, kind))


@pytest.mark.parametrize(
    ("width", "height", "cause"),
    [
        (8193, 8192, "8193 x 8192 pixels"),
        (10_000, 10_000, "67108864"),
        (60_000, 60_000, "67108864"),
        (1, 40_000, "side"),
    ],
)
def test_too_many_pixels_are_refused_from_the_header(width, height, cause, recwarn):
    with pytest.raises(ImageLimitError, match=cause):
        read_size(png_header(width, height), DEFAULT_MAX_PIXELS)
    assert not recwarn


def test_too_large_a_file_is_refused():
    with pytest.raises(ImageLimitError, match=f"the limit is {MAX_FILE_BYTES}"):
        read_size(file_of(PICTURE).ljust(MAX_FILE_BYTES + 1), DEFAULT_MAX_PIXELS)


DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
DATA_URLS = {
    "wrong-type": f"data:application/octet-stream;base64,{BASE64}",
    "no-type": f"data:;base64,{BASE64}",
    "parameters": f" DATA:image/jpg;charset=utf-8;Base64, {BASE64}\n",
    "lines": f"data:image/png;base64,{base64.encodebytes(DATA).decode()}".replace("\n", "\r\n"),
    "url-safe": f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode().rstrip('=')}",
    "quoted": f"data:image/png;base64,{quote(BASE64, safe='')}",
    "not-base64": f"data:image/png,{quote(DATA)}",
}


@pytest.mark.parametrize("name", DATA_URLS)
def test_data_urls_are_read_as_people_write_them(name):
    assert is_data_url(DATA_URLS[name]) and read_data_url(DATA_URLS[name]) == DATA


@pytest.mark.parametrize(
    ("url", "cause"),
    [("data:image/png;base64,b'AAAA'", "not valid base64"), ("data:;base64,é", "base64"), ("data:AAAA", "comma")],
)
def test_a_malformed_data_url_is_explained(url, cause):
    with pytest.raises(ImageError, match=cause):
        read_data_url(url)
