"""Rewrites what a schema says of an object's keys: which they may be, and how many."""

import math
import re
from collections.abc import Callable
from typing import Any

from transom.services.router.pipeline.schemas.by_type.strings import enforceable_patterns, format_pattern
from transom.services.router.pipeline.schemas.document import Document
from transom.services.router.pipeline.schemas.keywords import (
    GiveUp,
    Subschema,
    add_condition,
    listed_values,
    type_of,
    types_of,
)
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.pipeline.schemas.regexes.reading import END, START, Kind, RegexError, Token, read
from transom.services.router.pipeline.schemas.regexes.writing import write

Share = Callable[[Subschema], Subschema]
"""Makes a subschema cheap to repeat."""

_ANY_NAME = ""
_LONGEST_PATTERN_WITH_LENGTH = 1024
_LENGTHS = frozenset({"minLength", "maxLength"})
_NAME_KEYWORDS = _LENGTHS | {"type", "enum", "const", "pattern", "format", "contentEncoding"}


def rewrite_keys(schema: Schema, document: Document, share: Share, give_up: GiveUp) -> None:
    """Its subschemas are rewritten already, except for `propertyNames`."""
    if "patternProperties" in schema:
        _rewrite_key_patterns(schema, give_up)
    if "propertyNames" in schema:
        try:
            _rewrite_names(schema, schema.pop("propertyNames"), document, share)
        except RegexError as error:
            give_up("propertyNames", str(error))


def _rewrite_key_patterns(schema: Schema, give_up: GiveUp) -> None:
    try:
        patterns = schema["patternProperties"]
        schema["patternProperties"] = {_one_pattern(pattern): value for pattern, value in patterns.items()}
    except RegexError as error:
        give_up("patternProperties", str(error))
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)  # which would now apply to more keys


def _one_pattern(pattern: str) -> str:
    first, *others = enforceable_patterns(pattern)
    if others:
        raise RegexError("it has a lookaround, which a key's pattern may not")
    return first


def _rewrite_names(schema: Schema, names_schema: Any, document: Document, share: Share) -> None:
    branches = _branches(names_schema, document)
    names = [name for branch in branches for name in _listed_names(branch)]
    patterns = [_pattern_of(branch) for branch in branches if listed_values(branch) is None]
    if _ANY_NAME in patterns:
        return
    if schema.get("patternProperties"):
        _limit_key_pattern(schema, branches)
    elif patterns:
        any_of_them = "|".join(patterns + [f"^{re.escape(name)}$" for name in names])
        add_condition(schema, {"patternProperties": {any_of_them: {}}, "additionalProperties": False})
    else:
        declared = schema.get("properties", {})
        others = share(schema.get("additionalProperties", {}))
        schema["properties"] = {name: declared.get(name, others) for name in names}
        schema["additionalProperties"] = False


def _branches(names_schema: Any, document: Document) -> list[Schema]:
    """Flatten a union of kinds of name."""
    branches = []
    unseen = [names_schema]
    while unseen:
        branch = document.resolve(unseen.pop())
        keywords = document.restrictions(branch) if isinstance(branch, dict) else {}
        if keywords.keys() == {"anyOf"}:
            unseen += reversed(keywords["anyOf"])
        elif not keywords.keys() <= _NAME_KEYWORDS:
            raise RegexError(f"it has {min(keywords.keys() - _NAME_KEYWORDS)}")
        elif branch is not False:
            branches.append(keywords)
    return branches


def _listed_names(branch: Schema) -> list[str]:
    values = listed_values(branch) or []
    if values and branch.keys() & {*_LENGTHS, "pattern"}:
        raise RegexError("it has both an enum and a pattern or length")
    # pydantic gives the numbers of an IntEnum, and means their digits, since a key is always a string.
    types = types_of(branch)
    return [str(value) for value in values if type(value) in (str, int) and type_of(value) in types]


def _pattern_of(branch: Schema) -> str:
    if "string" not in types_of(branch):
        return _pattern_of_numbers(branch)
    has_length = branch.keys() & _LENGTHS
    if "pattern" in branch:
        pattern = _one_pattern(branch["pattern"])
    else:
        pattern = format_pattern(branch.get("format", "")) or (r"^[\s\S]*$" if has_length else _ANY_NAME)
    return _with_length(pattern, branch) if has_length else pattern


def _pattern_of_numbers(branch: Schema) -> str:
    """zod gives a record's keys the type that it converts them to."""
    if branch["type"] not in ("integer", "number"):
        raise RegexError("its type is neither string nor number")
    fraction = r"(?:\.\d+)?" if branch["type"] == "number" else ""
    return rf"^-?(?:0|[1-9]\d*){fraction}$"


def _limit_key_pattern(schema: Schema, branches: list[Schema]) -> None:
    """pydantic puts the pattern of a dict's keys into `patternProperties`, and only their length here."""
    is_only_length = len(branches) == 1 and branches[0].keys() <= {*_LENGTHS, "type"}
    if not is_only_length or len(schema["patternProperties"]) > 1 or schema.keys() & {"properties", "required"}:
        raise RegexError("it stands beside patternProperties")
    [(pattern, value)] = schema["patternProperties"].items()
    schema["patternProperties"] = {_with_length(pattern, branches[0]): value}
    schema["additionalProperties"] = False


def _with_length(pattern: str, lengths: Schema) -> str:
    """A key can be held to only one pattern. So the length becomes the count of the last character of that."""
    tokens = read(pattern) if len(pattern) <= _LONGEST_PATTERN_WITH_LENGTH else []
    atoms, ending = tokens[1:-2], [token.text for token in tokens[-2:]]
    is_plain = bool(atoms) and tokens[0] == START and all(atom.kind is Kind.ATOM for atom in atoms)
    if not is_plain or ending not in (["*", "$"], ["+", "$"]):
        raise RegexError("it has a length that cannot be joined with the key's pattern")
    fixed = len(atoms) - 1
    fewest = max(lengths.get("minLength", 0) - fixed, 1 if ending[0] == "+" else 0)
    most = lengths["maxLength"] - fixed if "maxLength" in lengths else None
    if most is not None and most < fewest:
        raise RegexError("no key has both its pattern and its length")
    count = Token(Kind.REPEAT, f"{{{fewest},{'' if most is None else most}}}")
    return write([START, *atoms, count, END])


def rewrite_counts(schema: Schema, give_up: GiveUp) -> None:
    """llguidance counts optional properties only as far as one, and only if the object has no others."""
    required = dict.fromkeys(schema.get("required", []))
    properties = schema.get("properties", {})
    optional_count = sum(value is not False and name not in required for name, value in properties.items())
    if not optional_count:
        return
    can_close = "patternProperties" not in schema
    fewest = schema.get("minProperties", 0) - len(required)
    most = schema.get("maxProperties", math.inf) - len(required)
    needs_closing = False
    for keyword, is_idle, is_countable in [
        ("minProperties", fewest <= 0, fewest == 1),
        ("maxProperties", most == math.inf, most == 1 or most >= optional_count),
    ]:
        if is_idle:
            continue
        if can_close and is_countable:
            needs_closing = True
        else:
            give_up(keyword, "a grammar cannot count optional properties")
            del schema[keyword]
    if needs_closing:
        others = schema.get("additionalProperties", {})
        properties |= {name: others for name in required if name not in properties}
        schema["additionalProperties"] = False
        if most >= optional_count:
            schema.pop("maxProperties", None)
