"""What a worker needs of a store. This is public, as `transom.connector`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

ENTRY_POINT_GROUP = "transom.connectors"
"""Each entry point's name is a URL scheme, and its object is a subclass of `KvConnector`."""


class Item(NamedTuple):
    key: str
    value: bytes
    lifetime: float | None = None
    """Seconds for which the value is worth keeping, or None for no limit. A store may drop it sooner, or later."""


class KvConnector(ABC):
    """Batched access to a store. Keys are ASCII letters, digits and dashes, and values are opaque.

    Several threads call these methods at once, and never a thread that serves requests. A method may block and may
    raise anything, which costs only cache hits. Values need no checking: the caller's have checksums.
    """

    def __init__(self, url: str, timeout: float) -> None:
        """Raise if the URL is wrong, which stops the worker. Connect later, so that a store that is down does not.

        `url` is `--kv-store` as it was given. A call's result is ignored after `timeout` seconds.
        """
        self.url = url
        self.timeout = timeout

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> Sequence[bool]:
        """Say for each key whether it has a value."""

    @abstractmethod
    def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """Return each key's value, or None where there is none."""

    @abstractmethod
    def put(self, items: Sequence[Item]) -> None:
        """Store each item, in place of whatever its key has, but keep a longer lifetime. Raise if the store refuses."""

    def extend(self, keys: Sequence[str], lifetime: float) -> None:  # noqa: B027
        """Keep those of the keys that exist for at least `lifetime` more seconds. This is optional."""

    def close(self) -> None:  # noqa: B027
        """Release what the connector holds. This is optional, and a worker that is killed does not call it."""
