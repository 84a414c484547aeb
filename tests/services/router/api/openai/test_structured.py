"""JSON replies and tool calls. A model with random weights gets them right only if the grammar makes it."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.checkpoints import byte_tokenizer
from support.scripted import HERMES_REPLIES
from transom.proto.tokens import token_buffer

HELLO = [{"role": "user", "content": "Hello"}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Łódź"]


class Trip(pydantic.BaseModel):
    to: Place | None
    days: int = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "now"}}]


def liking(text):
    return {"logit_bias": dict.fromkeys(byte_tokenizer().encode(text, add_special_tokens=False), 30)}


def chat(service, **fields):
    return service.client.chat.completions.create(**{"model": service.model, "messages": HELLO} | fields)


def calls_whole_and_streamed(service, **fields):
    def summary(choice):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        written = [(call.function.name, call.function.arguments) for call in calls]
        return choice.message.content or None, written, choice.finish_reason

    # The definitions would not fit the tiny model's context.
    fields["extra_body"] = {"truncate_prompt_tokens": 50}
    whole = summary(chat(service, tools=TOOLS, seed=1, **fields).choices[0])
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(service, tools=TOOLS, seed=1, stream=True, **fields):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    return whole


def test_replies_follow_a_schema(service):
    reply = service.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Trip, n=24, seed=0, temperature=99
    )
    trips = [choice.message.parsed for choice in reply.choices]
    assert {trip.to and trip.to.city for trip in trips} == {None, "Oslo", "Łódź"}


def test_json_object_gives_an_object(service):
    [choice] = chat(service, response_format={"type": "json_object"}, temperature=0, **liking("}")).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


def test_a_named_tool_is_called(service):
    named = {"type": "function", "function": {"name": "Trip"}}
    content, [(name, arguments)], finish = calls_whole_and_streamed(service, tool_choice=named)
    assert (content, name, finish) == (None, "Trip", "tool_calls")
    assert Trip.model_validate_json(arguments)


def test_required_tools_honour_parallel_tool_calls(service):
    fields = {"tool_choice": "required", "max_tokens": 175, **liking("\nn<")}
    only_one = calls_whole_and_streamed(service, parallel_tool_calls=False, **fields)
    assert only_one == (None, [("now", "{}")], "tool_calls")
    assert calls_whole_and_streamed(service, **fields) == (None, [("now", "{}")] * 3, "length")


def test_stop_strings_do_not_cut_a_forced_call(service):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "stop": [",", "}"], **liking("n")}
    assert calls_whole_and_streamed(service, **fields) == (None, [("now", "{}")], "tool_calls")


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (schema_format({"type": "array", "uniqueItems": True}), "cannot be enforced: .*uniqueItems"),
        (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (schema_format({"$ref": "#/nowhere"}), "cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos is not"),
        ({"tool_choice": "required"}, "requires a call, but there is no tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not in tools"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "may not set chat_template"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_stream(service, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(service, stream=True, **fields)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        pytest.param(
            {"type": "object", "properties": {f"p{i}": {} for i in range(600)}, "additionalProperties": False},
            marks=pytest.mark.wide,
        ),
    ],
    ids=["circular", "endless", "many properties"],
)
def test_a_schema_that_fails_on_the_way_is_a_400_and_never_broken_json(service, schema):
    with pytest.raises(openai.BadRequestError, match="JSON schema"):
        chat(service, **schema_format(schema))


@pytest.mark.parametrize(("script", "content", "calls"), HERMES_REPLIES)
def test_auto_reads_tagged_calls(scripted, script, content, calls):
    scripted.worker.script = script
    finish = "tool_calls" if calls else "stop"
    assert calls_whole_and_streamed(scripted) == (content, calls, finish)
    assert calls_whole_and_streamed(scripted, parallel_tool_calls=False) == (content, calls[:1], finish)
    assert calls_whole_and_streamed(scripted, tool_choice="none") == (script, [], "stop")


def test_tools_past_calls_and_kwargs_reach_the_template(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Rain"}]},
    ]
    scripted.worker.script = "Wet"
    chat(scripted, messages=messages, tools=TOOLS[1:], extra_body={"chat_template_kwargs": {"mood": "calm "}})
    assert scripted.worker.tokenizer.decode(token_buffer(scripted.worker.requests[-1].prompt).tolist()) == (
        'Write calls as JSON in <tool_call> tags. Tools: [{"type": "function", "function": {"name": "now"}}]\n'
        "system: Be brief\nassistant: weather(Oslo)\ntool: Rain\ncalm assistant:"
    )
