"""Replies, whole and streamed, as the openai SDK reads them."""

import re

import openai
import pytest

from support.checkpoints import byte_tokenizer, random_prompt
from support.reference import reference_logprobs

HELLO = [{"role": "user", "content": "Hello"}]


def chat(service, messages=HELLO, **fields):
    return service.client.chat.completions.create(model="tiny", messages=messages, **{"temperature": 0} | fields)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.wide) for seed in (1, 2, 3))])
def test_a_stream_joins_up_to_the_whole_reply(service, seed):
    fields = {"prompt": "Hi", "max_tokens": 60, "temperature": 1.5, "seed": seed, "logprobs": 2}
    service.complete("Hi")  # so that both find it cached
    whole = service.complete(**fields)
    *chunks, last = service.complete(**fields, stream=True, stream_options={"include_usage": True})
    [choice] = whole.choices
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert choice.text == byte_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        streamed = [value for chunk in chunks for value in getattr(chunk.choices[0].logprobs, field)]
        assert streamed == getattr(choice.logprobs, field)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 59 + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_top_logprobs_are_the_references(tiny, service):
    prompt = random_prompt(20)
    [choice] = service.complete(prompt, max_tokens=1, logprobs=3).choices
    expected = reference_logprobs(tiny("gemma3"), prompt, choice.token_ids)[0].topk(3).values.tolist()
    assert list(choice.logprobs.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-3)


def test_chat_applies_the_template_once_and_streams(service):
    prompt = byte_tokenizer().encode("user: Hello\nassistant:")
    whole = chat(service, max_completion_tokens=12, logprobs=True, top_logprobs=2)
    [choice] = whole.choices
    assert whole.usage.prompt_tokens == len(prompt)
    assert choice.message.content == service.complete(prompt, 12).choices[0].text
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 12
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    deltas = [chunk.choices[0].delta for chunk in chat(service, parts, max_tokens=12, stream=True)]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content for delta in deltas) == choice.message.content


def test_a_failure_after_the_stream_began_makes_the_sdk_raise(scripted, monkeypatch):
    monkeypatch.setattr(scripted.worker, "fails", True)
    scripted.worker.script = "Hello there"
    stream = scripted.complete("Say:", stream=True)
    assert next(stream).choices[0].text == "Hello"
    with pytest.raises(openai.APIError, match="broken"):
        list(stream)


@pytest.mark.parametrize("options", [{}, {"include_usage": True, "continuous_usage_stats": True}])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_events_from_a_template_are_those_that_are_encoded_whole(scripted, path, options):
    def events(**fields):
        fields |= {"messages": HELLO} if "chat" in path else {"prompt": "Say:"}
        text = scripted.post(path, max_tokens=50, stream=True, stream_options=options, **fields).text
        return re.sub(r'"id":"[\w-]+","created":\d+|,"token_ids":\[\d+\]', "", text)

    scripted.worker.script = 'A "<text>" \\ \n\t Łódź 🙂 end'
    # With token ids, no event comes from a template.
    assert events() == events(return_token_ids=True)
    assert events().count("data: ") > 10
