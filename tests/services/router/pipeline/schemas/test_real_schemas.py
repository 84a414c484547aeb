"""The schemas that pydantic and zod write, under llguidance itself.

recorded.jsonl has those of zod and of an earlier pydantic, each with its maker, its expression and a typical value.
"""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema_rs
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter, condecimal, confloat, conint, constr
from pydantic.json_schema import GenerateJsonSchema

from support.compiled_grammars import CompiledGrammar, schema_lark
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.schemas.enforceable import enforceable

RECORDED = [json.loads(line) for line in Path(__file__).with_name("recorded.jsonl").read_text().splitlines()]
WALKS = [2, pytest.param(30, marks=pytest.mark.wide)]
ODD_VALUES = [None, True, -1, 0, 0.5, 11, "", "a", "-a", "1.2.3", "a..b@c.de", [], ["a", "a"], [1], {}, {"A": 1}]
AN_ID = "6f1c2a9e-3b4d-4e5f-8a7b-0c1d2e3f4a5b"


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]


class Number(BaseModel):
    op: Literal["number"] = "number"
    value: int = 0


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Number | Sum", Field(discriminator="op")]] = Field(max_length=2)


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=2)
    sibling: "Tree | None" = Field(None, description="The next one", json_schema_extra={"x-widget": "tree"})


class Keywords(BaseModel):
    format: Path
    not_: int = Field(alias="not")
    uniqueItems: bool
    description: str = Field("none", deprecated=True, examples=[{"$ref": "#/nowhere", "not": {}}])


# Each with a typical value. pydantic accepts whatever these schemas do.
TYPES = {
    "Path": (Path, "/tmp/a b.txt"),
    "bytes": (bytes, "abc"),
    "SecretStr": (pydantic.SecretStr, "hunter2"),
    "UUID": (uuid.UUID, AN_ID),
    "UUID4": (pydantic.UUID4, AN_ID),
    "date": (datetime.date, "2024-02-29"),
    "time": (datetime.time, "23:59:59.25Z"),
    "datetime": (datetime.datetime, "2025-01-31T12:00:00+01:00"),
    "IPv4Address": (ipaddress.IPv4Address, "10.0.0.1"),
    "IPv6Address": (ipaddress.IPv6Address, "2001:db8::1"),
    "set of an enum": (set[Colour], ["green", "red"]),
    "set of booleans": (frozenset[bool], [True, False]),
    "set of a Literal": (Annotated[set[Literal[tuple("abcdefg")]], Field(min_length=1)], ["b", "e", "g"]),
    "tuple": (tuple[int, str], [1, "a"]),
    "empty tuple": (tuple[()], []),
    "open tuple": (tuple[int, ...], [1, 2, 3]),
    "dict": (Counter[str], {"any key": 1}),
    "enum keys": (dict[Colour, Cat], {"green": {"kind": "cat", "lives": 9}}),
    "Literal keys": (dict[Literal["a", "b"], list[int]], {"a": [1], "b": []}),
    "at least one enum key": (Annotated[dict[Colour, int], Field(min_length=1)], {"green": 1}),
    "keys of a length": (dict[constr(min_length=2, max_length=4), int], {"abc": 1}),
    "keys of a pattern and length": (dict[constr(pattern="^x[a-z]+$", max_length=3), int], {"xab": 1}),
    "UUID keys": (dict[uuid.UUID, int], {AN_ID: 1}),
    "date keys": (dict[datetime.date, int], {"2025-12-31": 1}),
    "Path keys": (dict[Path, int], {"a/b": 1}),
    "Literal": (Literal[1, "a", None], None),
    "discriminated union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy"}),
    "recursive union with default tags": (Sum, {"op": "sum", "terms": [{"op": "number", "value": 1}]}),
    "recursion": (Tree, {"children": [{"children": [], "sibling": None}], "sibling": None}),
    "names like keywords": (Keywords, {"format": "a", "not": 1, "uniqueItems": True, "description": "b"}),
    "int64": (conint(ge=-(2**63), le=2**63 - 1), 1234567890123456789),
    "uint64": (conint(ge=0, lt=2**64), 1234567890123456789),
    "widest float": (confloat(le=1e308), -1.5),
    "tiny bound": (confloat(gt=1e-300), 0.001),
    "multiple": (conint(multiple_of=3, ge=-9, lt=100), -6),
    "constrained string": (constr(pattern=r"^\w+\d$", min_length=3, max_length=6), "ab_1"),
    "JsonValue": (pydantic.JsonValue, {"a": [1, None]}),
    "Any": (Any, [1, "a"]),
}
# pydantic asks more of these than their schemas say.
LOOSE_TYPES = {
    "Decimal": (Decimal, "12.50"),
    "Fraction": (Fraction, "1/3"),
    "HttpUrl": (pydantic.HttpUrl, "https://example.com/a?b=c"),
    "PostgresDsn": (pydantic.PostgresDsn, "postgres://host/db"),
    "Base64Bytes": (pydantic.Base64Bytes, "aGVsbG8="),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "IPvAnyNetwork": (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
    "Pattern": (re.Pattern, "a+"),
    "int keys": (dict[int, str], {"1": "a"}),
    "keys of a pattern": (dict[constr(pattern="^a+$"), int], {"aa": 1}),
    "float multiple": (confloat(multiple_of=0.1), 0.3),
}


def label(row):
    return f"{row['maker']}: {row['expression']}"


def validator_of(schema):
    if schema.get("exclusiveMinimum") is True:  # zod writes draft 4's bounds for OpenAI, under a later draft's name
        return jsonschema_rs.Draft4Validator(schema)
    return jsonschema_rs.validator_for(schema, validate_formats=False)


def check(schema, typical, walks):
    """Return samples of what the grammar allows, all of which are valid."""
    before = json.dumps(schema)
    rewritten = enforceable(schema, "response_format")
    assert json.dumps(schema) == before
    grammar = CompiledGrammar(schema_lark(rewritten))
    validator = validator_of(schema)

    assert grammar.accepts_json(typical)
    assert CompiledGrammar(schema_lark(enforceable(schema, "tools", is_strict=False))).accepts_json(typical)
    assert [value for value in ODD_VALUES if grammar.accepts_json(value) and not validator.is_valid(value)] == []
    samples = grammar.samples(walks)
    # Chance does not hit on a word that a text must have.
    assert samples or typical in ("xa-by", "a/b/c.txt")
    assert [text for text in samples if not validator.is_valid(json.loads(text, parse_float=Decimal))] == []
    return samples


@pytest.mark.parametrize("row", [row for row in RECORDED if "target" not in row["maker"]], ids=label)
def test_a_recorded_schema_works(row):
    check(row["schema"], row["typical"], walks=2)


@pytest.mark.wide
@pytest.mark.parametrize("row", RECORDED, ids=label)
def test_a_recorded_schema_works_for_every_target_and_many_walks(row):
    check(row["schema"], row["typical"], walks=30)


@pytest.mark.parametrize("walks", WALKS)
@pytest.mark.parametrize("name", TYPES | LOOSE_TYPES)
def test_a_pydantic_type_works(name, walks):
    annotation, typical = (TYPES | LOOSE_TYPES)[name]
    adapter = TypeAdapter(annotation)
    samples = check(adapter.json_schema(), typical, walks)
    for text in samples if name in TYPES else []:
        adapter.validate_json(text)
    if adapter.json_schema(mode="serialization") != adapter.json_schema():
        check(adapter.json_schema(mode="serialization"), typical, walks)


@pytest.mark.wide
@pytest.mark.parametrize("name", TYPES)
def test_a_pydantic_type_works_as_a_strict_tool_of_the_openai_sdk(name):
    annotation, typical = TYPES[name]
    model = pydantic.create_model("Arguments", value=(annotation, Field(description="A value")))
    schema = openai.pydantic_function_tool(model)["function"]["parameters"]
    for text in check(schema, {"value": typical}, walks=30):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    "row", [row for row in RECORDED if "pydantic" in row["maker"]], ids=lambda row: row["expression"]
)
def test_a_decimal_with_lookaheads_is_held_to_its_digits(row):
    adapter = TypeAdapter(eval(row["expression"], {"Decimal": Decimal, "condecimal": condecimal}))
    as_string = row["schema"] | {"type": "string"}
    grammar = CompiledGrammar(schema_lark(enforceable(as_string, "tools")))
    assert not any(map(grammar.accepts_json, ["", ".", "-", "+.", "1a", "1.2.3"]))
    for text in grammar.samples(30):
        adapter.validate_json(text)


@pytest.mark.parametrize("mode", ["validation", "serialization"])
@pytest.mark.parametrize("limits", [{}, {"max_digits": 5, "decimal_places": 2}, {"max_digits": 4}], ids=str)
def test_a_decimal_works_with_the_pattern_that_pydantic_now_offers(limits, mode):
    class WithPattern(GenerateJsonSchema):
        def get_decimal_pattern(self, schema):
            return self.build_decimal_pattern(schema)

    check(TypeAdapter(condecimal(**limits)).json_schema(mode=mode, schema_generator=WithPattern), "12.5", walks=10)


def test_the_keys_of_an_int_enum_are_its_digits():
    adapter = TypeAdapter(dict[Level, bool])
    grammar = CompiledGrammar(schema_lark(enforceable(adapter.json_schema(), "tools")))
    assert {key for text in grammar.samples(20) for key in adapter.validate_json(text)} == set(Level)


def test_the_keys_of_a_record_of_numbers_are_their_digits():
    from_zod_4_1 = {"type": "object", "propertyNames": {"type": "number"}, "additionalProperties": {"type": "null"}}
    grammar = CompiledGrammar(schema_lark(enforceable(from_zod_4_1, "tools")))
    assert grammar.accepts_json({"12": None, "-0.5": None}) and not grammar.accepts_json({"a": None})


def test_only_days_of_the_calendar_are_dates():
    grammar = CompiledGrammar(schema_lark(enforceable(TypeAdapter(datetime.date).json_schema(), "tools")))
    for year in (0, 1, 400, 1900, 2000, 2023, 2024):
        for month, day in [(month, day) for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]:
            try:
                is_date = bool(datetime.date(year, month, day))
            except ValueError:
                is_date = False
            assert grammar.accepts_json(f"{year:04}-{month:02}-{day:02}") == is_date


def test_a_set_of_strings_is_refused_by_name_unless_the_tool_is_not_strict():
    schema = pydantic.create_model("Post", tags=(set[str], ...)).model_json_schema()
    with pytest.raises(ApiError, match="uniqueItems at #/properties/tags"):
        enforceable(schema, "tools")
    grammar = CompiledGrammar(schema_lark(enforceable(schema, "tools", is_strict=False)))
    assert grammar.accepts_json({"tags": ["a", "b"]}) and not grammar.accepts_json({"tags": [1]})
