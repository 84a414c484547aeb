"""Prefix reuse and eviction, through both real roles."""

import pytest

from support.checkpoints import WINDOW, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.kvcache import Tier

BLOCK = 4
PAGE_BYTES = 2 * 2 * BLOCK * 24 * 4  # of the tiny Gemma 2


def wide(*values):
    return [pytest.param(value, marks=pytest.mark.wide) for value in values]


@pytest.fixture
def model(tiny):
    return tiny("gemma2")


def ask(model, pair, prompt, **fields):
    """How many tokens were reused for a right answer."""
    client = pair.submit(prompt, **{"max_tokens": 2} | fields)
    pair.run()
    assert_right(model, prompt, client.answer)
    return client.outputs[0].reused_tokens


def computed(pair):
    return sum(step.tokens for side in (pair.context, pair.generation) for step in side.steps)


@pytest.mark.parametrize("chunk", [WINDOW + 1, *wide(1, BLOCK - 1, WINDOW - 1, WINDOW, 3 * WINDOW)])
def test_every_length_is_right_with_each_side_cold_partly_warm_or_warm(model, backend, chunk):
    pair = Pair(model, backend=backend, max_num_tokens=chunk)
    for length in range(2, 3 * WINDOW + BLOCK + 1):
        # Each of the nine combinations meets each length's remainder by the block size, at some chunk size.
        context_warmth, generation_warmth = divmod((length + chunk) % 9, 3)
        prompt = random_prompt(length)
        for side, warmth in (("context", context_warmth), ("generation", generation_warmth)):
            if warmth:
                pair.warm(side, prompt[: max(2, length * warmth // 2)])
        ask(model, pair, prompt)
    pair.assert_clean()


@pytest.mark.parametrize("remote", [True, *wide(False)])
def test_after_evictions_prompts_that_share_any_length_are_right(model, backend, remote):
    pair = Pair(model, backend=backend, kv_cache_size=50 * PAGE_BYTES, max_num_tokens=3 * WINDOW)
    prompt, reused = random_prompt(6 * WINDOW), []
    for shared in (23 * turn % 61 for turn in range(61)):
        pair.answer(prompt, remote=remote, max_tokens=1)
        pair.answer(random_prompt(shared % 7 * 4 + 1, shared), remote=remote, max_tokens=1)
        reused.append(ask(model, pair, prompt[:shared] + random_prompt(3, shared), remote=remote))
        assert reused[-1] <= shared
    assert max(reused) > 3 * WINDOW and reused.count(0) > 3, "both hits and evictions should occur"
    pair.assert_clean()


@pytest.mark.wide
def test_reuse_scratch_and_tiers_work_on_the_triton_backend(tiny):
    model, prompt = tiny("gemma3"), random_prompt(34)
    pair = Pair(model, backend="triton", kv_cache_size=20 * 4096, host_cache_size="1MiB", max_batch_size=1)
    assert ask(model, pair, prompt, max_tokens=1) == 0
    assert pair.context.engine.cache.scratch_blocks
    assert ask(model, pair, [*prompt[:31], 1, 2], max_tokens=1) == 31
    ask(model, pair, random_prompt(30), max_tokens=1)
    assert ask(model, pair, prompt, max_tokens=1) == 33
    assert pair.generation.engine.cache.reused_blocks[Tier.HOST]


@pytest.mark.parametrize("name", ["gemma2", "mistral", "llama"])
@pytest.mark.parametrize("remote", [True, False])
def test_in_a_roomy_pool_all_that_is_shared_is_reused_and_the_count_is_true(tiny, name, remote):
    model, first = tiny(name), random_prompt(61)
    pair = Pair(model, kv_cache_size="4MiB")
    turn = first + pair.answer(first, max_tokens=9, remote=remote).tokens + random_prompt(7)
    # Only the generation worker has seen the reply, and its last token was never run.
    cases = [(first, 60), (first[:57] + [1] * 6, 57), (turn, 60 if remote else 69), (first[:22] + [2] * 30, 22)]
    for prompt, shared in cases:
        before = computed(pair)
        assert (
            ask(model, pair, prompt, remote=remote, max_tokens=1) == shared == len(prompt) - (computed(pair) - before)
        )
    pair.assert_clean()


def test_only_the_blocks_that_generation_is_missing_travel(model):
    pair, first = Pair(model), random_prompt(41)
    turn = first + pair.answer(first, max_tokens=10).tokens + random_prompt(3)
    ask(model, pair, turn)
    assert {label: each.positions for label, each in pair.generation.sent[-1].windows.items()} == {
        "10": (12, 13),
        "full": (12, 13),
    }
    assert (
        pair.generation.engine.stats.transfers.bytes_already_cached
        == (12 + 2) * pair.generation.engine.layout.page_bytes
    )
    ask(model, pair, turn)
    assert len(pair.generation.sent) == 2


def test_a_cached_prompt_saves_the_bytes_that_it_took_from_that_context_worker(model):
    pair, prompt = Pair(model, generation={"tokens_per_block": 16}), random_prompt(38)
    totals = pair.generation.engine.stats.transfers
    for _ in range(2):
        pair.answer(prompt, max_tokens=1)
    assert len(pair.generation.sent) == 1
    assert totals.bytes_already_cached == sum(totals.bytes)


def test_few_uncached_tokens_are_prefilled_locally(model):
    pair, prompt = Pair(model), random_prompt(40)
    for extra, requests in ((0, 1), (5, 1), (20, 2)):
        ask(model, pair, prompt + [9] * extra, max_local_prefill=8)
        assert len(pair.generation.sent) == requests


@pytest.mark.parametrize("remote", [True, False])
def test_a_cancelled_prefill_leaves_only_what_was_written(model, backend, remote):
    pair = Pair(model, backend=backend, max_num_tokens=7)
    side = pair.context if remote else pair.generation
    for steps in range(1, 6):
        prompt, goal = random_prompt(50, steps), len(side.steps) + steps
        side.discarded_tokens = 0
        client = pair.submit(prompt, remote=remote)
        pair.run(until=lambda goal=goal: len(side.steps) == goal)
        pair.generator.end(client.stream)
        pair.run()
        written = 7 * (len(side.steps) - goal + steps) - side.discarded_tokens
        assert ask(model, pair, prompt, remote=remote) == min(written, 48)
    pair.assert_clean()


@pytest.mark.parametrize("dtype", ["float32", *wide("bfloat16")])
def test_warm_and_cold_answers_have_the_same_bits(tiny, tmp_path, dtype):
    base = random_prompt(70)
    prompts = [base[:shared] + random_prompt(9, shared) for shared in (70, 68, 33, 70, 5, 33, 68)]
    tiers = {"host_cache_size": "50KiB", "disk_cache_size": "9MiB", "disk_cache_path": tmp_path}
    answers = []
    for options in ({"no_block_reuse": True, "swa_scratch_reuse": "off"}, {}, {"kv_cache_size": "140KiB", **tiers}):
        pair = Pair(tiny("gemma3"), backend="cpu", dtype=dtype, **options)
        answers.append([pair.answer(each, temperature=1.0, remote=i % 2 == 0) for i, each in enumerate(prompts * 2)])
        assert any(pair.generation.engine.cache.reused_blocks.values()) == ("no_block_reuse" not in options)
    assert answers[0] == answers[1] == answers[2]


def test_eviction_is_least_recently_used_and_takes_tails_first(tiny):
    model = tiny("llama")
    pair = Pair(model, kv_cache_size=24 * 3 * 2 * 2 * BLOCK * 16 * 4)
    old, recent = random_prompt(40, 1), random_prompt(40, 2)
    for prompt in (recent, old, recent, random_prompt(32)):
        ask(model, pair, prompt, remote=False, max_tokens=1)
    assert ask(model, pair, recent[:37], remote=False, max_tokens=1) == 36
    assert ask(model, pair, old, remote=False, max_tokens=1) == 20


def test_under_pressure_the_window_at_which_prompts_branch_is_kept(model):
    pair, system = Pair(model, kv_cache_size=70 * PAGE_BYTES), random_prompt(80)
    reused = [ask(model, pair, system + random_prompt(40, seed)) for seed in range(5)]
    assert reused == [0, 0, 80, 80, 80]
