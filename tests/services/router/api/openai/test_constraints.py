"""The fields that hold an answer to a form. A model with random weights obeys only if the grammar makes it."""

import json
import re
from dataclasses import replace

import pytest

from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.requests import CompletionBody
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.grammars import JsonSchema

SCHEMA = {
    "type": "object",
    "properties": {"rain": {"type": "boolean"}},
    "required": ["rain"],
    "additionalProperties": False,
}
FITTING = r'\{"rain": (true|false)\}'
PATHS = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]}}


def constraint(**fields):
    return parse_body(CompletionBody, json.dumps({"prompt": "Hi"} | fields).encode()).constraint()


def answer(service, path, stream, **fields):
    response = service.post(path, **PATHS[path], **fields, max_tokens=60, seed=3, stream=stream)
    assert response.status_code == 200, response.text
    bodies = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE) if stream else [response.text]
    choices = [json.loads(body)["choices"][0] for body in bodies]
    assert choices[-1]["finish_reason"] == "stop"
    return "".join(
        each["text"] if "text" in each else each.get("delta", each.get("message"))["content"] for each in choices
    )


@pytest.mark.parametrize(
    ("path", "stream"),
    [
        ("/v1/completions", False),
        ("/v1/chat/completions", True),
        pytest.param("/v1/completions", True, marks=pytest.mark.wide),
        pytest.param("/v1/chat/completions", False, marks=pytest.mark.wide),
    ],
)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": SCHEMA}}, FITTING),
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]"}}, r"\d{3}/[a-c]"),
        ({"structured_outputs": {"choice": ['a "b" | c', "Łódź\n"]}}, r'a "b" \| c|Łódź\n'),
        ({"structured_outputs": {"grammar": 'start: "x=" DIGIT\nDIGIT: /[0-9]/'}}, "x=[0-9]"),
        ({"structured_outputs": {"grammar": '\n  root ::= "x=" digit\n  digit ::= [0-9]\n'}}, "x=[0-9]"),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {"92": 100}}, r"\{\}"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FITTING),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, FITTING),
    ],
    ids=["json", "regex", "choice", "lark", "gbnf", "json_object", "schema too high", "keywords too high"],
)
def test_the_answer_has_the_form(service, path, stream, fields, pattern):
    assert re.fullmatch(pattern, answer(service, path, stream, **fields))


@pytest.mark.parametrize(
    ("kind", "value"),
    [("json", SCHEMA), ("json", json.dumps(SCHEMA)), ("regex", "a+"), ("choice", ["a"]), ("grammar", 'root ::= "a"')],
)
def test_the_older_names_mean_the_same(kind, value):
    older = constraint(**{f"guided_{kind}": value})
    newer = constraint(structured_outputs={kind: value, "disable_any_whitespace": True, "whitespace_pattern": None})
    assert (older.field, newer.field) == (f"guided_{kind}", f"structured_outputs.{kind}")
    assert older == replace(newer, field=older.field)


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "json_schema", "json_schema": {"name": "x", "strict": False, "schema": SCHEMA}}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"type": "json_schema", "description": "d", "schema": SCHEMA}}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"name": "x", "strict": True, **SCHEMA}}, SCHEMA),
        ({"type": "json_schema", "name": "x", "strict": True, "schema": SCHEMA}, SCHEMA),
        ({"type": "json_object", "json_schema": {"schema": SCHEMA}}, SCHEMA),
        ({"schema": SCHEMA}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"name": "x"}}, {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"schema": {}}}, {}),
    ],
)
def test_a_schema_is_found_wherever_clients_put_it(response_format, schema):
    assert constraint(response_format=response_format) == JsonSchema(schema, "response_format")


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {}}, {"response_format": {"type": "text", "json_schema": {}}}, {"structured_outputs": {}}],
)
def test_an_empty_wish_leaves_the_answer_free(fields):
    assert constraint(**fields) is None
    assert constraint(**fields, guided_json=SCHEMA) == JsonSchema(SCHEMA, "guided_json")


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "json_object", "properties": {}}, "properties is in the wrong place"),
        ({"type": "json_object", "value": SCHEMA}, "value is in the wrong place"),
        ({"type": "json_schema", "json_schema": {"shema": SCHEMA}}, "shema is in the wrong place"),
        (
            {"type": "json_schema", "json_schema": {"schema": SCHEMA, "required": ["a"]}},
            "required is in the wrong place",
        ),
        ({"type": "json_schema", "json_schema": {"schema": SCHEMA}, "schema": {}}, "give different schemas"),
        ({"type": "text", "schema": SCHEMA}, '"text" takes no schema'),
    ],
)
def test_a_schema_that_would_be_lost_is_a_400_that_shows_its_place(response_format, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        constraint(response_format=response_format)
    assert '"json_schema": {"name": ..., "schema": {...}}' in str(refusal.value)
    assert refusal.value.param == "response_format"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one constraint, but guided_regex and guided_choice"),
        ({"structured_outputs": {"json": {}, "json_object": True}}, "outputs.json and structured_outputs.json_object"),
        ({"guided_json": {}, "response_format": {"type": "json_object"}}, "guided_json and response_format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "whitespace_pattern is not supported"),
        ({"structured_outputs": {"disable_additional_properties": True}}, "disable_additional_properties is not"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern is not supported"),
        ({"guided_json": "{oops"}, "guided_json: invalid JSON"),
        ({"guided_json": "[1]"}, "guided_json: must be a JSON schema"),
        ({"guided_choice": [1]}, "guided_choice.0: "),
        ({"guided_grammar": "root ::= absent"}, "guided_grammar: invalid GBNF: .*absent"),
        ({"guided_grammar": "root ::= " + "(" * 5000}, "guided_grammar: invalid GBNF"),
    ],
)
def test_a_bad_constraint_is_named(fields, cause):
    with pytest.raises(ApiError, match=cause):
        constraint(**fields)


@pytest.mark.parametrize("grammar", ['root ::= "a"\n' * 257, f'root ::= "{"a" * 32768}"'], ids=["rules", "size"])
def test_gbnf_has_limits(grammar):
    with pytest.raises(LimitError, match="256 rules and 32768 characters"):
        constraint(guided_grammar=grammar)


def test_escapes_do_not_hide_the_brackets_of_a_schemas_text():
    body = json.dumps({"prompt": "Hi", "guided_json": "SCHEMA"}).replace("SCHEMA", r"\u005b" * 250_001)
    with pytest.raises(LimitError, match="the text of guided_json has over 250000 opening brackets"):
        parse_body(CompletionBody, body.encode()).constraint()


@pytest.mark.parametrize("path", PATHS)
def test_a_constraint_must_be_able_to_end(service, path):
    error = service.post(path, **PATHS[path], guided_choice=["a"], min_tokens=3).json()["error"]
    assert (error["param"], "must be able to end" in error["message"]) == ("min_tokens", True)
