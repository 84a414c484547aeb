"""Rewrites tuples of older drafts, and the sets that a grammar can list."""

import itertools
import math
from typing import Any

from transom.services.router.pipeline.schemas.document import Document
from transom.services.router.pipeline.schemas.keywords import GiveUp, listed_values, type_of, types_of
from transom.services.router.pipeline.schemas.references import Schema

_MAX_SET_MEMBERS = 8
_MAX_LISTED_ARRAYS = 1 << _MAX_SET_MEMBERS
_MAX_ITEMS = (1 << 31) - 1


def modernize_tuple(schema: Schema) -> None:
    """Before 2020, `items` could be a list, and `additionalItems` was for the items after those."""
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = rest


def rewrite_array(schema: Schema, source: Schema, document: Document, give_up: GiveUp) -> None:
    if "maxItems" in schema:
        schema["maxItems"] = min(schema["maxItems"], _MAX_ITEMS)
    if not schema.pop("uniqueItems", False) or schema.get("maxItems", math.inf) <= 1:
        return
    members = _members(source, document)
    if members is None or schema.keys() & {"prefixItems", "enum", "const"} or schema.get("type") != "array":
        cause = f"a grammar cannot compare items, unless they come from an enum of up to {_MAX_SET_MEMBERS} values"
        give_up("uniqueItems", cause)
        return
    lengths = range(schema.get("minItems", 0), min(schema.get("maxItems", len(members)), len(members)) + 1)
    has_room_for_any_order = sum(math.perm(len(members), length) for length in lengths) <= _MAX_LISTED_ARRAYS
    arrangements = itertools.permutations if has_room_for_any_order else itertools.combinations
    schema["enum"] = [list(array) for length in lengths for array in arrangements(members, length)]
    document.budget.spend(len(schema["enum"]))
    del schema["items"]  # llguidance would compare every item of every array with it


def _members(source: Schema, document: Document) -> list[Any] | None:
    """The distinct values that an item may have, if they are few."""
    items = document.resolve(source.get("items"))
    if not isinstance(items, dict):
        return None
    keywords = document.restrictions(items)
    values = [False, True] if keywords == {"type": "boolean"} else listed_values(keywords)
    if values is None or len(values) > _MAX_SET_MEMBERS or keywords.keys() - {"type", "enum", "const"}:
        return None
    if not all(_is_plain_member(value, keywords) for value in values):
        return None
    # In Python, true equals 1.
    return list({(type_of(value), value): value for value in values}.values())


def _is_plain_member(value: Any, items: Schema) -> bool:
    is_exact = type(value) in (str, bool, type(None)) or (type(value) is int and abs(value) <= 1 << 53)
    return is_exact and type_of(value) in types_of(items) and value in items.get("enum", [value])
