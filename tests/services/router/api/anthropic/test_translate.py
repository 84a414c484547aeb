"""From the body of /v1/messages to a ChatRequest."""

import json

import pytest

from support.block_apis import CITY
from transom.services.router.api.anthropic.requests import MessagesBody
from transom.services.router.api.anthropic.translate import to_chat_request
from transom.services.router.api.bodies import parse_body
from transom.services.router.errors import ApiError

CACHED = {"cache_control": {"type": "ephemeral"}}


def tool(name, **fields):
    return {"name": name, "input_schema": CITY, **fields}


def text(words):
    return {"type": "text", "text": words, **CACHED}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": "Oslo"}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


HI = {"role": "user", "content": "Hi"}


def translated(**fields):
    return to_chat_request(parse_body(MessagesBody, json.dumps({"messages": [HI], "max_tokens": 9} | fields).encode()))


def test_a_request_like_claude_codes_becomes_a_chat():
    request = translated(
        system=[text("x-anthropic-billing-header: cch=1a2b3;"), text("One."), text("Two.")],
        messages=[
            said("user", text("Note."), text("Go.")),
            said("system", text("It is Monday.")),
            said(
                "assistant", {"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("So."), use("1"), use("2")
            ),
            said("user", text("Hurry."), result("2", [text("Rain.")]), result("1", "No such city.", is_error=True)),
        ],
        tools=[tool("weather", description="Today's.", input_examples=[{"city": "Łódź"}], **CACHED)],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in "12"]
    assert request.chat.messages == [
        {"role": "system", "content": "One.\nTwo."},
        {"role": "user", "content": "Note.\nGo."},
        {"role": "system", "content": "It is Monday."},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": "Rain."},
        {"role": "tool", "tool_call_id": "1", "content": "Error: No such city."},
        {"role": "user", "content": "Hurry."},
    ]
    description = 'Today\'s.\n\nExamples of its input: [{"city": "Łódź"}]'
    assert request.chat.tools[0]["function"] == {"name": "weather", "description": description, "parameters": CITY}
    assert request.chat.reasoning_effort == "high"


def test_a_system_message_is_cleared_if_it_asks_to_be():
    note = said("system", text("Note."), clear_at="next_user_message")
    messages = translated(messages=[HI, note, said("assistant", text("Yes?")), HI, note]).chat.messages
    assert [message["role"] for message in messages] == ["user", "assistant", "user", "system"]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4095}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4096}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 16384}}, "high"),
        (
            {"output_config": {"effort": "max"}, "messages": [HI, said("system", output_config={"effort": "low"})]},
            "low",
        ),
    ],
)
def test_thinking_becomes_an_effort(fields, effort):
    assert translated(**fields).chat.reasoning_effort == effort


@pytest.mark.parametrize(
    ("choice", "mode", "names", "allows_several"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, "auto", ["a", "b"], False),
        ({"type": "any"}, "required", ["a", "b"], True),
        ({"type": "tool", "name": "b"}, "required", ["b"], False),
        ({"type": "none"}, "none", ["a", "b"], True),
    ],
)
def test_tool_choice(choice, mode, names, allows_several):
    output = translated(tools=[tool("a"), tool("b")], tool_choice=choice).output
    assert (output.mode, [each.name for each in output.functions], output.allows_several) == (
        mode,
        names,
        allows_several,
    )


def test_a_deferred_tool_is_offered_from_when_it_is_loaded_until_it_is_removed():
    def offered(*messages):
        tools = [tool("search"), tool("a", defer_loading=True), tool("b", defer_loading=True)]
        return [each["function"]["name"] for each in translated(tools=tools, messages=[HI, *messages]).chat.tools]

    def change(kind, name):
        return said("system", {"type": kind, "tool": {"type": "tool_reference", "name": name}})

    found = [said("assistant", use("1")), said("user", result("1", [{"type": "tool_reference", "tool_name": "a"}]))]
    assert offered() == ["search"]
    assert offered(*found) == ["search", "a"]
    assert offered(*found, change("tool_addition", "b"), change("tool_removal", "a")) == ["search", "b"]


def test_an_empty_prefill_is_none():
    chat = translated(messages=[HI, {"role": "assistant", "content": ""}]).chat
    assert (chat.messages, chat.continue_final_message) == ([HI], False)


def test_a_prefill_and_its_reply_are_sent_back_without_a_seam():
    prefill, reply = said("assistant", text("Os")), said("assistant", text("lo."), text("Or Bergen."))
    assert translated(messages=[HI, prefill, reply, HI]).chat.messages[1]["content"] == "Oslo.\nOr Bergen."


def test_a_format_is_read_from_either_place():
    output_format = {"type": "json_schema", "schema": CITY}
    newer = translated(output_config={"format": output_format}).output.constraint
    older = translated(output_format=output_format).output.constraint
    assert (newer.schema, newer.field) == (CITY, "output_config.format")
    assert (older.schema, older.field) == (CITY, "output_format")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"container": "c_1"}, "container"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "a", "parameters": CITY}]}, "parameters"),
        ({"tools": [tool("a"), tool("a")]}, "same name"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [tool("a")], "tool_choice": {"type": "tool", "name": "fly"}}, "fly"),
        ({"messages": [said("user", {"type": "image", "source": {"type": "file"}})]}, "type file is not"),
        ({"messages": [said("user", result("1", [{"type": "document"}]))]}, "document"),
        ({"messages": [said("user", result("1", [{"type": "tool_reference", "tool_name": "fly"}]))]}, "tool fly"),
        ({"messages": [said("user", use("1"))]}, "tool_use"),
        ({"messages": [{"role": "user", "contnet": "Hi"}]}, "contnet"),
        ({"messages": [said("assistant", {"type": "redacted_thinking", "data": "x"}), HI]}, "redacted_thinking"),
        ({"messages": [said("assistant", {"type": "thinking", "thinking": "", "signature": "x"}), HI]}, "signature"),
        ({"messages": [HI, said("assistant", use("1"))]}, "needs its result"),
        ({"messages": [HI, said("assistant", {"type": "thinking", "thinking": "Hm"})]}, "ends in a thought"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"output_config": {"task_budget": {}}}, "task_budget"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named):
    with pytest.raises(ApiError, match=named) as refusal:
        translated(**fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (said("user", text(5)), "messages.0.content.0.text: Input should be a valid string"),
        (said("user", result("1", [text("a") | {"{b}": 1}])), "messages.0.content.0.content.0: {b} is not supported"),
        ({"role": "user", "content": 5}, "messages.0.content: Input should be a string or a list"),
        (said("tool"), "messages.0: role tool is not supported; it may be user or assistant or system"),
    ],
)
def test_an_errors_place_has_only_the_clients_keys(message, error):
    with pytest.raises(ApiError) as refusal:
        translated(messages=[message])
    assert str(refusal.value) == error


@pytest.mark.parametrize("keep", ["all", {"type": "all"}])
def test_all_thinking_is_kept_in_either_spelling(keep):
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    assert translated(context_management={"edits": edits}) == translated()
