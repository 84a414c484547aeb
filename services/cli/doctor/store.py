"""Checks the KV store from here, with a real write and read."""

import secrets
import time
from collections.abc import Iterator

from transom import TransomError
from transom.services.cli.doctor.findings import Finding
from transom.services.kvstore.aside import run_aside
from transom.services.kvstore.connector import KvConnector
from transom.services.kvstore.entries import Entries, StoreError, Write
from transom.services.kvstore.metrics import StoreMetrics
from transom.services.kvstore.opening import make_connector
from transom.services.kvstore.settings import StoreSettings
from transom.services.kvstore.valkey import ValkeyConnector

_ENTRY_BYTES = 4 << 20
_LIFETIME_SECONDS = 60
# The check makes four calls at most, and a connector's own error says more than a timeout does.
_TIMEOUTS = 5
_UNREACHABLE_FIX = "start it, or correct --kv-store's host, port, password or database"
_POLICY_FIX = "give it a maxmemory, and the maxmemory-policy volatile-ttl"


def check_store(settings: StoreSettings) -> Iterator[Finding]:
    try:
        connector = make_connector(settings)
    except TransomError as error:
        yield Finding("problem", str(error), "see Plug-ins in docs/store.md")
        return
    store = f"the KV store at {settings.url}"
    seconds = _TIMEOUTS * settings.timeout
    try:
        yield from run_aside(lambda: list(_check(connector, settings, store))).result(seconds)
    except TimeoutError:
        yield Finding("problem", f"{store} has not answered in {seconds:g} s", _UNREACHABLE_FIX)
    except StoreError as error:
        if error.method == "put":
            yield Finding("problem", f"{store} takes no writes: {error}", "make room in it, or allow writes")
        else:
            yield Finding("problem", f"{store} gives no usable answer: {error}", _UNREACHABLE_FIX)


def _check(connector: KvConnector, settings: StoreSettings, store: str) -> Iterator[Finding]:
    entries = Entries(connector, settings.url, StoreMetrics())
    key = secrets.token_bytes()
    entries.write([Write(key, secrets.token_bytes(_ENTRY_BYTES), _LIFETIME_SECONDS)])
    started = time.perf_counter()
    found = entries.read({key: _ENTRY_BYTES}).found
    gigabytes_per_second = _ENTRY_BYTES / (time.perf_counter() - started) / 1e9
    if not found:
        fix = "give it more room, or check that its connector returns values unchanged"
        yield Finding("problem", f"{store} did not give back what it was given", fix)
        return
    yield Finding("ok", f"{store} gave {_ENTRY_BYTES >> 20} MiB back at {gigabytes_per_second:.2f} GB/s")
    fault = connector.eviction_fault() if isinstance(connector, ValkeyConnector) else None
    if fault:
        yield Finding("warning", f"{store} {fault}", _POLICY_FIX)
