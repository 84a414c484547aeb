"""What gpt-oss adds around the decoder: its published config, and replies in channels."""

import json

import pytest

from support.checkpoints import (
    byte_tokenizer,
    edited_copy,
)
from support.scripted import scripted_service
from support.servers import run_transom
from support.templates import template_of

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm, é. Stop?<|end|><|start|>assistant"
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def test_plan_shows_what_each_rank_of_gpt_oss_120b_holds(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}')
    plan = json.loads(run_transom("plan", tmp_path, "--tensor-parallel-size=4", "--length=8193", "--json").stdout)
    assert (plan["dtype"], plan["staging_bytes"] >> 20) == ("bfloat16", 64)
    # The experts take 17 bytes for 32 weights, and a rank has up to 23 of their 90 groups.
    experts, routers, others = 114.66e9, 13.3e6, 2.113e9
    assert plan["weight_bytes"] == pytest.approx(experts * 17 / 32 * 23 / 90 + (routers + others / 4) * 2, rel=0.001)
    assert plan["lengths"][0]["transfer_bytes"] == 18 * (8192 + 128) * 2 * 8 * 64 * 2


@pytest.fixture(scope="module")
def chatting(tiny, tmp_path_factory):
    folder = edited_copy(tiny("gpt-oss"), tmp_path_factory.mktemp("channels") / "model", max_position_embeddings=999)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.chat_template = template_of("gpt-oss")
    tokenizer.save_pretrained(folder)
    with scripted_service(str(folder)) as service:
        yield service


def chat(service, script, **fields):
    """The reasoning, the content, the calls and the finish, which a stream must agree on."""
    service.worker.script = script
    fields = {"model": service.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 150} | fields
    [whole] = service.client.chat.completions.create(**fields).choices
    chunks = [chunk.choices[0] for chunk in service.client.chat.completions.create(**fields, stream=True)]
    reasoning = getattr(whole.message, "reasoning_content", "")
    content = whole.message.content or ""
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or []]
    assert "".join(getattr(chunk.delta, "reasoning", "") for chunk in chunks) == reasoning
    assert "".join(chunk.delta.content or "" for chunk in chunks) == content
    streamed = [call.function.arguments for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert "".join(streamed) == "".join(arguments for _, arguments in calls)
    assert chunks[-1].finish_reason == whole.finish_reason
    return reasoning, content, calls, whole.finish_reason


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes é", {}, ("Hm, é. Stop?", "Yes é", [], "stop")),
        (f"{THOUGHT}<|channel|>final<|message|>A Stop B", {"stop": "Stop"}, ("Hm, é. Stop?", "A ", [], "stop")),
        (THOUGHT, {"max_tokens": 12}, ("Hm", "", [], "length")),
        (THOUGHT, {"max_tokens": 4}, ("", "", [], "length")),
        ("No format", {}, ("", "No format", [], "stop")),
        (
            f'{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{{"a": 1}}',
            {"tools": TOOLS},
            ("Hm, é. Stop?", "", [("weather", '{"a": 1}')], "tool_calls"),
        ),
        (
            "<|channel|>commentary to=functions.weather<|message|>{}<|call|><|start|>functions.weather<|message|>Rain",
            {"tools": TOOLS},
            ("", "", [("weather", "{}")], "tool_calls"),
        ),
        (
            " to=functions.weather<|channel|>commentary json<|message|>{}",
            {"tools": TOOLS},
            ("", "", [("weather", "{}")], "tool_calls"),
        ),
    ],
)
def test_reasoning_stays_apart_from_content(chatting, script, fields, expected):
    assert chat(chatting, script, **fields) == expected


def test_json_follows_a_thought_and_the_template_gets_effort_and_reasoning(chatting):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [{"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [call]}]
    fields = {"response_format": {"type": "json_object"}, "reasoning_effort": "high", "messages": messages}
    assert chat(chatting, THOUGHT + "<|channel|>final<|message|>{}", **fields) == ("Hm, é. Stop?", "{}", [], "stop")
    prompt = chatting.worker.tokenizer.decode(memoryview(chatting.worker.requests[-1].prompt).cast("i").tolist())
    assert "Reasoning: high" in prompt and "<|channel|>analysis<|message|>Ask.<|end|>" in prompt
    assert prompt.endswith("<|start|>assistant")
