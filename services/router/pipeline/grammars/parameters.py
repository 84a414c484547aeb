"""Takes a function's schema apart, for the formats whose arguments are not JSON and so need rules of our own."""

import re
from collections.abc import Sized
from functools import cached_property
from typing import Any, NamedTuple

from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import JSON_TYPES, json_types_of
from transom.services.router.text.parsers.arguments import ArgumentTypes

_MOST_STEPS = 256
_FREE_WORK = 4096
_WORK_PER_CHARACTER = 2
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
    def keywords_beyond_rules(self) -> set[str]:
        keywords = _BEYOND_RULES.get(self.type, set()).intersection(self.schema)
        if self.type == "string" and _has_inner_anchor(self.schema.get("pattern", "")):
            keywords.add("pattern")
        return keywords

    @property
    def members(self) -> dict[str, Any]:
        """The schema of each named member of an object that can occur."""
        unlisted = dict.fromkeys(self.required, self.other_members or {})
        members = unlisted | self.schema.get("properties", {})
        return {key: member for key, member in members.items() if member is not False}

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(self.schema.get("required", [])))

    @property
    def other_members(self) -> Any:
        """The schema of an object's other members, or False. One that lists properties must ask for others."""
        if "patternProperties" in self.schema:
            return {}
        return self.schema.get("additionalProperties", False if self.schema.get("properties") else {})


class Parameters:
    """The schema of a function's arguments, as `enforceable` returns it."""

    def __init__(self, schema: Schema, is_strict: bool) -> None:
        self.schema = schema
        self.is_strict = is_strict
        # The parser and the grammar must get the same answers, also once the work has reached its limit.
        self._shapes: dict[str, list[Shape] | None] = {}
        self._work = 0

    @cached_property
    def _most_work(self) -> int:
        """Many arguments that refer to one large definition would otherwise take quadratic time."""
        return _FREE_WORK + _WORK_PER_CHARACTER * len(str(self.schema))

    def whole(self, subschema: Schema) -> Schema:
        """Give a subschema the definitions that it needs to stand alone."""
        return subschema | {"$defs": self.schema.get("$defs", {})} if "$ref" in str(subschema) else subschema

    def shapes(self, subschema: Any) -> list[Shape] | None:
        """Split a subschema by type. None means that only as JSON can its values be held to it.

        Quotes around a bare string are not what the model has learned, so a function must be strict to get them.
        """
        key = str(subschema)
        if key not in self._shapes:
            self._shapes[key] = self._split(subschema)
        return self._shapes[key]

    def _split(self, subschema: Any) -> list[Shape] | None:
        alternatives = self._alternatives(subschema) if subschema != {} else [{}]
        if alternatives is None:
            return None if self.is_strict else self.shapes({})
        shapes = [Shape(name, schema) for schema in alternatives for name in sorted(_types(schema))]
        if self.is_strict and any(shape.type == "string" and shape.keywords_beyond_rules for shape in shapes):
            return None
        return shapes

    def objects(self) -> list[Shape] | None:
        """Return the alternatives for the arguments as a whole, or None if our rules cannot hold them to that."""
        shapes = self.shapes(self.schema)
        if shapes is None or (self.is_strict and any(shape.keywords_beyond_rules for shape in shapes)):
            return None
        return [shape for shape in shapes if shape.type == "object"]

    def argument_types(self) -> ArgumentTypes:
        """Tell a parser how to read the values that a grammar for these parameters allows."""
        by_key: dict[str, frozenset[str]] = {}
        others: frozenset[str] = frozenset()
        for shape in self.objects() or []:
            for key, member in shape.members.items():
                by_key[key] = by_key.get(key, frozenset()) | self._written_types(member)
            others |= self._written_types(shape.other_members)
        return ArgumentTypes(by_key, others or JSON_TYPES)

    def _written_types(self, subschema: Any) -> frozenset[str]:
        shapes = self.shapes(subschema)
        return JSON_TYPES - {"string"} if shapes is None else frozenset(shape.type for shape in shapes)

    def _alternatives(self, subschema: Any) -> list[Schema] | None:
        """Resolve `$ref`, `allOf` and `anyOf`, unless that takes long, or more than putting keywords side by side."""
        alternatives: list[Schema] = []
        # Each entry is an alternative so far, and the schemas that it must yet fit too.
        unresolved: list[tuple[Schema, list[Any]]] = [({}, [subschema])]
        for _ in range(_MOST_STEPS):
            if not unresolved:
                return alternatives
            merged, parts = unresolved.pop()
            if not parts:
                alternatives.append(merged)
                continue
            *parts, part = parts
            if part is False:
                continue
            if self._work > self._most_work:
                return None
            if self.is_strict and _are_in_conflict(merged, part):
                return None
            parts += part.get("allOf", [])
            if "$ref" in part:
                parts.append(self.schema["$defs"][part["$ref"].rpartition("/")[2]])
            merged = _side_by_side(merged, part)
            self._work += sum(len(value) for value in merged.values() if isinstance(value, Sized))
            if len(parts) + len(part.get("anyOf", ())) > _MOST_STEPS:
                return None
            unresolved += [(merged, [*parts, option]) for option in reversed(part.get("anyOf", []))] or [
                (merged, parts)
            ]
        return None


def _are_in_conflict(first: Schema, second: Schema) -> bool:
    """Tell whether `_side_by_side` would lose something of what the two schemas ask."""
    shared = (first.keys() & second.keys()) - {"type", "required", "properties"}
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


def _side_by_side(first: Schema, second: Schema) -> Schema:
    """Put the keywords of two schemas into one, but for those that lead to further schemas."""
    merged = {keyword: value for keyword, value in second.items() if keyword not in _APPLICATORS} | first
    if "type" in first and "type" in second:
        merged["type"] = sorted(_declared_types(first) & _declared_types(second))
    if "required" in first and "required" in second:
        merged["required"] = first["required"] + second["required"]
    if "properties" in first and "properties" in second:
        merged["properties"] = second["properties"] | first["properties"]
    return merged


def _declared_types(schema: Schema) -> set[str]:
    declared = schema.get("type", JSON_TYPES)
    types = {declared} if isinstance(declared, str) else set(declared)
    return types | {"integer"} if "number" in types else types


def _types(schema: Schema) -> set[str]:
    types = _declared_types(schema)
    listed = _listed_values(schema)
    if listed is not None:
        types.intersection_update(name for value in listed for name in json_types_of(value))
    return types - {"integer"} if "number" in types else types


def _listed_values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _has_inner_anchor(pattern: str) -> bool:
    operators = _ESCAPE_OR_CLASS.sub("x", pattern).removeprefix("^").removesuffix("$")
    return "^" in operators or "$" in operators
