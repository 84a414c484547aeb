"""Calls that are written as Python: their values become the JSON that Python would read, and are held to schemas."""

import ast
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzing.parsers import parse_in_pieces
from support.replies import CALLS, EOS, FORMATS, FUNCTIONS, KINDS, Reply, Rig, calls_of
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.grammars import JsonSchema
from transom.services.router.pipeline.output import Function
from transom.services.router.text.formats import Call
from transom.services.router.text.parsers.arguments import ArgumentTypes
from transom.services.router.text.parsers.expected import ExpectedReply

EXPECTED = ExpectedReply(FORMATS["pythonic"], functions={"f": ArgumentTypes()})
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


def arguments_of(text):
    """They are the same whether the text comes whole, or a character at a time."""
    parsed = parse_in_pieces(EXPECTED, [text])
    assert parsed == parse_in_pieces(EXPECTED, list(text))
    _, content, [call] = parsed
    assert content == ""
    return json.loads(call.arguments)


@settings(max_examples=50)
@given(VALUES, st.text())
def test_any_value_is_read_as_python_or_the_router_writes_it(value, key):
    assert arguments_of(f"[f(a={value!r}, b={value!a})]") == {"a": value, "b": value}
    assert arguments_of(FORMATS["pythonic"].calls.write([Call("f", {key: value})])) == {key: value}


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("literal", ["[1, 2,]", "(1, (2,))", "{'a': 1,\n}", r"'\d+\.'", r'"it\'s ), f(x=1)]"', "-1e3"])
def test_pythons_other_spellings_are_understood(literal):
    assert arguments_of(f"[f( a = {literal} , )]") == json.loads(json.dumps({"a": ast.literal_eval(literal)}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["[1, 2]", "[weather](a) [now", "[[", "[]", "[(", "[other(a=1)]", "a[weatherman(1)]"])
def test_brackets_are_content_unless_they_call_a_tool(kind, text):
    assert Rig("pythonic", kind, functions=FUNCTIONS).generate(text) == Reply("", text)


@pytest.mark.parametrize("before", ["[", "[1] ", "[a", "[a(b", "[a(", "[now", "(["])
def test_a_call_is_held_to_its_schema_after_other_brackets(before):
    rig = Rig("pythonic", functions=FUNCTIONS)
    assert rig.generate(before + CALLS["pythonic"]) == Reply("", before, calls_of("pythonic"), "tool_calls")
    assert rig.refused(before + CALLS["pythonic"].replace("3", "10")).startswith("0")


def test_an_answer_may_be_a_list_too():
    rig = Rig("pythonic", functions=FUNCTIONS, constraint=JsonSchema({"type": "array"}))
    assert rig.generate("[null, 1]") == Reply("", "[null, 1]")
    assert rig.generate("[now()]").calls == [("now", "{}")]


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "string"}, ['"a\\n\\"b\\""', "'it\\'s \"é\"'"], ["7", "'a\nb'"]),
        ({"enum": ["a", "it's", None]}, ["'a'", '"a"', '"it\'s"', "None"], ["'b'", '"b"', "True"]),
        ({"type": "string", "maxLength": 2}, ['"ab"'], ['"abc"', "'abc'"]),
        ({"type": "integer"}, ["-7"], ['"7"', "7.5"]),
        ({"type": "array", "items": {"type": "boolean"}, "maxItems": 2}, ["[]", "[True, False]"], ["[1]", "[None]"]),
        ({"properties": {"k": {"const": 1}}, "required": ["k"]}, ["{'k': 1}", '{"k": 1}'], ["{}", "{'k': 2}"]),
        ({}, ["{'a': [None, 1.5, 'b'], \"c\": {}}"], ["x"]),
    ],
)
def test_values_are_held_to_their_schemas(schema, allowed, refused):
    rig = Rig("pythonic", functions=[Function("f", {"properties": {"a": schema}}, is_strict=True)])
    for literal in allowed:
        assert rig.generate(f"[f(a={literal})]").arguments == {"a": ast.literal_eval(literal)}
    for literal in refused:
        assert rig.refused(f"[f(a={literal})]{EOS}"), literal


def test_what_keywords_cannot_enforce_is_refused_or_loosened():
    parameters = {"patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False}
    with pytest.raises(ApiError, match=r"strict function f .*patternProperties"):
        Rig("pythonic", functions=[Function("f", parameters, is_strict=True)])
    assert Rig("pythonic", functions=[Function("f", parameters)]).generate("[f(ab=1)]").arguments == {"ab": 1}


def test_a_long_argument_streams():
    deltas = Rig("pythonic", functions=FUNCTIONS).deltas("[weather(city='a" + " word" * 20 + "')]" + EOS)
    assert sum(call.arguments == " word" for delta in deltas for call in delta.calls) == 20
