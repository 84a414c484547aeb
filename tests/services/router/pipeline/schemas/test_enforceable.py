"""What `enforceable` refuses, what it leaves out, and that it is right and bounded for any schema."""

import json
import random
import sys
from decimal import Decimal

import jsonschema_rs
import pytest
from llguidance import LLMatcher

from support.compiled_grammars import CompiledGrammar, schema_lark
from support.hostile_schemas import LINKS, STRING, chained_definitions, doubling_definitions, long_description
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.schemas.enforceable import enforceable

INTEGER = {"type": "integer"}
THREE_OPTIONAL = {"type": "object", "properties": dict.fromkeys("abc", INTEGER)}


def compiled(schema, is_strict=True):
    return CompiledGrammar(schema_lark(enforceable(schema, "tools", is_strict)))


def holding(schema):
    return {"type": "object", "properties": {"a/b": schema, "n": INTEGER}, "required": ["a/b"]}


def having(name, **others):
    return {"properties": {name: INTEGER}, "required": [name]} | others


@pytest.mark.parametrize(
    ("schema", "keyword", "value"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
        ({"type": "array", "contains": INTEGER}, "contains", [1]),
        ({"not": {"const": 1}}, "not", 2),
        ({"if": STRING, "then": {"minLength": 1}}, "if", 1),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired", {}),
        ({"allOf": [THREE_OPTIONAL], "unevaluatedProperties": False}, "unevaluatedProperties", {"a": 1}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, "oneOf", 3),
        ({"oneOf": [having("a"), having("a")]}, "oneOf", {"a": 1}),
        (THREE_OPTIONAL | {"minProperties": 2}, "minProperties", {"a": 1, "c": 2}),
        (THREE_OPTIONAL | {"maxProperties": 2}, "maxProperties", {"a": 1, "c": 2}),
        ({"propertyNames": {"not": {"const": "a"}}}, "propertyNames", {"b": 1}),
        ({"patternProperties": {"^(?!a)": INTEGER}, "additionalProperties": False}, "patternProperties", {"b": 1}),
        (STRING | {"pattern": r"(a)\1"}, "pattern", "aa"),
        (STRING | {"pattern": "("}, "pattern", "("),
        (STRING | {"pattern": "(?i)^a.*(?<!b)$"}, "pattern", "a"),
        (STRING | {"pattern": "(?!a)" * 65}, "pattern", "b"),
        ({"multipleOf": 0.07}, "multipleOf", 0.14),
        ({"multipleOf": 0}, "multipleOf", 0),
        ({"const": 2**53 + 1}, "const", 2**53 + 1),
        ({"enum": [10**400]}, "enum", 1),
        ({"minimum": 1e30}, "minimum", 10**31),
        ({"$ref": "#/nowhere"}, r"\$ref", 1),
        ({"$ref": "other.json"}, r"\$ref", 1),
        ({"type": "str"}, "type", "a"),
        ({"type": "object", "required": True}, "required", {}),
        ({"maxLength": "3"}, "maxLength", "abc"),
        ("string", "the value", "a"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name_and_place_or_alone_left_out(schema, keyword, value):
    with pytest.raises(ApiError, match=f"tools: .* enforced: {keyword} at #/properties/a~1b: ") as refusal:
        enforceable(holding(schema), "tools")
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
    grammar = compiled(holding(schema), is_strict=False)
    assert grammar.accepts_json({"a/b": value, "n": 1})
    assert not grammar.accepts_json({"a/b": value, "n": "1"})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"not": {"type": "null"}}, [1, "a", {}], [None]),
        ({"type": "object", "not": {"required": ["a"]}}, [{"b": 1}], [{"a": 1}]),
        (THREE_OPTIONAL | {"unevaluatedProperties": False}, [{"a": 1}], [{"d": 1}]),
        (THREE_OPTIONAL | {"minProperties": 1}, [{"b": 1}, {"a": 1, "c": 1}], [{}]),
        (THREE_OPTIONAL | {"maxProperties": 1}, [{}, {"c": 1}], [{"a": 1, "c": 1}]),
        (THREE_OPTIONAL | {"maxProperties": 3}, [{"a": 1, "b": 1, "c": 1}], [dict.fromkeys("abcd", 1)]),
        (THREE_OPTIONAL | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}, {"a": 1, "b": 1}]),
        (THREE_OPTIONAL | {"propertyNames": {"pattern": "^[ax]"}}, [{"a": 1, "x": "y"}], [{"b": 1}, {"a": "y"}]),
        ({"propertyNames": {"anyOf": [{"const": "a.b"}, {"maxLength": 1}]}}, [{"a.b": 1, "c": 1}], [{"a-b": 1}]),
        ({"propertyNames": INTEGER}, [{"-12": 1}], [{"a": 1}, {"1.5": 1}]),
        ({"propertyNames": False}, [{}], [{"a": 1}]),
        ({"oneOf": [having("a"), having("b")]}, [{"a": 1}, {"b": 1}], [1, {"a": 1, "b": 1}]),
        ({"oneOf": [having("z")]} | having("a"), [{"z": 1, "a": 1}], [{"z": 1}]),
        ({"anyOf": [INTEGER, STRING], "oneOf": [STRING, {"type": "null"}]}, ["a"], [1, None]),
        ({"items": [STRING], "additionalItems": False}, [["a"]], [[1], ["a", "b"]]),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [STRING]}, [["a", 1]], [[1]]),
        (INTEGER | {"minimum": 1, "anyOf": [{}], "exclusiveMinimum": True}, [2], [1]),
        (INTEGER | {"maximum": 2**53 + 3}, [2**53], [2**53 + 4]),
        (STRING | {"maxLength": 2**53, "minLength": 1.0}, ["a"], [""]),
        (STRING | {"format": "date", "pattern": "^2024"}, ["2024-01-01"], ["2024", "2025-01-01"]),
        ({"$defs": {"no": {"not": {}}}, "properties": {"a": {"$ref": "#/$defs/no"}}}, [{"b": 1}], [{"a": 1}]),
        ({"const": {"not": {}, "format": "x"}}, [{"not": {}, "format": "x"}], [{}]),
    ],
)
def test_a_rewrite_keeps_the_meaning(schema, valid, invalid):
    grammar = compiled(schema)
    assert [value for value in valid + invalid if grammar.accepts_json(value)] == valid


def closed(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


EXTENSIBLE = {"patternProperties": {"^x-": {}}}
SOME_OF_A = {"type": "object", "properties": {"a": INTEGER}, "minProperties": 1}
TAGGED = [closed("x", tag={"const": 1}, x=INTEGER), closed("y", tag={"const": 2}, y=INTEGER)]
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [STRING, closed("url", url=STRING, kind={"enum": ["git"]})]}, [{"url": "a"}, "a"], [{}]),
        ({"oneOf": TAGGED}, [{"x": 1}, {"tag": 2, "y": 1}], [{"tag": 1, "y": 1}]),
        ({"oneOf": [closed("tag", tag={"const": "a"}), closed(tag={"const": "b"})]}, [{}], [{"tag": "c"}]),
        (
            {"oneOf": [closed("a", a=INTEGER) | EXTENSIBLE, closed("a", "b", a=INTEGER, b=INTEGER) | EXTENSIBLE]},
            [{"a": 1, "x-y": 1}, {"a": 1, "b": 1}],
            [{"b": 1}],
        ),
        ({"$defs": {"A": SOME_OF_A}, "allOf": [{"$ref": "#/$defs/A"}, closed("b", b=INTEGER)]}, [{"b": 1}], [{}]),
        ({"allOf": [SOME_OF_A, {"required": ["a"]}]}, [{"a": 1, "b": 1}], [{}]),
        (SOME_OF_A | {"anyOf": [{"required": ["a"]}, {"required": ["c"]}]}, [{"c": 1}], [{"b": 1}]),
        ({"enum": [1], "properties": {"a": {"oneOf": [INTEGER, INTEGER]}}}, [1], [{}]),
        (DRAFT_7 | {"definitions": {"a": STRING}, "items": {"$id": "b", "$ref": "#/definitions/a"}}, [["a"]], [[1]]),
        ({"$id": "my://Host/a", "$defs": {"b": STRING | {"$id": "b"}}, "$ref": "my://host/b"}, ["a"], [1]),
        (STRING | {"contentEncoding": "base64", "format": "uri"}, ["data:image/png;base64,aGk="], ["aGk="]),
        (STRING | {"contentEncoding": "base64", "enum": ["x"]}, ["x"], ["aGk="]),
        (STRING | {"format": "time", "pattern": r"^10:.*$"}, ["10:00:00Z"], ["10:00:00"]),
        (STRING | {"pattern": r"^{1}(?P<a.b>\pl)(b$){1}"}, ["ab"], ["abb"]),
        ({"enum": [sys.float_info.max, 1]}, [1], [2]),
    ],
)
def test_a_schema_that_llguidance_takes_as_it_is_keeps_its_values(schema, valid, invalid):
    for grammar in (CompiledGrammar(schema_lark(schema)), compiled(schema)):
        assert [value for value in valid + invalid if grammar.accepts_json(value)] == valid


def test_a_discriminator_is_required_though_the_branches_differ_without_it():
    grammar = compiled({"oneOf": TAGGED, "discriminator": {"propertyName": "tag"}})
    assert grammar.accepts_json({"tag": 1, "x": 1}) and not grammar.accepts_json({"x": 1})


@pytest.mark.parametrize("pattern", ["^b", "^bc?", "^x|b", "b"])
def test_a_key_that_a_pattern_may_allow_does_not_tell_branches_apart(pattern):
    branches = [closed() | {"patternProperties": {pattern: {}}}, closed("b", b=INTEGER)]
    with pytest.raises(ApiError, match="oneOf at #"):
        enforceable({"oneOf": branches}, "tools")


def test_the_count_of_a_merged_object_is_left_out_unless_it_is_strict():
    grammar = compiled({"allOf": [THREE_OPTIONAL, {"minProperties": 2}]}, is_strict=False)
    assert grammar.accepts_json({"a": 1, "b": 1}) and not grammar.accepts_json({"a": 1, "b": "1"})


@pytest.mark.parametrize(
    "idle",
    [
        {"title": 1, "description": "a", "default": {"not": 1}, "examples": [{"$ref": "#/no"}], "x-unknown": {"if": 1}},
        {"x-guidance": {"lenient": True}, "nullable": True, "$id": "urn:a", "deprecated": True},
        *({"format": name} for name in ("binary", "password", "path")),
        {"uniqueItems": True, "required": True, "propertyNames": {"not": {}}},
        {"if": INTEGER, "then": True, "not": False},
        {"$defs": {"unused": {"not": STRING}}},
        {"$schema": "http://json-schema.org/draft-06/schema#", "if": STRING, "then": False},
    ],
)
def test_what_restricts_nothing_is_left_out(idle):
    assert enforceable(STRING | idle, "tools") == STRING


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "enum": ["1", "2"]}, 1),
        ({"type": "array", "items": STRING, "enum": ["a"]}, ["a"]),
        ({"enum": []}, 1),
        (INTEGER | {"anyOf": [STRING]}, 1),
        (INTEGER | {"minimum": 2, "maximum": 1}, 1),
        (STRING | {"minLength": 2, "maxLength": 1}, "a"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, {"a": 1}),
        ({"not": {}}, 1),
        ({"patternProperties": {"a": INTEGER, "b": INTEGER}}, {"ab": 1}),
        ({"$ref": "#", "type": "object"}, None),
    ],
)
def test_a_schema_that_is_not_strict_compiles_though_it_contradicts_itself(schema, value):
    assert LLMatcher.validate_grammar(schema_lark(holding(schema)))
    grammar = compiled(holding(schema), is_strict=False)
    assert grammar.accepts_json({"a/b": value}) is (value is not None)


def test_a_refusal_in_a_definition_names_that():
    with pytest.raises(ApiError, match=r"contains at #/\$defs/List/items"):
        enforceable({"$defs": {"List": {"items": {"contains": {}}}}, "items": {"$ref": "#/$defs/List"}}, "tools")


@pytest.mark.parametrize("root_type", [{}, {"type": "object"}])
def test_each_property_can_be_lifted_out_with_the_definitions(root_type):
    node = {"type": "object", "properties": {"next": {"$ref": "#"}, "same": {"$ref": "#/$defs/Node/properties/next"}}}
    schema = enforceable(root_type | {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}, "tools")
    grammar = CompiledGrammar(schema_lark(schema["properties"]["same"] | {"$defs": schema["$defs"]}))
    assert grammar.accepts_json({"next": {"same": {}}}) and not grammar.accepts_json({"next": 1})


def nested(link, depth):
    schema = STRING
    for _ in range(depth):
        schema = link(schema)
    return schema


@pytest.mark.wide
def test_long_chains_deep_nesting_and_wide_unions_are_rewritten():
    for keyword, link in LINKS.items():
        assert len(enforceable(chained_definitions(1000, keyword), "tools")["$defs"]) == 1000
        assert enforceable(nested(link, 200 if keyword in ("items", "additionalProperties") else 100), "tools")
    assert len(json.dumps(enforceable(doubling_definitions(), "tools"))) < 8000
    constants = [{"const": index} for index in range(5000)]
    assert enforceable({"oneOf": constants}, "tools") == {"anyOf": constants}
    tagged = [{"type": "object", "properties": {"kind": constant}, "required": ["kind"]} for constant in constants]
    assert enforceable({"oneOf": tagged}, "tools") == {"anyOf": tagged}


def test_branches_that_are_too_many_to_compare_are_left_to_the_compiler():
    branches = [having(f"p{index}", type="object", additionalProperties=False) for index in range(2000)]
    assert enforceable({"oneOf": branches}, "tools") == {"oneOf": branches}
    assert enforceable({"oneOf": branches}, "tools", is_strict=False) == {"anyOf": branches}


@pytest.mark.parametrize(
    ("make_schema", "cause"),
    [
        (chained_definitions, "levels deep"),
        (long_description, "4194304 bytes"),
        pytest.param(
            lambda: {"prefixItems": [STRING | {"format": "date-time"}] * 20_000},
            "4194304 bytes",
            marks=pytest.mark.wide,
        ),
        (
            lambda: {
                "$defs": {"names": {"enum": [f"n{index}" for index in range(500)]}},
                "prefixItems": [{"propertyNames": {"$ref": "#/$defs/names"}} for _ in range(500)],
            },
            "rewriting may grow",
        ),
        (
            lambda: {
                "$defs": {"name": {"pattern": "a" * 5000}},
                "prefixItems": [{"propertyNames": {"$ref": "#/$defs/name"}} for _ in range(100)],
            },
            "rewriting may grow",
        ),
        (lambda: {"propertyNames": {"anyOf": [{"$ref": "#/propertyNames"}]}}, "rewriting may grow"),
        (lambda: {"prefixItems": [{"pattern": "a" * (1 << 20)}] * 3}, "rewriting may grow"),
    ],
    ids=["depth", "size", "size once rewritten", "copies", "copies of a pattern", "circle", "3 MiB of patterns"],
)
def test_a_schema_over_a_limit_is_refused_or_held_only_to_its_type(make_schema, cause):
    schema = make_schema()
    with pytest.raises(LimitError, match=cause):
        enforceable(schema, "tools")
    assert enforceable(schema | {"type": ["object", "array"]}, "tools", is_strict=False) == {}


def test_arguments_over_a_limit_are_still_an_object():
    assert enforceable(long_description(), "tools", is_strict=False) == {"type": "object"}


def random_schema(chance, depth, refers=True):
    """Its names and values are few, so that its keywords often bear on each other."""

    def child():
        return random_schema(chance, depth - 1, refers) if chance.random() < 0.95 else chance.random() < 0.5

    def some(population, most=2):
        return chance.sample(population, chance.randint(1, most))

    values = ["a", "b", "ab", 0, 1, 2.5, True, None]
    makers = {
        "type": lambda: some(["object", "object", "array", "string", "integer", "number", "null"], 1)[0],
        "enum": lambda: some(values, 3),
        "const": lambda: chance.choice(values),
        "required": lambda: some("abc"),
        "pattern": lambda: chance.choice(["^[ab]+$", "^(?!a)", "^(?=.*b)a"]),
        "uniqueItems": lambda: True,
        **{
            keyword: lambda: chance.randint(0, 2)
            for keyword in ("minimum", "exclusiveMaximum", "maxLength", "minItems", "minProperties", "maxProperties")
            if chance.random() < 0.3
        },
    }
    if refers:
        makers["$ref"] = lambda: "#/$defs/shared"
    if depth:
        makers |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], child)
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [child() for _ in some("abc")])
        makers["properties"] = lambda: {name: child() for name in some("abc")}
    favourites = [keyword for keyword in ("type", "properties", "required", "oneOf") if keyword in makers]
    return {keyword: makers[keyword]() for keyword in some([*makers, *favourites * 3], 4)}


def is_unambiguous(text):
    """A grammar cannot keep a key from coming twice."""
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return all(len(dict(pairs)) == len(pairs) for pairs in objects)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.wide)])
def test_whatever_the_grammar_of_a_random_schema_allows_is_valid(count):
    checked = 0
    for seed in range(count):
        chance = random.Random(seed)
        schema = random_schema(chance, depth=2) | {"$defs": {"shared": random_schema(chance, depth=1, refers=False)}}
        enforceable(schema, "tools", is_strict=False)
        try:
            lark = schema_lark(enforceable(schema, "tools"))
        except ApiError:
            continue
        if LLMatcher.validate_grammar(lark):
            continue
        validator = jsonschema_rs.Draft202012Validator(schema)
        for text in filter(is_unambiguous, CompiledGrammar(lark).samples(5)):
            is_valid = validator.is_valid(json.loads(text, parse_float=Decimal))
            # Numbers under propertyNames are taken for their digits, which JSON Schema does not do.
            assert is_valid or has_numbers_as_names(schema), (seed, schema, text)
            checked += 1
    assert checked > count


def has_numbers_as_names(schema):
    names = json.dumps(schema).partition("propertyNames")[2]
    return bool(names) and any(sign in names + json.dumps(schema["$defs"]) for sign in ("0", "1", "integer", "number"))


@pytest.mark.parametrize(
    "reference",
    [
        "http://json-schema.org/draft-04/schema#/definitions/positiveIntegerDefault0",
        "http://json-schema.org/draft-07/schema#/definitions/nonNegativeIntegerDefault0",
        "https://json-schema.org/draft/2020-12/meta/validation#/$defs/nonNegativeIntegerDefault0",
    ],
)
def test_a_reference_may_lead_into_a_drafts_metaschema(reference):
    grammar = compiled(holding({"$ref": reference}))
    assert grammar.accepts('{"a/b": 3}') and not grammar.accepts('{"a/b": -3}')
    with pytest.raises(ApiError, match="is not in the schema"):
        compiled(holding({"$ref": reference.replace("draft", "drift")}))
