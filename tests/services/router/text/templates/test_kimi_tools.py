"""Kimi's templates get their tools as its tokenizer class would hand them over."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from fuzzing.declarations import declare_tools
from support.chats import tool, user
from support.preprocessing import preprocess
from support.templates import template_of
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import ChatTemplates

TEXT = {"type": "string"}


def declaration(render, *tools, family="kimi-k2.5"):
    return render(family, user("Ask"), tools=list(tools)).partition("<|im_middle|>")[2].partition("<|im_end|>")[0]


def function(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def test_k25_gets_typescript(render):
    stop = {"type": "object", "properties": {"name": TEXT}, "additionalProperties": False}
    properties = {
        "unit": {"enum": ["km", 1, None], "default": "km"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How long\n\nAt most"},
        "to": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "stops": {"type": "array", "items": stop},
        "tags": {"type": "array", "items": TEXT | {"pattern": "^a"}, "minItems": 1},
        "dry": {"type": ["boolean", "null"], "default": True},
    }
    place = {"type": "object", "description": "Somewhere", "properties": {"at": {}}, "required": ["at"]}
    trip = function({"type": "object", "properties": properties, "required": ["unit", "to"], "$defs": {"Place": place}})
    expected = """\
# Tools

## functions
namespace functions {
// Somewhere
interface Place {
  at: any
}
type f = (_: {
  to: Place | null,
  // Default: "km"
  unit: "km" | 1 | None,
  // How long

  // At most
  // maximum: 9, minimum: 1
  days?: number,
  // Default: True
  dry?: boolean | null,
  stops?: Array<{
    name?: string,
    [k: string]: never
  }>,
  // minItems: 1
  tags?: Array<
    // pattern: ^a
    string
  >
}) => any;
// Tells the time
type now = (_: {}) => any;
}
"""
    assert declaration(render, trip, tool("now", "Tells the time")) == expected


def test_parameters_may_refer_to_themselves(render):
    declared = declaration(render, function({"properties": {"next": {"$ref": "#"}}}))
    assert "interface parameters {\n  next?: parameters\n}\ntype f = (_: parameters) => any;" in declared


def test_what_the_types_do_not_say_is_in_comments(render):
    day = {"anyOf": [TEXT | {"format": "date", "description": "When"}, {"type": "null"}]}
    declared = declaration(render, function({"properties": {"day": day}, "minProperties": 1}))
    assert "// minProperties: 1\ntype f = (_: {\n  // When\n  // format: date\n  day?: string | null\n" in declared


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else TEXT


@pytest.mark.parametrize(
    "schema",
    [{"oneOf": [TEXT]}, {"$ref": "#/definitions/A"}, {"type": [{}]}, {"anyOf": 1}, {"enum": "a"}, 7, nested(40)],
    ids=["no type", "reference", "bad type", "bad anyOf", "bad enum", "no schema", "deep"],
)
def test_a_schema_that_typescript_cannot_declare_leaves_all_tools_in_json(render, schema):
    tools = [tool("now"), tool("odd", value=schema)]
    assert json.loads(declaration(render, *tools)) == tools


def test_no_schema_makes_the_declaration_fail():
    """`make fuzz` tries many more."""
    for seed in range(100):
        list(declare_tools(random.Random(seed), None))


def test_k2_gets_json_with_sorted_keys(render):
    tools = [tool("trip", "Goes", to=TEXT, by=TEXT)]
    assert declaration(render, *tools, family="kimi-k2") == json.dumps(tools, sort_keys=True)


@pytest.mark.parametrize(
    ("family", "others", "order"),
    [("kimi-k2", [], "abcz"), ("kimi-k2.5", [], "czab"), ("kimi-k2.5", [tool("odd", value={"oneOf": [TEXT]})], "abcz")],
    ids=["K2", "K2.5", "K2.5 in JSON"],
)
def test_arguments_may_come_in_the_order_that_the_model_sees_them_in(bytewise, family, others, order):
    inner = {"type": "object", "properties": dict.fromkeys("zbca", TEXT), "required": ["z", "c"]}
    tools = [function({"properties": {"rows": {"type": "array", "items": inner}}}), *others]
    model = ServedModel("m", bytewise, ChatTemplates(bytewise, template_of(family)), 999, 9999, (bytewise.eos_token,))
    fields = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
    [job] = preprocess(model, messages=[user("Ask")], **fields).jobs
    assert "".join(re.findall(r'[ "]([abcz])["?]?:', bytewise.decode(job.prompt.tokens.tolist()))) == order

    arguments = json.dumps({"rows": [dict.fromkeys(order, "")]})
    call = f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{arguments}"
    vocabulary = LLTokenizer(bytewise.pretrained.backend_tokenizer.to_str(), eos_token=bytewise.eos_token)
    matcher = LLMatcher(vocabulary, job.grammar)
    assert matcher.consume_tokens(bytewise.encode(call, add_special_tokens=False))
