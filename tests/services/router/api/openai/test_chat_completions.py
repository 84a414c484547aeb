"""A chat's tools as the internal request has them, and reasoning in its reply."""

import json
import re

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.preprocessing import preprocess, prompt_text, recited, smollm_with
from support.templates import template_of
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.chat_completions import ChatReply, to_chat_request
from transom.services.router.api.openai.requests import ChatBody
from transom.services.router.errors import ApiError

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def allowing(*names, mode="required"):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(tool, names))}}


TOOLS = [tool("now"), tool("weather", parameters=CITY, strict=True), tool("later")]


def wishes(**fields):
    body = parse_body(ChatBody, json.dumps({"messages": HELLO, "tools": TOOLS} | fields).encode())
    return to_chat_request(body).output


@pytest.fixture
def thinker():
    return smollm_with(template_of("qwen3"))


@pytest.mark.parametrize(
    ("choice", "mode", "names", "allows_several"),
    [
        ("auto", "auto", ["now", "weather", "later"], True),
        (tool("weather"), "required", ["weather"], False),
        (allowing("later", "now"), "required", ["now", "later"], True),
        (allowing("later", mode="auto"), "auto", ["later"], True),
        (allowing(mode="auto"), "auto", [], True),
    ],
)
def test_tool_choice_picks_the_functions(choice, mode, names, allows_several):
    output = wishes(tool_choice=choice)
    assert (output.mode, output.allows_several) == (mode, allows_several)
    assert [(each.name, each.is_strict) for each in output.functions] == [(name, name == "weather") for name in names]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": allowing("now", "never")}, "the function 'never', which is not in tools"),
        ({"tool_choice": allowing("now", mode="all")}, "allowed_tools.mode: .*'auto' or 'required'"),
        ({"tool_choice": {"type": "function"}}, "^tool_choice: function is missing"),
        ({"tools": ["weather"]}, "^tools.0: Input should be an object$"),
        ({"tool_choice": "any"}, "^tool_choice: Input should be 'none', 'auto' or 'required'"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools.0.type: .*'function'"),
        ({"tools": [tool("f", input_schema=CITY)]}, "input_schema is not read; .* goes in function.parameters"),
        ({"tools": [tool("f", **CITY)]}, "properties is not read"),
        ({"tools": [tool("f") | {"parameters": CITY}]}, "parameters is not read"),
    ],
)
def test_bad_tools_are_named(fields, cause):
    with pytest.raises(ApiError, match=cause):
        wishes(**fields)


def test_the_prompt_is_the_same_whichever_tools_are_allowed_or_strict(thinker):
    loose = [tool("now"), tool("weather", parameters=CITY) | {"cache_control": {}}, tool("later")]
    narrowed = prompt_text(thinker, messages=HELLO, tools=TOOLS, tool_choice=allowing("now"))
    assert narrowed == prompt_text(thinker, messages=HELLO, tools=loose)


@pytest.mark.parametrize("stream", [False, True])
def test_only_an_allowed_tool_is_called(service, stream):
    fields = {"tools": [tool("a"), tool("b")], "parallel_tool_calls": False, "stream": stream, "seed": 1}
    # The definitions would not fit the tiny model's context.
    fields["truncate_prompt_tokens"] = 50
    for name in "ab":
        response = service.post("/v1/chat/completions", messages=HELLO, tool_choice=allowing(name), **fields)
        assert re.findall(r'"name":"(\w+)"', response.text) == [name], response.text


async def whole_and_streamed(model, text, **fields):
    """Return the reply, and the chunks of the stream, after checking that the SDK joins them to the same."""
    request = preprocess(model, messages=HELLO, stream_options={"include_usage": True}, **fields)
    whole = ChatCompletion.model_validate_json(
        b"".join(await ChatReply(request, model).whole(recited(text, request, model)))
    )
    events = b"".join([part async for part in ChatReply(request, model).events(recited(text, request, model))])
    chunks = [ChatCompletionChunk.model_validate_json(data) for data in re.findall(rb"data: (\{.*)", events)]
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot
    for name in ("content", "reasoning_content", "reasoning"):
        assert (getattr(joined.choices[0].message, name, "") or "") == (
            getattr(whole.choices[0].message, name, "") or ""
        )
    assert joined.usage == whole.usage
    return whole, chunks


async def test_reasoning_comes_apart_under_both_names(thinker):
    reply, _ = await whole_and_streamed(thinker, "<think>\nIn Łódź?\n</think>\n\nYes.")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("In Łódź?", "In Łódź?", "Yes.")


async def test_a_thought_is_counted_with_its_closing_tag():
    model = smollm_with(template_of("deepseek-r1"))
    thought = "In Łódź?\n</think>"
    reply, _ = await whole_and_streamed(model, f"{thought}\n\nYes.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(model.tokenizer.encode(thought))
    assert reply.usage.completion_tokens == len(model.tokenizer.encode(f"{thought}\n\nYes.")) + 1


async def test_a_reply_without_a_thought_has_no_reasoning(thinker):
    reply, _ = await whole_and_streamed(thinker, "Yes.")
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "Yes."}
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


async def test_reasoning_from_a_template_is_what_is_encoded_whole(thinker):
    text = '<think>\nA "<text>" \\ in Łódź 🙂?\n</think>\n\nYes.'
    _, quick = await whole_and_streamed(thinker, text)
    # With token ids, no event comes from a template.
    _, slow = await whole_and_streamed(thinker, text, return_token_ids=True)
    assert [chunk.choices[0].delta for chunk in quick[:-1]] == [chunk.choices[0].delta for chunk in slow[:-1]]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('{"city": "Oslo"}', '{"city": "Oslo"}', []),
        ('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', None, ["now"]),
    ],
)
async def test_tools_with_a_response_format_give_a_call_or_content(thinker, text, content, calls):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply, _ = await whole_and_streamed(thinker, text, tools=TOOLS, response_format=response_format)
    message = reply.choices[0].message
    assert (message.content, [call.function.name for call in message.tool_calls or []]) == (content, calls)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_errors_blame_the_token_limit_by_the_name_that_was_sent(name):
    body = parse_body(ChatBody, json.dumps({"messages": HELLO, name: 5}).encode())
    assert to_chat_request(body).fields.max_tokens == name
