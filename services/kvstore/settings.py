"""What the options say about the store."""

from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, SecretStr

from transom.services.kvstore.url import VALKEY_SCHEMES, StoreUrl

DEFAULT_TIMEOUT = 2.0
DEFAULT_TTL = 86_400.0
DEFAULT_RETENTION_BYTES = 2 << 30


class StoreSettings(NamedTuple):
    url: StoreUrl
    timeout: float = DEFAULT_TIMEOUT
    """Seconds that a lookup, a read or any one call of the connector may take."""
    ttl: float = DEFAULT_TTL
    """Seconds that an entry lives after its last use."""
    retention_bytes: int = DEFAULT_RETENTION_BYTES
    """Of the entries that one client may let live longer than that."""


def _checked_url(given: object) -> object:
    """An empty value means no store, so that a deployment can always set the variable."""
    if not isinstance(given, str):
        return given
    text = given.strip()
    if not text:
        return None
    url = StoreUrl.parse(text)
    if url.scheme in VALKEY_SCHEMES:
        url.valkey_arguments()
    return text


SecretUrl = Annotated[SecretStr | None, BeforeValidator(_checked_url)]
"""A store's URL, which is never printed, since it may hold a password."""
