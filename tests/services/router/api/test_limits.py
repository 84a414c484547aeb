"""The limits on a request and its reply: what they refuse, and that what users bring stays below them."""

import json
import tracemalloc
from dataclasses import replace

import pytest

from support.checkpoints import SMOLLM, random_prompt
from transom.proto.generate import Token
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.api import reply_size
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.encoding import CHUNK_BYTES
from transom.services.router.api.openai.chat_completions import ChatReply, preprocess_chat_completion
from transom.services.router.api.openai.completions import CompletionReply, preprocess_completion
from transom.services.router.api.openai.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.services.router.api.openai.tokenization import answer_detokenize, answer_tokenize
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.backlog import Backlog
from transom.services.router.pipeline.postprocess import Postprocessor
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import ChatTemplates
from transom.services.router.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 1 << 17
ROUTES = {
    "completion": (CompletionBody, preprocess_completion),
    "chat": (ChatBody, preprocess_chat_completion),
    "tokenize": (TokenizeBody, answer_tokenize),
    "detokenize": (DetokenizeBody, answer_detokenize),
}


@pytest.fixture(scope="module")
def model():
    tokenizer = Tokenizer(find_checkpoint(SMOLLM, None).folder, CONTEXT)
    return ServedModel("m", tokenizer, ChatTemplates(tokenizer), 49152, CONTEXT, stop_tokens=(2,))


@pytest.fixture(scope="module")
def longest_token(model):
    return max(range(1000, 20_000), key=lambda token: len(model.tokenizer.token_bytes(token)))


def prepare(model, route, **fields):
    body_type, function = ROUTES[route]
    return function(parse_body(body_type, json.dumps(fields).encode()), model)


@pytest.mark.parametrize("entries", [2000, pytest.param(1_100_000, marks=pytest.mark.wide)])
def test_too_many_biases_are_refused_by_their_count_before_any_is_looked_at(service, entries):
    response = service.post("/v1/completions", prompt="Hi", logit_bias=dict.fromkeys(range(entries), ""))
    assert response.status_code == 400
    assert response.json()["error"] == {
        "message": f"logit_bias: should have at most 1024 items, not {entries}",
        "type": "invalid_request_error",
        "param": "logit_bias",
        "code": "limit_exceeded",
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 129},
        {"logprobs": 21},
        {"prompt": ["a"] * 2049},
        {"prompt": ["a"] * 65, "n": 128},
        {"stop": "a" * 1025},
        {"stop_token_ids": [1] * 1025},
        {"stream_options": dict.fromkeys(range(1025))},
        {"metadata": [[]] * 250_000},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_refusal_over_a_limit_has_its_code(service, fields):
    assert service.post("/v1/completions", **{"prompt": "Hi"} | fields).json()["error"]["code"] == "limit_exceeded"


def test_a_tools_name_has_a_limit(service):
    chat = {"messages": HELLO, "tool_choice": "none", "max_tokens": 1, "truncate_prompt_tokens": -1}
    longest, too_long = (
        service.post("/v1/chat/completions", **chat, tools=[{"function": {"name": "f" * length}}])
        for length in (128, 129)
    )
    assert longest.status_code == 200
    assert too_long.json()["error"]["code"] == "limit_exceeded"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "Hi", "logit_bias": {"a" * 50_000: 1}}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 10**4000}),
        ("/v1/completions", {"prompt": [10**4000]}),
        ("/v1/completions", {"prompt": "Hi", "a" * 50_000: 1}),
        ("/" + "a" * 5000, {}),
    ],
    ids=["key", "max_tokens", "token", "field", "path"],
)
def test_an_error_is_short_whatever_it_quotes(service, path, fields):
    response = service.post(path, **fields)
    assert response.is_client_error and len(response.content) < 2200


def test_a_huge_reply_is_refused_before_any_work(scripted):
    fields = {"prompt": ["a"] * 64, "n": 128, "logprobs": 20, "max_tokens": 200}
    scripted.worker.requests.clear()
    response = scripted.post("/v1/completions", **fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], scripted.worker.requests) == (400, "limit_exceeded", [])
    assert "4194304" in error["message"] and '"stream": true' in error["message"]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("completion", {"prompt": ["a"] * 64, "n": 128, "logprobs": 20, "max_tokens": 200}, "log-probabilities"),
        ("completion", {"prompt": ["a"] * 64, "n": 128, "max_tokens": 4097}, "33562624 tokens"),
        ("completion", {"prompt": [[1] * 20_000], "n": 128, "echo": True, "logprobs": 1}, "log-probabilities"),
        ("completion", {"prompt": [[1] * 100_000] * 2, "n": 128, "echo": True}, "bytes of echoed prompts"),
        ("chat", {"messages": HELLO, "n": 128, "logprobs": True, "ignore_eos": True}, "log-probabilities"),
    ],
)
def test_only_a_reply_that_is_held_whole_has_a_limit(model, route, fields, cause):
    with pytest.raises(LimitError, match=f"{cause}; the limit without a stream"):
        prepare(model, route, **fields)
    prepare(model, route, **fields, stream=True)


def test_the_scores_of_prompts_have_a_limit_even_in_a_stream(model):
    with pytest.raises(LimitError, match="4200000 log-probabilities of prompts"):
        prepare(model, "completion", prompt=[[1] * 100_000] * 2, echo=True, logprobs=20, stream=True)


def test_what_users_bring_is_below_the_limits(model):
    prepare(model, "completion", prompt=[random_prompt(4096)] * 128, echo=True, logprobs=1, max_tokens=1)
    prepare(model, "chat", messages=HELLO, n=128, logprobs=True, top_logprobs=20)
    prepare(model, "chat", messages=HELLO, n=128, logprobs=True, max_tokens=32768)
    prepare(replace(model, max_model_len=1 << 20), "completion", prompt=[40_000] * 1_000_000, echo=True, logprobs=1)


@pytest.mark.wide
def test_the_longest_conversations_are_served(model):
    tools = [{"function": {"name": f"f{number}"}} for number in range(512)]
    prepare(model, "chat", messages=HELLO * 16384, tools=tools, tool_choice="none")
    assert len(prepare(model, "completion", prompt=" hello" * 130_000).jobs[0].prompt.tokens) == 130_000


@pytest.mark.parametrize("route", ["chat", "tokenize"])
def test_the_calls_of_all_messages_together_have_limits(model, route):
    with pytest.raises(LimitError, match="32770 tool calls"):
        prepare(model, route, messages=[{"role": "assistant", "tool_calls": [0] * 16385}] * 2)
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "ARGUMENTS"}}]}
    escaped = json.dumps({"messages": [message] * 2}).replace("ARGUMENTS", r"\u005b" * 125_001)
    with pytest.raises(LimitError, match="arguments have over 250000 opening brackets"):
        parse_body(ROUTES[route][0], escaped.encode())


def test_all_prompts_together_have_a_limit(model, monkeypatch):
    monkeypatch.setattr("transom.services.router.api.openai.completions.MAX_PROMPT_TOKENS", 10)
    prepare(model, "completion", prompt=[[1] * 5] * 2)
    with pytest.raises(LimitError, match="together have more than the limit of 10 tokens"):
        prepare(model, "completion", prompt=[[1] * 5] * 2 + ["a"])


def test_the_text_of_token_ids_has_a_limit(model, longest_token):
    count = (16 << 20) // len(model.tokenizer.token_bytes(longest_token)) + 1
    with pytest.raises(LimitError, match="limit of 16777216 bytes"):
        prepare(model, "detokenize", tokens=[longest_token] * count)
    with pytest.raises(LimitError, match="limit of 16777216 bytes"):
        prepare(replace(model, max_model_len=1 << 22), "completion", prompt=[longest_token] * count, echo=True)


@pytest.mark.parametrize(
    ("route", "code"),
    [("completion", "context_length_exceeded"), pytest.param("tokenize", "limit_exceeded", marks=pytest.mark.wide)],
)
def test_a_text_of_far_too_many_tokens_is_never_tokenized_whole(model, monkeypatch, route, code):
    lengths = []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer,
        "encode",
        lambda text, *rest, **named: lengths.append(len(text)) or encode(text, *rest, **named),
    )
    with pytest.raises(ApiError) as caught:
        prepare(model, route, prompt="𓀀" * 1_000_000)
    assert caught.value.code == code
    assert sum(lengths) < 300_000


def test_many_prompts_share_their_lists_of_tokens_but_not_a_random_seed(model):
    jobs = prepare(model, "completion", prompt=["a"] * 9, logit_bias={"1": 1}).jobs
    assert len({id(job.sampling.logit_bias) for job in jobs}) == 1
    assert len({job.sampling.seed for job in jobs}) == 9


async def batches_of(request, model, length):
    postprocessor = Postprocessor(0, request, request.jobs[0], model.tokenizer)
    for number in range(1, length + 1):
        finish = "length" if number == length else None
        yield [postprocessor.add(Token(id=1000, logprob=-number / 7, top=((1001, -number / 9),), finish=finish))]


@pytest.mark.parametrize("options", [{}, {"logprobs": 1, "return_token_ids": True}])
async def test_a_whole_reply_takes_little_more_memory_than_its_bytes(model, options):
    request = prepare(model, "completion", prompt="Hi", max_tokens=5000, **options)
    tracemalloc.start()
    try:
        parts = await CompletionReply(request, model).whole(batches_of(request, model, 5000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    body = b"".join(parts)
    assert json.loads(body)["choices"][0]["text"] == model.tokenizer.decode([1000] * 5000)
    assert peak < 2 * len(body) + 200_000


async def test_an_open_ended_reply_is_ended_when_it_outgrows_the_limit(model, monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_REPLY_BYTES", 100_000)
    request = prepare(model, "chat", messages=HELLO, logprobs=True, top_logprobs=1)
    await ChatReply(request, model).whole(batches_of(request, model, 100))
    with pytest.raises(LimitError, match="grown past the limit of 100000 bytes"):
        await ChatReply(request, model).whole(batches_of(request, model, 100_000))


def test_a_reply_of_many_chunks_is_the_same_as_its_stream(service):
    fields = {"prompt": random_prompt(200), "max_tokens": 40, "n": 4, "echo": True, "logprobs": 20, "temperature": 0}
    whole = service.post("/v1/completions", **fields, ignore_eos=True)
    assert int(whole.headers["content-length"]) == len(whole.content) > 2 * CHUNK_BYTES
    chunks = [chunk.choices[0] for chunk in service.complete(**fields, stream=True)]
    for choice in whole.json()["choices"]:
        own = [chunk.logprobs for chunk in chunks if chunk.index == choice["index"]]
        for name, values in choice["logprobs"].items():
            assert values == [value for logprobs in own for value in getattr(logprobs, name)]


@pytest.mark.parametrize(("logprobs_per_token", "capacity"), [(0, 16384), (5, 16384), (21, 3900)])
async def test_a_slow_reader_pauses_sooner_if_its_tokens_have_many_alternatives(logprobs_per_token, capacity):
    backlog = Backlog(logprobs_per_token)
    assert [backlog.put(None) for _ in range(capacity)] == [True] * (capacity - 1) + [False]
