"""Retention and resets on real engines: through a transfer, a preemption and a restart."""

import time

import pytest

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, speculating
from support.pair import Pair
from support.reference import assert_right
from transom.kvcache import Tier
from transom.proto.retention import RetentionRange
from transom.proto.transfer import RequestInfo
from transom.services.engine.sequence import State

SYSTEM = random_prompt(22, "system")
RETAINED = (RetentionRange(start=0, end=22, priority=90, seconds=60.0),)
PAGE_BYTES = 2 * 2 * 4 * 24 * 4
wide = pytest.mark.wide


def small_pair(model, **options):
    """Its pools hold three requests."""
    layout = Pair(model, backend="torch").generation.engine.layout
    return Pair(model, backend="torch", kv_cache_size=3 * layout.peak_pages(40) * layout.page_bytes, **options)


def ask(pair, question, **fields):
    client = pair.submit(SYSTEM + random_prompt(14, question), max_tokens=2, **fields)
    pair.run()
    return client


def cached(pair, question, **fields):
    return ask(pair, question, **fields).outputs[0].reused_tokens


def flood(pair, seed):
    for number in range(6):
        pair.answer(random_prompt(36, f"{seed} {number}"), max_tokens=1)


@pytest.mark.parametrize("name", ["gemma2", pytest.param("qwen3", marks=wide), pytest.param("qwen3.5", marks=wide)])
def test_a_retained_prompt_is_neither_computed_nor_sent_again_until_it_expires(tiny, name):
    model = tiny(name)
    pair = small_pair(model)
    assert cached(pair, 1, retention=RETAINED) == 0
    flood(pair, 1)
    moved = pair.blocks_moved[-1]
    client = ask(pair, 2)
    assert_right(model, client.prompt, client.answer)
    assert (client.outputs[0].reused_tokens, pair.blocks_moved[-1] - moved) == (20, 4)
    pair.now += 60
    flood(pair, 2)
    assert cached(pair, 3) == 0
    pair.assert_clean()


@wide
def test_salts_and_adapters_get_nothing_of_each_others_claims(tiny, tmp_path):
    model = tiny("gemma2")
    pair = small_pair(model)
    adapter = pair.add_adapter(write_adapter(model, tmp_path))
    ask(pair, 1, retention=RETAINED, salt=b"tenant", adapter=adapter)
    flood(pair, 1)
    others = [{}, {"salt": b"tenant"}, {"adapter": adapter}, {"salt": b"another", "adapter": adapter}]
    assert [cached(pair, 1, **fields) for fields in others] == [0] * 4
    assert cached(pair, 2, salt=b"tenant", adapter=adapter) == 20
    pair.assert_clean()


def test_a_context_worker_without_the_capability_is_not_told(tiny):
    pair = Pair(tiny("gemma2"), backend="torch")
    context = pair.context.engine.info
    older = context.model_copy(update={"capabilities": tuple(set(context.capabilities) - {"retention"})})
    ask(pair, 1, retention=RETAINED, contexts=(older,))
    ask(pair, 2, retention=RETAINED)
    assert [each.retention for each in pair.generation.sent if isinstance(each, RequestInfo)] == [(), RETAINED]


@wide
@pytest.mark.parametrize("name", ["gemma2", "qwen3.5"])
def test_preempted_streams_keep_their_retention_and_their_bits(tiny, name):
    model = tiny(name)
    layout = Pair(model).generation.engine.layout
    reply = RetentionRange(start=25, end=None, priority=60, seconds=60.0)

    def run(retention):
        pair = Pair(model, kv_cache_size=2 * layout.peak_pages(44) * layout.page_bytes, host_cache_size="1MiB")
        prompts = [random_prompt(25, seed) for seed in range(3)]
        clients = [pair.submit(each, max_tokens=30, temperature=1.0, retention=retention) for each in prompts]
        pair.run()
        assert pair.generation.engine.scheduler.preemptions
        pair.assert_clean()
        shares = pair.generation.engine.cache.retainer.shares.values()
        claimed = {claim.key for share in shares for claim in share.claims.values() if claim.priority == 90}
        expected = {client.stream.sequence.keys.prefix_key(20) for client in clients}
        assert claimed == (expected if retention else set())
        return [client.answer for client in clients]

    assert run((*RETAINED, reply)) == run(())


def with_disk(model, folder):
    """The device's share is too small for the system prompt, so its claim goes to the disk."""
    sizes = {"kv_cache_size": 30 * PAGE_BYTES, "disk_cache_size": 60 * PAGE_BYTES, "kv_retention_share": 0.2}
    pair = Pair(model, backend="torch", disk_cache_path=folder, **sizes)
    pair.now = time.monotonic()
    return pair


def stop(pair):
    for side in (pair.context, pair.generation):
        side.runner.block_copier.disk.wait()
        side.runner.block_copier.disk._lock.close()


@pytest.mark.parametrize("mishap", [None, *(pytest.param(each, marks=wide) for each in ("expiry", "damage", "reset"))])
def test_the_disks_claims_outlast_a_restart(tiny, tmp_path, monkeypatch, mishap):
    model = tiny("gemma2")
    pair = with_disk(model, tmp_path)
    ask(pair, 1, retention=RETAINED)
    assert pair.context.engine.cache.retainer.shares[Tier.DISK].claims
    if mishap == "reset":
        reset(pair)
        pair.run()
    stop(pair)
    if mishap == "expiry":
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
    if mishap == "damage":
        for path in tmp_path.rglob("*.claim"):
            path.write_bytes(path.read_bytes()[:-9])
    assert any(tmp_path.rglob("*.kv")) == (mishap != "reset")

    pair = with_disk(model, tmp_path)
    flood(pair, 1)
    assert cached(pair, 2) == (0 if mishap else 20)
    stop(pair)
    assert any(tmp_path.rglob("*.claim")) == (not mishap)


def reset(pair):
    for side in (pair.context, pair.generation):
        side.engine.cache.reset()


@pytest.mark.parametrize(
    "name, speculates",
    [("gemma2", False), pytest.param("qwen3.5", False, marks=wide), pytest.param("qwen3.5", True, marks=wide)],
)
def test_a_reset_at_any_moment_changes_no_answer_and_leaks_nothing(tiny, name, speculates):
    pair = Pair(tiny(name), max_num_tokens=12, **(speculating() if speculates else {}))
    prompt = SYSTEM + random_prompt(6)
    fields = {"max_tokens": 14, "sampling": REPETITIVE} if speculates else {"max_tokens": 5}
    expected = pair.answer(prompt, **fields)
    for turns in range(1, 99):
        reset(pair)
        client = pair.submit(prompt, retention=RETAINED, **fields)
        countdown = iter(range(turns))
        pair.run(until=lambda countdown=countdown: next(countdown, None) is None)
        if client.stream.sequence.state is State.FINISHED:
            break
        reset(pair)
        pair.run()
        assert client.answer == expected
        assert not pair.generation.engine.cache.directory.snapshot()
        pair.assert_clean()
    assert turns > 10
