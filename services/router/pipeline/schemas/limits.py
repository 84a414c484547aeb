"""Refuses JSON schemas that are too large or too deep, before a worker sees them. docs/api.md states the limits.

The checks take linear time, and do not recurse.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transom.services.generation.grammars.limits import MAX_GRAMMAR_BYTES
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.schemas.references import CONTAINERS, References, Schema, Uris

MAX_VALUES = 131_072
MAX_DEPTH = 2048

# What is under these keywords is data, or a schema only for whoever refers to it. Any other keyword may hold schemas.
_WITHOUT_SUBSCHEMAS = frozenset({"$defs", "definitions", "const", "enum", "default", "examples"})
# The keys under these are the user's names, and not keywords.
_WITH_NAMED_SUBSCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies"})


class Size(NamedTuple):
    values: int
    characters: int
    has_references: bool


def check_schemas(schemas: Sequence[Schema], field: str) -> Size:
    """Raise LimitError unless the schemas, which are all those of one grammar, are within the limits."""
    size = check_size(schemas, field)
    # Without references there is no need to look: the body's parser refuses far less nesting than MAX_DEPTH.
    if size.has_references:
        uris = Uris(field)
        for schema in schemas:
            _check_depth(schema, References(schema, uris), field)
    return size


def check_grammar(grammar: str, field: str) -> None:
    """Raise LimitError if the grammar's text is too large."""
    if len(grammar.encode(errors="surrogatepass")) > MAX_GRAMMAR_BYTES:
        raise _too_large(field)


def check_size(schemas: Sequence[Schema], field: str) -> Size:
    """Stop at the first sign of excess, so that a huge schema is neither walked to its end nor written out."""
    has_references = False
    values = 0
    characters = 0
    unseen: list[Any] = list(schemas)
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, CONTAINERS):
            values += len(value)
            if values > MAX_VALUES:
                raise _refusal(field, f"the schema is over the limit of {MAX_VALUES} JSON values")
            unseen += value
            if isinstance(value, dict):
                unseen += value.values()
                has_references |= "$ref" in value
        if characters > MAX_GRAMMAR_BYTES:
            raise _too_large(field)
    return Size(values, characters, has_references)


def _check_depth(root: Schema, references: References, field: str) -> None:
    """Search depth first, where a subschema and the target of a `$ref` are each one level down.

    Each schema is entered once, and its height is kept. A reference back into the current path adds nothing, so
    a recursive definition counts once.
    """
    heights = {id(root): 0}
    path = [(root, _below(root, references))]
    heights_below = [0]
    while path:
        schema, children = path[-1]
        child = next(children, None)
        if child is None:
            path.pop()
            height = heights_below.pop() + 1
            heights[id(schema)] = height
        elif id(child) in heights:
            height = heights[id(child)]
        else:
            height = 0
            heights[id(child)] = 0
            path.append((child, _below(child, references)))
            heights_below.append(0)
        if len(path) + height > MAX_DEPTH:
            raise _refusal(field, f"the schema is over the limit of {MAX_DEPTH} levels deep, counted through $ref")
        if path:
            heights_below[-1] = max(heights_below[-1], height)


def _below(schema: Schema, references: References) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            candidates = [references.target(schema, value)]
        elif keyword in _WITHOUT_SUBSCHEMAS or not isinstance(value, CONTAINERS):
            continue
        elif isinstance(value, list):
            candidates = value
        else:
            candidates = list(value.values()) if keyword in _WITH_NAMED_SUBSCHEMAS else [value]
        yield from (candidate for candidate in candidates if isinstance(candidate, dict))


def _too_large(field: str) -> LimitError:
    return _refusal(field, f"the schema is over the limit of {MAX_GRAMMAR_BYTES} bytes")


def _refusal(field: str, problem: str) -> LimitError:
    return LimitError(f"{field}: {problem}", field)
