"""Reads the arguments of a call, in whichever way they are written, and passes them on as JSON as they come."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import regex
from pydantic_core import from_json
from regex import Match, Pattern

from transom.services.router.text.formats.arguments import (
    JSON_TYPES,
    PYTHON_LITERALS,
    ArgumentFormat,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
    json_types_of,
    to_json,
)
from transom.services.router.text.parsers.patterns import GAP, LONGEST_KEY, loosely, padded_marker
from transom.services.router.text.parsers.python_arguments import read_keywords
from transom.services.router.text.parsers.stream import Reading, Sink, TextStream, discard

# Outside a string, `<` can only be a marker: the model has given up on its JSON.
_JSON_LANDMARK = regex.compile(r'[][{}"]|(?=<)')
_STRING_LANDMARK = regex.compile(r'\\.|"', regex.DOTALL)
_JSON_START = regex.compile(r'(?=[[{"])')
_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}


@dataclass(frozen=True)
class ArgumentTypes:
    """The JSON types that each argument of a function may have. Without "string", a value is written as JSON."""

    by_key: Mapping[str, frozenset[str]] = field(default_factory=dict)
    others: frozenset[str] = JSON_TYPES


def read_arguments(stream: TextStream, written: ArgumentFormat, types: ArgumentTypes, sink: Sink) -> Reading[None]:
    """Consume one call's arguments. If the reply is cut short within them, so is the JSON."""
    if isinstance(written, TaggedArguments):
        return _read_tagged(stream, written, types, sink)
    if isinstance(written, QuotedArguments):
        return _read_quoted(stream, written.quote, sink)
    if isinstance(written, PythonArguments):
        return read_keywords(stream, sink)
    return _copy_json(stream, sink)


def _copy_json(stream: TextStream, sink: Sink) -> Reading[None]:
    """Copy the object, array or string that comes next."""
    depth = 0
    while True:
        landmark = yield from stream.until(_JSON_LANDMARK, sink)
        if landmark is None or not landmark[0]:
            return
        sink(landmark[0])
        if landmark[0] == '"':
            yield from _copy_rest_of_string(stream, sink)
        depth += _DEPTH_CHANGE.get(landmark[0], 0)
        if depth == 0:
            return


def _copy_rest_of_string(stream: TextStream, sink: Sink) -> Reading[None]:
    while True:
        landmark = yield from stream.until(_STRING_LANDMARK, sink)
        if landmark is None:
            return
        sink(landmark[0])
        if landmark[0] == '"':
            return


def _read_raw_string(stream: TextStream, end: Pattern[str], sink: Sink) -> Reading[None]:
    sink('"')
    is_closed = yield from stream.until(end, lambda text: sink(to_json(text)[1:-1]), drops_cut_match=True)
    if is_closed:
        sink('"')


def _read_tagged(stream: TextStream, tags: TaggedArguments, types: ArgumentTypes, sink: Sink) -> Reading[None]:
    sink("{")
    separator = ""
    while True:
        entry = yield from stream.expect(_key_pattern(tags))
        if entry is None:
            break
        sink(f"{separator}{to_json(entry['key'])}: ")
        separator = ", "
        yield from _read_tagged_value(stream, tags, _types_of_value(entry, tags, types), sink)
    is_cut_short = yield from stream.is_at_end()
    if not is_cut_short:
        sink("}")


def _types_of_value(entry: Match[str], tags: TaggedArguments, types: ArgumentTypes) -> frozenset[str]:
    """The tag has the last word, if it tells a string from JSON."""
    if tags.before_json is None:
        return types.by_key.get(entry["key"], types.others)
    return JSON_TYPES - {"string"} if entry["json"] else frozenset({"string"})


def _read_tagged_value(stream: TextStream, tags: TaggedArguments, types: frozenset[str], sink: Sink) -> Reading[None]:
    end = padded_marker(tags.after_value, tags.padding)
    yield from stream.take(padded_marker(tags.padding))
    if "null" in types and (yield from stream.take(_null_pattern(tags))):
        sink("null")
    elif types - {"null"} == {"string"}:
        yield from _read_raw_string(stream, end, sink)
    elif "string" not in types and (yield from stream.take(_JSON_START)):
        yield from _copy_json(stream, sink)
        yield from stream.until(end, discard)
    else:
        # Only the whole of it tells its type.
        parts: list[str] = []
        is_closed = yield from stream.until(end, parts.append)
        if is_closed:
            sink(_typed("".join(parts), types))


def _typed(text: str, types: frozenset[str]) -> str:
    """Write a bare value as JSON: as what it spells if it may have that type, and otherwise as a string."""
    spelling = PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        value = from_json(spelling, allow_inf_nan=False)
    except ValueError:
        return to_json(text)
    fits = not isinstance(value, str) and not json_types_of(value).isdisjoint(types)
    return spelling if fits or "string" not in types else to_json(text)


def _read_quoted(stream: TextStream, quote: str, sink: Sink) -> Reading[None]:
    """Convert the object that comes next. Any part of it may also be written as JSON."""
    depth = 0
    while True:
        parts: list[str] = []
        landmark = yield from stream.until(_quoted_landmark(quote), parts.append)
        if landmark is None:
            return
        mark = landmark[0]
        word = "".join(parts).strip()
        if word:
            sink(to_json(word) if mark == ":" else _typed(word, frozenset()))

        if mark == quote:
            yield from _read_raw_string(stream, padded_marker(quote), sink)
        elif mark == '"':
            sink(mark)
            yield from _copy_rest_of_string(stream, sink)
        else:
            sink(f"{mark} " if mark in ":," else mark)
        depth += _DEPTH_CHANGE.get(mark, 0)
        if depth == 0:
            return


@cache
def _key_pattern(tags: TaggedArguments) -> Pattern[str]:
    key = f"(?P<key>[^<>]{{0,{LONGEST_KEY}}})"
    before_value = loosely(tags.before_value)
    if tags.before_json is not None:
        before_value = f"(?:{before_value}|(?P<json>{loosely(tags.before_json)}))"
    return regex.compile(GAP + regex.escape(tags.before_key) + key + before_value)


@cache
def _null_pattern(tags: TaggedArguments) -> Pattern[str]:
    return regex.compile("(?:null|None)" + padded_marker(tags.after_value, tags.padding).pattern)


@cache
def _quoted_landmark(quote: str) -> Pattern[str]:
    # The quote has a quotation mark in it, which must not be found while the rest of it is on its way.
    before_mark = regex.escape(quote.partition('"')[0])
    return regex.compile(rf'{regex.escape(quote)}|[][{{}}:,]|(?<!{before_mark})"')
