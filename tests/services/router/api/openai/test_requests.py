"""Which fields are accepted, and how the others are refused."""

import openai
import pytest

from support.checkpoints import POSITIONS, VOCAB
from transom.services.router.api.openai.requests import ChatBody, CompletionBody

HELLO = [{"role": "user", "content": "Hello"}]


def chat(service, messages=HELLO, **fields):
    return service.client.chat.completions.create(model="tiny", messages=messages, **{"temperature": 0} | fields)


def test_fields_that_change_nothing_are_accepted(service):
    neutral = {"n": 1, "stop": None, "user": "u", "presence_penalty": 0.0, "logit_bias": {}, "tools": []}
    messages = [{"role": "user", "content": "Hello", "name": "someone"}]
    assert chat(service, messages, max_tokens=1, metadata={"a": "b"}, **neutral).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("path", "kind", "required"),
    [("completions", CompletionBody, {"prompt": "Hi"}), ("chat/completions", ChatBody, {"messages": HELLO})],
)
def test_null_is_accepted_for_every_optional_field(service, path, kind, required):
    nulls = dict.fromkeys([*kind.model_fields, *kind.neutral_values, *kind.without_effect])
    assert service.post(f"/v1/{path}", **nulls | required).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [1] * POSITIONS, "max_tokens": None}, f"length is {POSITIONS} tokens, but the prompt has 256"),
        ({"max_tokens": 10**30}, f"length is {POSITIONS} tokens"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": [1, VOCAB]}, f"token id {VOCAB} is outside"),
        ({"prompt": [-1]}, "token id -1 is outside"),
        ({"prompt": [2**40]}, "is outside the vocabulary"),
        ({"prompt": ["a", 1]}, "prompt: must be a string"),
        ({"prompt": [1.5]}, "prompt: must be a string"),
        ({"prompt": [[1], []]}, "the prompt is empty"),
        ({"prompt": "x" * (2**20 + 1)}, "the text has 1048577 characters"),
        ({"prompt": ["a"] * 2049}, "prompt: .* at most 2048"),
        ({"prompt": ["a"] * 65, "n": 128}, "more than 8192 choices"),
        ({"n": 129}, "n: "),
        ({"stop": ["a"] * 65}, "stop: .* at most 64"),
        ({"stop": "a" * 1025}, "stop.0: .* at most 1024"),
        ({"logit_bias": {str(VOCAB): 1}}, f"logit_bias: token id {VOCAB} is outside"),
        ({"logit_bias": {"-1": 1}}, "logit_bias: token id -1 is outside"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"extra_body": {"stop_token_ids": [2**70]}}, "stop_token_ids: token id"),
        ({"extra_body": {"min_tokens": 5}}, "min_tokens is more than the 4"),
        ({"extra_body": {"min_tokens": 1, "stop_token_ids": list(range(VOCAB))}}, "has every token"),
        ({"extra_body": {"priority": 2**63}}, "priority: "),
        ({"best_of": 2}, "best_of is not supported"),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"temperature": -1}, "temperature: "),
        ({"top_p": "high"}, "top_p: "),
        ({"logprobs": 21}, "logprobs: "),
        ({"extra_body": {"use_beam_search": True}}, "use_beam_search is not supported"),
        ({"suffix": "end"}, "suffix is not supported"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(service, stream, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        service.complete(**{"prompt": "Hi", "stream": stream} | fields)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "messages: "),
        ([{"role": "narrator", "content": "x"}], "messages.0.role: "),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
            "of the family gemma3_text, is served with text only",
        ),
    ],
)
def test_bad_messages_are_a_400(service, messages, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(service, messages)
