"""An entry as the store has it.

A value is `TRKS`, the format version as a little-endian u32, a SHA-256 digest, and the payload. The digest is of the
first two fields, the key's name and the payload, so a value under another key is as damaged as one with a flipped bit.
"""

import struct
from hashlib import sha256

FORMAT_VERSION = 1
_PREAMBLE = struct.pack("<4sI", b"TRKS", FORMAT_VERSION)
HEADER_BYTES = len(_PREAMBLE) + sha256().digest_size


def name_of(key: bytes) -> str:
    """The version is in the name too, so that two releases that share a store do not overwrite each other."""
    return f"transom-{FORMAT_VERSION}-{key.hex()}"


def seal(key: bytes, payload: bytes) -> bytes:
    # Unlike +, join lets other threads run while it copies a large value.
    return b"".join([_header(key, payload), payload])


def unseal(key: bytes, value: bytes, size_bytes: int) -> memoryview | None:
    """The payload, or None unless `value` is what `seal` makes of this key and so many bytes."""
    payload = memoryview(value)[HEADER_BYTES:]
    is_whole = len(payload) == size_bytes and value[:HEADER_BYTES] == _header(key, payload)
    return payload if is_whole else None


def _header(key: bytes, payload: bytes | memoryview) -> bytes:
    checksum = sha256(_PREAMBLE + name_of(key).encode() + b"\0")
    checksum.update(payload)
    return _PREAMBLE + checksum.digest()
