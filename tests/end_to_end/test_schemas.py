"""The schemas that clients write, through the real router and a real worker's grammars, streamed and not."""

import json
from decimal import Decimal

import openai
import pydantic
import pytest

from support.reciting import SERVING, save_reciter, small_tokenizer
from support.servers import served
from support.templates import template_of

pytestmark = pytest.mark.wide

STRING = {"type": "string"}
# Each with the value that the model gives. A name is also the model's cue.
CASES = {
    "record?": ({"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "integer"}}, {"k": 1}),
    "optional?": ({"anyOf": [{"not": {}}, STRING]}, "here"),
    "binary?": (STRING | {"format": "binary"}, "bytes"),
    "password?": (STRING | {"format": "password"}, "secret"),
    "path?": (STRING | {"format": "path"}, "a/b.txt"),
    "decimal?": (pydantic.TypeAdapter(Decimal).json_schema(), "12.50"),
    "lookahead?": (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-0.25"),
}


def holding(schema):
    properties = {"value": schema, "held": {"const": True}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def in_its_place(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def strayer(tmp_path_factory):
    """It would end each answer with `"held": false`, which only a grammar turns into true."""
    script = {cue: json.dumps({"value": value, "held": False}) for cue, (_, value) in CASES.items()}
    tokenizer = small_tokenizer(script.values(), template_of("chatml"), "<|im_end|>")
    with served(save_reciter(tmp_path_factory.mktemp("strayer"), script, tokenizer), *SERVING) as service:
        yield service


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(strayer, request):
    def ask(cue, response_format):
        reply = strayer.client.chat.completions.create(
            model=strayer.model,
            messages=[{"role": "user", "content": cue}],
            response_format=response_format,
            temperature=0,
            stream=request.param,
        )
        parts = [chunk.choices[0].delta for chunk in reply] if request.param else [reply.choices[0].message]
        return json.loads("".join(part.content or "" for part in parts))

    return ask


def test_without_a_schema_the_model_strays(ask):
    assert ask("path?", {"type": "text"}) == {"value": "a/b.txt", "held": False}


@pytest.mark.parametrize("cue", CASES)
def test_a_schema_of_zod_or_pydantic_is_enforced_and_allows_its_values(ask, cue):
    schema, value = CASES[cue]
    assert ask(cue, in_its_place(holding(schema))) == {"value": value, "held": True}


@pytest.mark.parametrize("misplaced", [{"schema": holding(STRING)}, {"json_schema": holding(STRING)}])
def test_a_schema_that_is_a_level_too_high_is_enforced(ask, misplaced):
    assert ask("path?", {"type": "json_schema"} | misplaced) == {"value": "a/b.txt", "held": True}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems at #/properties/value"),
        ({"allOf": [{"properties": {"a": STRING}}, {"minProperties": 2}]}, "min/maxProperties"),
    ],
    ids=["by the router", "by the worker"],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name(ask, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask("path?", in_its_place(holding(schema)))
