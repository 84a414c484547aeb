"""Takes a function's schema apart, for the formats whose arguments are not JSON and so need rules of our own."""

from collections.abc import Sized
from functools import cached_property
from typing import Any

from transom.services.router.pipeline.grammars.shapes import Shape, are_in_conflict, shapes_of, side_by_side
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import JSON_TYPES
from transom.services.router.text.parsers.arguments import ArgumentTypes

# Each becomes an alternative of one rule, and llguidance's parser follows at most 2,000 at a time.
_MOST_ALTERNATIVES = 512
_FREE_WORK = 4096
_WORK_PER_CHARACTER = 2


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

    def whole(self, subschema: Any) -> Schema:
        """Give a subschema the definitions that it needs to stand alone."""
        schema: Schema = {"allOf": [False]} if subschema is False else subschema
        return schema | {"$defs": self.schema.get("$defs", {})} if "$ref" in str(schema) else schema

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
        shapes = [shape for schema in alternatives for shape in shapes_of(schema)]
        if self.is_strict and any(shape.type == "string" and shape.keywords_beyond_rules for shape in shapes):
            return None
        return shapes

    def members(self, shape: Shape) -> dict[str, Any]:
        """Return the members of an object, without the optional ones that no value fits."""
        required = set(shape.required)
        return {key: each for key, each in shape.members.items() if key in required or self.shapes(each) != []}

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
            for key, member in self.members(shape).items():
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
        while unresolved:
            if self._work > self._most_work or len(alternatives) > _MOST_ALTERNATIVES:
                return None
            merged, parts = unresolved.pop()
            if not parts:
                alternatives.append(merged)
                continue
            *parts, part = parts
            if part is False:
                continue
            if self.is_strict and are_in_conflict(merged, part):
                return None
            merged = side_by_side(merged, part)
            parts += part.get("allOf", [])
            if "$ref" in part:
                parts.append(self.schema["$defs"][part["$ref"].rpartition("/")[2]])
            options = part.get("anyOf", [])
            self._work += _weight(merged) + (1 + len(parts)) * (1 + len(options))
            if self._work > self._most_work:
                return None
            branches = [[*parts, option] for option in reversed(options)] or [parts]
            unresolved += [(merged, branch) for branch in branches]
        return alternatives


def _weight(schema: Schema) -> int:
    return sum(len(value) for value in schema.values() if isinstance(value, Sized))
