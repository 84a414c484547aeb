"""Batching, admission and preemption, through a real context and generation worker."""

import random
from unittest.mock import patch

import pytest

from support.checkpoints import POSITIONS, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.proto.tokens import token_buffer
from transom.services.generation.validation import RejectedError

# The tiny Gemma 2 has two windowed layers and a full one, so a page holds 4 tokens of one layer.
PAGE_BYTES = 2 * 2 * 4 * 24 * 4
WINDOW_PAGES = 2 * 4


@pytest.mark.parametrize("remote", [True, False])
def test_five_times_the_pools_is_served_by_preempting(tiny, backend, remote):
    pair = Pair(tiny("gemma2"), backend=backend, kv_cache_size=40 * PAGE_BYTES, max_num_tokens=16)
    lengths = random.Random(1).choices(range(2, 50), k=12)
    clients = [pair.submit(random_prompt(n, seed), max_tokens=40, remote=remote) for seed, n in enumerate(lengths)]
    pair.run()
    for client in clients:
        assert len(client.outputs) == 40
        assert_right(tiny("gemma2"), client.prompt, client.answer)
    assert pair.generation.engine.scheduler.preemptions > 0
    assert max(len(spans) for spans in pair.generation.spans) > 1
    assert pair.failures == 0
    pair.assert_clean()


@pytest.mark.parametrize("remote", [True, False])
def test_the_longest_request_fits_and_one_token_more_is_refused(tiny, remote):
    pair = Pair(tiny("gemma2"), kv_cache_size=(WINDOW_PAGES + 15) * PAGE_BYTES)
    assert pair.generation.engine.info.max_model_len == 60
    clients = [pair.submit(random_prompt(n), max_tokens=60 - n, remote=remote) for n in (59, 56, 3, 59)]
    pair.run()
    for client in clients:
        assert_right(tiny("gemma2"), client.prompt, client.answer)
    assert pair.failures == 0
    with pytest.raises(RejectedError, match="limit of 60 tokens"):
        pair.submit(random_prompt(60), max_tokens=1)
    assert len(pair.answer(random_prompt(55), max_tokens=100, is_open_ended=True).tokens) == 5
    pair.assert_clean()


def test_blocks_are_released_as_they_leave_the_window(tiny):
    # Every layer is windowed, so four blocks carry a sequence of any length.
    pair = Pair(tiny("mistral"), kv_cache_size=4 * (3 * 2 * 2 * 4 * 16 * 4))
    assert pair.generation.engine.cache.arena.page_count == 4
    prompt = random_prompt(POSITIONS - 30)
    assert_right(tiny("mistral"), prompt, pair.answer(prompt, max_tokens=30))
    assert pair.blocks_moved == [3]
    pair.assert_clean()


def test_a_pool_too_small_for_the_length_asked_for_names_the_size_that_works(tiny):
    with pytest.raises(TransomError, match=f"100 need {33 * PAGE_BYTES} bytes; raise --kv-cache-size"):
        Pair(tiny("gemma2"), kv_cache_size=32 * PAGE_BYTES, max_model_len=100)
    Pair(tiny("gemma2"), kv_cache_size=33 * PAGE_BYTES, max_model_len=100)


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(tiny):
    pair = Pair(tiny("gemma2"), max_num_tokens=8)
    chat = pair.submit(random_prompt(3), max_tokens=60, remote=False)
    pair.run(until=lambda: chat.outputs)
    long = pair.submit(random_prompt(70), max_tokens=1, remote=False)
    pair.run(until=lambda: long.outputs)
    # The step for its second token was already queued when the long prompt came.
    assert len(chat.outputs) == 2 + 70 // 7


def test_short_prompts_overtake_a_long_one_and_do_not_starve_it(tiny):
    pair = Pair(tiny("gemma2"), max_num_tokens=32)
    long = pair.submit(random_prompt(200), max_tokens=1, remote=False)
    for seed in range(14):
        short = pair.submit(random_prompt(4, seed), max_tokens=1, remote=False)
        steps = len(pair.generation.steps)
        pair.run(until=lambda short=short: short.outputs)
        assert len(pair.generation.steps) - steps <= 2
    assert_right(tiny("gemma2"), long.prompt, long.answer)


def test_a_context_workers_last_chunk_is_short(tiny):
    pair = Pair(tiny("gemma2"), max_num_tokens=64)
    pair.answer(random_prompt(121))
    assert [len(step.batch.tokens) for step in pair.context.steps] == [64, 48, 8]


def test_the_batch_and_the_waiting_transfers_are_bounded(tiny):
    pair = Pair(tiny("gemma2"), max_num_tokens=5, max_batch_size=99, max_concurrent_transfers=2)
    pair.context.frozen = True
    remote = [pair.submit(random_prompt(9, seed)) for seed in range(8)]
    local = pair.submit(random_prompt(9), remote=False)
    pair.run()
    assert pair.generation.engine.open_transfers == 2
    assert local.answer.tokens
    pair.context.frozen = False
    pair.run()
    assert all(client.answer.tokens for client in remote)
    assert max(len(spans) for spans in pair.generation.spans) <= 5
    pair.assert_clean()


def test_a_stream_can_be_continued_from_its_tokens(tiny):
    pair, prompt = Pair(tiny("gemma2")), random_prompt(20)
    whole = pair.answer(prompt, max_tokens=12, temperature=1.0, seed=7)
    generated = token_buffer(whole.tokens[:5]).tobytes()
    rest = pair.answer(prompt, max_tokens=12, temperature=1.0, seed=7, generated=generated)
    assert rest == (whole.tokens[5:], whole.logprobs[5:])


def test_a_request_that_ends_during_a_step_leaves_its_neighbour_right(tiny):
    pair = Pair(tiny("gemma2"))
    leaver, stayer = (pair.submit(random_prompt(n), remote=False) for n in (12, 13))
    engine = pair.generation.engine
    step = engine.schedule(0)
    pair.generator.end(leaver.stream)
    engine.apply(step, pair.generation.runner.run(step), 0)
    pair.run()
    assert leaver.outputs == []
    assert_right(tiny("gemma2"), stayer.prompt, stayer.answer)
    pair.assert_clean()


def test_logits_that_are_not_finite_fail_only_their_request(tiny, backend):
    pair = Pair(tiny("gemma2"), backend=backend)
    victim, other = (pair.submit(random_prompt(n), remote=False, temperature=t) for n, t in ((9, 1.0), (7, 0.0)))
    pair.run(until=lambda: victim.outputs)
    pair.generation.runner.views[0][victim.stream.sequence.allocated.tables[0].blocks[0]] = float("nan")
    pair.run()
    assert "not finite" in victim.outputs[-1].reason
    assert_right(tiny("gemma2"), other.prompt, other.answer)
    pair.assert_clean()


def test_a_request_that_does_not_fit_is_not_planned_again_until_it_might(tiny):
    pair = Pair(tiny("gemma2"), kv_cache_size=(WINDOW_PAGES + 25) * PAGE_BYTES)
    chat = pair.submit(random_prompt(40), max_tokens=60, remote=False)
    pair.run(until=lambda: chat.outputs)
    planner = pair.generation.engine.cache.planner
    with patch.object(planner, "plan_resume", wraps=planner.plan_resume) as plan:
        large = pair.submit(random_prompt(80), remote=False)
        pair.run(until=lambda: len(chat.outputs) == 10)
        later = [pair.submit(random_prompt(5, seed), remote=False) for seed in range(3)]
        pair.run(until=lambda: len(chat.outputs) == 59)
        assert [call.args[0] for call in plan.call_args_list].count(large.stream.sequence.keys) == 1
    assert not large.outputs
    pair.run()
    for client in (chat, large, *later):
        assert_right(tiny("gemma2"), client.prompt, client.answer)
