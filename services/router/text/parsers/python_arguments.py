"""Reads the keyword arguments of a Python call, and passes them on as JSON as they come."""

import json
import sys
from functools import cache

import regex
from pydantic_core import from_json
from regex import Pattern

from transom.services.router.text.formats.arguments import PYTHON_LITERALS, to_json
from transom.services.router.text.parsers.stream import Reading, Sink, TextStream

_LANDMARK = regex.compile(r"""[][{}():,="']""")
# The bracket that ends the arguments belongs to the call.
_OUTERMOST_LANDMARK = regex.compile(r"""[[{(:,="']|(?=[])}])""")
_OPENINGS = {"[": "[", "(": "[", "{": "{"}
_CLOSINGS = {"]": "]", ")": "]", "}": "}"}
_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[^xuU])"
_JSON_ESCAPES = '"\\/bfnrtu'
_SURROGATES = range(0xD800, 0xE000)


def read_keywords(stream: TextStream, sink: Sink) -> Reading[None]:
    """Consume all that precedes the closing parenthesis. Any value may also be written as JSON."""
    sink("{")
    depth = 0
    comma = ""  # It waits for the next value, since Python allows one after the last.
    while True:
        parts: list[str] = []
        landmark = yield from stream.until(_LANDMARK if depth else _OUTERMOST_LANDMARK, parts.append)
        if landmark is None:
            return
        mark = landmark[0]
        word = "".join(parts).strip()
        if word:
            sink(comma + (to_json(word) if mark in ("=", ":") else _bare_value(word)))
            comma = ""

        if not mark:
            sink("}")
            return
        if mark == ",":
            comma = ", "
            continue
        if mark in _CLOSINGS:
            sink(_CLOSINGS[mark])
            depth -= 1
        elif mark in _OPENINGS:
            sink(comma + _OPENINGS[mark])
            depth += 1
        elif mark in ("=", ":"):
            sink(": ")
        else:
            sink(comma + '"')
            yield from _read_rest_of_string(stream, mark, sink)
        comma = ""


def _bare_value(word: str) -> str:
    """Write a number or a constant as JSON, and any other word as a string."""
    spelling = PYTHON_LITERALS.get(word, word)
    try:
        from_json(spelling, allow_inf_nan=False)
    except ValueError:
        return to_json(word)
    return spelling


def _read_rest_of_string(stream: TextStream, quote: str, sink: Sink) -> Reading[None]:
    while True:
        landmark = yield from stream.until(
            _string_landmark(quote), lambda text: sink(to_json(text)[1:-1]), drops_cut_match=True
        )
        if landmark is None:
            return
        if landmark[0] == quote:
            sink('"')
            return
        sink(_as_json_escape(landmark[0]))


def _as_json_escape(escape: str) -> str:
    """An escape that Python does not know keeps its backslash, as it does there."""
    letter = escape[1]
    if letter in _JSON_ESCAPES:
        return escape
    if letter == "'":
        return letter
    code = int(escape[2:], 16) if letter in "xU" else None
    if code is None or code > sys.maxunicode:
        return to_json(escape)[1:-1]
    return json.dumps(chr(code), ensure_ascii=code in _SURROGATES)[1:-1]


@cache
def _string_landmark(quote: str) -> Pattern[str]:
    return regex.compile(f"{_ESCAPE}|{quote}")
