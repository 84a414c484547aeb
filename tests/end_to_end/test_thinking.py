"""A model that thinks, through a real worker with its grammars and the real router, streamed and not."""

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.reciting import SERVING, save_reciter, small_tokenizer
from support.servers import served
from support.templates import template_of

pytestmark = pytest.mark.wide

CALL = "<tool_call>\n<function=dial>\n<parameter=code>\n007\n</parameter>\n</function>\n</tool_call>"
THOUGHTS = {
    "Plain?": "Stop and see.",
    "Consider?": f"Maybe {CALL}",
    "Call?": "Dial.",
    "Count?": "One {",
    "Stray?": "Hm.",
}
ANSWERS = {
    "Plain?": "Go. Stop. Gone.",
    "Consider?": "No.",
    "Call?": CALL,
    "Count?": "42",
    "Stray?": CALL.replace("007", "x"),
}
DIAL = {"name": "dial", "parameters": {"properties": {"code": {"enum": ["007"]}}, "required": ["code"]}}
TOOLS = [{"type": "function", "function": DIAL}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template ends the prompt with `<think>`. Its markers are special tokens, added ones and plain text."""
    script = {cue: f"<think>\n{THOUGHTS[cue]}\n</think>\n\n{ANSWERS[cue]}" for cue in THOUGHTS}
    markers = {"special_markers": ["<think>", "</think>"], "plain_markers": ["<tool_call>", "</tool_call>"]}
    tokenizer = small_tokenizer(script.values(), template_of("qwen3.5"), "<|im_end|>", **markers)
    with served(save_reciter(tmp_path_factory.mktemp("thinker"), script, tokenizer), *SERVING) as service:
        yield service


def chat(service, cue, **fields):
    """The reasoning, the content, the calls, the finish and the usage, which a stream must agree on."""

    def summary(completion):
        [choice] = completion.choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        reasoning = getattr(choice.message, "reasoning_content", "")
        reasoning_tokens = completion.usage.completion_tokens_details.reasoning_tokens
        return reasoning, choice.message.content or "", calls, choice.finish_reason, reasoning_tokens

    fields = {"model": service.model, "messages": [{"role": "user", "content": cue}], "temperature": 0} | fields
    whole = summary(service.client.chat.completions.create(**fields))
    state = ChatCompletionStreamState()
    for chunk in service.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot) == whole
    return whole


def test_the_thought_is_apart_and_counted(thinker):
    *reply, reasoning_tokens = chat(thinker, "Plain?")
    assert reply == ["Stop and see.", "Go. Stop. Gone.", [], "stop"]
    assert (
        reasoning_tokens == thinker.http.post("/tokenize", json={"prompt": "Stop and see.\n</think>"}).json()["count"]
    )
    assert chat(thinker, "Plain?", max_tokens=2) == ("Stop and", "", [], "length", 2)


@pytest.mark.parametrize(
    ("cue", "fields", "content", "calls"),
    [
        ("Plain?", {"stop": "Stop"}, "Go. ", []),
        ("Consider?", {"tools": TOOLS}, "No.", []),
        ("Call?", {"tools": TOOLS}, "", [("dial", '{"code": "007"}')]),
        ("Call?", {"tools": TOOLS, "tool_choice": "required"}, "", [("dial", '{"code": "007"}')]),
        ("Count?", {"tools": TOOLS, "extra_body": {"guided_json": {"type": "integer"}}}, "42", []),
    ],
)
def test_stops_calls_and_schemas_apply_only_after_the_thought(thinker, cue, fields, content, calls):
    assert chat(thinker, cue, **fields)[:4] == (THOUGHTS[cue], content, calls, "tool_calls" if calls else "stop")


def test_a_call_that_strays_from_its_schema_is_led_back(thinker):
    _, _, calls, _, _ = chat(thinker, "Stray?", tools=TOOLS, parallel_tool_calls=False)
    assert calls == [("dial", '{"code": "007"}')]


def scored_text(choice):
    return "".join(each.token for each in choice.logprobs.content)


def test_each_of_several_choices_has_its_own_thought_and_call_and_logprobs_for_all_tokens(thinker):
    messages = [{"role": "user", "content": "Call?"}]
    fields = {"messages": messages, "tools": TOOLS, "temperature": 0, "n": 3, "logprobs": True}
    completion = thinker.client.chat.completions.create(model=thinker.model, **fields)
    state = ChatCompletionStreamState()
    streamed_texts = [""] * 3
    for chunk in thinker.client.chat.completions.create(model=thinker.model, **fields, stream=True):
        for choice in chunk.choices:
            streamed_texts[choice.index] += scored_text(choice)
        state.handle_chunk(chunk)
    texts = [*map(scored_text, completion.choices), *streamed_texts]
    assert texts == [f"Dial.\n</think>\n\n{CALL}<|im_end|>"] * 6

    choices = [*completion.choices, *state.current_completion_snapshot.choices]
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 6
    for choice in choices:
        [call] = choice.message.tool_calls
        assert (choice.message.reasoning_content, call.function.arguments) == ("Dial.", '{"code": "007"}')
