"""A real store that is too small for a flood keeps what is retained."""

import pytest

from support.checkpoints import random_prompt
from support.pair import Pair
from support.store import stored_entries, with_store
from support.valkey import valkey_server
from transom.proto.retention import RetentionRange

SYSTEM = random_prompt(66, "system")


def retention(priority):
    return (RetentionRange(start=0, end=len(SYSTEM), priority=priority, seconds=600.0),)


def cached(pair, question, **fields):
    client = pair.submit(SYSTEM + random_prompt(40, question), max_tokens=1, **fields)
    pair.run()
    return client.outputs[0].reused_tokens


def test_what_is_expendable_is_not_stored(tiny, fleet, store):
    pair = fleet(tiny("gemma2"), backend="torch")
    cached(pair, 1, retention=retention(34))
    assert store.client.dbsize() == 0
    cached(pair, 1, salt=b"ordinary")
    assert store.client.dbsize() > 0


@pytest.mark.parametrize("is_stored_before", [False, True])
def test_what_finds_the_share_full_is_stored_as_ordinary_kv(tiny, fleet, store, is_stored_before):
    def lifetimes():
        pair.generation.store.client.flush(60)
        return sorted(round(store.client.ttl(name), -3) for name in store.client.scan_iter())

    pair = fleet(tiny("llama"))
    cached(pair, 1, remote=False)
    unit_bytes = max(map(len, stored_entries(store).values()))
    if not is_stored_before:
        store.client.flushall()

    pair = fleet(tiny("llama"), kv_store_ttl=100_000, kv_store_retention_size=3 * unit_bytes)
    cached(pair, 1, remote=False, retention=(RetentionRange(start=0, end=len(SYSTEM), priority=90, seconds=5000),))
    assert lifetimes()[-4:] == [100_000] + [105_000] * 3
    metrics = {each.name: each.samples[0].value for each in pair.generation.store.client.metrics.collect()}
    assert metrics["transom_kv_store_retained_bytes"] == 3 * unit_bytes
    assert metrics["transom_kv_store_unretained_entries"] == 1


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "qwen3.5"])
def test_a_retained_prompt_outlives_a_flood_in_the_store(tiny, name):
    with valkey_server("--maxmemory-policy", "volatile-ttl", "--maxmemory-samples", "64") as store:
        pair = Pair(tiny(name), backend="torch", **with_store(store))
        cached(pair, 1, salt=b"retained", retention=retention(90))
        cached(pair, 1, salt=b"ordinary")
        stored_bytes = sum(map(store.client.memory_usage, store.client.scan_iter()))
        store.client.config_set("maxmemory", store.client.info()["used_memory"] + stored_bytes)
        for number in range(12):
            pair.answer(random_prompt(106, f"flood {number}"), max_tokens=1)
        assert store.client.info()["evicted_keys"] > 0
        store.client.config_set("maxmemory", 0)

        for side in (pair.context, pair.generation):
            side.engine.cache.reset()
        assert [cached(pair, 2, salt=salt) for salt in (b"retained", b"ordinary")] == [64, 0]
        for side in (pair.context, pair.generation):
            side.store.client.close()
