"""Parses the tool calls that a grammar forces, when the client names a tool or requires one.

The format is the router's own, whatever the model. `pipeline.grammars.calls_grammar` makes each call one line:

    {"name": "weather", "arguments": {"city": "Oslo"}}
"""

import re

from transom.services.router.text.parsers.tool_calls import ToolCallDelta, ToolCallParser

_CALL_OPENING = re.compile(r'\{"name": "([^"]*)", "arguments": ')


class ForcedCallParser(ToolCallParser):
    """Passes arguments on as they come, which is safe because the grammar allows no malformed call."""

    def __init__(self) -> None:
        super().__init__()
        self._pending = ""
        self._is_in_arguments = False

    def add(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        self._pending += text
        deltas = []
        while self._pending:
            name = None
            if not self._is_in_arguments:
                name = self._take_opening()
                if name is None:
                    break
            arguments = self._take_arguments()
            if name or arguments:
                deltas.append(ToolCallDelta(self.call_count - 1, name, arguments))
            if self._is_in_arguments:
                break
        return "", deltas

    def _take_opening(self) -> str | None:
        """Begin a call and return its name, once all that precedes its arguments has come."""
        opening = _CALL_OPENING.match(self._pending)
        if opening is None:
            return None
        self._pending = self._pending[opening.end() :]
        self.call_count += 1
        return opening[1]

    def _take_arguments(self) -> str:
        """Return what has come of the current call's arguments. A newline ends the call."""
        line, newline, next_lines = self._pending.partition("\n")
        # A last brace may be the call's own, until more of the line follows it.
        arguments = line.removesuffix("}")
        self._pending = next_lines if newline else line[len(arguments) :]
        self._is_in_arguments = not newline
        return arguments
