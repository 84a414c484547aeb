"""A worker's way to the store. Nothing here blocks or raises: a store that is slow, full, dead or corrupt is a miss.

A few threads call the connector. One more keeps the deadlines, so that they hold even if a connector never returns.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, Literal

from transom.services.kvstore.aside import run_aside
from transom.services.kvstore.backlog import Batch, Query
from transom.services.kvstore.connector import KvConnector
from transom.services.kvstore.dispatcher import Dispatcher
from transom.services.kvstore.entries import Answer, Entries, StoreError, Write
from transom.services.kvstore.metrics import StoreMetrics
from transom.services.kvstore.settings import StoreSettings
from transom.services.kvstore.share import RetentionShare

THREADS = 4
FLUSH_SECONDS = 2.0
_CLOSING_SECONDS = 0.5
_PROBE_KEY = b"\0"


class StoreClient:
    """Any thread may use it. Callbacks, also those of its futures, may run on any thread."""

    def __init__(self, connector: KvConnector, settings: StoreSettings) -> None:
        self.timeout = settings.timeout
        self.metrics = StoreMetrics()
        self._ttl = settings.ttl
        self._connector = connector
        self._entries = Entries(connector, settings.url, self.metrics)
        self._dispatcher = Dispatcher(settings, self.metrics)
        self._share = RetentionShare(settings.retention_bytes)
        self._is_closed = False
        self._lock = threading.RLock()
        self._has_work = threading.Condition(self._lock)
        self._has_new_deadline = threading.Condition(self._lock)
        self._has_progressed = threading.Condition(self._lock)
        self.metrics.reachable.set_function(lambda: self.is_reachable)
        self.metrics.unwritten.set_function(lambda: self._dispatcher.backlog.unwritten_bytes)
        self.metrics.retained.set_function(self._retained_bytes)
        # Daemons, so that a call that hangs does not keep the process from ending.
        for target in [self._work] * THREADS + [self._keep_deadlines]:
            threading.Thread(target=target, name="kv-store", daemon=True).start()

    @property
    def is_reachable(self) -> bool:
        return self._dispatcher.is_reachable

    def exists(self, keys: Iterable[bytes]) -> Future[set[bytes]]:
        """Those of the keys that the store has. The future ends as `read`'s does."""
        return self._ask("exists", dict.fromkeys(keys, 0))

    def read(self, sizes: Mapping[bytes, int]) -> Future[dict[bytes, memoryview]]:
        """The payloads of those keys that the store has whole, and of just that size. They are fetched in order.

        The future ends within `timeout`, with what has come by then. Cancel it to drop the rest.
        """
        return self._ask("get", dict(sizes))

    def accepts(self, size_bytes: int) -> bool:
        """Whether a write of this size would be queued now."""
        return self._dispatcher.accepts(size_bytes, time.monotonic())

    def write(
        self,
        key: bytes,
        payload: bytes,
        retain_seconds: float = 0,
        on_end: Callable[[bool], None] | None = None,
        overwrite: bool = False,
    ) -> bool:
        """Queue a write, or return False. Only one that is queued calls `on_end`, with whether the store has it now.

        The entry lives `retain_seconds` longer than others do, if the share has room for it. Without `overwrite`, one
        that is there is not sent.
        """
        with self._dispatching() as now:
            self._has_work.notify()
            is_accepted = self._dispatcher.accepts(len(payload), now)
            lifetime = self._lifetime(key, len(payload), retain_seconds if is_accepted else 0, now)
            return self._dispatcher.offer(Write(key, payload, lifetime, on_end, overwrite), now)

    def extend(self, sizes: Mapping[bytes, int], retain_seconds: float = 0) -> None:
        """Let entries live as if they had been written now, unless that would shorten their lives."""
        with self._dispatching() as now:
            self._has_work.notify()
            if self._dispatcher.accepts(0, now):
                for key, size_bytes in sizes.items():
                    self._dispatcher.offer(Write(key, None, self._lifetime(key, size_bytes, retain_seconds, now)), now)

    def flush(self, seconds: float) -> bool:
        """Block until every write has ended, well or not. Return False if that takes longer than this."""
        with self._lock:
            return self._has_progressed.wait_for(lambda: not self._dispatcher.backlog.unwritten_bytes, seconds)

    def close(self) -> None:
        """Give the writes a moment, and drop whatever is left. This blocks briefly, whatever the connector does."""
        self.flush(FLUSH_SECONDS)
        with self._dispatching():
            if self._is_closed:
                return
            self._is_closed = True
            self._dispatcher.close()
            self._has_work.notify_all()
            self._has_new_deadline.notify()
        wait([run_aside(self._connector.close)], _CLOSING_SECONDS)

    def _lifetime(self, key: bytes, size_bytes: int, retain_seconds: float, now: float) -> float:
        if retain_seconds and not self._share.admit(key, size_bytes, retain_seconds, now):
            self.metrics.unretained.inc()
            return self._ttl
        return self._ttl + retain_seconds

    def _retained_bytes(self) -> int:
        with self._lock:
            return self._share.size_at(time.monotonic())

    def _ask(self, operation: Literal["exists", "get"], sizes: dict[bytes, int]) -> Future[Any]:
        with self._dispatching() as now:
            query = Query(operation, sizes, now + self.timeout)
            self._dispatcher.ask(query)
            self._has_work.notify(len(query.unsent))
        query.future.add_done_callback(lambda _: self._withdraw(query))
        return query.future

    def _withdraw(self, query: Query) -> None:
        """A query that is still open when its future ends has been cancelled."""
        with self._dispatching():
            if query in self._dispatcher.backlog.queries:
                self._dispatcher.end_query(query, "dropped")

    @contextmanager
    def _dispatching(self) -> Iterator[float]:
        """Hold the lock and give the time. Afterwards, tell all whose wait has ended."""
        with self._lock:
            yield time.monotonic()
            endings, self._dispatcher.endings = self._dispatcher.endings, []
        for ending in endings:
            ending()

    def _work(self) -> None:
        while self._run_next_batch():
            pass

    def _run_next_batch(self) -> bool:
        """A method of its own, so that an idle thread holds no payloads."""
        with self._lock:
            batch = None
            while not self._is_closed and (batch := self._dispatcher.take_batch(time.monotonic())) is None:
                self._has_work.wait()
        if batch is None:
            return False
        result = self._run(batch)
        with self._dispatching() as now:
            self._dispatcher.settle(batch, result, now)
            # This thread may go on to a read, and leave writes that only waited for this batch.
            if self._dispatcher.backlog.unwritten_bytes:
                self._has_work.notify()
            if batch.is_probe or isinstance(result, StoreError):
                self._has_new_deadline.notify()
            self._has_progressed.notify_all()
        return True

    def _run(self, batch: Batch) -> Answer | StoreError:
        try:
            if batch.writes:
                return self._entries.write(batch.writes)
            if batch.query is not None and batch.query.operation == "get":
                return self._entries.read(batch.sizes)
            return self._entries.look_up(list(batch.sizes) or [_PROBE_KEY])
        except StoreError as error:
            # Without the traceback, whose frames would keep the batch's bytes until a collection.
            return StoreError(error.method, str(error))

    def _keep_deadlines(self) -> None:
        while not self._is_closed:
            with self._dispatching() as now:
                look_again_at = self._dispatcher.expire(now)
                self._has_progressed.notify_all()
                if self._dispatcher.is_probe_due(now):
                    self._has_work.notify()
                if not (self._dispatcher.endings or self._is_closed):
                    self._has_new_deadline.wait(look_again_at - now)
