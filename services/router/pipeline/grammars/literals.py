"""Writes the rules for arguments that are like JSON, but spell their strings, keys or constants in another way."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from transom.services.router.pipeline.grammars import values
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.shapes import Shape
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, quoted
from transom.services.router.text.formats.arguments import PythonArguments, to_json

_BARE_KEY = re.compile(r'[^][{}:,"<\s]+')
_KEYWORD = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_UNESCAPED_IN_SINGLE_QUOTES = re.compile(r"[^'\\\x00-\x1f]*")
_SINGLE_QUOTED_KEY = r"/\x27(?u:[^\x27\x5C\x00-\x1F])+\x27/"
_SINGLE_QUOTED_STRING = r"/\x27((?u:[^\x27\x5C\x00-\x1F])|\x5C[\x27\x22\x5Cnrt])*\x27/"


class _LiteralRules(ABC):
    """Rules of our own at every depth. A value for which they do not suffice is JSON, which the parser reads too."""

    _comma: str
    _colon: str

    def __init__(self, grammar: GrammarWriter, parameters: Parameters) -> None:
        self._grammar = grammar
        self._parameters = parameters
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        # Without recursion, since a schema can refer to itself, and can be deeper than Python's stack.
        root = self._root()
        while self._undefined:
            name, schema = self._undefined.pop()
            self._grammar.define(name, self._alternatives(schema))
        return root

    @abstractmethod
    def _root(self) -> str: ...

    @abstractmethod
    def _string(self, shapes: list[Shape]) -> str: ...

    @abstractmethod
    def _key(self, key: str) -> str: ...

    @abstractmethod
    def _other_key(self, listed: Collection[str]) -> str: ...

    def _value(self, schema: Any) -> str:
        """Return the name of a schema's rule, which may be yet to define."""
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._grammar.new_name("value")
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _json(self, schema: Any) -> str:
        return values.json_value(self._grammar, self._parameters, schema)

    def _alternatives(self, schema: Any) -> str:
        shapes = self._parameters.shapes(schema)
        if not shapes or any(shape.type != "string" and shape.keywords_beyond_rules for shape in shapes):
            return self._json(schema)
        alternatives = values.constants(shapes)
        alternatives += [self._object(shape) for shape in shapes if shape.type == "object"]
        alternatives += [self._array(shape) for shape in shapes if shape.type == "array"]
        strings = [shape for shape in shapes if shape.type == "string"]
        if strings:
            alternatives.append(self._string(strings))
        numbers = [shape for shape in shapes if shape.type in ("integer", "number")]
        if numbers:
            alternatives.append(self._json(values.union(numbers)))
        return " | ".join(alternatives)

    def _array(self, shape: Shape) -> str:
        items = shape.schema.get("items", {})
        fewest = int(shape.schema.get("minItems", 0))
        most = shape.schema.get("maxItems")
        if items is False or most == 0:
            return '"[" "]"'
        item = self._value(items)
        fewest_more = max(0, fewest - 1)
        most_more = "" if most is None else int(most) - 1
        more = f"({self._comma} {item}){{{fewest_more},{most_more}}}" if most_more != 0 else ""
        return f'"[" {item} {more} "]"' if fewest else f'"[" ({item} {more})? "]"'

    def _object(self, shape: Shape) -> str:
        members = self._parameters.members(shape)
        entries = {key: f"{self._key(key)} {self._colon} {self._value(schema)}" for key, schema in members.items()}
        other = None
        if shape.other_members is not False:
            other = f"{self._other_key(shape.members)} {self._colon} {self._value(shape.other_members)}"
        listed = values.members(self._grammar, entries, shape.required, other, self._comma)
        return f'"{{" {listed} "}}"'


class QuotedRules(_LiteralRules):
    """Keys are bare, and a string stands unescaped between two of `quote`."""

    _comma = '","'
    _colon = '":"'

    def __init__(self, grammar: GrammarWriter, parameters: Parameters, quote: str) -> None:
        super().__init__(grammar, parameters)
        self._quote = quote

    def _root(self) -> str:
        return self._value(self._parameters.schema)

    def _string(self, shapes: list[Shape]) -> str:
        if any(map(values.is_any_string, shapes)):
            rest = self._grammar.free_text_up_to(self._quote)
        else:
            rest = values.ended_value(self._grammar, list(map(values.bare_string, shapes)), "", self._quote)
        return f"{self._grammar.text(self._quote)} {rest}"

    def _key(self, key: str) -> str:
        return quoted(key if _BARE_KEY.fullmatch(key) else to_json(key))

    def _other_key(self, listed: Collection[str]) -> str:
        return values.other_key(self._grammar, listed)


class PythonRules(_LiteralRules):
    """Keyword arguments. A string has double quotes, or single ones unless it must be of some length or pattern."""

    _comma = '", "'
    _colon = '": "'

    def _root(self) -> str:
        return either(map(self._keywords, self._parameters.objects() or [Shape("object", {})]))

    def _keywords(self, shape: Shape) -> str:
        members = self._parameters.members(shape)
        entries = {
            key: f'{quoted(PythonArguments.keyword(key))} "=" {self._value(schema)}' for key, schema in members.items()
        }
        other = None
        if shape.other_members is not False:
            keyword = self._any_but(_KEYWORD, list(map(quoted, shape.members)))
            other = f'{keyword} "=" {self._value(shape.other_members)}'
        return values.members(self._grammar, entries, shape.required, other, self._comma)

    def _string(self, shapes: list[Shape]) -> str:
        alternatives = [self._json(values.union(shapes))]
        for shape in shapes:
            if values.is_any_string(shape):
                alternatives.append(self._grammar.rule("STRING", _SINGLE_QUOTED_STRING))
            elif shape.options is not None and shape.schema.keys() <= {"type", "enum", "const"}:
                alternatives += [spelling for option in shape.options for spelling in _in_single_quotes(option)]
        return either(alternatives)

    def _key(self, key: str) -> str:
        return either([quoted(to_json(key)), *_in_single_quotes(key)])

    def _other_key(self, listed: Collection[str]) -> str:
        return self._any_but(either([values.JSON_KEY, _SINGLE_QUOTED_KEY]), list(map(self._key, listed)))

    def _any_but(self, terminal: str, excluded: list[str]) -> str:
        return self._grammar.rule("KEY", f"{terminal} & ~{either(excluded)}" if excluded else terminal)


def _in_single_quotes(text: str) -> list[str]:
    """Return that spelling of a text, unless it would need escapes."""
    return [quoted(f"'{text}'")] if _UNESCAPED_IN_SINGLE_QUOTES.fullmatch(text) else []
