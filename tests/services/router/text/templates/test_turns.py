"""The forms that roles and turns take where a template has none for them."""

import pytest

from support.chats import assistant, call, developer, result, system, tool, user

TOOLS = [tool("now", "Tells the time")]


def test_gemma_2s_system_message_is_joined_to_the_first_question(render):
    assert render("gemma2", system("Be brief."), user("Hi")) == render("gemma2", user("Be brief.\n\nHi"))


@pytest.mark.parametrize("role", [system, developer])
def test_gpt_oss_gets_a_second_and_a_later_instruction(render, role):
    prompt = render("gpt-oss", system("A"), role("B"), user("C"), assistant("D"), role("E"), user("F"))
    assert "<|start|>developer<|message|>A\n\nB<|end|>" in prompt
    assert "D<|end|><|start|>user<|message|><system>\nE\n</system><|end|><|start|>user<|message|>F" in prompt


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3.1", "gemma3", "minimax-m2", "ministral", "qwen3-coder"])
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(render, family):
    first = [system("A"), user("B")]
    later = render(family, *first, assistant("C"), system("D"), user("E"), tools=TOOLS)
    assert later.startswith(render(family, *first, tools=TOOLS, add_generation_prompt=False))


@pytest.mark.parametrize(
    ("family", "expected"),
    [("deepseek-r1", "<s>Late"), ("deepseek-v3.1", "<s>Late"), ("qwen3", "<|im_start|>system\nLate")],
)
def test_a_late_system_message_that_a_template_shows_is_left_to_it(render, family, expected):
    assert expected in render(family, user("A"), assistant("B"), system("Late"), user("C"))


def test_a_system_message_in_place_of_a_reply_is_left_only_to_a_template_that_knows_the_role(render):
    assert render("mistral-small", user("A"), system("Late")).endswith("[SYSTEM_PROMPT]Late[/SYSTEM_PROMPT]")
    assert "<start_of_turn>system" not in render("gemma3", user("A"), system("Late"))


@pytest.mark.parametrize("family", ["chatml", "kimi-k2", "llama3", "qwen3", "qwen3.5"])
def test_developer_becomes_system_where_it_is_unknown(render, family):
    assert render(family, developer("A"), user("B")) == render(family, system("A"), user("B"))


def test_developer_stays_where_it_is_known(render):
    template = "{% for m in messages if m.role[0] in 'dua' %}{{ m.role }}:{{ m.content }} {% endfor %}"
    assert render(template, developer("A"), user("B")) == "developer:A user:B "


def test_turns_of_one_role_are_joined_only_where_they_must_alternate(render):
    assert render("mistral-nemo", user("A"), user("B")) == "<s>[INST]A\n\nB[/INST]"
    assert render("chatml", user("A"), user("B")).count("<|im_start|>user") == 2


def test_mistral_nemo_keeps_its_system_message_after_a_call(render):
    first = [system("Be brief."), user("Time?")]
    later = render("mistral-nemo", *first, assistant("", call("1", "now", {})), result("1", "12"), tools=TOOLS)
    assert later.startswith(render("mistral-nemo", *first, tools=TOOLS))


def test_a_result_is_acknowledged_where_no_question_may_follow_it(render):
    messages = [user("Time?"), assistant("", call("1", "now", {})), result("1", "12"), user("Thanks")]
    assert render("ministral", *messages).endswith("12[/TOOL_RESULTS]Noted.</s>[INST]Thanks[/INST]")
    assert "Noted" not in render("qwen3", *messages)


def test_llama_does_not_take_a_greeting_for_the_users(render):
    prompt = render("llama3", assistant("Hello"), user("Time?"), tools=TOOLS)
    assert "assistant<|end_header_id|>\n\nHello" in prompt


def test_a_name_precedes_the_content_unless_the_template_shows_it(render):
    assert "\nAnn: Hi<" in render("chatml", user("Hi", name="Ann"))
    assert (
        render("{% for m in messages %}[{{ m.name }}]{{ m.content }}{% endfor %}", user("Hi", name="Ann")) == "[Ann]Hi"
    )
