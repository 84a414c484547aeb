"""The four ways in which models write the arguments of a call."""

import json
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument between tags. A string is written as it is, so the tag or the schema must tell `7` from `"7"`."""

    before_key: str
    before_value: str
    after_value: str
    padding: str = ""
    """What stands on either side of a value, and is no part of it."""
    before_json: str | None = None
    """If the tag tells which values are JSON, what it has for those in place of `before_value`."""

    def write(self, arguments: dict[str, Any]) -> str:
        entries = []
        for key, value in arguments.items():
            if isinstance(value, str):
                before_value, text = self.before_value, value
            else:
                before_value, text = self.before_json or self.before_value, to_json(value)
            padded = f"{self.padding}{text}{self.padding}"
            entries.append(f"{self.before_key}{key}{before_value}{padded}{self.after_value}\n")
        return "".join(entries)


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON without spaces, but keys are bare, and a string stands unescaped between two of `quote`."""

    quote: str

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return to_json(value)


@dataclass(frozen=True)
class PythonArguments:
    """Keyword arguments, without their parentheses. Each value is a literal of Python's."""

    def write(self, arguments: dict[str, Any]) -> str:
        return ", ".join(f"{self.keyword(key)}={self._literal(value)}" for key, value in arguments.items())

    @staticmethod
    def keyword(key: str) -> str:
        """A key that could not be told from what surrounds it gets quotes."""
        return key if re.fullmatch(r"[\w.$@-]+", key) else to_json(key)

    def _literal(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{to_json(key)}: {self._literal(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(self._literal, value)) + "]"
        return repr(value) if value is None or isinstance(value, bool) else to_json(value)


ArgumentFormat = JsonArguments | TaggedArguments | QuotedArguments | PythonArguments

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""Outside JSON, some templates write these as Python does, and so their models do too."""

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_JSON_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def json_types_of(value: Any) -> set[str]:
    """Name the types of JSON Schema that a value has. A whole number has two."""
    if type(value) in _JSON_TYPE_OF:
        return {_JSON_TYPE_OF[type(value)]}
    return {"number", "integer"} if isinstance(value, int) or value.is_integer() else {"number"}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
