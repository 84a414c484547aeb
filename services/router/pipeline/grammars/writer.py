"""Collects the rules of a grammar, and spells a format's text in the terms of one tokenizer.

To llguidance, a special token and any added token of the form `<...>` is opaque: no text matches it, only its id. Other
added tokens are text like any other. A marker can be either, or can take several ordinary tokens. DeepSeek's tags have
one such token amid ordinary ones.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import cache

from transom.services.generation.grammars.limits import MAX_GRAMMAR_BYTES
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.schemas.limits import check_grammar
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.calls import FIELD_PATTERNS
from transom.services.router.text.tokenizer import Tokenizer

_STYLE = {
    # With free whitespace a model can go on for ever. Without it, a value is always one line.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Otherwise only control characters may be escaped, and a model that begins `\u4e2d` is led to one of those.
    "json_allow_general_unicode_escapes": True,
}
# Regexes match bytes, so that free text can have tokens that are not whole characters. 0xFF begins an opaque token.
_OPTIONS = '%llguidance {"allow_invalid_utf8": true}'
_ANY_BYTES = r"/[\x00-\xFE]*/"
_SOME_BYTES = r"/[\x00-\xFE]+/"
# A rule that is there already adds nothing to a grammar, but took time to write.
_MAX_BYTES_WITH_REPEATS = 8 * MAX_GRAMMAR_BYTES
# The lexer never goes back. So where a text begins as JSON does, its lexemes must end where those of JSON would.
_LEXEME_ENDS = [r"\n", r"\$[a-z]+", "[{}]", "[:,] ?"]


def json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


def quoted(text: str) -> str:
    """Write a client's text as a literal."""
    return json.dumps(text)


def either(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(alternatives)) + ")"


class GrammarWriter:
    """One grammar in the making. Methods return expressions, and define the rules that those refer to."""

    def __init__(self, tokenizer: Tokenizer, markers: str, end_tokens: Collection[int], field: str) -> None:
        """`markers` is some text that has all the format's markers. A grammar that is too large is `field`'s fault."""
        self._field = field
        self._opaque_markers = {name: token for name, token in tokenizer.opaque_tokens.items() if name in markers}
        opaque_tokens = frozenset(tokenizer.opaque_tokens.values())
        # Wherever a reply may end, a worker offers the end tokens of the model's config. Its tokenizer may add one.
        self._end_tokens = _token_ranges(opaque_tokens.intersection(end_tokens)) if len(end_tokens) > 1 else None
        free_tokens = opaque_tokens.difference(end_tokens)
        self._free_tokens_without = cache(lambda excluded: _token_ranges(free_tokens - excluded))
        longest_first = sorted(self._opaque_markers, key=len, reverse=True)
        self._lexeme_ends = re.compile("(" + "|".join([*map(re.escape, longest_first), *_LEXEME_ENDS]) + ")")
        self._definitions = [_OPTIONS]
        self._size = len(_OPTIONS)
        self._size_with_repeats = 0
        self._name_count = 0
        self._names: dict[tuple[str, str, str], str] = {}

    def finish(self, start: str) -> str:
        self.define("start", f"({start}) {self._end_tokens}?" if self._end_tokens else start)
        return "\n".join(self._definitions)

    def new_name(self, kind: str) -> str:
        self._name_count += 1
        return f"{kind}_{self._name_count}"

    def define(self, head: str, body: str) -> None:
        definition = f"{head}: {body}"
        self._definitions.append(definition)
        self._size += 1 + len(definition)
        # At once, since rules that each repeat a schema's definitions could go on for long.
        if self._size > MAX_GRAMMAR_BYTES:
            check_grammar("\n".join(self._definitions), self._field)

    def rule(self, kind: str, body: str, options: str = "") -> str:
        """Name an expression, once. A `kind` in upper case makes it a terminal, which is matched as one regex."""
        self._size_with_repeats += len(body)
        if self._size_with_repeats > _MAX_BYTES_WITH_REPEATS:
            problem = f"the schemas are over the limit of {_MAX_BYTES_WITH_REPEATS} bytes, with each $ref written out"
            raise LimitError(f"{self._field}: {problem}", self._field)
        if (kind, body, options) not in self._names:
            name = self.new_name(kind)
            self.define(name + options, body)
            self._names[kind, body, options] = name
        return self._names[kind, body, options]

    def split_before_opaque(self, marker: str) -> tuple[str, str]:
        """Return as much of a marker as is ordinary text, and the rest, which begins with an opaque token."""
        place = min((marker.index(name) for name in self._opaque_markers if name in marker), default=len(marker))
        return marker[:place], marker[place:]

    def _opaque_token_in(self, marker: str) -> int | None:
        _, from_token = self.split_before_opaque(marker)
        name, _ = self.split_opaque_marker(from_token)
        return self._opaque_markers.get(name)

    def split_opaque_marker(self, text: str) -> tuple[str, str]:
        """Return the opaque marker with which some text of the format begins, if any, and the rest."""
        marker = max((marker for marker in self._opaque_markers if text.startswith(marker)), key=len, default="")
        return marker, text.removeprefix(marker)

    def text(self, text: str) -> str:
        """Match some text of the format, with or without its newlines."""
        return " ".join(self._lexeme(part) for part in self._lexeme_ends.split(text) if part) or '""'

    def _lexeme(self, part: str) -> str:
        if part in self._opaque_markers:
            return f"<[{self._opaque_markers[part]}]>"
        if part in FIELD_PATTERNS:
            return f"/{FIELD_PATTERNS[part]}/"
        return quoted(part) + ("?" if part == "\n" else "")

    def closing(self, marker: str) -> str:
        """Match the marker after a value, as its token or spelled out.

        With the token as the only choice, llguidance panics after a value whose end it could not foresee.
        """
        return either([self.text(marker), quoted(marker)])

    def any_text(self, texts: Iterable[str]) -> str:
        return self.rule("text", either(map(self.text, texts)))

    def free_text(self, without: Collection[str] = (), across: Collection[str] = ()) -> str:
        """Match any tokens at all, but the end tokens and the markers in `without`.

        `across` has those of `lexeme_up_to` that may be under way at the same time. Where one of them is complete it
        ends all other lexemes, so this text must be able to go on from it.
        """
        tokens = self._free_tokens_without(frozenset(map(self._opaque_token_in, without)))
        parts = [self.rule("BYTES", _SOME_BYTES), *across, *([tokens] if tokens else [])]
        return self.rule("free", either(parts) + "*")

    def lexeme_up_to(self, ending: str) -> str:
        """Match any bytes as far as the first match of `ending`, which is a terminal."""
        return self.rule("up_to", f"{_ANY_BYTES} {ending}", "[lazy]")

    def free_text_up_to(self, marker: str, without: Collection[str] = (), across: Collection[str] = ()) -> str:
        """Match free text and then a marker, even one that is spelled out though it has a token, as the parser does."""
        endings = [self.lexeme_up_to(quoted(marker))]
        text, from_token = self.split_before_opaque(marker)
        if text and from_token:
            # Free text takes all the bytes before a token, so the marker's own must be part of such a lexeme.
            endings.append(f"{self.rule('ENDING_IN', f'{_ANY_BYTES} {quoted(text)}')} {self.text(from_token)}")
        elif from_token:
            endings.append(self.text(marker))
        return self.rule("ended", f"{self.free_text([marker, *without], across)} {either(endings)}")


def _token_ranges(tokens: Collection[int]) -> str | None:
    firsts = sorted(token for token in tokens if token - 1 not in tokens)
    lasts = sorted(token for token in tokens if token + 1 not in tokens)
    ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
    return f"<[{ranges}]>" if ranges else None
