"""What one fleet has computed, another finds: for every kind of cache, and only under the same keys."""

import pytest

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.drafts import draft_counts
from support.pair import Pair
from support.store import stored_entries
from support.vision_checkpoints import VisionReference, picture
from transom.proto.retention import RetentionRange
from transom.services.engine.store.jobs import Lookup, Save
from transom.services.kvcache.tiers import CopyOut

wide = pytest.mark.wide
PROMPT = random_prompt(106)
OTHER_KINDS = ["llama", "mistral", "llama4", "gemma4", "nemotron-h", "deepseek-v3", "deepseek-v3.2", "deepseek-v4"]
KINDS = ["gemma3", "qwen3.5", *(pytest.param(name, marks=wide) for name in OTHER_KINDS)]


def ask(pair, prompt=PROMPT, **fields):
    """The answer, and how many tokens were not computed for it."""
    client = pair.submit(prompt, **fields)
    pair.run()
    pair.assert_clean()
    return client.answer, client.outputs[0].reused_tokens


def saved_keys(side):
    return [entry.key for job in side.store.jobs if isinstance(job, Save) for entry in job.run.entries]


@pytest.mark.parametrize("name", KINDS)
def test_a_new_fleet_with_other_blocks_finds_a_prompt_and_its_reply(tiny, fleet, name):
    old = fleet(tiny(name), tokens_per_block=32, kv_cache_size="4MiB")
    first, reused = ask(old, max_tokens=41)
    assert reused == 0
    next_turn = PROMPT + first.tokens + random_prompt(9, seed=1)
    new = fleet(tiny(name), context={"tokens_per_block": 8}, kv_cache_size="4MiB")

    assert ask(new, max_tokens=41, remote=False) == (first, len(PROMPT) - 1)
    assert new.generation.engine.stats.prefilled_tokens == 1
    second, reused = ask(new, next_turn, remote=True)
    assert reused == len(PROMPT) + 40
    assert second == old.answer(next_turn, remote=False)
    assert new.context.engine.store.totals.reused_blocks > 0


@wide
@pytest.mark.parametrize(("name", "found_tokens"), [("gemma3", 105), ("llama4", 80), ("deepseek-v4", 0)])
def test_a_worker_with_larger_blocks_resumes_only_where_it_can_fill_them(tiny, fleet, name, found_tokens):
    """The odd chunks and buffers of these tiny models leave gaps in the rows that a writer has before its windows."""
    old = fleet(tiny(name), kv_cache_size="4MiB")
    answer, _ = ask(old, remote=False)
    new = fleet(tiny(name), tokens_per_block=64, kv_cache_size="8MiB")
    assert ask(new, remote=False) == (answer, found_tokens)
    # This reads rows that were before the window, in a block that is now cached.
    assert ask(new, PROMPT[:80], remote=False)[0] == old.answer(PROMPT[:80], remote=False)


@pytest.mark.parametrize("remote", [True, pytest.param(False, marks=wide)])
def test_a_window_that_begins_inside_a_unit_is_stored_from_a_full_pool(tiny, fleet, remote):
    prompts = [random_prompt(length, seed=length) for length in (101, 102, 103, 104)]
    old, new = (fleet(tiny("gemma3"), kv_cache_size="192KiB") for _ in range(2))
    answers = [ask(old, prompt, remote=remote)[0] for prompt in prompts]
    assert (old.context if remote else old.generation).engine.cache.scratch_blocks
    for prompt, answer in zip(prompts, answers, strict=True):
        assert ask(new, prompt) == (answer, len(prompt) - 2)


@wide
def test_a_prompt_is_stored_before_its_reply_ends_and_each_entry_only_once(tiny, fleet, store):
    pair = fleet(tiny("gemma3"), tokens_per_block=16)
    client = pair.submit(PROMPT, max_tokens=100, remote=False)
    pair.run(until=lambda: len(client.outputs) == 8)
    assert ask(fleet(tiny("gemma3")), remote=False)[1] == len(PROMPT) - 1

    store.client.flushall()
    pair = fleet(tiny("gemma3"), tokens_per_block=16)
    ask(pair, max_tokens=90)
    by_context, by_generation = saved_keys(pair.context), saved_keys(pair.generation)
    assert by_context and by_generation
    assert len(by_context) + len(by_generation) == len(stored_entries(store))
    asked = {key for job in pair.generation.store.jobs if isinstance(job, Lookup) for key in job.keys}
    assert asked.isdisjoint(by_context)
    # The prompt has 7 units, and the reply 7 more. The window of 10 is stored from 64 to 105, and from 128 to 195.
    labels = [label for _, label in stored_entries(store)]
    assert (labels.count("full"), labels.count("10")) == (14, 3 + 5)

    other = fleet(tiny("gemma3"), tokens_per_block=16)
    ask(other, max_tokens=90)
    steps = other.context.steps + other.generation.steps
    assert not any(isinstance(move, CopyOut) for step in steps for move in step.moves)


def test_the_store_adds_to_a_local_hit_and_is_not_asked_about_a_few_tokens(tiny, fleet):
    answer, _ = ask(fleet(tiny("llama")), remote=False)
    new = fleet(tiny("llama"))
    totals = new.generation.engine.store.totals
    assert ask(new, PROMPT[:30], remote=False)[1] == 0
    assert not totals.lookups
    assert ask(new, remote=False) == (answer, len(PROMPT) - 1)
    assert totals.reused_blocks == 27 - 7
    assert ask(new, PROMPT + [1] * 20, remote=False)[1] == len(PROMPT)
    assert totals.lookups == {"hit": 1}


def test_a_prompt_that_branches_off_gets_the_whole_units_before_that(tiny, fleet):
    ask(fleet(tiny("llama")))
    branch = PROMPT[:70] + random_prompt(50, seed=1)
    assert ask(fleet(tiny("llama")), branch) == (Pair(tiny("llama")).answer(branch), 64)


def test_salts_adapters_and_kv_types_have_entries_of_their_own(tiny, fleet, tmp_path):
    model = tiny("gemma3")
    old, new = fleet(model), fleet(model)
    adapter = old.add_adapter(write_adapter(model, tmp_path))
    new.add_adapter(tmp_path)
    variants = [{}, {"salt": b"a" * 32}, {"salt": b"b" * 32}, {"adapter": adapter}]
    written = [ask(old, remote=False, **fields) for fields in variants]
    assert [reused for _, reused in written] == [0] * 4
    assert written[3][0] != written[0][0]
    for fields, (answer, _) in zip(variants, written, strict=True):
        assert ask(new, remote=False, **fields) == (answer, len(PROMPT) - 1)

    narrow, reused = ask(fleet(model, kv_cache_dtype="int8"))
    assert reused == 0
    assert ask(fleet(model, kv_cache_dtype="int8", tokens_per_block=16), remote=False) == (narrow, len(PROMPT) - 1)


@wide
def test_images_have_entries_of_their_own(tiny_vision, fleet):
    reference = VisionReference(tiny_vision("gemma3"))
    before, after = "Look closely at what this is: ", " and say what else it might have been."
    (tokens, tiles), (other_tokens, other_tiles) = (reference.prompt([before, picture(n), after]) for n in (0, 1))
    assert tokens == other_tokens
    answer, _ = ask(fleet(reference.folder), tokens, tiles=tiles)
    new = fleet(reference.folder)
    assert ask(new, tokens, tiles=other_tiles, remote=False)[1] <= tiles[0].start
    assert ask(fleet(reference.folder), tokens, tiles=tiles, remote=False) == (answer, len(tokens) - 1)


@wide
@pytest.mark.parametrize("case", [("gemma3", "draft_model"), ("qwen3-next", "mtp")], ids="-".join)
def test_a_drafters_kv_is_stored_with_the_targets_and_apart_from_a_plain_workers(drafter_case, fleet, case):
    case = drafter_case(*case)
    answer, _ = ask(fleet(case.target), max_tokens=16)
    old, new = (fleet(case.target, **case.options(), kv_cache_size="4MiB") for _ in range(2))
    assert ask(old, max_tokens=16) == (answer, 0)
    assert ask(new, max_tokens=16, remote=False) == (answer, len(PROMPT) - 1)
    assert draft_counts(new.generation) == draft_counts(old.generation)


def test_retained_tokens_live_longer_and_expendable_ones_are_not_stored(tiny, fleet, store):
    def lifetimes():
        for side in (pair.context, pair.generation):
            side.store.client.flush(60)
        return sorted(round(store.client.ttl(name), -3) for name in store.client.scan_iter())

    pair = fleet(tiny("llama"), kv_store_ttl=1400)
    ask(pair, max_tokens=1, retention=(RetentionRange(start=70, end=None, priority=0, seconds=60),))
    assert lifetimes() == [1000] * 4
    ask(pair, max_tokens=1, remote=False, retention=(RetentionRange(start=0, end=40, priority=90, seconds=5000),))
    assert lifetimes() == [1000] * 6 + [6000] * 2
