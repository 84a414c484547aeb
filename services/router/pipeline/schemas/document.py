"""A client's whole schema, as those who rewrite its parts look at it."""

from functools import cached_property
from typing import Any

from transom import TransomError
from transom.services.router.pipeline.schemas.keywords import restrictions
from transom.services.router.pipeline.schemas.references import References, Schema, Uris

_MAX_ALIASES = 16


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


class Document:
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

    @cached_property
    def _references(self) -> References:
        return References(self.root, Uris(self._field))


def weight(schema: Schema) -> int:
    """The steps that it takes to go through a schema's own keywords."""
    return 1 + len(schema) + sum(len(value) for value in schema.values() if isinstance(value, list))
