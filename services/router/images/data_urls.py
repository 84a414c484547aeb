"""Reads `data:` URLs, as leniently as browsers do."""

import binascii
import re
import string
from urllib.parse import unquote_to_bytes

from transom.services.router.images.errors import ImageError

_SCHEME = re.compile(r"\s*data:", re.IGNORECASE)
_FROM_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return _SCHEME.match(url) is not None


def read_data_url(url: str) -> bytes:
    """Return the file. The media type is often wrong, so it is not looked at."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise ImageError("has a data: URL without a comma; it should be like data:image/png;base64,iVBOR...")
    data = unquote_to_bytes(payload)
    if not header.rstrip().lower().endswith("base64"):
        return data
    digits = data.translate(_FROM_URL_SAFE_ALPHABET, delete=string.whitespace.encode()).rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    try:
        return binascii.a2b_base64(digits + padding, strict_mode=True)
    except binascii.Error as error:
        raise ImageError(f"is not valid base64: {error}") from None
