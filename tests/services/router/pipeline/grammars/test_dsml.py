"""DeepSeek's DSML, whose tags tell a string from JSON, and have a token of their own in their midst."""

import pytest

from support.replies import CALLS, EOS, FORMATS, FUNCTIONS, KINDS, Reply, Rig, calls_of, dsml
from transom.services.router.pipeline.output import Function
from transom.services.router.text.formats import Call

FAMILY = "deepseek-v4"
every_kind = pytest.mark.parametrize(
    "kind", [kind if kind == "special" else pytest.param(kind, marks=pytest.mark.wide) for kind in KINDS]
)


def written(value):
    return FORMATS[FAMILY].calls.write([Call("f", {"a": value})])


def rig_for(kind, schema, **wishes):
    return Rig(FAMILY, kind, functions=[Function("f", {"properties": {"a": schema}}, is_strict=True)], **wishes)


@every_kind
def test_the_tag_tells_a_string_from_what_it_spells(kind):
    rig = rig_for(kind, {})
    for value in ["7", 7, "null", None, "true", True, '["a"]', ["a"], '"a"', "a</", "<", "</parameter>"]:
        assert rig.generate(written(value)).arguments == {"a": value}


@every_kind
def test_the_tag_must_fit_the_schema(kind):
    assert rig_for(kind, {"type": "integer"}).refused(written("7")).startswith("true")
    assert rig_for(kind, {"type": "string"}).refused(written(7)).startswith("false")


@every_kind
def test_a_held_string_may_end_as_its_closing_tag_begins(kind):
    rig = rig_for(kind, {"type": "string", "maxLength": 3})
    for value in ["a<", "a</", "</a", "..."]:
        assert rig.generate(written(value)).arguments == {"a": value}
    assert rig.refused(written("ab</"))


def test_a_strict_format_is_enforced_as_json():
    rig = rig_for("special", {"type": "string", "format": "ipv4"})
    assert rig.generate(written(7).replace(">7<", '>"10.0.0.1"<')).arguments == {"a": "10.0.0.1"}
    assert rig.refused(written("10.0.0.1"))


def test_without_a_grammar_a_value_that_is_no_json_is_a_string():
    rig = rig_for("special", {"type": "integer"}, runs_on=True)
    assert rig.read(written(7).replace(">7<", ">seven<") + EOS).arguments == {"a": "seven"}


@every_kind
def test_a_call_without_arguments_needs_no_empty_line(kind):
    rig = Rig(FAMILY, kind, functions=FUNCTIONS)
    assert rig.generate(CALLS[FAMILY].replace("\n\n", "\n")).calls == calls_of(FAMILY)


@every_kind
@pytest.mark.parametrize("content", ["a <", "See:", "<<b>"])
def test_calls_may_follow_any_text_at_once(kind, content):
    rig = Rig(FAMILY, kind, functions=FUNCTIONS)
    assert rig.generate(content + CALLS[FAMILY]) == Reply("", content, calls_of(FAMILY), "tool_calls")


def test_the_special_token_in_an_answer_can_only_begin_calls():
    rig = Rig(FAMILY, "special", prompt="</think>", functions=FUNCTIONS)
    assert rig.refused(dsml("So <|invoke")).startswith("inv")
