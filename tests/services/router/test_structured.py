"""JSON replies and tool calls. A model with random weights gets them right only if the grammar makes it."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import SMOLLM, byte_tokenizer
from transom.proto.tokens import token_buffer
from transom.services.generation.grammar import Grammars
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.api.grammars import json_grammar
from transom.services.router.text.parsers.tool_calls import ForcedCalls, TaggedCalls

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
    fields = {"tool_choice": "required", "max_tokens": 100, **liking("\nn")}
    assert calls_whole_and_streamed(service, parallel_tool_calls=False, **fields) == (
        None,
        [("now", "{}")],
        "tool_calls",
    )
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
        ({"tools": TOOLS}, 'tool_choice "auto" is not supported'),
        ({"tool_choice": "required"}, "not in tools"),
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
        {"type": "object", "properties": {f"p{i}": {} for i in range(600)}, "additionalProperties": False},
    ],
    ids=["circular", "endless", "many properties"],
)
def test_a_schema_that_fails_on_the_way_is_a_400_and_never_broken_json(service, schema):
    with pytest.raises(openai.BadRequestError, match="JSON schema"):
        chat(service, **schema_format(schema))


def test_a_grammar_that_breaks_while_masking_does_not_just_end():
    grammars = Grammars(find_checkpoint(SMOLLM, None).folder, 49152)
    grammar = grammars.compile(json_grammar({"type": "string", "pattern": "[a-m].{100}x"}), token_buffer([]))
    for _ in range(200):
        allowed = np.unpackbits(grammar.allowed(), bitorder="little").nonzero()[0]
        if fault := grammar.advance(int(allowed[-1])):
            break
    assert "too many" in fault


NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
TRIP = '<tool_call>{"name": "Trip", "arguments": {"to": "</tool_call> Łódź"}}</tool_call>'
TAGGED = [
    ("Just text <tool \n", "Just text <tool \n", []),
    (f"Let me see.\n{NOW}\n{TRIP}\n", "Let me see.", [("now", "{}"), ("Trip", '{"to": "</tool_call> Łódź"}')]),
    (NOW.removesuffix("</tool_call>"), None, [("now", "{}")]),
    ("<tool_call>{broken}</tool_call>", "<tool_call>{broken}</tool_call>", []),
]


@pytest.mark.parametrize(("script", "content", "calls"), TAGGED)
def test_auto_reads_tagged_calls(scripted, script, content, calls):
    scripted.worker.script, finish = script, "tool_calls" if calls else "stop"
    assert calls_whole_and_streamed(scripted) == (content, calls, finish)
    assert calls_whole_and_streamed(scripted, parallel_tool_calls=False) == (content, calls[:1], finish)
    assert calls_whole_and_streamed(scripted, tool_choice="none") == (script, [], "stop")


@given(st.data())
def test_calls_do_not_depend_on_how_tokens_cut_the_text(data):
    forced = '{"name": "a", "arguments": {"b": {"c": "}"}}}\n{"name": "d", "arguments": {}}'
    cases = [(TaggedCalls(True), *case) for case in TAGGED]
    for splitter, text, content, calls in [
        *cases,
        (ForcedCalls(), forced, None, [("a", '{"b": {"c": "}"}}'), ("d", "{}")]),
    ]:
        cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
        results = [splitter.add(text[a:b], b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces = [piece for _, some in results for piece in some]
        assert ("".join(part for part, _ in results) or None) == content
        assert [
            (piece.name, "".join(each.arguments for each in pieces if each.number == piece.number))
            for piece in pieces
            if piece.name
        ] == calls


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
