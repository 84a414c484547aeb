"""Turns the descriptions of formats into the regular expressions that the parser looks for."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import regex
from regex import Pattern

from transom.services.router.text.formats.arguments import PythonArguments, TaggedArguments
from transom.services.router.text.formats.calls import FIELD_PATTERNS, ID, INDEX, CallFormat

LONGEST_KEY = 256
GAP = r"\s{0,16}"
NAME = r"(?P<name>[\w.:/-]{1,256})"
_FIELDS = {ID: f"(?P<id>{FIELD_PATTERNS[ID]})", INDEX: FIELD_PATTERNS[INDEX]}
_ARGUMENTS_STARTS: dict[type, str] = {TaggedArguments: "<", PythonArguments: r"\S"}


class CallPatterns(NamedTuple):
    """What a parser finds around the arguments of calls."""

    first_header: Pattern[str]
    """All that precedes the first call's arguments, with the groups `name` and perhaps `id`. Or else a wrapper."""
    next_header: Pattern[str]
    tail: Pattern[str]
    closing: Pattern[str]


@cache
def call_patterns(calls: CallFormat) -> CallPatterns:
    # Seeing the arguments begin shows that the name is whole.
    arguments_start = _ARGUMENTS_STARTS.get(type(calls.arguments), r"\{")
    header = f"{any_of(calls.heads)}{NAME}{any_of(calls.middles)}{GAP}(?={arguments_start})"
    separator = loosely(calls.separator.strip())
    if not calls.needs_separator:
        separator = f"(?:{separator})?"
    return CallPatterns(
        first_header=regex.compile("|".join([loosely(calls.opening) + header, *map(regex.escape, calls.wrappers)])),
        next_header=regex.compile(GAP + separator + GAP + header),
        tail=regex.compile("|".join(after_gap(tail).pattern for tail in calls.tails)),
        closing=after_gap(calls.closing),
    )


@cache
def after_gap(text: str) -> Pattern[str]:
    """Match some text of a format with any white space before it. No text at all matches at once."""
    return regex.compile(GAP + loosely(text.lstrip()) if text else "")


@cache
def padded_marker(marker: str, padding: str = "") -> Pattern[str]:
    """Match a marker, and the padding before it if that is there."""
    return regex.compile(f"(?:{regex.escape(padding)})?{regex.escape(marker)}" if padding else regex.escape(marker))


def any_of(texts: Iterable[str]) -> str:
    return "(?:" + "|".join(map(loosely, texts)) + ")"


def loosely(text: str) -> str:
    """Write a pattern for some text of a format, in which any white space, or none, may stand for white space."""
    pattern = ""
    for part in regex.findall(r"\s+|\$[a-z]+|.", text):
        pattern += GAP if part.isspace() else _FIELDS.get(part) or regex.escape(part)
        if part == "{":
            pattern += GAP
    return pattern
