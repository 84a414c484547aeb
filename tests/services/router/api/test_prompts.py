"""vLLM's fields about the prompt: `truncate_prompt_tokens` and `prompt_logprobs`, and its `skip_special_tokens`."""

import json

import pytest

from support.checkpoints import BOS, POSITIONS, byte_tokenizer, random_prompt
from support.preprocessing import preprocess, smollm_with
from support.reference import reference_logprobs
from transom.proto.generate import PromptScores, Token
from transom.services.router.api import reply_size
from transom.services.router.api.openai.completions import CompletionReply
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.scored_prompt import PromptDelta, ScoredPrompt

HELLO = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def prompts(model, **fields):
    return [job.prompt.tokens.tolist() for job in preprocess(model, **fields).jobs]


def test_truncation_keeps_the_last_tokens_of_each_prompt():
    model = smollm_with()
    text = "one two three four"
    kept = prompts(model, prompt=[[5, 6, 7, 8], [9], text], truncate_prompt_tokens=3)
    assert kept == [[6, 7, 8], [9], model.tokenizer.encode(text)[-3:]]
    [whole] = prompts(model, messages=HELLO)
    assert prompts(model, messages=HELLO, truncate_prompt_tokens=7) == [whole[-7:]]
    assert prompts(model, messages=HELLO, truncate_prompt_tokens=10**30) == [whole]


def test_a_truncated_text_keeps_its_start_token_and_is_echoed_as_the_model_saw_it(service):
    reply = service.post(COMPLETIONS, prompt=["abcdef", "a"], truncate_prompt_tokens=3, echo=True, max_tokens=0).json()
    assert [choice["text"] for choice in reply["choices"]] == [byte_tokenizer().decode([BOS]) + "ef", "a"]
    assert reply["usage"]["prompt_tokens"] == 3 + 2


@pytest.mark.parametrize(
    ("path", "fields", "room"),
    [
        (COMPLETIONS, {"prompt": "x" * 999, "max_tokens": 3}, 3),
        (COMPLETIONS, {"prompt": [7] * 999}, 16),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 999}], "max_tokens": 3}, 3),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 999}], "min_tokens": 2}, 2),
    ],
)
def test_minus_one_keeps_as_many_as_leave_room_for_the_reply(service, path, fields, room):
    assert service.post(path, **fields).json()["error"]["code"] == "context_length_exceeded"
    usage = service.post(path, **fields, truncate_prompt_tokens=-1, ignore_eos=True).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (POSITIONS - room, room)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be at least 1, or -1"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens: must be at least 1, or -1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": POSITIONS}, "the maximum context length is"),
        ({"prompt_logprobs": 21}, "prompt_logprobs: "),
        ({"prompt_logprobs": -1}, "prompt_logprobs: "),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs is not supported in a stream"),
    ],
)
def test_a_bad_value_is_named(service, fields, cause):
    for path, prompt in ((COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})):
        response = service.post(path, **prompt, **fields)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def assert_scored_as_by_the_reference(places, folder, tokens, top_count):
    expected = reference_logprobs(folder, tokens[:1], tokens[1:])
    assert places[0] is None
    for place, token, row in zip(places[1:], tokens[1:], expected, strict=True):
        assert list(place) == list(map(str, dict.fromkeys([token, *row.topk(top_count).indices.tolist()])))
        for key, entry in place.items():
            own = row[int(key)].item()
            assert entry["logprob"] == pytest.approx(own, abs=1e-3)
            # Tokens that are all but equally likely may change places.
            assert (row > own + 1e-4).sum() < entry["rank"] <= (row > own - 1e-4).sum()


@pytest.mark.parametrize("top_count", [0, 2])
def test_each_completion_has_the_logprobs_of_its_prompt(tiny, service, top_count):
    given = [random_prompt(30), [7]]
    reply = service.post(COMPLETIONS, prompt=given, n=2, max_tokens=2, prompt_logprobs=top_count).json()
    first, second, third, fourth = (choice["prompt_logprobs"] for choice in reply["choices"])
    assert first == second and third == fourth == [None]
    assert_scored_as_by_the_reference(first, tiny("gemma3"), given[0], top_count)
    assert [choice["logprobs"] for choice in reply["choices"]] == [None] * 4


def test_a_chat_has_them_beside_its_choices(tiny, service):
    fields = {"messages": HELLO, "n": 2, "max_tokens": 3, "logprobs": True, "top_logprobs": 1, "seed": 1}
    scored = service.post(CHAT, **fields, prompt_logprobs=3).json()
    tokens = byte_tokenizer().encode("user: Hello\nassistant:")
    assert_scored_as_by_the_reference(scored["prompt_logprobs"], tiny("gemma3"), tokens, top_count=3)
    assert scored["prompt_logprobs"][1][str(tokens[1])]["decoded_token"] == "u"
    assert scored["choices"] == service.post(CHAT, **fields).json()["choices"]


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 4), (4, 1)])
def test_prompt_logprobs_and_logprobs_each_get_their_own_count(service, echo, logprobs, prompt_logprobs):
    def choice(**fields):
        return service.post(COMPLETIONS, prompt="Hello", max_tokens=2, seed=1, echo=echo, **fields).json()["choices"][0]

    both = choice(logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    assert both.pop("prompt_logprobs") == choice(prompt_logprobs=prompt_logprobs)["prompt_logprobs"]
    assert both == choice(logprobs=logprobs)


@pytest.mark.parametrize("fields", [{"prompt": [[1] * 100_000] * 2}, {"prompt": [1] * 2000, "n": 128}])
def test_too_many_prompt_logprobs_are_refused_before_any_work(fields):
    with pytest.raises(LimitError, match="log-probabilities") as refusal:
        preprocess(smollm_with(), **fields, prompt_logprobs=20)
    assert refusal.value.param == "prompt_logprobs"


async def scored_by_the_first_release(tokens, top):
    """Return the `prompt_logprobs` that come of a worker which sends no ranks."""
    model = smollm_with()
    request = preprocess(model, prompt=tokens, echo=True, max_tokens=0, prompt_logprobs=len(top))
    scored = ScoredPrompt(request.jobs[0], model.tokenizer)
    scored.add(PromptScores(tokens=tuple(Token(id=token, logprob=-1.0, top=top) for token in tokens[1:])))

    async def batches():
        yield [PromptDelta(0, "", None, (), 0, "length", scored_prompt=scored)]

    parts = await CompletionReply(request, model).whole(batches())
    return json.loads(b"".join(parts))["choices"][0]["prompt_logprobs"]


async def test_without_the_workers_ranks_only_the_likeliest_have_one():
    _, *places = await scored_by_the_first_release([50, 60, 70], top=((70, -1.0),))
    assert [{key: entry["rank"] for key, entry in place.items()} for place in places] == [
        {"60": None, "70": 1},
        {"70": 1},
    ]


async def test_prompt_logprobs_count_towards_the_size_of_a_reply(monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_REPLY_BYTES", 10_000)
    await scored_by_the_first_release([50] * 100, top=())
    with pytest.raises(LimitError, match="grown past the limit of 10000 bytes"):
        await scored_by_the_first_release([50] * 1000, top=())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "fields"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})])
def test_special_tokens_are_written_out_on_request(service, path, fields, stream):
    fields = fields | {"max_tokens": 2, "logit_bias": {BOS: 100}, "stream": stream}
    name = byte_tokenizer().decode([BOS])
    assert service.post(path, **fields).text.count(name) == 0
    assert service.post(path, **fields, skip_special_tokens=False).text.count(name) == 2
