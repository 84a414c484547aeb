"""Blocking reads and writes of whole entries, through a connector none of whose answers is trusted."""

import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from transom.services.kvstore import envelope
from transom.services.kvstore.connector import Item, KvConnector
from transom.services.kvstore.metrics import StoreMetrics
from transom.services.kvstore.url import StoreUrl

MOST_DAMAGED_KEYS = 65_536
_MOST_ERROR_CHARACTERS = 300


class Write(NamedTuple):
    key: bytes
    payload: bytes | None
    """None only lengthens the life of an entry that is there."""
    lifetime: float
    on_end: Callable[[bool], None] | None = None
    overwrite: bool = False


class Answer(NamedTuple):
    """What became of a batch of entries."""

    outcomes: Counter[str]
    found: Mapping[bytes, memoryview | None] = {}


class StoreError(Exception):
    """A call of the connector has failed. The message is fit for a log."""

    def __init__(self, method: str, reason: str) -> None:
        super().__init__(reason)
        self.method = method


def describe_error(error: BaseException, url: StoreUrl) -> str:
    text = url.without_secrets("".join(traceback.format_exception_only(error)))
    return " ".join(text.split())[:_MOST_ERROR_CHARACTERS]


class Entries:
    """Several threads may use it at once. Its methods raise only StoreError."""

    def __init__(self, connector: KvConnector, url: StoreUrl, metrics: StoreMetrics) -> None:
        self._connector = connector
        self._url = url
        self._metrics = metrics
        # These count as absent, whatever the store says, so that the next write replaces them. Oldest first.
        self._damaged: dict[bytes, None] = {}
        self._damaged_lock = threading.Lock()

    def look_up(self, keys: Sequence[bytes]) -> Answer:
        answers = self._ask("exists", keys, bool)
        found = [key for key, exists in zip(keys, answers, strict=True) if exists and key not in self._damaged]
        return Answer(Counter(hit=len(found), miss=len(keys) - len(found)), dict.fromkeys(found))

    def read(self, sizes: Mapping[bytes, int]) -> Answer:
        found: dict[bytes, memoryview | None] = {}
        damaged = []
        for key, value in zip(sizes, self._ask("get", list(sizes), _as_value), strict=True):
            if value is None:
                continue
            self._metrics.bytes.labels("read").inc(len(value))
            payload = envelope.unseal(key, value, sizes[key])
            if payload is None:
                damaged.append(key)
            else:
                found[key] = payload
        self._note(damaged=damaged, whole=found)
        return Answer(Counter(hit=len(found), damaged=len(damaged), miss=len(sizes) - len(found) - len(damaged)), found)

    def write(self, writes: Sequence[Write]) -> Answer:
        """Send only what the store lacks. What it has lives longer instead."""
        payloads = {write.key: write.payload for write in writes if write.payload is not None}
        lifetimes: dict[bytes, float] = {}
        for write in writes:
            lifetimes[write.key] = max(write.lifetime, lifetimes.get(write.key, 0))
        overwritten = {write.key for write in writes if write.overwrite}
        maybe_present = [key for key in payloads if key not in overwritten]
        present = self.look_up(maybe_present).found if maybe_present else {}
        missing = {key: payload for key, payload in payloads.items() if key not in present}

        keys_by_lifetime = defaultdict(list)
        for key, lifetime in lifetimes.items():
            if key not in missing:
                keys_by_lifetime[lifetime].append(envelope.name_of(key))
        for lifetime, names in keys_by_lifetime.items():
            self._call("extend", names, lifetime)

        if missing:
            items = [Item(envelope.name_of(key), envelope.seal(key, missing[key]), lifetimes[key]) for key in missing]
            self._call("put", items)
            self._metrics.bytes.labels("written").inc(sum(len(item.value) for item in items))
            self._note(damaged=(), whole=missing)
        offered = sum(write.payload is not None for write in writes)
        return Answer(Counter(stored=len(missing), present=offered - len(missing)))

    def _ask(self, method: str, keys: Sequence[bytes], convert: Callable[[Any], Any]) -> list[Any]:
        """Call a method that has an answer for each key."""
        result = self._call(method, list(map(envelope.name_of, keys)))
        try:
            # The result may be a generator, and so run more of the plug-in's code.
            answers = list(map(convert, islice(result, len(keys) + 1)))
        except BaseException as error:
            raise StoreError(method, f"{method} gave a bad result: {describe_error(error, self._url)}") from None
        if len(answers) != len(keys):
            raise StoreError(method, f"{method} did not give one result for each key")
        return answers

    def _call(self, method: str, *arguments: object) -> Any:
        started = time.monotonic()
        try:
            return getattr(self._connector, method)(*arguments)
        except BaseException as error:
            raise StoreError(method, describe_error(error, self._url)) from None
        finally:
            self._metrics.latency.labels(method).observe(time.monotonic() - started)

    def _note(self, damaged: Iterable[bytes], whole: Iterable[bytes]) -> None:
        with self._damaged_lock:
            for key in whole:
                self._damaged.pop(key, None)
            self._damaged.update(dict.fromkeys(damaged))
            while len(self._damaged) > MOST_DAMAGED_KEYS:
                del self._damaged[next(iter(self._damaged))]


def _as_value(value: Any) -> bytes | None:
    """Any other buffer is copied, since its owner could change it after it has been checked."""
    return value if value is None or type(value) is bytes else memoryview(value).tobytes()
