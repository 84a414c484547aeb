"""Past calls, their ids and their results, and the tools' definitions."""

import json
import re
from itertools import pairwise

import pytest

from support.chats import assistant, call, result, system, tool, user
from support.templates import FAMILIES, template_of

ASK = user("Weather?")
TOOLS = [tool("weather", "Forecasts", city={"type": "string"}), tool("now", "Tells the time")]
WEATHER = call("call_1", "weather", '{"city": "Łódź"}')
NOW = call("call_2", "now", "")
RESULTS = [result("call_1", "Rain"), result("call_2", "Noon")]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shape_of_a_call_and_the_order_of_results_do_not_matter(render, family):
    expected = render(family, ASK, assistant("", WEATHER, NOW), *RESULTS, tools=TOOLS)
    objects = [call("call_1", "weather", {"city": "Łódź"}), call("call_2", "now", {})]
    assert render(family, ASK, assistant(None, *objects), *reversed(RESULTS), tools=TOOLS) == expected
    assert render(family, ASK, assistant(None, WEATHER), assistant("", NOW), *RESULTS, tools=TOOLS) == expected
    assert expected.index("Rain") < expected.index("Noon")
    assert "None" not in expected


@pytest.mark.parametrize("family", FAMILIES)
def test_each_prompt_of_a_tool_loop_begins_with_the_one_before(render, family):
    messages = [system("Be brief."), ASK]
    prompts = []
    for number, content in enumerate(["", "One moment.", None, "Again."]):
        ids = [f"call_{number}{letter}" for letter in "ab"[: 1 + number % 2]]
        calls = [call(each, "weather", {"city": each}) for each in ids]
        messages += [assistant(content, *calls, reasoning_content="Hm."), *(result(each, "Rain") for each in ids)]
        prompts.append(render(family, *messages, tools=TOOLS, reasoning_effort="high"))
    if family == "nemotron-v2":
        prompts = [prompt.removesuffix("<think>\n") for prompt in prompts]  # It drops even the latest thought.
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))


@pytest.mark.parametrize("results", [RESULTS, RESULTS[::-1]])
def test_gpt_oss_has_each_call_and_each_result_under_its_own_name(render, results):
    prompt = render("gpt-oss", ASK, assistant(None, WEATHER, NOW), *results, tools=TOOLS)
    assert prompt.endswith(
        '<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Łódź"}<|call|>'
        '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Rain"<|end|>'
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.now to=assistant<|channel|>commentary<|message|>"Noon"<|end|><|start|>assistant'
    )


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma4", "<channel|>One moment.<|tool_call>call:weather{"),
        (
            "gpt-oss",
            "Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant to=",
        ),
        ("llama3", 'One moment.\n\n{"name": "weather"'),
        ("mistral-nemo", '[/INST]One moment.[TOOL_CALLS][{"name": "weather"'),
        ("mistral-small", "[/INST]One moment.[TOOL_CALLS]weather[CALL_ID]"),
    ],
)
def test_content_that_a_template_would_drop_precedes_the_call(render, family, expected):
    reply = assistant("One moment.", WEATHER, reasoning_content="Hm.")
    prompt = render(family, ASK, reply, RESULTS[0], tools=TOOLS)
    assert expected in prompt
    assert not re.search("[0-9a-f]{24}", prompt)


def test_gemma_3_reads_of_tools_calls_and_results_in_its_turns(render):
    prompt = render("gemma3", system("Be brief."), ASK, assistant(None, WEATHER), RESULTS[0], tools=TOOLS)
    question, reply, answer, _ = prompt.split("<end_of_turn>\n")
    assert question.startswith("<s><start_of_turn>user\nBe brief.\n\n")
    assert json.dumps(TOOLS[0]["function"]) in question
    assert (
        reply == '<start_of_turn>model\n<tool_call>\n{"name": "weather", "arguments": {"city": "Łódź"}}\n</tool_call>'
    )
    assert answer == '<start_of_turn>user\n<tool_response name="weather">\nRain\n</tool_response>'


def test_deepseek_r1_gets_the_definitions_and_whole_sections_of_calls(render):
    prompt = render(
        "deepseek-r1", ASK, assistant(None, WEATHER), RESULTS[0], assistant("", NOW), RESULTS[1], tools=TOOLS
    )
    instructions, history = prompt.split("Weather?")
    assert json.dumps(TOOLS[0]["function"]) in instructions
    assert re.findall("calls▁(begin|end)", history) == ["begin", "end"] * 2


def test_a_template_that_asks_for_an_unknown_format_is_not_given_the_tools(render):
    template = "{{ 'Reply CALL(name). ' ~ tools if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    prompt = render(template, ASK, tools=TOOLS)
    assert "CALL(name)" not in prompt
    assert "Forecasts" in prompt
    assert "<tool_call>" in prompt


@pytest.mark.parametrize("written", ["{{ arguments }}", "{{ '' + arguments }}"])
def test_a_template_that_wants_text_gets_json(render, written):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{% set arguments = c.function.arguments %}"
        '<tool_call>{"name": "{{ c.function.name }}", "arguments": ' + written + "}</tool_call>{% endfor %}{% endfor %}"
    )
    prompt = render(template, ASK, assistant("", call("1", "set", {"on": True})))
    assert prompt == 'Weather?<tool_call>{"name": "set", "arguments": {"on": true}}</tool_call>'


@pytest.mark.parametrize("family", ["qwen3", "ministral"])
def test_arguments_keep_their_spelling_where_the_template_takes_text(render, family):
    assert '{"price": 19.90}' in render(family, ASK, assistant("", call("1", "pay", '{"price": 19.90}')))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("style", [{"separators": (",", ":"), "ensure_ascii": False}, {"indent": 2}])
def test_a_client_may_write_the_json_anew(render, family, style):
    arguments = {"city": 'Łódź,a:  "b"\\', "days": [1, {"on": True}], "none": {}}
    expected = render(family, ASK, assistant("", call("1", "weather", arguments)))
    assert render(family, ASK, assistant("", call("1", "weather", json.dumps(arguments, **style)))) == expected


def mistral_ids(render, *ids):
    rounds = [message for each in ids for message in (assistant("", call(each, "now", {})), result(each, "Noon"))]
    prompt = render("mistral-small", ASK, *rounds)
    of_calls = re.findall(r"\[CALL_ID\](.*?)\[ARGS\]", prompt)
    assert re.findall(r"\[TOOL_RESULTS\](.*?)\[TOOL_CONTENT\]", prompt) == of_calls
    return of_calls


def test_mistrals_ids_are_distinct_and_stay_as_the_conversation_grows(render):
    foreign = ["call_0123456789a", "call_0123456789b", "call_1234", "\ud800", None, None, "aB3dE6gH9"]
    ids = mistral_ids(render, *foreign)
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)
    assert len(set(ids)) == len(foreign)
    assert ids[-1] == "aB3dE6gH9"
    assert mistral_ids(render, *foreign[:3]) == ids[:3]


def test_an_id_that_equals_anothers_mapping_stays_distinct(render):
    [mapped] = mistral_ids(render, "call_1")
    assert mapped == "2zXTUoItE"  # in every process, so that each router renders the same prompt
    for ids in (mistral_ids(render, "call_1", mapped), mistral_ids(render, mapped, "call_1")):
        assert ids[0] == mapped != ids[1]


def test_kimis_results_bear_the_ids_that_it_gave_the_calls(render):
    prompt = render("kimi-k2", ASK, assistant("", WEATHER, NOW), *RESULTS)
    assert re.findall(r"functions\.\w+:\d", prompt) == ["functions.weather:0", "functions.now:1"] * 2


def test_a_kimi_template_that_copies_ids_gets_calls_that_are_numbered_through_the_conversation(render):
    template = template_of("kimi-k2").replace('functions." ~ call.name ~ ":" ~ loop.index0', '" ~ ids[loop.index0]')
    template = template.replace(
        "{%- for call in", '{%- set ids = turn.tool_calls | map(attribute="id") | list %}{% for call in'
    )
    prompt = render(template, ASK, assistant("", WEATHER), RESULTS[0], assistant("", NOW), RESULTS[1], tools=TOOLS)
    assert re.findall(r"functions\.(\w+:\d)", prompt) == ["weather:0", "weather:0", "now:1", "now:1"]
    assert "tool_declare" in prompt and "<tool_call>" not in prompt


def test_calls_that_share_an_id_get_their_results_in_order(render):
    calls = [call("same", "weather", {}), call("same", "now", {})]
    prompt = render("gpt-oss", ASK, assistant("", *calls), result("same", "Rain"), result("same", "Noon"))
    assert re.findall(r'functions\.(\w+) to=[^"]*"(\w+)"', prompt) == [("weather", "Rain"), ("now", "Noon")]


def test_a_result_is_not_credited_to_another_call(render):
    prompt = render("gpt-oss", ASK, assistant("", WEATHER), result("call_9", "Noon"))
    assert '<|start|>user<|message|><tool_response name="call_9">\nNoon' in prompt


def test_gpt_oss_takes_a_tool_without_a_description_and_an_integer_enum_with_a_default(render):
    days = {"type": "integer", "enum": [1, 7], "default": 7}
    prompt = render("gpt-oss", ASK, tools=[tool("now"), tool("forecast", days=days)])
    assert "type now" in prompt
    assert json.dumps(days) in prompt


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4"])
def test_a_summary_that_leaves_nothing_out_is_not_added_to(render, family):
    assert "JSON Schema" not in render(family, ASK, tools=TOOLS)


def test_pythonic_calls_keep_the_types_that_the_template_would_put_in_quotes(render):
    typed = call("call_1", "weather", {"city": 'The "Hub"', "days": 3, "hourly": [True, None]})
    prompt = render("llama4-pythonic", ASK, assistant("", typed, NOW), *RESULTS, tools=TOOLS)
    assert r'[weather(city="The \"Hub\"", days=3, hourly=[True, None]), now()]<|eot|><|header_start|>ipython' in prompt
