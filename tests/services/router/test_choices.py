"""Batches, several choices, stops and scoring."""

import json

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import EOS, byte_tokenizer, random_prompt
from support.pair import Pair
from support.reference import reference_logprobs
from transom.proto.generate import PromptScores
from transom.services.models.decoder import Decoder
from transom.services.router.text.stops import StopStrings


def reference_scores(model, tokens):
    return reference_logprobs(model, tokens[:1], tokens[1:]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_with_several_choices_is_in_order_and_counts_each_prompt_once(service, as_ids):
    prompts = [byte_tokenizer().encode(text) if as_ids else text for text in ("a", "bcd", "efghijkl")]
    fields = {"n": 3, "temperature": 1.5, "seed": 4, "max_tokens": 9}
    whole = service.complete(prompts, **fields)
    alone = [choice.token_ids for prompt in prompts for choice in service.complete(prompt, **fields).choices]
    assert [(choice.index, choice.token_ids) for choice in whole.choices] == list(enumerate(alone))
    assert len(set(map(tuple, alone))) == 9
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2 + 4 + 9, 81)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = service.complete(prompts, **fields, stream=True, stream_options=options)
    texts = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == i) for i in range(9)]
    assert texts == [choice.text for choice in whole.choices]
    assert [chunk.usage.completion_tokens for chunk in [*chunks, last]] == [*range(1, 82), 81]


def test_more_choices_than_run_at_once_all_finish(service):
    assert len(service.complete([[1], [2], [3]], 1, n=50).choices) == 150
    service.assert_clean()


@pytest.mark.parametrize(
    ("script", "fields", "text", "finish"),
    [
        ("Hello wonderful world", {"stop": "der"}, "Hello won", "stop"),
        ("Hello wonderful world", {"stop": ["x", "", "lo wo"]}, "Hel", "stop"),
        ("Hello wonderful world", {"stop": ["wonderful w", "nd"]}, "Hello wo", "stop"),
        ("Hello wonderful world", {"stop": "ful world", "max_tokens": 2}, "Hello wonderful", "length"),
        ("Hello wonderful world", {"stop": "worlds"}, "Hello wonderful world", "stop"),
        ("one two one two one", {"stop": " two", "extra_body": {"min_tokens": 2}}, "one two one", "stop"),
        ("a 𓀀 日本 🙂 b", {}, "a 𓀀 日本 🙂 b", "stop"),
        ("a 𓀀 日本 🙂 b", {"stop": "本"}, "a 𓀀 日", "stop"),
    ],
)
def test_a_stream_and_a_whole_reply_stop_alike(scripted, script, fields, text, finish):
    scripted.worker.script, fields = script, {"max_tokens": 50} | fields
    [choice] = scripted.complete("Say:", **fields).choices
    assert (choice.text, choice.finish_reason) == (text, finish)
    chunks = [chunk.choices[0] for chunk in scripted.complete("Say:", **fields, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, finish)


@given(st.lists(st.text("ab", max_size=4), min_size=1), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_where_text_stops_does_not_depend_on_its_pieces(pieces, stops):
    whole, finder, seen = "".join(pieces), StopStrings(stops), ""
    for index, piece in enumerate(pieces, 1):
        if not finder.has_stopped:
            seen += finder.add(piece, may_stop=True, is_last=index == len(pieces))
    cuts = (
        end - max(map(len, hits))
        for end in range(len(whole) + 1)
        if (hits := list(filter(whole[:end].endswith, stops)))
    )
    assert seen == whole[: next(cuts, None)]


def test_a_failure_after_the_stream_began_makes_the_sdk_raise(scripted, monkeypatch):
    monkeypatch.setattr(scripted.worker, "fails", True)
    scripted.worker.script = "Hello there"
    stream = scripted.complete("Say:", stream=True)
    assert next(stream).choices[0].text == "Hello"
    with pytest.raises(openai.APIError, match="broken"):
        list(stream)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 5}, {"max_completion_tokens": 5}])
def test_only_a_reply_without_a_limit_may_end_at_its_workers(scripted, limit):
    scripted.worker.script = "Hello"
    scripted.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **limit)
    assert scripted.worker.requests[-1].is_open_ended == (not limit)


def test_stops_and_min_tokens_reach_the_worker(service):
    def tokens(**fields):
        reply = service.post("/v1/completions", prompt="Hi", temperature=0, return_token_ids=True, **fields)
        return reply.json()["choices"][0]["token_ids"]

    assert tokens(logit_bias={EOS: 100, 7: 50}, min_tokens=3) == [7, 7, 7, EOS]
    assert tokens(logit_bias={7: 50}, stop_token_ids=[7], ignore_eos=True) == [7]
    assert len(tokens(logit_bias={7: 50}, stop=byte_tokenizer().decode([7, 7]), max_tokens=250)) == 2
    service.assert_clean()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_reference_does(tiny, service, max_tokens):
    text = "The quick brown fox jumps over the lazy dog"
    body = {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0, "n": 2}
    first, second = (
        json.loads(service.post("/v1/completions", **body, return_token_ids=True).text, parse_constant=pytest.fail)
        for _ in range(2)
    )
    choice, other = first["choices"]
    assert first["choices"] == second["choices"] and other == choice | {"index": 1}
    assert choice["text"].startswith(text) and choice["finish_reason"] == "length"
    assert first["usage"]["completion_tokens"] == 2 * max_tokens
    logprobs, expected = choice["logprobs"], byte_tokenizer().encode(text) + choice["token_ids"]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(reference_scores(tiny("gemma3"), expected), abs=1e-3)
    assert logprobs["text_offset"] == [0, *range(len(text) + max_tokens)]
    chunks = [chunk.choices[0] for chunk in service.complete(**body | {"n": 1}, stream=True)]
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == logprobs["token_logprobs"]


def test_echo_takes_a_prompt_of_one_token_or_of_the_whole_context(service):
    reply = service.complete([[5], random_prompt(256)], 0, echo=True, logprobs=0)
    assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [1, 256]
    assert service.complete("Hi", 0, echo=True).choices[0].text == "Hi"


def test_scoring_holds_few_logits_and_yields_to_streams_and_to_preemption(tiny, monkeypatch):
    rows, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: rows.append(len(hidden)) or logits(self, hidden))
    prompt = random_prompt(200)

    def scores(client):
        return [token.logprob for each in client.outputs if isinstance(each, PromptScores) for token in each.tokens]

    pair = Pair(tiny("gemma3"), max_batch_size=4, max_num_tokens=160)
    alone = pair.submit(prompt, 1, score_prompt=True)
    pair.run()
    assert scores(alone) == pytest.approx(reference_scores(tiny("gemma3"), prompt), abs=1e-3)
    assert max(rows) == 32

    pair.generation.steps.clear()
    pair.submit([1], 50)
    beside = pair.submit(prompt, 1, score_prompt=True)
    pair.run(until=lambda: len(beside.outputs) == 3)
    pair.generation.role.scheduler.restart(beside.stream.sequence)
    pair.run()
    assert scores(beside) == scores(alone)
    assert max(len(step.batch.tokens) for step in pair.generation.steps) == 1 + 160 // 8
    pair.assert_clean()
