"""Writes a client's regex, choices or Lark grammar as the right side of a rule in one of our grammars.

The client's text cannot reach beyond that rule. What is not found wrong here, a worker reports.
"""

import json
import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.schemas.regexes.reading import RegexError, read
from transom.services.router.pipeline.schemas.regexes.writing import write

MAX_REGEX_CHARACTERS = 32 << 10
MAX_CHOICES = 16_384
MAX_CHOICES_CHARACTERS = 256 << 10
MAX_LARK_CHARACTERS = 256 << 10

# All that can hold a brace which llguidance does not count, and then the braces. JSON's strings are like Lark's.
_LARK_TOKEN = re.compile(
    r"""
      "(?:\\.|[^"\\\n])*+"
    | (?:\#|//)[^\n]*
    | /(?:\\.|[^/\\])++/
    | <[^<>\s]++>
    | (?P<unclosed>["/])
    | [{}]
    """,
    re.VERBOSE,
)
_START_RULE = re.compile(r"^[ \t]*+[?!]?start\b", re.MULTILINE)


def regex_rule(regex: str, field: str) -> str:
    """The whole answer is to match `regex`. Raises ApiError."""
    _check_length(len(regex), MAX_REGEX_CHARACTERS, field)
    try:
        translated = write(read(regex))
    except RegexError as error:
        raise _refusal(field, f"the regex cannot be enforced: {error}") from None
    return f"/{regex_to_lark(translated, use_ascii='d')}/" if translated else '""'


def choice_rule(choices: Sequence[str], field: str) -> str:
    """The answer is to be one of these texts. Raises ApiError."""
    if not choices:
        raise _refusal(field, "there must be at least one choice")
    if len(choices) > MAX_CHOICES:
        raise LimitError(f"{field}: it is over the limit of {MAX_CHOICES} choices", field)
    _check_length(sum(map(len, choices)), MAX_CHOICES_CHARACTERS, field)
    _check_unicode("".join(choices), field)
    # As one terminal. In a rule, each choice would take one of the parser's 2,000 items.
    alternatives = " | ".join(map(json.dumps, choices))
    return f"%lark {{\nstart: CHOICE\nCHOICE: {alternatives}\n}}"


def lark_rule(grammar: str, field: str) -> str:
    """The answer is to follow `grammar`, whose names stay apart from ours. Raises ApiError."""
    _check_length(len(grammar), MAX_LARK_CHARACTERS, field)
    _check_unicode(grammar, field)
    if not _START_RULE.search(grammar):
        raise _refusal(field, 'the grammar has no rule "start"')
    _check_braces(grammar, field)
    return f"%lark {{\n{grammar}\n}}"


def _check_braces(grammar: str, field: str) -> None:
    depth = 0
    for token in _LARK_TOKEN.finditer(grammar):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth < 0 or token["unclosed"]:
            line = grammar.count("\n", 0, token.start()) + 1
            raise _refusal(field, f"the grammar has an unmatched {token[0]} in line {line}")
    if depth > 0:
        raise _refusal(field, "the grammar has an unmatched {")


def _check_length(characters: int, limit: int, field: str) -> None:
    if characters > limit:
        raise LimitError(f"{field}: it is over the limit of {limit} characters", field)


def _check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _refusal(field, "it has half of a surrogate pair") from None


def _refusal(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", field)
