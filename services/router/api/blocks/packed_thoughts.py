"""A thought as the opaque string that both APIs have a client send back: `encrypted_content`, or `signature`.

The router keeps no state, so the string holds the thought itself. It is encoded, and not secret.
"""

from base64 import b64decode, b64encode

_PREFIX = "transom."


def pack_thought(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack_thought(packed: str, key: str) -> str:
    """Return the thought. Raises ValueError, which names `key`, for one that another service packed."""
    unreadable = ValueError(f"{key} was not made by Transom, which cannot read it")
    if not packed.startswith(_PREFIX):
        raise unreadable
    try:
        return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise unreadable from None
