"""What a body's fields make the workers generate."""

import pytest

from support.checkpoints import BOS, EOS, POSITIONS, byte_tokenizer, random_prompt

HELLO = [{"role": "user", "content": "Hello"}]


def test_text_gets_a_start_token_and_ids_do_not(service):
    ids = byte_tokenizer().encode("héllo")
    assert ids[0] == BOS
    replies = [service.complete(prompt) for prompt in ("héllo", ["héllo"], ids, [ids])]
    assert len({reply.choices[0].text for reply in replies}) == 1
    assert {(reply.usage.prompt_tokens, reply.usage.total_tokens) for reply in replies} == {(7, 11)}


def test_a_seed_repeats_and_no_seed_does_not(service):
    def tokens(**fields):
        return service.answer("Hi", max_tokens=20, temperature=1, **fields).tokens

    assert tokens(seed=-5) == tokens(seed=-5) != tokens(seed=2**70)
    assert tokens() != tokens()
    assert tokens(top_p=0) == service.answer("Hi", max_tokens=20).tokens


def test_the_end_token_stops_a_reply_unless_ignored(service):
    for seed in range(20):
        tokens = service.complete("Hi", 200, temperature=9, seed=seed).choices[0].token_ids
        if EOS in tokens:
            break
    reply = service.complete("Hi", 200, temperature=9, seed=seed, extra_body={"return_token_ids": True})
    assert reply.choices[0].token_ids == tokens[: tokens.index(EOS) + 1]
    assert reply.choices[0].finish_reason == "stop"


def test_without_a_limit_chat_may_fill_the_context_and_completions_get_16_tokens(service):
    chat = service.post("/v1/chat/completions", messages=HELLO, temperature=0, ignore_eos=True)
    assert chat.json()["usage"]["total_tokens"] == POSITIONS
    assert service.complete("Hi", None).usage.completion_tokens == 16
    assert service.complete(random_prompt(POSITIONS - 1), None).usage.completion_tokens == 1


def test_extreme_numbers_get_the_sensible_answer(service):
    def tokens(**fields):
        reply = service.post("/v1/completions", prompt="Hi", max_tokens=5, return_token_ids=True, seed=1, **fields)
        return reply.json()["choices"][0]["token_ids"]

    greedy = tokens(temperature=0)
    assert tokens(temperature=5e-324) == tokens(top_p=5e-324) == tokens(top_k=1) == tokens(min_p=1) == greedy
    assert tokens(top_k=10**30) == tokens(top_k=-1) == tokens()
    assert len(set(tokens(temperature=0, repetition_penalty=1.7e308, ignore_eos=True))) == 5
    assert set(tokens(temperature=1e-5, repetition_penalty=5e-324)) <= set(byte_tokenizer().encode("Hi"))
    assert tokens(logit_bias={"7": 100}) == [7] * 5


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 5}, {"max_completion_tokens": 5}])
def test_only_a_reply_without_a_limit_may_end_at_its_workers(scripted, limit):
    scripted.worker.script = "Hello"
    scripted.post("/v1/chat/completions", messages=HELLO, **limit)
    assert scripted.worker.requests[-1].is_open_ended == (not limit)


def test_stops_and_min_tokens_reach_the_worker(service):
    def tokens(**fields):
        reply = service.post("/v1/completions", prompt="Hi", temperature=0, return_token_ids=True, **fields)
        return reply.json()["choices"][0]["token_ids"]

    assert tokens(logit_bias={EOS: 100, 7: 50}, min_tokens=3) == [7, 7, 7, EOS]
    assert tokens(logit_bias={7: 50}, stop_token_ids=[7], ignore_eos=True) == [7]
    assert len(tokens(logit_bias={7: 50}, stop=byte_tokenizer().decode([7, 7]), max_tokens=250)) == 2
    service.assert_clean()
