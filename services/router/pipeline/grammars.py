"""Writes the grammars, in llguidance's Lark dialect, that hold a reply to JSON or to tool calls."""

import json
from typing import Any, NamedTuple

# With free whitespace a model can go on for ever. Without it, a value is always one line.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class FunctionSchema(NamedTuple):
    """A function that the model may call, and the JSON schema of its arguments."""

    name: str
    parameters: dict[str, Any] | None


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_json_rule(schema)}"


def calls_grammar(functions: list[FunctionSchema], allows_several: bool) -> str:
    """Write a grammar for calls to these functions, a line each, which `ForcedCallParser` reads."""
    alternatives = []
    argument_rules = []
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        alternatives.append(f'{opening} arguments_{index} "}}"')
        schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        argument_rules.append(f"arguments_{index}: {_json_rule(schema)}")
    start_rule = r'start: call ("\n" call)*' if allows_several else "start: call"
    call_rule = "call: " + " | ".join(alternatives)
    return "\n".join([start_rule, call_rule, *argument_rules])


def _json_rule(schema: dict[str, Any]) -> str:
    styled_schema = schema | {"x-guidance": _STYLE}
    return f"%json {json.dumps(styled_schema)}"
