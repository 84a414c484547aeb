"""A client's whole schema, as those who rewrite its parts look at it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from transom import TransomError
from transom.services.router.pipeline.schemas.keywords import IN_PLACE, restrictions
from transom.services.router.pipeline.schemas.references import CONTAINERS, References, Schema, Uris

_MAX_ALIASES = 16
_COPIED_CHARACTERS_PER_STEP = 16


class TooComplexError(TransomError):
    """A budget is spent."""


class Budget:
    """Keeps work in proportion to the schema's size, whatever its references multiply."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooComplexError


class Place(NamedTuple):
    """Where a subschema is. Its pointer is written only for an error, since names can be long."""

    step: str | int
    parent: "Place | None" = None

    def below(self, *steps: str | int) -> "Place":
        place = self
        for step in steps:
            place = Place(step, place)
        return place

    def pointer(self) -> str:
        place, steps = self, []
        while place.parent is not None:
            steps.append(str(place.step).replace("~", "~0").replace("/", "~1"))
            place = place.parent
        return "/".join([str(place.step), *reversed(steps)])


class Document:
    """Resolves references, and charges `budget` for each look at a subschema."""

    def __init__(self, root: Schema, field: str, budget: Budget) -> None:
        self.root = root
        self.budget = budget
        self._field = field
        self._targets: dict[int, Any] = {}

    def target(self, schema: Schema) -> Any:
        """What the `$ref` of this part of the document leads to. None if nothing."""
        if id(schema) not in self._targets:
            self._targets[id(schema)] = self._references.target(schema, schema["$ref"])
        return self._targets[id(schema)]

    def resolve(self, schema: Any) -> Any:
        """Follow a schema that is nothing but a `$ref`."""
        for _ in range(_MAX_ALIASES):
            if not isinstance(schema, dict) or "$ref" not in schema or self.restrictions(schema).keys() != {"$ref"}:
                break
            target = self.target(schema)
            if target is None:
                break
            schema = target
        return schema

    def restrictions(self, schema: Schema) -> Schema:
        self.budget.spend(weight(schema))
        return restrictions(schema)

    def is_merged(self, schema: Schema) -> bool:
        """Whether this part of the document describes an object together with other parts, as a base class does."""
        return id(schema) in self._merged

    @cached_property
    def _merged(self) -> set[int]:
        merged = set()
        unseen = [schema for schema in _dicts_in(self.root) if _count_descriptions(schema) > 1]
        while unseen:
            schema = unseen.pop()
            if isinstance(schema, dict) and id(schema) not in merged:
                merged.add(id(schema))
                keywords = restrictions(schema)
                unseen += [member for keyword in ("allOf", "anyOf", "oneOf") for member in keywords.get(keyword, [])]
                if "$ref" in keywords:
                    unseen.append(self.target(schema))
        return merged

    @cached_property
    def _references(self) -> References:
        return References(self.root, Uris(self._field))


def _dicts_in(root: Schema) -> Iterator[Schema]:
    unseen: list[Any] = [root]
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict):
            yield value
            value = value.values()
        unseen += [child for child in value if isinstance(child, CONTAINERS)]


def _count_descriptions(schema: Schema) -> int:
    """How many schemas llguidance merges to make this one. Its own keywords count as one."""
    keywords = restrictions(schema)
    has_own = not keywords.keys() <= {"type", *IN_PLACE}
    return has_own + len(keywords.get("allOf", [])) + len(keywords.keys() & {"$ref", "anyOf", "oneOf"})


def weight(schema: Schema) -> int:
    """The steps that it takes to go through a schema's own keywords, with their patterns and constants."""
    steps = 1 + len(schema)
    for keyword, value in schema.items():
        if keyword in ("const", "enum"):
            steps += _weight_of_constant(value)
        elif keyword == "patternProperties" and isinstance(value, dict):
            steps += sum(map(len, value))
        elif isinstance(value, CONTAINERS) or (keyword == "pattern" and isinstance(value, str)):
            steps += len(value)
    return steps


def _weight_of_constant(value: Any) -> int:
    steps = 0
    unseen = [value]
    while unseen:
        value = unseen.pop()
        steps += 1 + (len(value) // _COPIED_CHARACTERS_PER_STEP if isinstance(value, str) else 0)
        if isinstance(value, CONTAINERS):
            unseen += value.values() if isinstance(value, dict) else value
    return steps
