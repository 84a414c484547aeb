"""Splits a regex into tokens, and spells each as Rust does."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from transom import TransomError


class RegexError(TransomError):
    """The regex is malformed, or cannot be enforced. The message says what it has."""


class Kind(Enum):
    ATOM = auto()
    """It matches one character."""
    REPEAT = auto()
    OPEN = auto()
    LOOKAROUND = auto()
    """The opening of one."""
    CLOSE = auto()
    OR = auto()
    START = auto()
    END = auto()
    FLAGS = auto()


class Token(NamedTuple):
    kind: Kind
    text: str


START = Token(Kind.START, "^")
END = Token(Kind.END, "$")

_ESCAPE = r"""
    \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
  | \\[pPxuU]\{[^{}]{1,64}\} | \\[pP][A-Za-z] | \\x[0-9a-fA-F]{2} | \\u[0-9a-fA-F]{4} | \\U[0-9a-fA-F]{8} | \\.
"""
# Only in these forms does a bracket open a class within a class. Otherwise it is a character, as it is in JavaScript.
_INNER_CLASS = r"\[:\^?[a-z]{1,8}:\] | (?:&&|--)\[[^\[\]]{1,64}\]"
# Rust lets this follow an anchor, where it means nothing.
_ONCE_OR_MORE = r"(?: \+ | \{[1-9]\d*+(?:,\d*+)?\} ) \??"
_TOKEN = re.compile(
    rf"""
      (?P<START> (?:\^|\\A) (?:{_ONCE_OR_MORE})? )
    | (?P<END> (?:\$|\\[zZ]) (?:{_ONCE_OR_MORE})? )
    | (?P<REPEAT> (?: [*+?] | \{{\ *+\d++\ *+(?:,\ *+\d*+\ *+)?\}} | \{{,\d++\}} ) \?? )
    | (?P<LOOKAROUND> \(\?<?[=!] )
    | (?P<FLAGS> \(\?[imsuUxR-]{{1,16}}\) )
    | (?P<OPEN> \(\?P?<[^<>()]++> | \(\?[imsuUxR-]{{0,16}}: | \((?!\?) )
    | (?P<CLOSE> \) )
    | (?P<OR> \| )
    | (?P<ATOM> \[\^\](?![^*+?{{$)]) | \[\^?+\]?+ (?:\\. | {_INNER_CLASS} | [^\]\\])*+ \] | {_ESCAPE} | [^\[(\\] )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_SPECIAL_IN_CLASS = re.compile(rf"\\[sS]-(?!-) | {_ESCAPE} | {_INNER_CLASS} | \[", re.VERBOSE | re.DOTALL)
_VERBOSE_FLAG = re.compile(r"\(\?[imsu]{0,4}x[imsu]{0,4}\)")
_SPACE_OR_COMMENT = re.compile(r"\s+|#.*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]..")
_UNREADABLE = {"[": "a [ that is not closed", "(": "an unknown kind of group", "\\": "a backslash at its end"}
_RESPELLED = {"[^]": r"[\s\S]", "{": r"\{", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELLED_IN_CLASS = {"[": r"\[", r"\b": r"\x08", r"\s-": r"\s\-", r"\S-": r"\S\-"}
_KNOWN_LETTERS = frozenset("dDsSwWafnrtv")


def read(regex: str) -> list[Token]:
    """Raises RegexError."""
    if _SURROGATE.search(regex):
        raise RegexError("it has half of a surrogate pair")
    return list(_tokens(regex))


def _tokens(regex: str) -> Iterator[Token]:
    is_verbose = _VERBOSE_FLAG.match(regex) is not None
    position = 0
    while position < len(regex):
        # llguidance would lose the line ends that comments need.
        comment = _SPACE_OR_COMMENT.match(regex, position) if is_verbose else None
        if comment is not None:
            position = comment.end()
            continue
        match = _TOKEN.match(regex, position)
        if match is None or match.lastgroup is None:
            raise RegexError(f"it has {_UNREADABLE[regex[position]]}, at character {position + 1}")
        position = match.end()
        yield _respell(Kind[match.lastgroup], match[0])


def _respell(kind: Kind, text: str) -> Token:
    match kind:
        case Kind.START:
            return START
        case Kind.END:
            return END
        case Kind.REPEAT:
            return Token(kind, text.replace("{,", "{0,"))
        case Kind.OPEN if text.endswith(">"):
            return Token(kind, "(")  # Rust has its own rules for names, and nothing reads them.
        case Kind.ATOM if text.startswith("[") and text not in _RESPELLED:
            return Token(kind, "[" + _SPECIAL_IN_CLASS.sub(_respell_in_class, text[1:]))
        case Kind.ATOM:
            return Token(kind, _respell_character(text))
        case _:
            return Token(kind, text)


def _respell_in_class(match: re.Match[str]) -> str:
    return _RESPELLED_IN_CLASS.get(match[0]) or _respell_character(match[0])


def _respell_character(text: str) -> str:
    if text in _RESPELLED or not text.startswith("\\"):
        return _RESPELLED.get(text, text)
    if _ESCAPED_SURROGATE.match(text):
        return _join_surrogates(text)
    if len(text) > 2:
        return text
    escaped = text[1]
    if not escaped.isascii():
        return escaped
    if escaped in "bB":
        raise RegexError(f"it has the word boundary {text}")
    if escaped in "123456789k":
        raise RegexError(f"it has the backreference {text}")
    if escaped.isalpha() and escaped not in _KNOWN_LETTERS:
        raise RegexError(f"it has the unknown escape {text}")
    return text


def _join_surrogates(escapes: str) -> str:
    try:
        return bytes.fromhex(escapes.replace("\\u", "")).decode("utf-16-be")
    except ValueError:
        raise RegexError("it has half of a surrogate pair") from None
