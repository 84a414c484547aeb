"""Finds the targets of a schema's references. Nothing is ever fetched."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from transom.services.router.errors import LimitError

MAX_URIS = 8192
MAX_URI_CHARACTERS = 1024

Schema = dict[str, Any]
CONTAINERS = (dict, list)

_DEFAULT_BASE = "file:///"
_METASCHEMAS_HOST = "://json-schema.org/"


class Uris:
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
            raise LimitError(f"{self._field}: the schema's $id and $ref are over the limit of {limit}", self._field)
        try:
            return _join_in_any_scheme(base, relative)
        except ValueError:
            return relative


def _join_in_any_scheme(base: str, reference: str) -> str:
    """`urljoin` alone leaves a reference as it is unless it knows the scheme of the base."""
    uri = urlsplit(reference)
    if not uri.scheme:
        scheme, _, rest = base.partition(":")
        uri = urlsplit(urljoin(f"file:{rest}", reference))._replace(scheme=scheme)
    return uri._replace(netloc=uri.netloc.lower()).geturl()


class References:
    """Finds what a `$ref` in one schema means: by JSON pointer, by anchor, or by `$id`, or in a draft's metaschema."""

    def __init__(self, root: Schema, uris: Uris) -> None:
        self._uris = uris
        self._bases: dict[int, str] = {}
        # By URI and anchor. A whole resource has the empty anchor.
        self._named: dict[tuple[str, str], Schema] = {}
        self._add_document(root, _DEFAULT_BASE)

    def target(self, schema: Schema, reference: str) -> Any:
        """What `reference`, which stands in `schema`, leads to. None if nothing."""
        uri, fragment = self._uris.resolve(self._bases[id(schema)], reference)
        if (uri, "") not in self._named and _METASCHEMAS_HOST in uri:
            self._add_metaschema(uri)
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        value: Any = self._named.get((uri, ""))
        for segment in _segments(fragment):
            value = _member(value, segment)
            if value is None:
                break
        return value

    def _add_metaschema(self, uri: str) -> None:
        # Few schemas need them, and importing reads them all.
        from jsonschema_specifications import REGISTRY

        if uri in REGISTRY:
            self._add_document(REGISTRY.contents(uri), uri)

    def _add_document(self, root: Schema, uri: str) -> None:
        self._named[uri, ""] = root
        declared = root.get("$schema")
        draft = declared[:MAX_URI_CHARACTERS] if isinstance(declared, str) else ""
        unseen: list[tuple[Any, str]] = [(root, uri)]
        while unseen:
            value, base = unseen.pop()
            if isinstance(value, dict):
                base = self._register(value, base, draft)
                value = value.values()
            unseen += [(child, base) for child in value if isinstance(child, CONTAINERS)]

    def _register(self, schema: Schema, base: str, draft: str) -> str:
        """Note the names that a schema gives itself, and return the base of the references in it."""
        # Only draft 4 spells `$id` without the dollar. In later ones, `id` means nothing.
        identifier = schema.get("id" if "draft-04" in draft else "$id")
        # Up to draft 7, an identifier beside a `$ref` is ignored.
        is_hidden = "$ref" in schema and "draft-0" in draft
        if isinstance(identifier, str) and not is_hidden:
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
