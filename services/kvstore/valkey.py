"""The connector for Valkey and Redis."""

import math
from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.client import Pipeline
from redis.retry import Retry

from transom.services.kvstore.connector import Item, KvConnector
from transom.services.kvstore.url import StoreUrl

# redis-py copies each reply several times and holds the GIL meanwhile, so a large value is read in pieces.
PIECE_BYTES = 2 << 20
# Each read from the socket has to win the GIL back, so there should be few.
_SOCKET_READ_BYTES = 1 << 20


class ValkeyConnector(KvConnector):
    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url, timeout)
        arguments = StoreUrl.parse(url).valkey_arguments()
        connection_class = redis.SSLConnection if arguments.pop("ssl") else redis.Connection
        self._pool = redis.ConnectionPool(
            connection_class=connection_class,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            socket_read_size=_SOCKET_READ_BYTES,
            # Once more, on a new connection, if an idle one turns out to have been closed.
            retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
            # Every server and proxy speaks this one.
            protocol=2,
            **arguments,
        )
        self._redis = redis.Redis(connection_pool=self._pool)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """EXISTS would count a list under the key too, which would then never be replaced."""
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.strlen(key)
        return [bool(length) for length in _replies(pipeline)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.getrange(key, 0, PIECE_BYTES - 1)
        first_pieces = _replies(pipeline)
        return [self._whole(key, piece) if piece else None for key, piece in zip(keys, first_pieces, strict=True)]

    def put(self, items: Sequence[Item]) -> None:
        """A key that exists after all keeps its lifetime if that is longer, since a request may have retained it."""
        pipeline = self._redis.pipeline(transaction=False)
        for key, value, lifetime in items:
            if lifetime is None:
                pipeline.set(key, value)
            else:
                pipeline.set(key, value, px=_milliseconds(lifetime), nx=True)
        existing = [item for item, is_set in zip(items, _replies(pipeline), strict=True) if not is_set]
        if existing:
            self._overwrite(existing)

    def extend(self, keys: Sequence[str], lifetime: float) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.pexpire(key, _milliseconds(lifetime), gt=True)
        # Redis 6 has no GT. Its entries keep the lifetime that they were written with.
        pipeline.execute(raise_on_error=False)

    def close(self) -> None:
        self._pool.disconnect()

    def eviction_fault(self) -> str | None:
        """What is wrong with the way that the server makes room, if it tells."""
        try:
            memory: Any = self._redis.info("memory")
            limit, policy = memory["maxmemory"], memory["maxmemory_policy"]
        except (redis.RedisError, KeyError):
            return None
        if not limit:
            return "has no maxmemory, so it may take all of its machine's memory"
        if policy == "noeviction":
            return "evicts nothing, so it takes no more KV once it is full"
        if policy != "volatile-ttl":
            return f"evicts by {policy}, so retained KV does not outlive the rest"
        return None

    def _overwrite(self, items: list[Item]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key, value, _ in items:
            pipeline.set(key, value, xx=True, keepttl=True)
        _replies(pipeline)
        for key, _, lifetime in items:
            assert lifetime is not None
            # GT would leave a key that has no lifetime for ever.
            pipeline.pexpire(key, _milliseconds(lifetime), nx=True)
            pipeline.pexpire(key, _milliseconds(lifetime), gt=True)
        pipeline.execute(raise_on_error=False)

    def _whole(self, key: str, first_piece: bytes) -> bytes:
        """If the value changes between its pieces, its checksum fails."""
        if len(first_piece) < PIECE_BYTES:
            return first_piece
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.strlen(key)
        [length] = _replies(pipeline)
        for start in range(PIECE_BYTES, length or 0, PIECE_BYTES):
            pipeline.getrange(key, start, start + PIECE_BYTES - 1)
        return b"".join([first_piece, *filter(None, _replies(pipeline))])


def _replies(pipeline: Pipeline) -> list[Any]:
    """Run the commands. A key that is not a string gives None, and any other error is raised."""
    replies = pipeline.execute(raise_on_error=False)
    for index, reply in enumerate(replies):
        if isinstance(reply, Exception):
            if not str(reply).startswith("WRONGTYPE"):
                raise reply
            replies[index] = None
    return replies


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))
