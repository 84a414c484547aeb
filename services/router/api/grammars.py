"""Writes the grammars, in llguidance's Lark dialect, that hold a reply to JSON."""

import json

from transom.services.router.api.conversation import Function
from transom.services.router.api.fields import Json

# With free whitespace a model can go on for ever. Without it, a value is always one line.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def json_grammar(schema: Json) -> str:
    return f"start: {_json(schema)}"


def calls_grammar(functions: list[Function], allows_several: bool) -> str:
    """Each call is a line: {"name": "...", "arguments": {...}}"""
    calls, arguments = [], []
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        arguments.append(f"arguments_{index}: {_json(schema)}")
    start = r'start: call ("\n" call)*' if allows_several else "start: call"
    return "\n".join([start, f"call: {' | '.join(calls)}", *arguments])


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"
