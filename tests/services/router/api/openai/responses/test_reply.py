"""Replies of /v1/responses, read by OpenAI's SDK, which is told to check them against its types."""

from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from support.block_apis import CITY, KEY, call, events_in, last_prompt, thought

BOOK = {"type": "function", "name": "book", "parameters": CITY}
TOOLS = [BOOK | {"name": "weather"}, {"type": "namespace", "name": "trips", "description": "Travel.", "tools": [BOOK]}]
SCRIPT = f"{thought('Two things.')}On it.\n{call('weather', city='Łódź')}\n{call('trips__book', city='Oslo')}"


@pytest.fixture
def responses(thinker):
    url = f"{thinker.url}/v1"
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client.responses


@pytest.fixture(params=["whole", "streamed"])
def respond(request, responses):
    def respond(**fields):
        fields = {"model": "tiny", "input": "Hi"} | fields
        if request.param == "whole":
            return responses.create(**fields)
        return list(responses.create(**fields, stream=True))[-1].response

    return respond


def test_a_reply_has_an_item_for_its_thought_its_text_and_each_call(thinker, respond):
    thinker.worker.script = SCRIPT
    thinker.worker.reused_tokens = 8
    response = respond(tools=TOOLS)
    reasoning, _, *calls = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Two things.", "On it.")
    assert [(each.namespace, each.name, each.arguments) for each in calls] == [
        (None, "weather", '{"city": "Łódź"}'),
        ("trips", "book", '{"city": "Oslo"}'),
    ]
    assert len({each.call_id for each in calls}) == 2

    encode = thinker.worker.tokenizer.encode
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(encode(last_prompt(thinker))), 8)
    assert usage.output_tokens == len(encode(SCRIPT)) + 1 == usage.total_tokens - usage.input_tokens
    assert (
        len(encode("Two things."))
        <= usage.output_tokens_details.reasoning_tokens
        <= len(encode(thought("Two things.")))
    )


def test_a_stream_has_each_items_events_in_order(thinker):
    thinker.worker.script = SCRIPT
    events = events_in(thinker.post("/v1/responses", input="Hi", tools=TOOLS, stream=True).text)

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def with_part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    one_call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *with_part("reasoning_text"), *with_part("output_text"), *one_call * 2]
    assert [name for name, _ in groupby(event["type"].removeprefix("response.") for event in events)] == [
        *expected,
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, each in enumerate(output):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert len(deltas) > 1 and {event["item_id"] for event in deltas} == {each["id"]}
        assert "".join(event["delta"] for event in deltas) == (each.get("arguments") or each["content"][0]["text"])


@pytest.mark.parametrize("dropped", [set(), {"content"}], ids=["whole", "thought only as encrypted_content"])
def test_a_reply_that_is_sent_back_renders_as_it_was_generated(thinker, respond, dropped):
    thinker.worker.script = SCRIPT
    history = [{"role": "user", "content": "Hi"}]
    reasoning, *others = respond(input=history, tools=TOOLS, include=["reasoning.encrypted_content"]).output
    first_prompt = last_prompt(thinker)
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Done."} for each in others[1:]]
    items = [reasoning.model_dump(exclude=dropped), *(each.model_dump(by_alias=True) for each in others)]
    respond(input=history + items + results, tools=TOOLS)
    assert last_prompt(thinker).startswith(first_prompt + SCRIPT)


def test_a_reply_that_is_cut_short_is_incomplete(thinker, respond):
    thinker.worker.script = thought("One two three four five six")
    response = respond(max_output_tokens=7)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(each.type, each.status) for each in response.output] == [("reasoning", "incomplete")]


@pytest.mark.parametrize(("script", "text"), [("", ""), (f"{thought('END')}One END two", "One ")])
def test_a_reply_ends_at_once_or_at_a_stop_string(thinker, respond, script, text):
    thinker.worker.script = script
    response = respond(extra_body={"stop": ["END"]})
    assert (response.status, response.output[-1].content[0].text) == ("completed", text)


def test_a_response_repeats_its_settings(respond):
    text = {"format": {"type": "json_schema", "name": "City", "schema": CITY}, "verbosity": "low"}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    settings = {
        "instructions": "Be brief.",
        "metadata": {"a": "b"},
        "tools": TOOLS,
        "tool_choice": choice,
        "text": text,
    }
    response = respond(**settings, temperature=0.5, store=True).to_dict(exclude_none=True)
    assert {name: response[name] for name in settings} == settings
    assert (response["temperature"], response["top_p"], response["store"]) == (0.5, 1, False)


def test_the_sdk_parses_structured_output_after_a_thought(thinker, responses):
    class Place(BaseModel):
        city: str

    thinker.worker.script = thought("Hm.") + '{"city": "Oslo"}'
    with responses.stream(model="tiny", input="Hi", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")
    assert "city" in thinker.worker.requests[-1].grammar


@pytest.mark.parametrize(("script", "items"), [("Hello there", ["incomplete"]), ("", [])])
def test_a_failure_in_a_stream_is_an_error_and_a_failed_response(thinker, responses, script, items):
    thinker.worker.script, thinker.worker.fails = script, True
    with pytest.raises(openai.APIError, match="broken"):
        list(responses.create(model="tiny", input="Hi", stream=True))
    first, *_, error, last = events_in(thinker.post("/v1/responses", input="Hi", stream=True).text)
    assert [event["type"] for event in (first, error, last)] == ["response.created", "error", "response.failed"]
    assert last["response"]["error"] == {"code": "server_error", "message": error["message"]}
    assert [item["status"] for item in last["response"]["output"]] == items
