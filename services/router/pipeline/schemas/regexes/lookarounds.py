"""Takes the lookarounds at either end of a pattern out of it. Each becomes a pattern that the string must match too."""

import re
from collections.abc import Iterator

from transom.services.router.pipeline.schemas.regexes.reading import END, START, Kind, RegexError, Token
from transom.services.router.pipeline.schemas.regexes.writing import write

_DOT_STAR = [Token(Kind.ATOM, "."), Token(Kind.REPEAT, "*")]
_NESTING = {Kind.OPEN: 1, Kind.LOOKAROUND: 1, Kind.CLOSE: -1}
# What forbids a prefix grows with the square of its length.
_MAX_FORBIDDEN_CHARACTERS = 32
# Each is a pattern of its own, and can be many times as long as its text was.
_MAX_CONDITIONS = 64


def without_lookarounds(tokens: list[Token]) -> list[str]:
    """Return patterns such that a string which matches them all matches `tokens`. Raises RegexError."""
    conditions: list[str] = []
    position = 0
    while position < len(tokens) and (tokens[position] == START or tokens[position].text in ("(?=", "(?!")):
        if tokens[position] != START:
            end = _end_of_group(tokens, position)
            for condition in _lookahead(tokens[position].text, tokens[position + 1 : end]):
                if len(conditions) == _MAX_CONDITIONS:
                    raise RegexError(f"its lookaheads have over {_MAX_CONDITIONS} alternatives")
                conditions.append(condition)
            position = end
        position += 1
    rest = [START, *tokens[position:]] if conditions else tokens

    # A flag such as (?i) would not reach the pattern that is taken out.
    has_flags = any(token.kind is Kind.FLAGS for token in rest)
    match rest[-4:]:
        case [Token(text="(?<!"), Token(Kind.ATOM) as atom, Token(Kind.CLOSE), Token(Kind.END)] if not has_flags:
            conditions.append(_not_ending_in(atom))
            rest = [*rest[:-4], END]
    return [write(rest), *conditions]


def _end_of_group(tokens: list[Token], start: int) -> int:
    depth = 0
    for position in range(start, len(tokens)):
        depth += _NESTING.get(tokens[position].kind, 0)
        if depth == 0:
            return position
    raise RegexError("it has a ( that is not closed")


def _lookahead(opening: str, body: list[Token]) -> Iterator[str]:
    if opening == "(?=":
        yield f"^(?:{write(body)})"
    else:
        yield from map(_not_beginning_with, _alternatives(body))


def _alternatives(body: list[Token]) -> Iterator[list[Token]]:
    """Split `a|b`, and likewise `(a|b)$`. Any other group is left in pieces, which have no complement."""
    if body[:1] == [START]:
        body = body[1:]
    ending = []
    if body and body[0].kind is Kind.OPEN and body[0].text in ("(", "(?:"):
        end = _end_of_group(body, 0)
        if body[end + 1 :] in ([], [END]):
            body, ending = body[1:end], body[end + 1 :]
    alternative: list[Token] = []
    for token in body:
        if token.kind is Kind.OR:
            yield alternative + ending
            alternative = []
        else:
            alternative.append(token)
    yield alternative + ending


def _not_beginning_with(tokens: list[Token]) -> str:
    if tokens[:2] == _DOT_STAR:
        return _not_containing(tokens[2:])
    match tokens:
        case [Token(Kind.ATOM) as atom, Token(text="*"), Token(Kind.END)]:
            return _other_than(atom)
        case [Token(Kind.ATOM) as atom, Token(text="+"), Token(Kind.END)]:
            return f"^$|{_other_than(atom)}"

    is_whole = tokens[-1:] == [END]
    atoms = tokens[:-1] if is_whole else tokens
    if not tokens or len(atoms) > _MAX_FORBIDDEN_CHARACTERS or any(atom.kind is not Kind.ATOM for atom in atoms):
        raise _too_general()
    # A string gets away by ending early, by differing somewhere, or by going on where it should end.
    escapes = []
    prefix = ""
    for atom in atoms:
        escapes.append(f"{prefix}(?:$|{_other_than(atom)})")
        prefix += atom.text
    if is_whole:
        escapes.append(rf"{prefix}[\s\S]")
    return f"^(?:{'|'.join(escapes)})"


def _not_containing(tokens: list[Token]) -> str:
    match tokens:
        case [Token(Kind.ATOM) as atom]:
            return f"^{_other_than(atom)}*$"
        case [Token(Kind.ATOM) as atom, Token(Kind.END)]:
            return _not_ending_in(atom)
        case [Token(Kind.ATOM) as atom, second] if second == atom or second.text in ("{2}", "{2,}"):
            return f"^(?:{atom.text}?{_other_than(atom)})*{atom.text}?$"
    raise _too_general()


def _not_ending_in(atom: Token) -> str:
    return f"^$|{_other_than(atom)}$"


def _other_than(atom: Token) -> str:
    if atom.text == ".":
        return r"\n"
    # Rust's classes can hold classes.
    member = re.escape(atom.text) if len(atom.text) == 1 else atom.text
    return f"[^{member}]"


def _too_general() -> RegexError:
    return RegexError("it has a negative lookahead (?!...) of a form that is not supported")
