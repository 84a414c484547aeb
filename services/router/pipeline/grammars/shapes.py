"""Splits a schema by the types that it allows, and merges schemas that describe the same value."""

import re
from typing import Any, NamedTuple

from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import JSON_TYPES, json_types_of, to_json

_APPLICATORS = frozenset({"$ref", "$defs", "allOf", "anyOf", "oneOf"})
# The keywords that restrict each type, and that our rules do not enforce.
_BEYOND_RULES = {
    "string": {"format"},
    "array": {"prefixItems", "contains", "uniqueItems", "unevaluatedItems", "enum", "const"},
    "object": {
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies", "enum", "const"),
    },
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


class Shape(NamedTuple):
    """One of the alternatives that a schema allows, which has one type."""

    type: str
    schema: Schema

    @property
    def options(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        listed = _listed_values(self.schema)
        return None if listed is None else [value for value in listed if self.type in json_types_of(value)]

    @property
    def patterns(self) -> list[str]:
        """All that a string must match."""
        return [each["pattern"] for each in (self.schema, *self.schema.get("allOf", ())) if "pattern" in each]

    @property
    def keywords_beyond_rules(self) -> set[str]:
        keywords = _BEYOND_RULES.get(self.type, set()).intersection(self.schema)
        if self.type == "string" and any(map(_has_inner_anchor, self.patterns)):
            keywords.add("pattern")
        return keywords

    @property
    def members(self) -> dict[str, Any]:
        """The schema of each named member of an object."""
        unlisted = dict.fromkeys(self.required, self.other_members or {})
        listed: dict[str, Any] = self.schema.get("properties", {})
        return unlisted | listed

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(self.schema.get("required", [])))

    @property
    def other_members(self) -> Any:
        """The schema of an object's other members, or False. One that lists properties must ask for others."""
        if "patternProperties" in self.schema:
            fitting = [*self.schema["patternProperties"].values(), self.schema.get("additionalProperties", {})]
            return {"anyOf": fitting}
        return self.schema.get("additionalProperties", False if self.schema.get("properties") else {})


def shapes_of(schema: Schema) -> list[Shape]:
    """Split a schema that leads to no further ones, as `side_by_side` returns it."""
    return [Shape(name, schema) for name in sorted(_possible_types(schema))]


def are_in_conflict(first: Schema, second: Schema) -> bool:
    """Tell whether `side_by_side` would lose something of what the two schemas ask."""
    shared = (first.keys() & second.keys()) - {"type", "required", "properties", "pattern", "allOf"}
    has_both_properties = "properties" in first and "properties" in second
    is_closed_to_other = any(
        "additionalProperties" in one and "properties" in other for one, other in [(first, second), (second, first)]
    )
    return (
        "oneOf" in second
        or any(first[keyword] != second[keyword] for keyword in shared)
        or (has_both_properties and not first["properties"].keys().isdisjoint(second["properties"]))
        or is_closed_to_other
    )


def side_by_side(first: Schema, second: Schema) -> Schema:
    """Put the keywords of two schemas into one, but for those that lead to further schemas."""
    merged = {keyword: value for keyword, value in second.items() if keyword not in _APPLICATORS} | first
    if "type" in first and "type" in second:
        merged["type"] = sorted(_declared_types(first) & _declared_types(second))
    if "pattern" in first and "pattern" in second:
        merged["allOf"] = [*first.get("allOf", ()), {"pattern": second["pattern"]}]
    if "required" in first and "required" in second:
        merged["required"] = first["required"] + second["required"]
    if "properties" in first and "properties" in second:
        merged["properties"] = second["properties"] | first["properties"]
    return merged


def _declared_types(schema: Schema) -> set[str]:
    declared = schema.get("type", JSON_TYPES)
    types = {declared} if isinstance(declared, str) else set(declared)
    return types | {"integer"} if "number" in types else types


def _possible_types(schema: Schema) -> set[str]:
    types = _declared_types(schema)
    listed = _listed_values(schema)
    if listed is not None:
        types.intersection_update(name for value in listed for name in json_types_of(value))
    return types - {"integer"} if "number" in types else types


def _listed_values(schema: Schema) -> list[Any] | None:
    if "const" not in schema:
        return schema.get("enum")
    return [value for value in schema.get("enum", [schema["const"]]) if to_json(value) == to_json(schema["const"])]


def _has_inner_anchor(pattern: str) -> bool:
    operators = _ESCAPE_OR_CLASS.sub("x", pattern).removeprefix("^").removesuffix("$")
    return "^" in operators or "$" in operators
