"""Prompts that are echoed and scored."""

import json

import pytest
import torch

from support.checkpoints import byte_tokenizer, random_prompt
from support.pair import Pair
from support.reference import reference_logprobs
from transom.proto.generate import PromptScores
from transom.services.models.decoder import Decoder


def reference_scores(model, tokens):
    return reference_logprobs(model, tokens[:1], tokens[1:]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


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
    logprobs = choice["logprobs"]
    expected = byte_tokenizer().encode(text) + choice["token_ids"]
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
    rows = []
    logits = Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: rows.append(len(hidden)) or logits(self, hidden))
    prompt = random_prompt(200)

    def scores(client):
        return [token.logprob for each in client.outputs if isinstance(each, PromptScores) for token in each.tokens]

    pair = Pair(tiny("gemma3"), max_batch_size=4, max_num_tokens=640)
    alone = pair.submit(prompt, 1, score_prompt=True)
    pair.run()
    assert scores(alone) == pytest.approx(reference_scores(tiny("gemma3"), prompt), abs=1e-3)
    assert max(rows) == 32
    assert max(step.tokens for step in pair.generation.steps) == 640 // 16

    pair.generation.steps.clear()
    chat = pair.submit([1], 50)
    pair.run(until=lambda: chat.outputs)
    beside = pair.submit(prompt, 1, score_prompt=True)
    pair.run(until=lambda: len(beside.outputs) == 3)
    pair.generation.engine.scheduler.preempt(beside.stream.sequence)
    pair.run()
    assert scores(beside) == scores(alone)
    assert max(len(step.batch.tokens) for step in pair.generation.steps) == 1 + 640 // 64
    pair.assert_clean()
