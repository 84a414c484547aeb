"""Calls in every format, through real llguidance and the parser, whatever the markers are to the tokenizer."""

import json

import pytest

from support.replies import (
    CALLS,
    DISTINCT_FORMATS,
    EOS,
    FORMATS,
    FUNCTIONS,
    KINDS,
    OSLO,
    WEATHER,
    Reply,
    Rig,
    answer_of,
    calls_of,
    dsml,
    thought_of,
)
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.grammars import JsonSchema
from transom.services.router.pipeline.output import Function
from transom.services.router.text.formats import Call

# The quick suite has each sort of format with one kind of tokenizer.
QUICK = {"hermes": "added", "minimax": "text", "llama": "special", "mistral-list": "special", "harmony": "special"}
QUICK |= {"pythonic-wrapped": "added", "deepseek-v4": "special"}
every_family = pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[] if QUICK.get(family) == kind else [pytest.mark.wide])
        for family in FORMATS
        for kind in KINDS
        # Its rules are V4's but for one word.
        if family != "deepseek-v3.2" or kind == "special"
    ],
)
PERSON = JsonSchema({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]})


def reasoning_of(family, thought):
    return thought if FORMATS[family].thought else ""


@every_family
def test_auto_takes_a_thought_then_text_then_calls(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS)
    written = thought_of(family, "Hm.") + FORMATS[family].preamble("Let me see.") + CALLS[family]
    assert rig.generate(written) == Reply(reasoning_of(family, "Hm."), "Let me see.", calls_of(family), "tool_calls")
    assert rig.generate(CALLS[family]) == Reply("", "", calls_of(family), "tool_calls")
    assert rig.generate(answer_of(family, "No <tool {call} \n")) == Reply("", "No <tool {call} \n")


@every_family
def test_a_call_that_has_begun_is_held_to_its_schema(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS)
    calls = CALLS[family]
    assert rig.refused(calls.replace("3", "10")).startswith("0")
    assert rig.refused(calls.replace("city", "town")).startswith("town")
    assert rig.refused(calls[: calls.index("slo")] + EOS) == EOS
    if FORMATS[family].calls.trigger:
        assert rig.refused(calls.replace("weather", "climate")).startswith("climate")


@every_family
def test_a_call_in_the_thought_stays_reasoning_and_is_free(family, kind):
    if FORMATS[family].thought is None:
        pytest.skip("its models do not think")
    considered = "<tool_call>[1]" if family == "harmony" else CALLS[family] + CALLS[family].replace("3", "oops")
    rig = Rig(family, kind, functions=FUNCTIONS)
    assert rig.generate(thought_of(family, considered) + answer_of(family, "No.")) == Reply(considered, "No.")
    assert rig.refused(thought_of(family, considered) + CALLS[family].replace("3", "10")).startswith("0")


@every_family
def test_required_calls_are_in_the_models_own_format(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS, mode="required")
    written = thought_of(family, "Hm.") + CALLS[family]
    assert rig.generate(written) == Reply(reasoning_of(family, "Hm."), "", calls_of(family), "tool_calls")
    assert rig.generate(CALLS[family]) == Reply("", "", calls_of(family), "tool_calls")
    assert rig.refused(answer_of(family, "No.")).endswith("No.")
    assert rig.refused(thought_of(family, "Hm.") + EOS) == EOS


@every_family
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_one_call_ends_the_reply_without_parallel_calls(family, kind, mode):
    rig = Rig(family, kind, functions=FUNCTIONS, mode=mode, allows_several=False)
    assert rig.read(CALLS[family] + "More" + EOS) == Reply("", "", [OSLO], "tool_calls")
    assert rig.read(CALLS[family].partition("slo")[0]) == Reply("", "", [("weather", '{"city": "Ø')], "length")
    refused = rig.refused(2 * CALLS[family])
    assert refused.count("Øslo") == 1 and refused.count("now") == 2 * CALLS[family].count("now")


@every_family
def test_with_a_schema_the_reply_is_calls_or_an_answer_that_fits(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS, constraint=PERSON)
    thought = thought_of(family, "Hm.")
    assert rig.generate(thought + CALLS[family]).calls == calls_of(family)
    assert rig.generate(CALLS[family].removeprefix("<|python_tag|>")).calls == calls_of(family)
    for answer in ('{"name": "Ada"}', '{"name": "weather"}'):
        assert rig.generate(thought + answer_of(family, answer)) == Reply(reasoning_of(family, "Hm."), answer)
    assert rig.refused(thought + answer_of(family, "Ada")) == "Ada"


@every_family
def test_only_allowed_functions_can_be_called(family, kind):
    rig = Rig(family, kind, functions=[WEATHER._replace(name="other")])
    assert not FORMATS[family].calls.trigger or rig.refused(CALLS[family]).startswith("weather")
    assert rig.read(CALLS[family] + EOS).calls == []


@every_family
def test_free_text_may_have_any_token_that_is_no_marker(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS)
    matcher = rig.matcher()
    assert matcher.consume_tokens(rig.tokens(answer_of(family, "Well")))
    mask = matcher.compute_bitmask()
    vocabulary = range(len(rig.tokenizer.pretrained))
    barred = {rig.tokenizer.token_bytes(token) for token in vocabulary if not mask[token // 8] & (1 << token % 8)}
    in_headers = {b"<|start|>", b"<|channel|>", b"<|constrain|>", b"<|message|>"}
    if family in ("deepseek-v3.2", "deepseek-v4") and kind == "special":
        assert barred == {dsml("|").encode()}  # It is a part of markers, and comes only after their `<`.
    else:
        assert barred == (in_headers if family == "harmony" and kind != "text" else set())


def test_required_calls_may_end_in_a_newline_as_nemotrons_do():
    rig = Rig("qwen-xml", functions=FUNCTIONS, mode="required")
    assert rig.generate(CALLS["qwen-xml"] + "\n") == Reply("", "", calls_of("qwen-xml"), "tool_calls")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text",
    ['{"name": "Ada", "parameters": {}}', '{"name": "weatherman", "age": 3}', '{"name": "', '{"city": "Oslo"}', "{"],
)
def test_bare_json_is_content_unless_it_names_a_tool(kind, text):
    assert Rig("llama", kind, functions=FUNCTIONS).generate(text) == Reply("", text)


def test_bare_json_that_names_a_tool_must_go_on_as_its_call():
    assert Rig("llama", functions=FUNCTIONS).refused('See {"name":"weather", "age": 3}') == 'age": 3}'


def test_a_trigger_that_is_spelled_out_begins_a_call_as_its_token_does():
    rig = Rig("hermes", "added", functions=FUNCTIONS)
    spelled = rig.tokens("<tool") + rig.tokens("_call>")
    rest = CALLS["hermes"].removeprefix("<tool_call>")
    assert rig.refused(spelled + rig.tokens(rest + EOS)) == ""
    assert rig.read(spelled + rig.tokens(rest + EOS)).calls == calls_of("hermes")
    assert rig.refused(spelled + rig.tokens("Hello")) == "Hello"


def test_a_models_own_id_is_passed_on_unless_it_repeats():
    call = "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}"
    deltas = Rig("mistral-ids", functions=FUNCTIONS).deltas(2 * call + EOS)
    assert [call.id for delta in deltas for call in delta.calls if call.name] == ["abcDEF123", None]


def test_without_callable_functions_a_call_is_content():
    rig = Rig("hermes", functions=FUNCTIONS, mode="none")
    assert rig.plan.grammar is None and rig.generate(CALLS["hermes"]) == Reply("", CALLS["hermes"])


def test_only_a_grammar_that_nobody_was_promised_is_optional():
    assert Rig("hermes", functions=FUNCTIONS).plan.is_grammar_optional
    promises = [{"mode": "required"}, {"constraint": PERSON}, {"functions": [WEATHER._replace(is_strict=True)]}]
    assert not any(Rig("hermes", **{"functions": FUNCTIONS} | each).plan.is_grammar_optional for each in promises)


def test_tools_over_the_limit_of_a_grammar_get_none_unless_they_are_strict():
    functions = [Function(f"f{index}", {"properties": {"a": {"const": f"{index}" * 2_500_000}}}) for index in range(2)]
    rig = Rig("hermes", functions=[*functions, *FUNCTIONS])
    assert rig.plan.grammar is None and rig.generate(CALLS["hermes"]).calls == calls_of("hermes")
    with pytest.raises(ApiError, match=r"tools: .* over the limit"):
        Rig("hermes", functions=[functions[0]._replace(is_strict=True), functions[1]])


@pytest.mark.wide
@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("family", [family for family in DISTINCT_FORMATS if family != "harmony"])
def test_a_grammar_copes_with_the_most_tools_and_with_many_calls(family, mode):
    functions = [WEATHER._replace(name=f"tool_{index}") for index in range(512)]
    calls = [Call(f"tool_{index}", {"city": "Oslo"}, "abcDEF123") for index in range(300)]
    reply = Rig(family, functions=functions, mode=mode).generate(FORMATS[family].calls.write(calls))
    assert reply.calls == [(call.name, '{"city": "Oslo"}') for call in calls]


def test_a_model_may_escape_any_character():
    written = CALLS["hermes"].replace("Ø", r"\u4e2d\ud83d\ude42")
    [(_, arguments), _] = Rig("hermes", functions=FUNCTIONS).generate(written).calls
    assert json.loads(arguments)["city"] == "中🙂slo"


def test_a_schema_that_is_refused_names_its_function():
    odd = Function("odd", {"properties": {"a": {"not": {"multipleOf": 2}}}}, is_strict=True)
    with pytest.raises(ApiError, match=r"not at #/properties/a.*the function odd"):
        Rig("hermes", functions=[*FUNCTIONS, odd])


@pytest.mark.parametrize("kind", KINDS)
def test_qwen3_coder_may_forget_the_tag_that_opens_a_call(kind):
    rig = Rig("qwen-xml", kind, functions=FUNCTIONS)
    calls = CALLS["qwen-xml"].replace("<tool_call>\n", "")
    written = thought_of("qwen-xml", "Not <function=other>.") + "Let me see.\n\n" + calls
    assert rig.generate(written) == Reply("Not <function=other>.", "Let me see.", calls_of("qwen-xml"), "tool_calls")
    assert rig.refused(written.replace("3", "10")).startswith("0")


@every_family
def test_a_model_may_come_back_to_an_optional_argument_that_it_passed_over(family, kind):
    parameters = {"properties": {"days": {"type": "integer"}, "cïty": {"type": "string"}}, "required": ["cïty"]}
    rig = Rig(family, kind, functions=[Function("f", parameters)])

    def written(arguments):
        return FORMATS[family].calls.write([Call("f", arguments, "abcDEF123")])

    for arguments in ({"cïty": "Oslo", "days": 3}, {"days": 3, "cïty": "Oslo"}, {"cïty": "Oslo"}):
        assert rig.generate(written(arguments)).arguments == arguments
    assert rig.refused(written({"days": 3}))
    assert rig.refused(written({"cïty": "Oslo", "days": "three"}))
    assert rig.refused(written({"cïty": "Oslo", "days": 3, "other": 4}).replace("other", "days"))


@pytest.mark.parametrize("is_open", [True, False])
def test_json_in_any_order_has_other_arguments_if_its_schema_allows_them(is_open):
    parameters = {"properties": {"a": {}, "b": {}}} | ({} if is_open else {"additionalProperties": False})
    written = FORMATS["hermes"].calls.write([Call("f", {"b": 1, "a": 2, "é": [3]})])
    assert (Rig("hermes", functions=[Function("f", parameters)]).refused(written + EOS) == "") == is_open


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_bare_json_that_names_a_tool_is_a_call_with_or_without_its_tag(kind, tag):
    written = tag + CALLS["llama"].removeprefix("<|python_tag|>")
    assert Rig("llama", kind, functions=FUNCTIONS).generate(written) == Reply("", "", calls_of("llama"), "tool_calls")


@every_family
def test_a_worker_that_takes_over_at_any_token_has_the_same_mask(family, kind):
    rig = Rig(family, kind, functions=FUNCTIONS)
    tokens = rig.tokens(thought_of(family, "Hm <a>.") + FORMATS[family].preamble("See.") + CALLS[family])
    first = rig.matcher()
    for place, token in enumerate(tokens):
        second = rig.matcher()
        assert all(map(second.consume_token, tokens[:place]))
        assert second.compute_bitmask() == first.compute_bitmask()
        assert first.consume_token(token)


@every_family
def test_a_reply_may_end_with_any_end_token_but_not_in_a_call(family, kind):
    other = "<|endoftext|>"
    calls = thought_of(family, "Hm.") + CALLS[family]
    answer = answer_of(family, '{"name": "Ada"}')
    for wishes in ({}, {"mode": "required"}, {"constraint": PERSON}):
        rig = Rig(family, kind, other_end=other, functions=FUNCTIONS, **wishes)
        for end in (EOS, other):
            assert rig.refused(calls + end) == ""
            assert rig.refused(calls.partition("slo")[0] + end) == end
            assert "mode" in wishes or rig.refused(answer + end) == ""
