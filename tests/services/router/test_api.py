"""The router's routes, through the openai SDK where it can send the request."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from support.checkpoints import BOS, EOS, POSITIONS, VOCAB, byte_tokenizer, random_prompt
from support.reference import reference_logprobs
from support.servers import metrics
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.router.api.requests import ChatBody, CompletionBody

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
    messages = [{"role": "user", "content": "Hello", "name": "someone"}]
    assert chat(service, messages, max_tokens=1, metadata={"a": "b"}, **neutral).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("path", "kind", "required"),
    [("completions", CompletionBody, {"prompt": "Hi"}), ("chat/completions", ChatBody, {"messages": HELLO})],
)
def test_null_is_accepted_for_every_optional_field(service, path, kind, required):
    nulls = dict.fromkeys([*kind.model_fields, *kind.neutral_values, *kind.without_effect])
    assert service.post(f"/v1/{path}", **nulls | required).status_code == 200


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


def test_stray_slashes_in_a_url_do_no_harm(service):
    assert service.client.with_options(base_url=f"{service.url}/v1/").models.retrieve("tiny").id == "tiny"
    for path in ("//v1/completions", "/v1//completions", "/v1/completions/"):
        assert service.post(path, prompt="Hi", max_tokens=1).status_code == 200


def test_requests_with_one_request_id_get_separate_answers(service):
    def ask(length):
        return service.complete(random_prompt(length), extra_headers={"X-Request-Id": "same"})

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask, range(1, 9)))
    assert len({reply.id for reply in replies}) == 8
    assert [reply.choices for reply in replies] == [service.complete(random_prompt(n)).choices for n in range(1, 9)]


def test_bad_requests_leave_a_running_stream_untouched(service):
    stream = service.complete("Hi", 250, stream=True)
    tokens = next(stream).choices[0].token_ids
    for fields in ({"prompt": [VOCAB]}, {"prompt": []}, {"prompt": "a", "logit_bias": {"999": 1}}):
        assert service.post("/v1/completions", **fields).status_code == 400
    assert tokens + [chunk.choices[0].token_ids[0] for chunk in stream] == service.answer("Hi", 250).tokens


def test_tokenize_and_detokenize(service):
    ids = byte_tokenizer().encode("héllo")
    assert service.post("/tokenize", prompt="héllo").json() == {
        "count": 7,
        "max_model_len": POSITIONS,
        "tokens": ids,
        "token_strs": None,
    }
    assert service.post("/tokenize", prompt="héllo", add_special_tokens=False).json()["tokens"] == ids[1:]
    assert service.post("/detokenize", tokens=ids).json() == {"prompt": "<s>héllo"}
    assert service.post("/tokenize", messages=HELLO).json()["tokens"] == byte_tokenizer().encode(
        "user: Hello\nassistant:"
    )
    assert service.post("/tokenize").status_code == service.post("/detokenize", tokens=[-1]).status_code == 400


def test_schemathesis_finds_no_server_error(service, tmp_path):
    options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=15", "--phases=fuzzing", "--no-color"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "Tested: 10" in result.stdout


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
        ([{"role": "developer", "content": "x"}], "no system role"),
        ([{"role": "system", "content": "x"}], "chat template refused the messages: no system role"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}], "only text parts"),
    ],
)
def test_bad_messages_are_a_400(service, messages, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(service, messages)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 100_000,
        b'{"prompt": "a", "metadata": %b}' % (b"[" * 201 + b"]" * 201),
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
    ids=range(9),
)
def test_a_malformed_body_is_a_400_in_openais_shape(service, body):
    response = httpx.post(f"{service.url}/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_unknown_model_or_route_is_a_404(service):
    with pytest.raises(openai.NotFoundError, match="'other' is not served here; 'tiny' is"):
        service.client.completions.create(model="other", prompt="Hi")
    assert "POST /v1/embeddings" in service.post("/v1/embeddings").json()["error"]["message"]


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
