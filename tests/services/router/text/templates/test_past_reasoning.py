"""Past thoughts, the reasoning effort and the verbosity."""

from typing import get_args

import pytest

from support.chats import assistant, call, result, user
from support.templates import FAMILIES, template_of
from transom.services.router.text.templates import Chat, ChatTemplates, ReasoningEffort

ASK = user("Time?")
EFFORTS = get_args(ReasoningEffort)
CONTENTS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def exchange(**fields):
    return [assistant("", call("1", "now", {}), **fields), result("1", "Noon")]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma4", "<|channel>thought\nLook.\n<channel|>"),
        ("glm4.7", "<think>Look.</think>"),
        ("gpt-oss", "<|channel|>analysis<|message|>Look.<|end|>"),
        ("ministral", "[THINK]Look.[/THINK]"),
        ("qwen3", "<think>\nLook.\n</think>"),
    ],
)
def test_a_past_thought_reaches_the_template(render, family, expected):
    assert expected in render(family, ASK, *exchange(reasoning_content="Look."))


def test_a_thought_goes_under_the_name_that_the_template_reads(render):
    template = "{% for m in messages %}({{ m.reasoning }}){{ m.content }}{% endfor %}"
    assert render(template, ASK, assistant("Noon", reasoning_content="Look.")) == "()Time?(Look.)Noon"


def test_a_thought_goes_into_the_content_if_the_model_thinks_and_the_template_has_no_other_place(bytewise):
    chat = Chat([ASK, assistant("Noon", reasoning_content="Look."), ASK])
    thinking = ChatTemplates(bytewise, template_of("chatml"), reasoning_parser="qwen3")
    assert "assistant\n<think>\nLook.\n</think>\n\nNoon<" in thinking.render(chat)
    assert "Look." not in ChatTemplates(bytewise, template_of("chatml")).render(chat)


def test_a_thought_goes_into_the_content_if_the_template_keeps_it_there_beside_a_call(render):
    template = "{% for m in messages %}{{ m.content if m.tool_calls else m.content.split('</think>')[-1] }}"
    template += "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    assert "<think>\nLook.\n</think>" in render(template, ASK, *exchange(reasoning_content="Look."))
    assert "Look." not in render("deepseek-v3.1", ASK, *exchange(reasoning_content="Look."), reasoning_effort="high")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_mentions_the_closing_marker_is_not_taken_for_a_thought(render, family):
    content = "It ends at </think> or <channel|>, always."
    with_call = assistant(content, call("1", "now", {}), reasoning_content="Hm.")
    prompt = render(family, ASK, with_call, result("1", "Noon"), assistant(content, reasoning_content="Hm."), ASK)
    assert prompt.count(content) == 2


def test_qwen3s_empty_thought_is_written_again(render):
    prompt = render("qwen3", ASK, reasoning_effort="none")
    assert render("qwen3", ASK, *exchange(), reasoning_effort="none").startswith(prompt)
    assert "<think>" not in render("qwen3", ASK, *exchange())


@pytest.mark.parametrize("family", FAMILIES)
def test_none_turns_thinking_off_and_any_other_effort_turns_it_on(render, family):
    for effort in EFFORTS:
        prompt = render(family, ASK, reasoning_effort=effort, verbosity="low")
        is_put_in_words = family == "gpt-oss" or (family == "deepseek_v4" and effort in ("xhigh", "max"))
        if not is_put_in_words:
            assert prompt == render(family, ASK, template_kwargs={"enable_thinking": effort != "none"})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (
            "{{ reasoning_effort | lower if reasoning_effort != 'xhigh' else 'most' }}",
            "low low low medium high most most",
        ),
        (
            "{{ {'': '', 'none': 'none', 'high': 'high'}[reasoning_effort or ''] + '' }}",
            "none high high high high high high",
        ),
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}.", "High. High. High. High. High. Max. Max."),
    ],
)
def test_each_effort_becomes_the_nearest_that_the_template_has(render, source, expected):
    rendered = [render(source + CONTENTS, user(""), reasoning_effort=effort) for effort in EFFORTS]
    assert rendered == expected.split()


def test_gpt_oss_gets_one_of_its_three_efforts(render):
    for effort, nearest in {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high"}.items():
        assert f"Reasoning: {nearest}<" in render("gpt-oss", ASK, reasoning_effort=effort)


def test_verbosity_becomes_the_nearest_that_the_template_has(render):
    template = "{{ raise_exception('no') if verbosity == 'low' }}{{ verbosity }}" + CONTENTS
    assert [render(template, user(""), verbosity=each) for each in ("low", "high")] == ["medium", "high"]


def test_the_clients_own_variables_count_for_more(render):
    off = {"enable_thinking": False}
    assert render("deepseek-v3.1", ASK, reasoning_effort="high", template_kwargs=off).endswith("</think>")
    assert "Reasoning: odd" in render(
        "gpt-oss", ASK, reasoning_effort="high", template_kwargs={"reasoning_effort": "odd"}
    )


@pytest.mark.parametrize(("family", "other_name"), [("kimi-k2.5", "enable_thinking"), ("glm4.7", "thinking")])
def test_a_switch_works_under_either_name(render, family, other_name):
    assert render(family, ASK).endswith("<think>")
    assert render(family, ASK, reasoning_effort="high", template_kwargs={other_name: False}).endswith("</think>")


def test_a_template_without_a_switch_is_told_in_words_not_to_think(render):
    thinking = render("nemotron-v2", ASK, *exchange())
    assert render("nemotron-v2", ASK, *exchange(), reasoning_effort="none") == thinking.removesuffix("\n") + "</think>"
