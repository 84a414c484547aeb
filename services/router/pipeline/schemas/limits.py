"""Refuses JSON schemas that are too large or too deep, before a worker sees them. docs/api.md states the limits.

The checks take linear time, and do not recurse.
"""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urljoin

from transom.services.generation.grammars.limits import MAX_GRAMMAR_BYTES
from transom.services.router.errors import ApiError

MAX_VALUES = 131_072
MAX_DEPTH = 2048
MAX_URIS = 8192
MAX_URI_CHARACTERS = 1024

Schema = dict[str, Any]
_CONTAINERS = (dict, list)

# What is under these keywords is data, or a schema only for whoever refers to it. Any other keyword may hold schemas.
_WITHOUT_SUBSCHEMAS = frozenset({"$defs", "definitions", "const", "enum", "default", "examples"})
# The keys under these are the user's names, and not keywords.
_WITH_NAMED_SUBSCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies"})
# It is never fetched. Relative URIs need a base whose scheme `urljoin` knows.
_DEFAULT_BASE = "file:///"


def check_schemas(schemas: Sequence[Schema], field: str) -> None:
    """Raise ApiError unless the schemas, which are all those of one grammar, are within the limits."""
    has_references = _check_size(schemas, field)
    if not has_references:
        return  # The body's parser refuses far less nesting than MAX_DEPTH.
    uris = _Uris(field)
    for schema in schemas:
        _check_depth(schema, _References(schema, uris), field)


def check_grammar(grammar: str, field: str) -> None:
    """Raise ApiError if the grammar's text, which is ASCII, is too large."""
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise _too_large(field)


def _check_size(schemas: Sequence[Schema], field: str) -> bool:
    """Stop at the first sign of excess, so that a huge schema is neither walked to its end nor written out.

    Returns whether there is any `$ref`.
    """
    has_references = False
    values = 0
    characters = 0
    unseen: list[Any] = list(schemas)
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, _CONTAINERS):
            values += len(value)
            if values > MAX_VALUES:
                raise _refusal(field, f"the schema is over the limit of {MAX_VALUES} JSON values")
            unseen += value
            if isinstance(value, dict):
                unseen += value.values()
                has_references |= "$ref" in value
        if characters > MAX_GRAMMAR_BYTES:
            raise _too_large(field)
    return has_references


def _check_depth(root: Schema, references: "_References", field: str) -> None:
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


def _below(schema: Schema, references: "_References") -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            candidates = [references.target(schema, value)]
        elif keyword in _WITHOUT_SUBSCHEMAS or not isinstance(value, _CONTAINERS):
            continue
        elif isinstance(value, list):
            candidates = value
        else:
            candidates = list(value.values()) if keyword in _WITH_NAMED_SUBSCHEMAS else [value]
        yield from (candidate for candidate in candidates if isinstance(candidate, dict))


class _Uris:
    """Resolves URIs against their bases. That costs far more than all else here, so it has limits of its own."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._resolved: dict[tuple[str, str], str] = {}

    def resolve(self, base: str, reference: str) -> tuple[str, str]:
        """Return the URI of the resource that is meant, and the fragment."""
        relative, _, fragment = reference.partition("#")
        if not relative:
            return base, fragment
        if (base, relative) not in self._resolved:
            self._resolved[base, relative] = self._join(base, relative)
        return self._resolved[base, relative], fragment

    def _join(self, base: str, relative: str) -> str:
        if len(self._resolved) >= MAX_URIS or max(len(base), len(relative)) > MAX_URI_CHARACTERS:
            limit = f"{MAX_URIS} URIs, of {MAX_URI_CHARACTERS} characters each"
            raise _refusal(self._field, f"the schema's $id and $ref are over the limit of {limit}")
        try:
            return urljoin(base, relative)
        except ValueError:
            return relative


class _References:
    """Finds what a `$ref` in one schema means: by JSON pointer, by anchor, or by `$id`."""

    def __init__(self, root: Schema, uris: _Uris) -> None:
        self._uris = uris
        self._bases: dict[int, str] = {}
        # By URI and anchor. A whole resource has the empty anchor.
        self._named = {(_DEFAULT_BASE, ""): root}
        # Only draft 4 spells `$id` without the dollar. In later ones, `id` means nothing.
        draft = root.get("$schema")
        self._id_keyword = "id" if isinstance(draft, str) and "draft-04" in draft else "$id"

        unseen: list[tuple[Any, str]] = [(root, _DEFAULT_BASE)]
        while unseen:
            value, base = unseen.pop()
            if isinstance(value, dict):
                base = self._register(value, base)
                value = value.values()
            unseen += [(child, base) for child in value if isinstance(child, _CONTAINERS)]

    def target(self, schema: Schema, reference: str) -> Any:
        """What `reference`, which stands in `schema`, leads to. None if nothing, which the compiler then reports."""
        uri, fragment = self._uris.resolve(self._bases[id(schema)], reference)
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        value: Any = self._named.get((uri, ""))
        for segment in _segments(fragment):
            value = _member(value, segment)
            if value is None:
                break
        return value

    def _register(self, schema: Schema, base: str) -> str:
        """Note the names that a schema gives itself, and return the base of the references in it."""
        identifier = schema.get(self._id_keyword)
        if isinstance(identifier, str):
            base, anchor = self._uris.resolve(base, identifier)
            self._named.setdefault((base, anchor), schema)
        if isinstance(schema.get("$anchor"), str):
            self._named.setdefault((base, schema["$anchor"]), schema)
        self._bases[id(schema)] = base
        return base


def _segments(pointer: str) -> Iterator[str]:
    for segment in unquote(pointer).split("/")[1:]:
        yield segment.replace("~1", "/").replace("~0", "~")


def _member(value: Any, segment: str) -> Any:
    if isinstance(value, dict):
        return value.get(segment)
    try:
        return value[int(segment)] if isinstance(value, list) else None
    except (ValueError, IndexError):
        return None


def _too_large(field: str) -> ApiError:
    return _refusal(field, f"the schema is over the limit of {MAX_GRAMMAR_BYTES} bytes")


def _refusal(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field, code="limit_exceeded")
