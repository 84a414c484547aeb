"""From the body of /v1/responses to a ChatRequest."""

import json

import pytest

from support.block_apis import CITY
from transom.services.router.api.blocks.packed_thoughts import pack_thought
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.responses.requests import ResponsesBody
from transom.services.router.api.openai.responses.tools import Toolbox
from transom.services.router.api.openai.responses.translate import to_chat_request
from transom.services.router.errors import ApiError


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": CITY, **fields}


def namespace(name, *functions, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(functions)}


def said(role, *texts):
    part_type = "output_text" if role == "assistant" else "input_text"
    parts = [{"type": part_type, "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": parts}


def translated(**fields):
    body = parse_body(ResponsesBody, json.dumps({"input": "Hi"} | fields).encode())
    return to_chat_request(body, Toolbox(body.tools))


TOOLS = [function("weather"), namespace("trips", function("book"), function("cancel"), description="Travel.")]


def test_a_request_like_codexs_becomes_a_chat():
    booking = {"type": "function_call", "call_id": "c1", "namespace": "trips", "name": "book", "arguments": '{"a": 1}'}
    request = translated(
        instructions="Be brief.",
        input=[
            said("developer", "One.", "Two."),
            said("user", "Go."),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            said("assistant", "Booking.") | {"phase": "commentary"},
            booking,
            {"type": "function_call", "call_id": "c2", "name": "weather", "arguments": "{}", "status": "completed"},
            {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "Rain."}]},
            {"type": "function_call_output", "call_id": "c1", "output": "Done."},
        ],
        tools=TOOLS,
        reasoning={"effort": "xhigh", "summary": "auto"},
        text={"verbosity": "low"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        client_metadata={"turn_id": "1"},
        previous_response_id=None,
    )
    calls = [
        {"id": "c1", "type": "function", "function": {"name": "trips__book", "arguments": '{"a": 1}'}},
        {"id": "c2", "type": "function", "function": {"name": "weather", "arguments": "{}"}},
    ]
    assert request.chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "One.\nTwo."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "Booking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c2", "content": "Rain."},
        {"role": "tool", "tool_call_id": "c1", "content": "Done."},
    ]
    assert [tool["function"] for tool in request.chat.tools] == [
        {"name": "weather", "parameters": CITY},
        {"name": "trips__book", "description": "About all trips__* tools: Travel.", "parameters": CITY},
        {"name": "trips__cancel", "parameters": CITY},
    ]
    assert (request.chat.reasoning_effort, request.chat.verbosity) == ("xhigh", "low")


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "reasoning_text", "text": "Łódź"}], "encrypted_content": "foreign"},
        {"encrypted_content": pack_thought("Łódź"), "summary": [{"type": "summary_text", "text": "shorter"}]},
        {"encrypted_content": "foreign", "content": None, "summary": [{"type": "summary_text", "text": "Łódź"}]},
    ],
)
def test_a_thought_is_read_from_the_fullest_place_that_has_it(fields):
    messages = translated(input=[{"type": "reasoning", **fields}, said("assistant", "Yes.")]).chat.messages
    assert messages == [{"role": "assistant", "content": "Yes.", "reasoning_content": "Łódź"}]


@pytest.mark.parametrize(("status", "is_continued"), [(None, False), ("completed", False), ("incomplete", True)])
def test_only_an_unfinished_last_message_is_continued(status, is_continued):
    chat = translated(input=[said("user", "Hi"), said("assistant", "Well,") | {"status": status}]).chat
    assert chat.continue_final_message == is_continued


@pytest.mark.parametrize(("status", "text"), [("incomplete", "Oslo"), ("completed", "Os\nlo")])
def test_a_continued_message_is_sent_back_without_a_seam(status, text):
    chat = translated(input=[said("assistant", "Os") | {"status": status}, said("assistant", "lo")]).chat
    assert (chat.messages, chat.continue_final_message) == ([{"role": "assistant", "content": text}], False)


ALL = ["weather", "trips__book", "trips__cancel"]


@pytest.mark.parametrize(
    ("choice", "mode", "names", "allows_several"),
    [
        ("none", "none", ALL, True),
        ("required", "required", ALL, True),
        ({"type": "function", "name": "weather"}, "required", ["weather"], False),
        ({"type": "function", "name": "book"}, "required", ["trips__book"], False),
        ({"type": "function", "name": "book", "namespace": "trips"}, "required", ["trips__book"], False),
        ({"type": "allowed_tools", "tools": [{"type": "namespace", "name": "trips"}]}, "auto", ALL[1:], True),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
            "required",
            ["weather"],
            True,
        ),
    ],
)
def test_tool_choice_narrows_the_calls_and_not_the_prompt(choice, mode, names, allows_several):
    request = translated(tools=TOOLS, tool_choice=choice)
    output = request.output
    assert (output.mode, [each.name for each in output.functions]) == (mode, names)
    assert output.allows_several == allows_several
    assert len(request.chat.tools) == 3


def test_settings_reach_the_request():
    request = translated(
        tools=[function("weather", strict=True)],
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", "name": "City", "schema": CITY}},
        max_output_tokens=7,
        temperature=0,
        seed=3,
        ignore_eos=True,
        stop="END",
        cache_salt="salt",
        priority=2,
    )
    output = request.output
    assert (output.functions[0].is_strict, output.allows_several, output.runs_on) == (True, False, True)
    assert output.constraint.schema == CITY
    assert (request.max_tokens, request.stop_strings, request.cache_salt, request.priority) == (7, ["END"], "salt", 2)
    assert (request.sampling.temperature, request.sampling.seed, request.sampling.top_p) == (0, 3, None)
    assert translated(text={"format": {"type": "json_object"}}).output.constraint.schema == {"type": "object"}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation", "conversation"),
        ({"background": True}, "background", "background"),
        ({"truncation": "auto"}, "truncation", "truncation"),
        ({"top_logprobs": 2}, "top_logprobs", "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include", "message.output_text.logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [namespace("a", {"type": "custom", "name": "patch"})]}, "tools", "custom"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools", "function is not supported"),
        ({"tools": [function("a", defer_loading=True)]}, "tools", "defer_loading"),
        ({"tools": [function("a__b"), namespace("a", function("b"))]}, "tools", "a__b"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "fly"}}, "tool_choice", "fly"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]}, "input", "file_id"),
        ({"input": [{"role": "user", "contnet": "Hi"}]}, "input", "contnet"),
        ({"input": [{"type": "reasoning", "encrypted_content": "foreign"}]}, "input", "encrypted_content"),
        ({"input": [{"type": "reasoning", "encrypted_content": "transom.é"}]}, "input", "encrypted_content"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text", "json_schema is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "^text.format.schema: "),
        ({"tools": [{"type": "function"}]}, "tools", "^tools.0.name: "),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "^tool_choice.name: "),
        ({"tool_choice": "any"}, "tool_choice", "^tool_choice: "),
        ({"reasoning": {"mode": "pro"}}, "reasoning", "mode"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param, named):
    with pytest.raises(ApiError, match=named) as refusal:
        translated(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    "tools",
    [
        [namespace(name, *(function(f"f{number}") for number in range(257))) for name in "ab"],
        [namespace("a", function("b" * 129))],
        [namespace("a" * 64, function("b" * 63))],
    ],
)
def test_namespaces_are_no_way_around_the_limits_on_tools(tools):
    with pytest.raises(ApiError) as refusal:
        translated(tools=tools)
    assert refusal.value.code == "limit_exceeded"
