"""A store that is late, corrupt or behind costs a miss, and memory and steps stay within their bounds."""

import pytest

from support.checkpoints import random_prompt
from support.pair import Pair
from support.store import stored_entries
from transom.services.engine.stats import MovingAverage
from transom.services.engine.store import reader, search, writer
from transom.services.engine.store.jobs import Load, Lookup, Save
from transom.services.engine.store.patience import Patience
from transom.services.kvcache.tiers import CopyIn, CopyOut
from transom.services.kvstore.envelope import HEADER_BYTES, seal

PROMPT = random_prompt(106)
SHORT = random_prompt(9, seed=1)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("gemma3")


@pytest.fixture(scope="module")
def expected(model):
    return Pair(model).answer(PROMPT)


@pytest.fixture
def pair(model, fleet):
    """A new fleet, after an old one has stored the prompt."""
    fleet(model).answer(PROMPT)
    return fleet(model)


def reused_for(pair, expected, client=None):
    client = client or pair.submit(PROMPT, remote=False)
    pair.run()
    assert client.answer == expected
    pair.assert_clean()
    return client.outputs[0].reused_tokens


def flip_a_bit(name, value):
    return value[:-1] + bytes([value[-1] ^ 1])


def seal_too_few_bytes(name, value):
    return seal(bytes.fromhex(name.decode().rpartition("-")[2]), value[HEADER_BYTES:-4])


@pytest.mark.parametrize("damage", [flip_a_bit, seal_too_few_bytes])
def test_damaged_entries_are_a_miss_and_are_written_again(model, expected, pair, fleet, store, damage, monkeypatch):
    monkeypatch.setattr(reader, "LOAD_BYTES", 1)  # The read ends before it has seen most of the damage.
    for name in store.client.scan_iter():
        store.client.set(name, damage(name, store.client.get(name)))
    assert reused_for(pair, expected) == 0
    assert pair.generation.engine.store.totals.reads == {"failed": 1}
    assert reused_for(fleet(model), expected) == len(PROMPT) - 1


def test_entries_that_go_between_the_lookup_and_the_read_are_a_miss(expected, pair, store):
    pair.generation.store.holds = lambda job: isinstance(job, Load)
    client = pair.submit(PROMPT, remote=False)
    pair.run()
    store.client.delete(*(name for name in store.client.scan_iter() if name.endswith(b"66756c6c")))
    pair.generation.store.release()
    assert reused_for(pair, expected, client) == 0


@pytest.mark.parametrize("late_job", [Lookup, Load])
def test_a_late_store_holds_up_one_request_for_a_bounded_time_and_then_none(expected, pair, late_job):
    side = pair.generation
    side.engine.stats.prefill_token.add(0.02)
    side.store.holds = lambda job: isinstance(job, late_job)
    client = pair.submit(PROMPT, remote=False)
    pair.run()
    assert len(pair.submit(SHORT, remote=False).outputs) == 0
    pair.now += 2
    pair.run()
    assert side.engine.stats.generated_tokens == 4 and not client.outputs

    pair.now += 0.2
    side.engine.stats.prefill_token.add(0.02)
    assert reused_for(pair, expected, client) == 0
    pair.answer(random_prompt(60, seed=2), remote=False)
    assert side.engine.store.totals.lookups["skipped"] == 1

    side.store.release()
    pair.run()
    assert side.engine.store.reader.held_bytes == 0 and not side.engine.store.writer.is_busy


@pytest.mark.parametrize("held_job", [Lookup, Load])
def test_a_request_can_end_while_it_waits_for_the_store(expected, pair, held_job):
    pair.generation.store.holds = lambda job: isinstance(job, held_job)
    client = pair.submit(PROMPT, remote=False)
    pair.run()
    pair.generator.end(client.stream)
    pair.assert_clean()
    pair.generation.store.release()
    assert reused_for(pair, expected) == len(PROMPT) - 1
    assert pair.generation.engine.store.reader.held_bytes == 0


def test_no_step_copies_more_than_its_bound(model, expected, fleet, monkeypatch):
    old, new = fleet(model), fleet(model)
    page_bytes = old.generation.engine.layout.page_bytes
    for module, name in [(reader, "MOST_HELD_BYTES"), (reader, "LOAD_BYTES"), (writer, "MOST_STEP_BYTES")]:
        monkeypatch.setattr(module, name, 9 * page_bytes)
    assert (reused_for(old, expected), reused_for(new, expected)) == (0, len(PROMPT) - 1)
    for pair, kind in ((old, CopyOut), (new, CopyIn)):
        pages = [sum(len(m.pages) for m in step.moves if isinstance(m, kind)) for step in pair.generation.steps]
        assert max(pages) <= 9 and sum(pages) > 27


def test_writes_that_fall_behind_are_dropped_and_never_taken_from_reused_pages(model, fleet, monkeypatch):
    prompts = [random_prompt(106, seed) for seed in range(5)]
    page_bytes = Pair(model).generation.engine.layout.page_bytes
    monkeypatch.setattr(writer, "MOST_UNSAVED_BYTES", 20 * page_bytes)
    old = fleet(model, kv_cache_size=90 * page_bytes)
    side = old.generation
    side.store.holds = lambda job: isinstance(job, Save)
    answers = [old.answer(prompt, remote=False) for prompt in prompts]
    old.assert_clean()
    assert 0 < sum(job.blocks.nbytes for job in side.store.held) <= 20 * page_bytes
    side.store.release()
    old.run()
    assert side.engine.store.totals.dropped_entries > 0

    new = fleet(model)
    clients = [new.submit(prompt, remote=False) for prompt in prompts]
    new.run()
    assert [client.answer for client in clients] == answers
    assert clients[1].outputs[0].reused_tokens == 0 < clients[-1].outputs[0].reused_tokens


def test_the_wait_follows_the_cost_of_computing_and_a_store_that_keeps_exceeding_that_is_left_alone():
    prefill_token = MovingAverage()
    ticks = []
    waiting = Patience(prefill_token, longest_seconds=10, tick_after=ticks.append)
    assert waiting.set_deadline(100, now=0) == 10
    prefill_token.add(0.001)
    assert [waiting.set_deadline(tokens, 0) for tokens in (100, 3000, 50_000)] == [0.5, 3, 10]
    assert waiting.set_deadline(3000, now=5, waited_seconds=1) == 7
    assert ticks == pytest.approx([10, 0.5, 3, 10, 2], abs=0.02)

    for waited in (0.2, 0.2, 0.2, 0.05, 0.2, 0.2, 0.2):
        waiting.on_answered(100, waited, now=0)
    assert not waiting.is_paused(0)
    now, pauses = 0, []
    for _ in range(6):
        waiting.on_answered(100, 0.2, now)
        pauses.append(next(seconds for seconds in range(99) if not waiting.is_paused(now + seconds)))
        now += pauses[-1]
    assert pauses == [1, 2, 4, 8, 16, 16]
    waiting.pause(now + 17)
    assert not waiting.is_paused(now + 18)


def test_a_long_prompts_entries_are_listed_a_few_at_a_time(model, expected, fleet, store, monkeypatch):
    assert reused_for(fleet(model), expected) == 0
    at_once = stored_entries(store)
    store.client.flushall()
    for module in (search, writer):
        monkeypatch.setattr(module, "ENTRIES_AT_ONCE", 2)
    old, new = fleet(model), fleet(model)
    assert (reused_for(old, expected), reused_for(new, expected)) == (0, len(PROMPT) - 1)
    assert stored_entries(store).keys() == at_once.keys()
    jobs = old.generation.store.jobs + new.generation.store.jobs
    assert max(len(job.keys) for job in jobs if isinstance(job, Lookup)) == 2
