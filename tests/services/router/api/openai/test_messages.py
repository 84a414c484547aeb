"""What a message may hold, and that none of it is lost on the way to the template."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from support.preprocessing import prompt_text, smollm_with
from support.templates import template_of
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.requests import ChatBody
from transom.services.router.errors import ApiError

HELLO = {"role": "user", "content": "Hello"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CALL = {"id": "1", "type": "function", "function": FUNCTION}


def as_chat(*messages, **fields):
    return parse_body(ChatBody, json.dumps({"messages": messages} | fields).encode()).to_chat()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_misspelt_content_is_a_400_that_names_the_key(service, path, stream):
    fields = {"stream": stream} if "chat" in path else {}
    response = service.post(path, messages=[HELLO, {"role": "user", "contnet": "Hi"}], **fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"] == "messages.1: a message has no key 'contnet'; did you mean 'content'?"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "Content": "Hi"}, "'Content'; did you mean 'content'"),
        ({"role": "user", "content": None, "contents": "Hi"}, "'contents'; did you mean 'content'"),
        ({"role": "user", "text": "Hi"}, "'text'; its text goes in 'content'"),
        ({"role": "user", "parts": [{"text": "Hi"}], "id": "7"}, "'parts'; its text goes in 'content'"),
        ({"role": "assistant", "content": "", "toolCalls": [CALL]}, "'toolCalls'; did you mean 'tool_calls'"),
        ({"role": "assistant", "content": "So", "tool_call": CALL}, "'tool_call'; did you mean 'tool_calls'"),
        ({"role": "tool", "content": "Rain", "toolCallId": "1"}, "'toolCallId'; did you mean 'tool_call_id'"),
        ({"role": "assistant", "content": "So", "resoning": "Hm"}, "'resoning'; did you mean 'reasoning_content'"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"uri": "x"}}]}, "an image part must be like"),
        ({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, "type 'input_audio', but only"),
        ({"role": "user", "content": [{"type": "file", "file": {}}]}, "type 'file', but only"),
        ({"role": "user", "content": [{"type": "text", "txet": "Hi"}]}, "needs a string under the key 'text'"),
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "args": {"a": 1}}}]},
            "a call has no key 'args'",
        ),
        ({"role": "user", "content": ["Hi"]}, "a part must be an object"),
    ],
)
def test_what_the_model_would_miss_is_refused_by_name(message, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        as_chat(message)
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


@pytest.mark.parametrize("part", [{"type": "text", "text": "Hello"}, {"text": "Hello"}])
def test_a_text_part_may_have_the_blank_image_of_a_client_that_sends_every_field(part):
    assert as_chat({"role": "user", "content": [part | {"image_url": {"url": "", "detail": ""}}]}).messages == [HELLO]


@pytest.mark.parametrize("kind", [ChatCompletionMessage, ParsedChatCompletionMessage])
def test_a_message_is_accepted_as_the_sdk_dumps_it(kind):
    audio = {"id": "a", "data": "", "expires_at": 0, "transcript": ""}
    said = kind(role="assistant", content="Hi", annotations=[], audio=audio).model_dump()
    called = kind(role="assistant", tool_calls=[CALL]).model_dump()
    assert {"refusal", "annotations", "audio", "function_call"} <= called.keys()
    assert as_chat(said, called).messages == [
        {"role": "assistant", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ]


def test_labels_are_accepted_and_stay_out_of_the_prompt():
    gateway = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"a": 1}, "index": 1, "images": []}
    own_notes = {"timestamp": 17, "context": "tab 2", "names": None}
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    assert as_chat({"role": "user", "content": [part]} | gateway | own_notes).messages == [HELLO]
    silent = {"role": "assistant", "content": None, "timestamp": 17}
    assert as_chat(silent | gateway).messages == [{"role": "assistant", "content": ""}]
    streamed = CALL | {"index": 0, "function": FUNCTION | {"parsed_arguments": {"city": "Oslo"}}}
    assert as_chat({"role": "assistant", "tool_calls": [streamed]}).messages[0]["tool_calls"] == [CALL]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"refusal": "No."}, {"content": "No."}),
        ({"content": "Well.", "refusal": "No."}, {"content": "Well.\nNo."}),
        ({"function_call": FUNCTION}, {"content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}),
        ({"function_call": FUNCTION, "tool_calls": [CALL]}, {"content": "", "tool_calls": [CALL]}),
        ({"reasoning": "Hm", "reasoning_content": "Hm"}, {"content": "", "reasoning_content": "Hm"}),
    ],
)
def test_other_names_are_read(given, read):
    assert as_chat({"role": "assistant"} | given).messages == [{"role": "assistant"} | read]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_past_reasoning_and_a_call_without_content_reach_the_prompt(key):
    called = {"role": "assistant", "content": None, key: "I should look.", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
    prompt = prompt_text(smollm_with(template_of("qwen3")), messages=[HELLO, called, result])
    assert (
        '<think>\nI should look.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}' in prompt
    )


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_every_effort_is_taken_and_none_turns_thinking_off(effort):
    prompt = prompt_text(smollm_with(template_of("qwen3")), messages=[HELLO], reasoning_effort=effort, verbosity="low")
    assert prompt.endswith("</think>\n\n") == (effort == "none")
    assert as_chat(HELLO, verbosity="low").verbosity == "low"


@pytest.mark.parametrize(
    ("switch", "effort", "expected"),
    [("enabled", None, "medium"), ("enabled", "max", "max"), ("disabled", None, "none"), ("disabled", "high", "none")],
)
def test_thinking_is_switched_as_in_the_apis_of_deepseek_kimi_and_glm(switch, effort, expected):
    assert as_chat(HELLO, thinking={"type": switch}, reasoning_effort=effort).reasoning_effort == expected


@pytest.mark.parametrize(
    ("thinking", "cause"),
    [
        ({"type": "on"}, "'enabled' or 'disabled'"),
        ({"type": "enabled", "keep": "all"}, "thinking: keep is not supported"),
    ],
)
def test_a_switch_that_would_not_be_heeded_is_refused(thinking, cause):
    with pytest.raises(ApiError, match=cause):
        as_chat(HELLO, thinking=thinking)


@pytest.mark.parametrize("field", ["reasoning_effort", "verbosity"])
def test_an_unknown_level_is_answered_with_the_known_ones(field):
    with pytest.raises(ApiError, match=f"{field}: .*'low', 'medium'"):
        as_chat(HELLO, **{field: "extreme"})
