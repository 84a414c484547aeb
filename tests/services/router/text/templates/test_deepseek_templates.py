"""The built-in templates write what DeepSeek's encoders do."""

import re
from hashlib import sha256

import pytest

from support.chats import assistant, call, developer, result, system, tool, user
from support.replies import dsml
from transom.services.router.text.templates.built_in.deepseek import built_in_template

TOOLS = [tool("weather", "Tells it", city={"type": "string"}), tool("now")]
CALLS = [call("1", "weather", {"city": "Øslo", "days": [1, True]}), call("2", "now", {})]
HISTORY = [
    system("Rules"),
    user("Ask"),
    assistant("Wait", *CALLS, reasoning_content="Old"),
    result("1", "Rain"),
    result("2", "Noon"),
    assistant("Wet", reasoning_content="Older"),
    user("Again"),
    assistant("", CALLS[1], reasoning_content="New"),
    result("2", "One"),
]
WEATHER = (
    '<|invoke name="weather">\n<|parameter name="city" string="true">Øslo</|parameter>\n'
    '<|parameter name="days" string="false">[1, true]</|parameter>\n</|invoke>'
)
NOW = '<|invoke name="now">\n\n</|invoke>'
TOKENS = {"BOS": "begin▁of▁sentence", "EOS": "end▁of▁sentence", "USER": "User", "BOT": "Assistant"}


def spelled(text):
    return re.sub(r"\[([A-Z]+)\]", lambda name: f"<\uff5c{TOKENS[name[1]]}\uff5c>", dsml(text))


def test_v32_keeps_the_thoughts_since_the_last_question(render):
    assert render("deepseek_v32", *HISTORY, reasoning_effort="high") == spelled(
        f"[BOS]Rules[USER]Ask[BOT]</think>Wait\n\n<|function_calls>\n{WEATHER}\n{NOW}\n</|function_calls>[EOS]"
        "\n\n<function_results>\n<result>Rain</result>\n<result>Noon</result>\n</function_results>\n\n</think>Wet[EOS]"
        f"[USER]Again[BOT]<think>New</think>\n\n<|function_calls>\n{NOW}\n</|function_calls>[EOS]"
        "\n\n<function_results>\n<result>One</result>\n</function_results>\n\n<think>"
    )


def test_v4_keeps_all_thoughts_if_it_has_tools_and_otherwise_none(render):
    turns = spelled(
        f"[USER]Ask[BOT]<think>Old</think>Wait\n\n<|tool_calls>\n{WEATHER}\n{NOW}\n</|tool_calls>[EOS]"
        "[USER]<tool_result>Rain</tool_result>\n\n<tool_result>Noon</tool_result>[BOT]<think>Older</think>Wet[EOS]"
        f"[USER]Again[BOT]<think>New</think>\n\n<|tool_calls>\n{NOW}\n</|tool_calls>[EOS]"
        "[USER]<tool_result>One</tool_result>[BOT]<think>"
    )
    opening = spelled("[BOS]Rules")
    assert render("deepseek_v4", *HISTORY, tools=TOOLS).endswith(turns)
    assert render("deepseek_v4", *HISTORY, template_kwargs={"drop_thinking": False}) == opening + turns
    assert render("deepseek_v4", *HISTORY) == opening + re.sub(r"<think>\w+", "", turns)


@pytest.mark.parametrize(("family", "by_default"), [("deepseek_v32", "</think>"), ("deepseek_v4", "<think>")])
def test_thinking_can_be_switched(render, family, by_default):
    assert render(family, user("Ask")) == spelled("[BOS][USER]Ask[BOT]") + by_default
    assert render(family, user("Ask"), template_kwargs={"thinking": None}).endswith(spelled("[BOT]") + by_default)
    assert render(family, user("Ask"), template_kwargs={"thinking": True}).endswith("<think>")
    without_thoughts = render(family, *HISTORY, reasoning_effort="none")
    assert without_thoughts.endswith("</think>") and "<think>" not in without_thoughts


def test_later_instructions_are_the_users(render):
    messages = [system("A"), developer("B"), user("Ask"), system("C")]
    late = "<system>\nC\n</system>[BOT]"
    assert render("deepseek_v32", *messages) == spelled(f"[BOS]A\n\nB[USER]Ask[BOT]</think>[USER]{late}</think>")
    assert render("deepseek_v4", *messages) == spelled(f"[BOS]A\n\nB[USER]Ask\n\n{late}<think>")


def digest(text):
    return sha256(text.encode()).hexdigest()[:12]


# The digests are of what the encoders write for the same requests.
@pytest.mark.parametrize(("family", "expected"), [("deepseek_v32", "c9a2a4c8b4eb"), ("deepseek_v4", "d4bbe89f2753")])
def test_the_text_about_tools_is_exact(render, family, expected):
    assert digest(render(family, system("Rules"), user("Ask"), tools=TOOLS, reasoning_effort="none")) == expected


NO_TEXT, ABSOLUTE, BEYOND = "36b5a5253c32", "64549997e452", "eccf3bcd2c54"


@pytest.mark.parametrize(
    ("encoder", "expected"),
    [
        (None, [NO_TEXT, NO_TEXT, ABSOLUTE, ABSOLUTE]),
        ("PROMPT = 'Reasoning Effort: Absolute maximum'", [NO_TEXT, NO_TEXT, ABSOLUTE, ABSOLUTE]),
        ("PROMPT = 'Reasoning Effort: Beyond maximum'", [NO_TEXT, ABSOLUTE, BEYOND, BEYOND]),
    ],
    ids=["no encoder", "first", "0731"],
)
def test_v4s_efforts_are_those_of_its_release(render, tmp_path, encoder, expected):
    if encoder:
        (tmp_path / "encoding").mkdir()
        (tmp_path / "encoding/encoding_dsv4.py").write_text(encoder)
    template = built_in_template("deepseek_v4", tmp_path)
    prompts = [render(template, user("Ask"), reasoning_effort=each) for each in ("medium", "high", "xhigh", "max")]
    assert list(map(digest, prompts)) == expected


def test_other_models_have_no_built_in_template(tmp_path):
    assert built_in_template("deepseek_v3", tmp_path) is None
