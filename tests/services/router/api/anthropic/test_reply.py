"""Replies of /v1/messages, read by Anthropic's SDK, which is told to check them against its types."""

from itertools import groupby

import anthropic
import pytest
from pydantic import BaseModel

from support.block_apis import CITY, KEY, call, events_in, last_prompt, thought

TOOLS = [{"name": "weather", "input_schema": CITY}]
HI = {"role": "user", "content": "Hi"}
QUESTION = {"model": "tiny", "messages": [HI], "max_tokens": 200}
SCRIPT = f"{thought('Two things.')}On it.\n{call('weather', city='Łódź')}\n{call('weather', city='Oslo')}"


@pytest.fixture
def client(thinker):
    with anthropic.Anthropic(
        base_url=thinker.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(**fields):
        if request.param == "whole":
            return client.messages.create(**QUESTION | fields)
        with client.messages.stream(**QUESTION | fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_reply_has_a_block_for_its_thought_its_text_and_each_call(thinker, client, ask):
    thinker.worker.script = SCRIPT
    thinker.worker.reused_tokens = 8
    message = ask(tools=TOOLS)
    thinking, text, *calls = message.content
    assert (message.stop_reason, thinking.thinking, text.text) == ("tool_use", "Two things.", "On it.")
    assert [(each.name, each.input) for each in calls] == [("weather", {"city": "Łódź"}), ("weather", {"city": "Oslo"})]
    assert len({each.id for each in calls}) == 2

    encode = thinker.worker.tokenizer.encode
    prompt_tokens = len(encode(last_prompt(thinker)))
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt_tokens - 8, 8)
    assert usage.output_tokens == len(encode(SCRIPT)) + 1
    assert (
        len(encode("Two things.")) <= usage.output_tokens_details.thinking_tokens <= len(encode(thought("Two things.")))
    )
    assert client.beta.messages.count_tokens(model="tiny", messages=[HI], tools=TOOLS).input_tokens == prompt_tokens


def test_a_stream_has_each_blocks_events_in_order(thinker):
    thinker.worker.script = SCRIPT
    thinker.worker.reused_tokens = 8
    events = events_in(thinker.post("/v1/messages?beta=true", **QUESTION, tools=TOOLS, stream=True).text)

    def block(index, *delta_types):
        return [(name, index) for name in ("content_block_start", *delta_types, "content_block_stop")]

    steps = [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        *block(3, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]
    start = events[0]["message"]
    assert (start["content"], start["stop_reason"], start["usage"]["cache_read_input_tokens"]) == ([], None, 8)


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Two things."), ("omitted", "")])
def test_a_reply_that_is_sent_back_renders_as_it_was_generated(thinker, ask, display, shown):
    thinker.worker.script = SCRIPT
    settings = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    content = ask(**settings).content
    assert content[0].thinking == shown
    first_prompt = last_prompt(thinker)
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Rain."} for each in content[2:]]
    reply = {"role": "assistant", "content": [block.model_dump() for block in content]}
    ask(messages=[HI, reply, {"role": "user", "content": results}], **settings)
    assert last_prompt(thinker).startswith(first_prompt + SCRIPT)


@pytest.mark.parametrize(
    ("script", "max_tokens", "ending"),
    [
        ("", 9, ("", "end_turn", None)),
        ("One two three", 9, ("One two three", "end_turn", None)),
        ("One two three", 2, ("One two", "max_tokens", None)),
        (f"{thought('STOP')}One END two", 99, ("One ", "stop_sequence", "END")),
    ],
)
def test_a_reply_says_why_it_ended(thinker, ask, script, max_tokens, ending):
    thinker.worker.script = script
    message = ask(max_tokens=max_tokens, stop_sequences=["STOP", "END"])
    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == ending


def test_a_call_that_is_cut_short_has_its_whole_values(thinker, ask):
    thinker.worker.script = call("weather", city="Oslo", note="one two three four five")
    until_three = thinker.worker.script.partition(" four")[0]
    message = ask(tools=TOOLS, max_tokens=len(thinker.worker.tokenizer.encode(until_three)))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Oslo"})


def test_a_prefill_is_continued_and_not_repeated(thinker, ask):
    thinker.worker.script = " is Oslo."
    message = ask(messages=[HI, {"role": "assistant", "content": "The capital"}])
    assert last_prompt(thinker).endswith("The capital")
    assert [block.text for block in message.content] == [" is Oslo."]


def test_the_sdk_parses_structured_output_after_a_thought(thinker, client):
    class Place(BaseModel):
        city: str

    thinker.worker.script = thought("Hm.") + '{"city": "Oslo"}'
    assert client.messages.parse(**QUESTION, output_format=Place).parsed_output == Place(city="Oslo")
    assert "city" in thinker.worker.requests[-1].grammar


def test_a_failure_in_a_stream_is_an_error_event(thinker, ask):
    thinker.worker.fails = True
    with pytest.raises(anthropic.APIStatusError, match="broken") as failure:
        ask()
    assert failure.value.body["error"]["type"] == "api_error"
    assert failure.value.request_id


@pytest.mark.parametrize(
    ("words", "max_tokens", "wording"),
    [
        (1000, 1, r"prompt is too long: 10\d\d tokens > 998 maximum"),
        (1, 32000, r"input length and `max_tokens` exceed context limit: \d+ \+ 32000 > 999"),
        (200_000, 1, "prompt is too long: "),
    ],
)
def test_a_full_context_is_refused_in_the_words_that_clients_act_on(client, words, max_tokens, wording):
    messages = [{"role": "user", "content": " so" * words}]
    with pytest.raises(anthropic.BadRequestError, match=wording):
        client.messages.create(model="tiny", messages=messages, max_tokens=max_tokens, stream=True)


def test_tokens_are_counted_beyond_the_context(client):
    assert (
        client.messages.count_tokens(model="tiny", messages=[{"role": "user", "content": " so" * 2000}]).input_tokens
        > 2000
    )
