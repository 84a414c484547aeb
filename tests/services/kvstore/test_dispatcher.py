"""The client's order, bounds and deadlines, on a clock of the test's own."""

from collections import Counter

import pytest

from transom.services.kvstore import backlog, dispatcher
from transom.services.kvstore.backlog import BATCH_BYTES, Query
from transom.services.kvstore.breaker import LONGEST_PAUSE_SECONDS
from transom.services.kvstore.dispatcher import Dispatcher
from transom.services.kvstore.entries import Answer, StoreError, Write
from transom.services.kvstore.metrics import StoreMetrics
from transom.services.kvstore.settings import StoreSettings
from transom.services.kvstore.url import StoreUrl

TIMEOUT = 2


@pytest.fixture
def store():
    """A dispatcher whose first probe has been answered."""
    made = Dispatcher(StoreSettings(StoreUrl.parse("redis://h"), TIMEOUT), StoreMetrics())
    answer(made, made.take_batch(0), 0)
    return made


def ask(store, operation, keys, now=0):
    query = Query(operation, dict.fromkeys(keys, BATCH_BYTES if operation == "get" else 0), now + TIMEOUT)
    store.ask(query)
    return query.future


def answer(store, batch, now):
    store.settle(batch, Answer(Counter(hit=len(batch.sizes)), dict.fromkeys(batch.sizes, b"kv")), now)


def tell(store):
    while store.endings:
        store.endings.pop(0)()


def test_lookups_go_before_reads_and_reads_before_writes_which_go_one_batch_at_a_time(store):
    for key in (b"w", b"x"):
        assert store.offer(Write(key, bytes(BATCH_BYTES), 1), 0)
    ask(store, "get", [b"a", b"b"])
    first = store.take_batch(0)
    ask(store, "exists", [b"c"])
    lookup, second, write, nothing = (store.take_batch(0) for _ in range(4))
    assert [list(batch.sizes) for batch in (first, lookup, second)] == [[b"a"], [b"c"], [b"b"]]
    assert [each.key for each in write.writes] == [b"w"] and nothing is None
    answer(store, write, 0)
    assert [each.key for each in store.take_batch(0).writes] == [b"x"]


def test_a_read_that_runs_out_of_time_has_what_came_and_a_store_that_answers_is_kept(store):
    future = ask(store, "get", [b"a", b"b", b"c"])
    answer(store, store.take_batch(0), 1.5)
    late = store.take_batch(1.5)
    assert store.expire(1.5) == TIMEOUT
    store.expire(TIMEOUT)
    answer(store, late, 3)
    tell(store)
    assert future.result(0) == {b"a": b"kv"} and store.is_reachable
    assert store.take_batch(3).query is None


def test_a_call_that_is_overdue_ends_all_that_waits_and_its_answer_is_ignored(store):
    ask(store, "exists", [b"a"])
    overdue, endings = store.take_batch(0), []
    waiting = ask(store, "get", [b"b"], now=1.9)
    store.offer(Write(b"w", b"kv", 1, endings.append), 1.9)
    store.expire(TIMEOUT)
    answer(store, overdue, TIMEOUT)
    tell(store)
    assert waiting.result(0) == {} and endings == [False]
    assert not store.is_reachable and not store.backlog.unwritten_bytes and store.take_batch(TIMEOUT) is None


def test_the_queues_are_bounded_in_bytes(store, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_READ_BYTES", 2.5 * BATCH_BYTES)
    monkeypatch.setattr(backlog, "MOST_UNWRITTEN_BYTES", 25_000)
    for _ in range(2):
        partly, refused = ask(store, "get", [b"a", b"b", b"c"]), ask(store, "get", [b"d"])
        assert [store.offer(Write(b"w", bytes(10_000), 1), 0) for _ in range(3)] == [True, True, False]
        store.extend([b"%d" % index for index in range(1000)], 1, 0)
        assert store.backlog.unwritten_bytes <= 25_000
        while batch := store.take_batch(0):
            answer(store, batch, 0)
        tell(store)
        assert (list(partly.result(0)), refused.result(0)) == ([b"a", b"b"], {})
    monkeypatch.setattr(dispatcher, "MOST_PAYLOAD_BYTES", 5)
    assert [store.offer(Write(b"w", bytes(size), 1), 0) for size in (5, 6)] == [True, False]


def test_a_store_that_only_answers_probes_is_tried_ever_less_and_logged_once_a_minute(store, caplog):
    tried_at = []
    for tenths in range(1000):
        now = tenths / 10
        ask(store, "get", [b"a"], now)
        batch = store.take_batch(now)
        if batch and batch.is_probe:
            answer(store, batch, now)
        elif batch:
            tried_at.append(now)
            store.settle(batch, StoreError("get", "refused"), now)
    assert tried_at[1] < 1
    assert tried_at[-1] - tried_at[-2] == pytest.approx(LONGEST_PAUSE_SECONDS, abs=0.25)
    assert caplog.text.count("is not used") == 2


def test_an_idle_store_is_probed(store):
    assert store.take_batch(1) is None
    assert store.expire(dispatcher.IDLE_PROBE_SECONDS - 1) == dispatcher.IDLE_PROBE_SECONDS
    assert store.take_batch(dispatcher.IDLE_PROBE_SECONDS).is_probe
