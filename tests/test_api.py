"""The router's routes, through the openai SDK where it can send the request."""

import json

import httpx
import openai
import pytest

from support.checkpoints import BOS, EOS, POSITIONS, VOCAB, byte_tokenizer, random_prompt
from support.reference import reference_logprobs
from support.servers import metrics
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

HELLO = [{"role": "user", "content": "Hello"}]


def chat(service, messages=HELLO, **fields):
    return service.client.chat.completions.create(model="tiny", messages=messages, **{"temperature": 0} | fields)


def test_the_service_describes_itself(service):
    [model] = service.client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", POSITIONS)
    assert [(each["role"], each["ready"]) for each in service.workers()] == [("context", True), ("generation", True)]
    for url in [service.url, *(worker["url"] for worker in service.workers())]:
        assert httpx.get(f"{url}/health").status_code == httpx.get(f"{url}/live").status_code == 200
    assert metrics(service.url)["workers_ready", "context"] == 1


def test_text_gets_a_start_token_and_ids_do_not(service):
    ids = byte_tokenizer().encode("héllo")
    assert ids[0] == BOS
    replies = [service.complete(prompt) for prompt in ("héllo", ["héllo"], ids, [ids])]
    assert len({reply.choices[0].text for reply in replies}) == 1
    assert {(reply.usage.prompt_tokens, reply.usage.total_tokens) for reply in replies} == {(7, 11)}


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_joins_up_to_the_whole_reply(service, seed):
    fields = {"prompt": "Hi", "max_tokens": 60, "temperature": 1.5, "seed": seed, "logprobs": 2}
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


def test_a_seed_repeats_and_no_seed_does_not(service):
    def tokens(**fields):
        return service.answer("Hi", max_tokens=20, temperature=1, **fields).tokens

    assert tokens(seed=-5) == tokens(seed=-5) != tokens(seed=2**70)
    assert tokens() != tokens()
    assert tokens(top_p=0) == service.answer("Hi", max_tokens=20).tokens


def test_top_logprobs_are_the_references(tiny, service):
    prompt = random_prompt(20)
    [choice] = service.complete(prompt, max_tokens=1, logprobs=3).choices
    expected = reference_logprobs(tiny("gemma3"), prompt, choice.token_ids)[0].topk(3).values.tolist()
    assert list(choice.logprobs.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-3)


def test_the_end_token_stops_a_reply_unless_ignored(service):
    replies = (service.complete("Hi", 200, temperature=9, seed=seed) for seed in range(20))
    seed, tokens = next((i, r.choices[0].token_ids) for i, r in enumerate(replies) if EOS in r.choices[0].token_ids)
    reply = service.complete("Hi", 200, temperature=9, seed=seed, extra_body={"return_token_ids": True})
    assert reply.choices[0].token_ids == tokens[: tokens.index(EOS) + 1]
    assert reply.choices[0].finish_reason == "stop"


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


def test_without_a_limit_chat_may_fill_the_context_and_completions_get_16_tokens(service):
    assert chat(service, extra_body={"ignore_eos": True}).usage.total_tokens == POSITIONS
    assert service.complete("Hi", None).usage.completion_tokens == 16
    assert service.complete(random_prompt(POSITIONS - 1), None).usage.completion_tokens == 1


def test_fields_that_change_nothing_are_accepted(service):
    neutral = {"n": 1, "stop": None, "user": "u", "presence_penalty": 0.0, "logit_bias": {}, "tools": []}
    assert chat(service, max_tokens=1, **neutral).usage.completion_tokens == 1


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
        ({"prompt": ["a", "b"]}, "prompt: must be one string"),
        ({"prompt": [1.5]}, "prompt: must be one string"),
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
        ([{"role": "system", "content": "x"}], "chat template refused the messages: no system role"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "only text parts"),
    ],
)
def test_bad_messages_are_a_400(service, messages, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(service, messages)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=range(8),
)
def test_a_malformed_body_is_a_400_in_openais_shape(service, body):
    response = httpx.post(f"{service.url}/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_unknown_model_or_route_is_a_404_and_a_huge_body_a_413(service):
    with pytest.raises(openai.NotFoundError, match="'other' is not served here; 'tiny' is"):
        service.client.completions.create(model="other", prompt="Hi")
    assert "POST /v1/embeddings" in service.post("/v1/embeddings").json()["error"]["message"]
    assert httpx.post(f"{service.url}/v1/completions", content=json.dumps("x" * (33 << 20))).status_code == 413


def request_with(prompt, max_tokens=1):
    return encode(
        GenerateRequest(prompt=token_buffer(prompt).tobytes(), max_tokens=max_tokens, sampling=Sampling(seed=0))
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\xc1", "not valid msgpack"),
        (request_with([]), "the prompt is empty"),
        (request_with([VOCAB]), "outside the vocabulary"),
        (request_with([1], POSITIONS), "exceed this worker's limit"),
    ],
    ids=range(4),
)
def test_a_worker_checks_requests_for_itself(service, body, cause):
    response = httpx.post(f"{service.worker_url('generation')}/generate", content=body)
    assert response.status_code == 400
    assert cause in decode(response.content, Failure).reason
