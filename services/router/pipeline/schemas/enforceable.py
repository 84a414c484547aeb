"""Rewrites a client's JSON schema as one that llguidance enforces in full.

A rewrite keeps the meaning or narrows it, so that whatever the grammar allows is valid for the client.
"""

from functools import partial
from typing import Any

from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.schemas.by_type.arrays import modernize_tuple, rewrite_array
from transom.services.router.pipeline.schemas.by_type.numbers import rewrite_number
from transom.services.router.pipeline.schemas.by_type.objects import rewrite_counts, rewrite_keys
from transom.services.router.pipeline.schemas.by_type.strings import rewrite_string
from transom.services.router.pipeline.schemas.contradictions import loosen
from transom.services.router.pipeline.schemas.document import Budget, Document, Place, TooComplexError, weight
from transom.services.router.pipeline.schemas.keywords import (
    IN_PLACE,
    GiveUp,
    Subschema,
    add_condition,
    restrictions,
    types_of,
    unknown_to_draft,
)
from transom.services.router.pipeline.schemas.limits import check_schemas, check_size
from transom.services.router.pipeline.schemas.logic import allows_nothing, rewrite_logic
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.pipeline.schemas.shapes import Shapes
from transom.services.router.pipeline.schemas.unions import NO_NARROWING, Narrowing, separate

# The rewriting gets this budget, and the comparing of a oneOf's branches gets another as large.
_FREE_STEPS = 16_384
_STEPS_PER_VALUE = 16
_STEPS_PER_CHARACTER = 2
# Or long descriptions would buy a minute of work.
_MAX_STEPS = 2 << 20


def enforceable(schema: Schema, field: str, is_strict: bool = True) -> Schema:
    """Return the schema to put into a grammar. It has no annotations, and refers only to its own `$defs`.

    A keyword that cannot be enforced raises ApiError, which blames `field`. Without `is_strict` it is left out instead.
    """
    try:
        return _within_limits(schema, field, is_strict)
    except ApiError:
        if is_strict:
            raise
    return {"type": "object"} if schema.get("type") == "object" else {}


def _within_limits(schema: Schema, field: str, is_strict: bool) -> Schema:
    size = check_schemas([schema], field)
    steps = _FREE_STEPS + _STEPS_PER_VALUE * size.values + _STEPS_PER_CHARACTER * size.characters
    try:
        rewritten = _Rewriter(schema, field, is_strict, min(steps, _MAX_STEPS)).run()
    except TooComplexError:
        problem = "the schema is over the limit on how much its rewriting may grow it"
        raise LimitError(f"{field}: {problem}", field) from None
    check_size([rewritten], field)
    return rewritten


class _Rewriter:
    """Recurses as deep as the JSON is nested, which the body's parser limits. Targets of references wait in a list."""

    def __init__(self, root: Schema, field: str, is_strict: bool, steps: int) -> None:
        self._field = field
        self._is_strict = is_strict
        self._unknown_keywords = unknown_to_draft(root)
        self._document = Document(root, field, Budget(steps))
        self._shapes = Shapes(self._document, Budget(steps))
        self._definitions: dict[str, Subschema] = {}
        self._names: dict[tuple[int, Narrowing], str] = {}
        self._unwritten: list[tuple[str, Any, Place, Narrowing]] = []

    def run(self) -> Schema:
        rewritten = self._rewrite_root(self._document.root)
        if rewritten is False:
            raise ApiError(400, f"{self._field}: the schema cannot be enforced: no value fits it", self._field)
        while self._unwritten:
            name, target, place, narrowing = self._unwritten.pop()
            self._definitions[name] = self._rewrite(target, place, narrowing)
        return rewritten | {"$defs": self._definitions} if self._definitions else rewritten

    def _rewrite_root(self, root: Schema) -> Subschema:
        """A recursive model of pydantic's is only a reference. Its target takes its place, to show its properties."""
        keywords = restrictions(root)
        is_object = keywords.get("type") == "object"
        is_reference = keywords.keys() == ({"$ref", "type"} if is_object else {"$ref"})
        if not is_reference or self._document.target(root) is None:
            return self._rewrite(root, Place("#"))
        return self._rewrite(self._document.target(root), Place(root["$ref"]), Narrowing(is_object))

    def _rewrite(self, source: Any, place: Place, narrowing: Narrowing = NO_NARROWING) -> Subschema:
        give_up = partial(self._give_up, place)
        if allows_nothing(self._document.resolve(source), self._document):
            return False
        if not isinstance(source, dict):
            if source is not True:
                give_up("the value", "a schema must be an object, true or false")
            source = {}
        self._document.budget.spend(weight(source) + len(narrowing.required) + len(narrowing.forbidden))

        schema = restrictions(source, give_up)
        if not self._is_strict and schema.keys() & IN_PLACE and self._shapes.is_surely_empty(source):
            schema = {keyword: value for keyword, value in schema.items() if keyword not in IN_PLACE}
        modernize_tuple(schema)
        rewrite_logic(schema, self._document, give_up)
        self._rewrite_children(schema, place)
        if not schema.keys() & IN_PLACE and not _narrow(schema, narrowing):
            return False
        self._rewrite_applicators(schema, source, place, narrowing)

        rewrite_number(schema, give_up)
        rewrite_string(schema, give_up)
        rewrite_array(schema, source, self._document, give_up)
        rewrite_keys(schema, self._document, self._share, give_up)
        self._rewrite_counts(schema, source, give_up)
        if not self._is_strict:
            loosen(schema)
        return schema

    def _rewrite_children(self, schema: Schema, place: Place) -> None:
        """Those that describe the members of an object or an array."""
        for keyword, value in schema.items():
            if keyword in ("items", "additionalProperties"):
                schema[keyword] = self._rewrite(value, place.below(keyword))
            elif keyword in ("properties", "patternProperties"):
                schema[keyword] = {name: self._rewrite(value[name], place.below(keyword, name)) for name in value}
            elif keyword == "prefixItems":
                schema[keyword] = [self._rewrite(item, place.below(keyword, i)) for i, item in enumerate(value)]

    def _rewrite_applicators(self, schema: Schema, source: Schema, place: Place, narrowing: Narrowing) -> None:
        """Those that describe the same value. They take on its narrowing, so that no `$ref` gains a sibling."""
        for keyword in ("allOf", "anyOf"):
            if keyword in schema:
                members = enumerate(schema[keyword])
                schema[keyword] = [self._rewrite(each, place.below(keyword, i), narrowing) for i, each in members]
        if "oneOf" in schema:
            keyword, narrowings = self._separate(source, partial(self._give_up, place))
            branches = [
                self._rewrite(branch, place.below("oneOf", index), narrowing.joined(narrowings[index]))
                for index, branch in enumerate(schema["oneOf"])
            ]
            _replace_one_of(schema, keyword, branches)
        if "$ref" in schema:
            target = self._document.target(source)
            if target is None:
                self._give_up(place, "$ref", f"{schema.pop('$ref')} is not in the schema")
            else:
                schema["$ref"] = self._refer(target, Place(schema["$ref"]), narrowing)

    def _rewrite_counts(self, schema: Schema, source: Schema, give_up: GiveUp) -> None:
        """An object that is merged with others has their properties too. Only a worker sees them all to count them."""
        counts = schema.keys() & {"minProperties", "maxProperties"}
        if not counts:
            return
        if not self._document.is_merged(source):
            rewrite_counts(schema, give_up)
        elif not self._is_strict:
            for keyword in counts:
                del schema[keyword]

    def _separate(self, source: Schema, give_up: GiveUp) -> tuple[str, list[Narrowing]]:
        """Return the keyword under which the branches of a `oneOf` go on, and the narrowing of each."""
        unchanged = [NO_NARROWING] * len(source["oneOf"])
        try:
            narrowings = separate(source, self._shapes)
        except TooComplexError:
            # A worker has more time for it, and refuses it if it cannot tell the branches apart either.
            return "oneOf" if self._is_strict else "anyOf", unchanged
        if narrowings is None:
            give_up("oneOf", "a value might fit several of its branches; use anyOf if that is allowed")
        return "anyOf", narrowings or unchanged

    def _refer(self, target: Any, place: Place, narrowing: Narrowing) -> str:
        if (id(target), narrowing) not in self._names:
            name = self._define({})
            self._names[id(target), narrowing] = name
            self._unwritten.append((name, target, place, narrowing))
        return f"#/$defs/{self._names[id(target), narrowing]}"

    def _share(self, schema: Subschema) -> Subschema:
        if schema is False or schema.keys() <= {"type", "$ref"}:
            return schema
        return {"$ref": f"#/$defs/{self._define(schema)}"}

    def _define(self, schema: Schema) -> str:
        name = f"d{len(self._definitions)}"
        self._definitions[name] = schema
        return name

    def _give_up(self, place: Place, keyword: str, cause: str) -> None:
        if self._is_strict and keyword not in self._unknown_keywords:
            problem = f"the schema cannot be enforced: {keyword} at {place.pointer()}: {cause}"
            raise ApiError(400, f"{self._field}: {problem}", self._field)


def _replace_one_of(schema: Schema, keyword: str, branches: list[Subschema]) -> None:
    if keyword != "oneOf" and keyword in schema:
        del schema["oneOf"]
        add_condition(schema, {keyword: branches})
        return
    # In its place, since the order of keywords decides that of properties.
    for old in list(schema):
        value = schema.pop(old)
        schema |= {keyword: branches} if old == "oneOf" else {old: value}


def _narrow(schema: Schema, narrowing: Narrowing) -> bool:
    """Returns whether any value is left."""
    if "object" not in types_of(schema):
        return not narrowing.is_object
    if narrowing.is_object:
        schema["type"] = "object"
    if narrowing.required:
        schema["required"] = list(dict.fromkeys([*schema.get("required", []), *sorted(narrowing.required)]))
    if narrowing.forbidden:
        schema["properties"] = schema.get("properties", {}) | dict.fromkeys(sorted(narrowing.forbidden), False)
    return True
