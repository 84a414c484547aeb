"""Decides what the client's threads do next, and what each answer, failure or deadline means. It does no I/O."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from transom.services.kvstore.backlog import Backlog, Batch, Query
from transom.services.kvstore.breaker import Breaker
from transom.services.kvstore.entries import Answer, StoreError, Write
from transom.services.kvstore.envelope import HEADER_BYTES
from transom.services.kvstore.metrics import StoreMetrics
from transom.services.kvstore.settings import StoreSettings

log = logging.getLogger(__name__)

# Valkey's and Redis's limit on a value.
MOST_PAYLOAD_BYTES = (512 << 20) - HEADER_BYTES
# An idle store is probed too, so that the metric is true and a request is seldom the one to find it frozen.
IDLE_PROBE_SECONDS = 5.0
_DAMAGE_REPORT_SECONDS = 60.0
# A batch of writes calls exists, extend and put.
_TIMEOUTS_OF_A_WRITE = 3


class Dispatcher:
    def __init__(self, settings: StoreSettings, metrics: StoreMetrics) -> None:
        self.backlog = Backlog()
        self.endings: list[Callable[[], None]] = []
        """Calls that tell those who wait. They run others' code, so the client makes them outside its lock."""
        self._settings = settings
        self._metrics = metrics
        self._in_flight: set[Batch] = set()
        self._store = Breaker()
        # A store that is full or read-only still serves reads.
        self._writing = Breaker()
        # Why a write has just failed, until the next call shows whether the store refused it or has gone.
        self._write_fault: str | None = None
        self._probe_at = -math.inf
        self._damage_reported_at = -math.inf
        self._is_closed = False

    @property
    def is_reachable(self) -> bool:
        return not (self._store.is_open or self._is_closed)

    def accepts(self, payload_bytes: int, now: float) -> bool:
        takes_writes = self.is_reachable and self._write_fault is None and now >= self._writing.retry_at
        return takes_writes and payload_bytes <= MOST_PAYLOAD_BYTES and self.backlog.has_room_for(payload_bytes)

    def ask(self, query: Query) -> None:
        if not (self.is_reachable and self.backlog.add_query(query)):
            self.end_query(query, "dropped")

    def offer(self, write: Write, now: float) -> bool:
        payload_bytes = len(write.payload or b"")
        is_accepted = self.accepts(payload_bytes, now)
        if is_accepted:
            self.backlog.add_write(write)
        elif write.payload is not None:
            self._metrics.count("put", {"too_large" if payload_bytes > MOST_PAYLOAD_BYTES else "dropped": 1})
        return is_accepted

    def extend(self, keys: Iterable[bytes], lifetime: float, now: float) -> None:
        for key in keys:
            self.offer(Write(key, None, lifetime), now)

    def is_probe_due(self, now: float) -> bool:
        return now >= self._probe_at

    def take_batch(self, now: float) -> Batch | None:
        deadline = now + self._settings.timeout
        batch = self.backlog.take_query_batch(deadline)
        if batch is None and self.is_probe_due(now):
            batch = Batch(deadline)
            self._probe_at = math.inf
        # One at a time, which leaves the other threads to reads.
        if batch is None and not any(each.writes for each in self._in_flight):
            batch = self.backlog.take_write_batch(now + _TIMEOUTS_OF_A_WRITE * self._settings.timeout)
        if batch is not None:
            self._in_flight.add(batch)
        return batch

    def settle(self, batch: Batch, result: Answer | StoreError, now: float) -> None:
        if batch not in self._in_flight:
            return  # It has been given up.
        self._in_flight.remove(batch)
        if isinstance(result, StoreError):
            self._end_batch(batch, "error")
            if result.method in ("put", "extend"):
                self._pause_writes(str(result), now)
            else:
                self._give_up_store(str(result), now)
            return

        if batch.is_probe and self._store.succeed():
            log.info("the KV store at %s answers again", self._settings.url)
        if self._write_fault is not None and self._writing.fail(now):
            log.warning("the KV store at %s takes no writes: %s", self._settings.url, self._write_fault)
        self._write_fault = None
        if self.is_reachable:
            self._probe_at = now + IDLE_PROBE_SECONDS
        if batch.query is not None:
            self._record_answer(batch.query, result, now)
        elif batch.writes:
            self._end_writes(batch.writes, result.outcomes, is_stored=True)
            if result.outcomes["stored"] and self._writing.succeed():
                log.info("the KV store at %s takes writes again", self._settings.url)

    def expire(self, now: float) -> float:
        """Give up what is overdue, and return when to look again."""
        for query in [query for query in self.backlog.queries if now >= query.deadline]:
            self.end_query(query, "timeout")
        for batch in [batch for batch in self._in_flight if now >= batch.deadline]:
            self._in_flight.remove(batch)
            self._end_batch(batch, "timeout")
            self._give_up_store(f"no answer within --kv-store-timeout, {self._settings.timeout:g} s", now)
        deadlines = [query.deadline for query in self.backlog.queries] + [each.deadline for each in self._in_flight]
        if not self.is_probe_due(now):
            deadlines.append(self._probe_at)
        # Nothing that begins from now on is due any sooner than this.
        return min([now + self._settings.timeout, *deadlines])

    def close(self) -> None:
        self._is_closed = True
        while self._in_flight:
            self._end_batch(self._in_flight.pop(), "dropped")
        self._drop_all()

    def end_query(self, query: Query, outcome_of_rest: str) -> None:
        self.backlog.remove_query(query)
        query.outcomes[outcome_of_rest] += len(query.sizes) - query.outcomes.total()
        self._metrics.count(query.operation, query.outcomes)
        self.endings.append(partial(_resolve, query))

    def _record_answer(self, query: Query, answer: Answer, now: float) -> None:
        if answer.outcomes["damaged"] and now - self._damage_reported_at >= _DAMAGE_REPORT_SECONDS:
            self._damage_reported_at = now
            log.warning("the KV store at %s has damaged entries, which are computed again", self._settings.url)
        if query not in self.backlog.queries:
            return
        query.found.update(answer.found)
        query.outcomes.update(answer.outcomes)
        query.unanswered_batches -= 1
        if query.operation == "get":
            self.extend(answer.found, self._settings.ttl, now)
        if not query.unanswered_batches:
            self.end_query(query, "dropped")

    def _end_batch(self, batch: Batch, outcome: str) -> None:
        if batch.query is not None and batch.query in self.backlog.queries:
            self.end_query(batch.query, outcome)
        self._lose_writes(batch.writes, outcome)

    def _lose_writes(self, writes: list[Write], outcome: str) -> None:
        self._end_writes(writes, Counter(outcome for write in writes if write.payload is not None), is_stored=False)

    def _end_writes(self, writes: list[Write], outcomes: Counter[str], is_stored: bool) -> None:
        self.backlog.release(writes)
        self._metrics.count("put", outcomes)
        self.endings.extend(partial(write.on_end, is_stored) for write in writes if write.on_end)

    def _pause_writes(self, reason: str, now: float) -> None:
        self._lose_writes(self.backlog.take_all_writes(), "dropped")
        if self.is_reachable:
            self._write_fault = reason
            self._probe_at = now

    def _give_up_store(self, reason: str, now: float) -> None:
        if self._store.fail(now):
            log.warning("the KV store at %s is not used until it answers: %s", self._settings.url, reason)
        self._write_fault = None
        self._probe_at = self._store.retry_at
        self._drop_all()

    def _drop_all(self) -> None:
        for query in list(self.backlog.queries):
            self.end_query(query, "dropped")
        self._lose_writes(self.backlog.take_all_writes(), "dropped")


def _resolve(query: Query) -> None:
    if query.future.set_running_or_notify_cancel():
        query.future.set_result(query.found if query.operation == "get" else set(query.found))
