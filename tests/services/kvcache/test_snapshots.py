"""Snapshots of real recurrent models. tests/simulation/test_snapshots.py has the many cases that need no tensors."""

import pytest

from support.checkpoints import random_prompt
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, metrics, served

BLOCK = 4
SAMPLED = {"temperature": 1.0, "seed": 3}


def prefilled(pair):
    return sum(side.engine.stats.prefilled_tokens for side in (pair.context, pair.generation))


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("nemotron-h", marks=pytest.mark.wide)])
def test_a_turn_after_a_stop_token_is_right_with_or_without_that_token(tiny, name):
    model, prompt = tiny(name), random_prompt(14)
    pair = Pair(model, backend="torch")
    reply = pair.answer(prompt, max_tokens=12, salt=b"rehearsal", **SAMPLED).tokens
    stopped = pair.answer(prompt, max_tokens=40, sampling={"stop_tokens": (reply[-1],)}, **SAMPLED)
    assert stopped.tokens == reply and pair.generation.discarded_tokens == 1

    for kept in (12, 11, 9):
        turn = prompt + reply[:kept] + random_prompt(3, kept)
        before = prefilled(pair)
        assert_right(model, turn, pair.answer(turn, remote=False))
        assert prefilled(pair) - before <= 3 + BLOCK
    pair.assert_clean()


def test_a_state_that_was_preempted_to_the_host_goes_on_where_it_was(tiny):
    model = tiny("qwen3.5")
    layout = Pair(model, backend="torch").generation.engine.layout
    size = (2 * layout.peak_pages(20)) * layout.page_bytes
    pair = Pair(model, backend="torch", kv_cache_size=size, host_cache_size="1MiB")
    clients = [pair.submit(random_prompt(9, seed), max_tokens=24) for seed in range(2)]
    pair.run()
    for client in clients:
        assert_right(model, client.prompt, client.answer)
    assert pair.generation.engine.scheduler.preemptions == 1
    assert prefilled(pair) == 9 + 9 + 1
    pair.assert_clean()


@pytest.mark.wide
def test_a_service_with_the_default_threshold_computes_at_most_a_block_again(tiny):
    model = tiny("qwen3.5")
    with served(model, *TINY, "--backend=torch", "--max-local-prefill-length=auto") as service:
        urls = [service.worker_url(role) for role in ("context", "generation")]

        def prefilled_for(ask):
            before = sum(metrics(url)["prefill_tokens_total",] for url in urls)
            result = ask()
            return sum(metrics(url)["prefill_tokens_total",] for url in urls) - before, result

        def turn(prompt, most_tokens):
            tokens, answer = prefilled_for(lambda: service.answer(prompt, 20))
            assert_right(model, prompt, answer)
            assert 0 < tokens <= most_tokens
            return prompt + answer.tokens

        prompt = random_prompt(61)
        history = turn(prompt, 61)
        assert service.blocks_moved() == {"state": 1, "full": 15}
        turn(prompt, 1)
        turn(history + random_prompt(30, "next"), 30 + 1)
        turn(prompt[:-2] + random_prompt(6, "rewritten"), 6 + BLOCK)
        tokens, _ = prefilled_for(lambda: service.complete(random_prompt(50, "n"), 9, n=4, temperature=1))
        assert tokens == 50 + 3
        assert metrics(urls[1])["kv_tier_blocks", "device", "state"] > 0
        service.assert_clean()
