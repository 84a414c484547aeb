"""Joins a regex's tokens again, if llguidance has the means for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from transom.services.router.pipeline.schemas.regexes.reading import Kind, RegexError, Token

# Rust's parser allows 250 levels, of which a group takes at least one.
_MAX_NESTING = 250


@dataclass
class _Group:
    is_at_start: bool
    has_anchor: bool = False
    has_end: bool = False
    """One of its alternatives so far ends in `$`."""


def write(tokens: Sequence[Token]) -> str:
    """Raises RegexError."""
    _check_structure(tokens)
    return "".join(token.text for token in tokens)


def _check_structure(tokens: Sequence[Token]) -> None:
    """llguidance takes `^` only where nothing can come before it, and `$` only where nothing can follow."""
    groups = [_Group(is_at_start=True)]
    is_at_start = True
    is_at_end = False
    repeatable: _Group | None = None
    for kind, text in tokens:
        group = groups[-1]
        if kind is Kind.LOOKAROUND:
            raise RegexError(f"it has the lookaround {text}...)")
        if (kind is Kind.START and (is_at_end or not is_at_start)) or (kind is Kind.ATOM and is_at_end):
            raise RegexError("it has ^ or $ in its middle")
        if kind is Kind.REPEAT:
            _check_repeat(text, repeatable)
            continue
        repeatable = None
        if kind is Kind.ATOM:
            is_at_start = False
            repeatable = _Group(is_at_start)
        elif kind in (Kind.START, Kind.END):
            group.has_anchor = True
            is_at_end |= kind is Kind.END
        elif kind is Kind.OR:
            group.has_end |= is_at_end
            is_at_start, is_at_end = group.is_at_start, False
        elif kind is Kind.OPEN:
            groups.append(_Group(is_at_start))
            if len(groups) > _MAX_NESTING:
                raise RegexError(f"it has groups nested over {_MAX_NESTING} deep")
        elif kind is Kind.CLOSE:
            repeatable = groups.pop()
            if not groups:
                raise RegexError("it has a ) that closes nothing")
            groups[-1].has_anchor |= group.has_anchor
            is_at_end |= group.has_end
    if len(groups) > 1:
        raise RegexError("it has a ( that is not closed")


def _check_repeat(text: str, repeated: _Group | None) -> None:
    if repeated is None:
        raise RegexError(f"it has a {text} with nothing to repeat")
    if repeated.has_anchor and text not in ("{1}", "{1,1}"):
        raise RegexError("it has ^ or $ in a group that is repeated")
    counts = re.findall(r"\d+", text)
    if any(len(count) > 9 for count in counts) or counts != sorted(counts, key=int):
        raise RegexError(f"it has the impossible count {text}")
