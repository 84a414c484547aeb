"""Arguments that are not written as JSON are held to their schema, and come out as JSON of the right types."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from support.replies import DISTINCT_FORMATS, EOS, FORMATS, KINDS, Rig
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.output import Function
from transom.services.router.text.formats import Call

STRING = {"type": "string"}
CODE = '\n    if a < b:\n\t\tprint("</param", \'\\n\', "<think>")\n\n'
# pydantic's, for a Decimal. It is rewritten as two patterns, and llguidance cannot foresee where both end.
FOUR_DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)"
TREE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]}}}

# Each format that has rules of its own, and the kind of tokenizer that it has in the quick suite.
QUICK = {"qwen-xml": "added", "gemma": "special", "glm-4.6": None, "minimax": None, "deepseek-v4": None}
families = pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[] if kind == quick_kind else [pytest.mark.wide])
        for family, quick_kind in QUICK.items()
        for kind in KINDS
    ],
)


def rig_for(family, kind, parameters, is_strict=True, **wishes):
    return Rig(family, kind, functions=[Function("f", parameters, is_strict)], **wishes)


def written(family, **arguments):
    return FORMATS[family].calls.write([Call("f", arguments)])


def is_allowed(rig, family, **arguments):
    return rig.refused(written(family, **arguments) + EOS) == ""


# Each schema, with values that it allows and values that it does not.
VALUES = [
    (STRING, ["007", "true", "null", "", " a ", '{"a": 1}', CODE, "é\\"], []),
    ({"type": "integer", "minimum": 3}, [3, 70], [2, 3.5, "x"]),
    ({"type": "number"}, [-1.5, 0], ["x"]),
    ({"type": "boolean"}, [True, False], [1]),
    ({"type": ["string", "null"]}, [None, "nullable", "7"], []),
    ({"anyOf": [STRING, {"type": "integer"}]}, [7, "007", "7.5", "true"], []),
    ({"enum": ["a", "ab", 1, None]}, ["a", "ab", 1, None], ["b", "abc", 2]),
    ({"const": False}, [False], [True]),
    ({"type": ["string", "null"], "minLength": 6, "maxLength": 7}, ["ééééééé", None], ["ééé", "12345678"]),
    ({"type": "string", "minLength": 1, "maxLength": 5000}, ["a <b>\n</b>"], [""]),
    ({"type": "string", "pattern": "^.{2,500}$"}, ["a <b>"], ["a"]),
    ({"type": "string", "pattern": FOUR_DIGITS}, ["12.34"], ["12.345"]),
    ({"type": "string", "pattern": r"^\d+/[a-c]$"}, ["12/a"], ["12/d", "x1/a"]),
    ({"type": "string", "pattern": r"b\$"}, ["ab$c"], ["ab"]),
    ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [["a", "</parameter>"]], [[], [1], [""] * 3]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"a b": 1, "c": 2}], [{"a": "b"}]),
    ({"$ref": "#/$defs/Tree"}, [{"next": {"next": None}}], [{"next": 1}]),
    ({"allOf": [{"type": ["string", "number"]}, {"type": ["integer", "null"]}]}, [7], [7.5, "x", None]),
    ({"type": "string", "format": "date", "pattern": "^2"}, ["2024-02-29"], ["2023-02-29", "1999-01-01"]),
    ({"const": 1, "type": "string"}, [], [1, "1"]),
    ({"const": "a", "enum": ["a", "b"]}, ["a"], ["b"]),
    ({}, [1, "one", [1, {"a": None}], True], []),
]


@families
def test_values_are_held_to_their_schemas_and_typed_by_them(family, kind):
    properties = {f"p{index}": schema for index, (schema, _, _) in enumerate(VALUES)}
    rig = rig_for(family, kind, {"properties": properties, "$defs": {"Tree": TREE}})
    for key, (_, allowed, refused) in zip(properties, VALUES, strict=True):
        for value in allowed:
            expected = json.dumps({key: value}, ensure_ascii=False)
            assert rig.generate(written(family, **{key: value})).calls == [("f", expected)]
        for value in refused:
            assert not is_allowed(rig, family, **{key: value}), (key, value)


@pytest.mark.parametrize("family", ["qwen-xml", "gemma"])
def test_pythons_literals_are_understood(family):
    rig = rig_for(family, "special", {"properties": {"a": {"type": "boolean"}, "b": {"type": ["string", "null"]}}})
    text = written(family, a=True, b=None).replace("true", "True").replace("null", "None")
    assert rig.generate(text).arguments == {"a": True, "b": None}


@pytest.mark.parametrize("family", ["qwen-xml", "gemma"])
def test_arguments_come_in_any_order_each_once_and_the_required_ones_all(family):
    rig = rig_for(family, "special", {"properties": dict.fromkeys("cab", STRING), "required": ["c"]})
    assert rig.generate(written(family, a="1", b="2", c="3")).arguments == {"a": "1", "b": "2", "c": "3"}
    assert is_allowed(rig, family, c="")
    assert not is_allowed(rig, family, a="", b="")
    assert not is_allowed(rig, family, c="", d="")
    assert rig.refused(written(family, c="", z="").replace("z", "c"))


@pytest.mark.parametrize(("required", "optional"), [(70, 2), (2, 70)])
def test_a_function_may_have_more_arguments_than_a_rule_has_bits(required, optional):
    keys = [f"k{index:02}" for index in range(required + optional)]
    rig = rig_for("gemma", "special", {"properties": {key: {"const": 1} for key in keys}, "required": keys[:required]})
    assert is_allowed(rig, "gemma", **dict.fromkeys(keys, 1))
    assert is_allowed(rig, "gemma", **dict.fromkeys(keys[:required], 1))
    assert not is_allowed(rig, "gemma", **dict.fromkeys(keys[1:], 1))


@pytest.mark.parametrize(("family", "bare"), [("qwen-xml", "10.0.0.1"), ("gemma", '<|"|>10.0.0.1<|"|>')])
def test_a_format_that_only_json_has_is_enforced_in_quotes_if_the_function_is_strict(family, bare):
    parameters = {"properties": {"host": STRING | {"format": "ipv4"}}}
    text = written(family, host="10.0.0.1")
    assert rig_for(family, "special", parameters, is_strict=False).generate(text).arguments == {"host": "10.0.0.1"}
    strict = rig_for(family, "special", parameters)
    assert strict.generate(text.replace(bare, '"10.0.0.1"')).arguments == {"host": "10.0.0.1"}
    assert strict.refused(text.replace(bare, '"10.0.0.300"'))


def test_what_tags_cannot_enforce_is_refused_loosened_or_written_as_json():
    parameters = {"patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False}
    with pytest.raises(ApiError, match=r"strict function f .*patternProperties"):
        rig_for("qwen-xml", "special", parameters)
    loose = rig_for("qwen-xml", "special", parameters, is_strict=False)
    assert loose.generate(written("qwen-xml", ab=1)).arguments == {"ab": 1}
    required = rig_for("qwen-xml", "special", parameters, mode="required")
    assert required.generate(written("hermes", ab=1)).arguments == {"ab": 1}
    assert not is_allowed(required, "hermes", b=1)


def test_an_argument_that_only_a_pattern_names_is_typed_by_that():
    parameters = {"patternProperties": {"^[A-Z]+$": STRING}, "additionalProperties": False}
    rig = rig_for("qwen-xml", "special", parameters, is_strict=False)
    assert rig.generate(written("qwen-xml", PORT="80")).arguments == {"PORT": "80"}


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma", "deepseek-v4"])
def test_a_long_argument_streams(family):
    rig = rig_for(family, "special", {"properties": {"text": {"type": ["string", "null"]}}})
    deltas = rig.deltas(written(family, text="none" + " word" * 20) + EOS)
    assert sum(call.arguments == " word" for delta in deltas for call in delta.calls) == 20


@pytest.mark.wide
def test_many_arguments_that_share_a_large_definition_take_bounded_work():
    sharing = {f"p{index}": {"$ref": "#/$defs/Large", "minLength": index} for index in range(5000)}
    parameters = {"properties": sharing, "$defs": {"Large": {"enum": [f"value {index}" for index in range(50_000)]}}}
    with pytest.raises(ApiError, match="over the limit"):
        rig_for("qwen-xml", "text", parameters)
    loose = rig_for("qwen-xml", "text", parameters, is_strict=False)
    assert loose.read(written("qwen-xml", p4999="any") + EOS).arguments == {"p4999": "any"}


BOUNDED = {
    "type": "object",
    "properties": {
        "name": STRING | {"maxLength": 3},
        "code": STRING | {"pattern": "^[0-9]{2}$"},
        "unit": {"enum": ["m", "km", None]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 20}, "maxItems": 2},
        "inner": {
            "type": "object",
            "properties": {"odd: key": {"type": "boolean"}, "host": STRING | {"format": "ipv4"}},
            "required": ["host"],
            "additionalProperties": False,
        },
    },
    "required": ["name", "unit"],
    "additionalProperties": False,
}


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", DISTINCT_FORMATS)
def test_whatever_the_grammar_allows_is_a_call_that_fits_the_schema(family, kind):
    without_thought = replace(FORMATS[family], splits_thought=False)
    rig = Rig(without_thought, kind, functions=[Function("f", BOUNDED)], mode="required")
    rng = random.Random(0)
    for _ in range(10):
        reply = rig.read(rig.random_reply(rng))
        assert reply.calls and (reply.content, reply.finish) == ("", "tool_calls")
        for _, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), BOUNDED)
