"""Sums up which values a schema may allow. The answer can be too wide, but never too narrow."""

import re
from typing import Any, NamedTuple

from transom.services.router.pipeline.schemas.document import Budget, Document, TooComplexError, weight
from transom.services.router.pipeline.schemas.keywords import TYPES, listed_values, restrictions, type_of, types_of
from transom.services.router.pipeline.schemas.references import Schema

_MAX_DEPTH = 24
# Of a pattern without alternatives, as OpenAPI's "^x-". A character that a count follows is not certain.
_LITERAL_PREFIX = re.compile(r"\^([\w-]{1,16})(?![*+?{])[^|]*+")


class Shape(NamedTuple):
    """Values of one type."""

    type: str
    values: frozenset[Any] | None = None
    """Only for a type that holds no other values, and only if they are listed."""
    parts: tuple[Schema, ...] = ()
    """For an object: the schemas that all describe its properties."""

    def required(self) -> list[str]:
        return [name for part in self.parts for name in part.get("required", [])]

    def declared(self) -> list[str]:
        return [name for part in self.parts for name in part.get("properties", {})]


_ANYTHING = [Shape(name) for name in TYPES]


class Shapes:
    """The methods that return shapes raise TooComplexError."""

    def __init__(self, document: Document, budget: Budget) -> None:
        self.budget = budget
        self._document = document
        # The schema is kept so that its id is not reused.
        self._known: dict[int, tuple[Schema, list[Shape]]] = {}

    def of(self, schema: Any, depth: int = 0) -> list[Shape]:
        if schema is False:
            return []
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return _ANYTHING
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, _ANYTHING  # for a reference back to it
            self._known[id(schema)] = schema, self.without("", schema, depth)
        return self._known[id(schema)][1]

    def is_surely_empty(self, schema: Schema) -> bool:
        try:
            return not self.of(schema)
        except TooComplexError:
            return False

    def without(self, left_out: str, schema: Schema, depth: int = 0) -> list[Shape]:
        """The shapes that a schema would have without one of its keywords."""
        self.budget.spend(weight(schema))
        keywords = restrictions(schema)
        keywords.pop(left_out, None)
        if keywords.get("not") in ({}, True):
            return []
        parts = (keywords,) if keywords.keys() & {"properties", "required", "additionalProperties"} else ()
        shapes = [Shape(name, parts=parts if name == "object" else ()) for name in types_of(keywords)]

        values = listed_values(keywords)
        if values is not None:
            shapes = self.common(shapes, _shapes_of_values(values))
        if "$ref" in keywords:
            shapes = self.common(shapes, self.of(self._document.target(schema), depth + 1))
        for member in keywords.get("allOf", []):
            shapes = self.common(shapes, self.of(member, depth + 1))
        for union in ("anyOf", "oneOf"):
            if union in keywords:
                shapes = self.common(shapes, self._of_any(keywords[union], depth + 1))
        return shapes

    def of_property(self, shape: Shape, name: str) -> list[Shape]:
        shapes = _ANYTHING
        for part in shape.parts:
            patterns = part.get("patternProperties", {})
            self.budget.spend(sum(len(pattern) + 1 for pattern in patterns))
            is_additional = not any(_may_match(pattern, name) for pattern in patterns)
            others = part.get("additionalProperties", True) if is_additional else True
            shapes = self.common(shapes, self.of(part.get("properties", {}).get(name, others)))
        return shapes

    def common(self, some: list[Shape], others: list[Shape]) -> list[Shape]:
        self.budget.spend(1)
        if some is _ANYTHING or others is _ANYTHING:
            return others if some is _ANYTHING else some
        self.budget.spend(len(some) * len(others))
        shapes = [self._both(one, other) for one in some for other in others if one.type == other.type]
        return [shape for shape in shapes if shape.values is None or shape.values]

    def _both(self, one: Shape, other: Shape) -> Shape:
        if one.values is None or other.values is None:
            self.budget.spend(len(one.parts) + len(other.parts))
            return Shape(one.type, one.values or other.values, one.parts + other.parts)
        self.budget.spend(min(len(one.values), len(other.values)))
        return Shape(one.type, one.values & other.values)

    def _of_any(self, branches: list[Any], depth: int) -> list[Shape]:
        shapes = []
        for branch in branches:
            of_branch = self.of(branch, depth)
            self.budget.spend(len(of_branch))
            shapes += of_branch
        return shapes


def _may_match(pattern: str, name: str) -> bool:
    prefix = _LITERAL_PREFIX.fullmatch(pattern)
    return prefix is None or name.startswith(prefix[1])


def _shapes_of_values(values: list[Any]) -> list[Shape]:
    shapes = []
    scalars: dict[str, set[Any]] = {}
    for value in values:
        if isinstance(value, dict):
            properties = {name: {"const": member} for name, member in value.items()}
            exactly = {"properties": properties, "required": list(value), "additionalProperties": False}
            shapes.append(Shape("object", parts=(exactly,)))
        elif isinstance(value, list):
            shapes.append(Shape("array"))
        else:
            scalars.setdefault(type_of(value), set()).add(value)
    return shapes + [Shape(name, frozenset(members)) for name, members in scalars.items()]
