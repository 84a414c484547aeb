"""Tells the keywords that restrict a value from those that only describe it."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from transom.services.router.pipeline.schemas.references import Schema

Subschema = Schema | Literal[False]
"""False allows no value."""

GiveUp = Callable[[str, str], None]
"""Takes a keyword that cannot be enforced, and why. It raises if the schema is strict; if not, the caller goes on."""

TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}

IN_PLACE = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
"""The keywords whose subschemas describe the same value as the schema that has them."""


class _Form(NamedTuple):
    name: str
    fits: Callable[[Any], bool]


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return all(name in (*TYPES, "integer") for name in as_list(value))


_ANY = _Form("anything", lambda _: True)
_BOOLEAN = _Form("true or false", lambda value: isinstance(value, bool))
_NUMBER = _Form("a number", is_number)
_BOUND = _Form("a number", lambda value: is_number(value) or isinstance(value, bool))  # draft 4 has a boolean
_COUNT = _Form("a whole number, 0 or more", lambda value: is_number(value) and value >= 0 and value == int(value))
_STRING = _Form("a string", lambda value: isinstance(value, str))
_ARRAY = _Form("an array", lambda value: isinstance(value, list))
_OBJECT = _Form("an object", lambda value: isinstance(value, dict))
_SCHEMA = _Form("a schema", lambda value: isinstance(value, dict | bool))

# By the type of value that they restrict.
_FORMS: dict[str | None, dict[str, _Form]] = {
    None: {
        "type": _Form(f"one or more of {', '.join(TYPES)} and integer", _is_types),
        "const": _ANY,
        **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf"], _ARRAY),
        **dict.fromkeys(["not", "if", "then", "else"], _SCHEMA),
        **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef"], _STRING),
    },
    "number": {
        **dict.fromkeys(["minimum", "maximum", "multipleOf"], _NUMBER),
        **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], _BOUND),
    },
    "string": {
        "contentEncoding": _ANY,
        **dict.fromkeys(["minLength", "maxLength"], _COUNT),
        **dict.fromkeys(["pattern", "format"], _STRING),
    },
    "array": {
        "items": _Form("a schema", lambda value: isinstance(value, dict | bool | list)),
        "prefixItems": _ARRAY,
        "uniqueItems": _BOOLEAN,
        **dict.fromkeys(["additionalItems", "unevaluatedItems", "contains"], _SCHEMA),
        **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], _COUNT),
    },
    "object": {
        "required": _Form("an array of names", _is_names),
        **dict.fromkeys(["properties", "patternProperties"], _OBJECT),
        **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], _OBJECT),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "propertyNames"], _SCHEMA),
        **dict.fromkeys(["minProperties", "maxProperties"], _COUNT),
    },
}
_KEYWORDS = {keyword: (type_, form) for type_, forms in _FORMS.items() for keyword, form in forms.items()}

_SINCE_2019 = frozenset(
    {"minContains", "maxContains", "dependentRequired", "dependentSchemas", "unevaluatedItems"}
    | {"unevaluatedProperties", "$recursiveRef", "$dynamicRef"}
)
_SINCE_DRAFT_7 = _SINCE_2019 | {"if", "then", "else"}
_UNKNOWN_TO_DRAFT = {
    "draft-04": _SINCE_DRAFT_7 | {"contains", "propertyNames"},
    "draft-06": _SINCE_DRAFT_7,
    "draft-07": _SINCE_2019,
    "2019-09": frozenset({"$dynamicRef"}),
}


def restrictions(schema: Schema, give_up: GiveUp = lambda keyword, cause: None) -> Schema:
    """Copy the keywords that are well-formed, and can restrict a value of the schema's types."""
    types = _possible_types(schema)
    kept = {}
    for keyword, value in schema.items():
        if keyword not in _KEYWORDS:
            continue
        restricted_type, form = _KEYWORDS[keyword]
        if restricted_type is not None and restricted_type not in types:
            continue
        if form.fits(value):
            kept[keyword] = int(value) if form is _COUNT else value
        else:
            give_up(keyword, f"it must be {form.name}")
    return kept


def _possible_types(schema: Schema) -> set[str]:
    """Those that `type` allows, and that the listed values have. If the two disagree, `type` alone decides."""
    types = set(types_of(schema) if _is_types(schema.get("type", [])) else TYPES)
    values = listed_values(schema)
    listed_types = set(map(type_of, values)) if isinstance(values, list) else types
    return types & listed_types or types


def types_of(schema: Schema) -> tuple[str, ...]:
    """The types that its `type` allows, where an integer counts as a number."""
    if "type" not in schema:
        return TYPES
    return tuple(dict.fromkeys("number" if name == "integer" else name for name in as_list(schema["type"])))


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of its `const` or `enum`, if it has either."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def add_condition(schema: Schema, condition: Schema) -> None:
    schema["allOf"] = [*schema.get("allOf", []), condition]


def unknown_to_draft(root: Schema) -> frozenset[str]:
    """The keywords that came after the draft which the schema names, and so restrict nothing in it."""
    uri = root.get("$schema")
    for draft, keywords in _UNKNOWN_TO_DRAFT.items():
        if isinstance(uri, str) and draft in uri:
            return keywords
    return frozenset()
