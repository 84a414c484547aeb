"""Parses tool calls in the Hermes format, which Qwen's templates ask for too: JSON between tags.

A reply with text and one call looks like this:

    Let me see.
    <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>
"""

import json
import re
from typing import NamedTuple

from pydantic_core import from_json

from transom.services.router.text.parsers.tool_calls import ToolCallDelta, ToolCallParser
from transom.services.router.text.stops import partial_match_start

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"
TAGS = (OPENING_TAG, CLOSING_TAG)


def uses_hermes(template: str) -> bool:
    """Tell whether a chat template asks for this format. Some put `<function=...>`, not JSON, in the same tags."""
    return OPENING_TAG in template and "<function=" not in template


class _Call(NamedTuple):
    name: str
    arguments: str
    text_after: str


class HermesParser(ToolCallParser):
    """Passes a call on only once it is whole, because nothing enforces the format. A malformed call is content."""

    def __init__(self, allows_several: bool) -> None:
        super().__init__()
        self._allows_several = allows_several
        self._pending = ""

    def add(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        self._pending += text
        content = ""
        deltas = []
        while not self.is_done:
            before_tag, tag, after_tag = self._pending.partition(OPENING_TAG)
            if not tag:
                before_tag = before_tag[: partial_match_start(before_tag, (OPENING_TAG,))]
            # Space before a call belongs to the call, so it waits until it is clear what follows.
            certain_content = before_tag.rstrip()
            content += certain_content
            self._pending = self._pending[len(certain_content) :]

            call = _leading_call(after_tag, is_last) if tag else None
            if call is None:
                break
            deltas.append(ToolCallDelta(self.call_count, call.name, call.arguments))
            self._pending = call.text_after
            self.call_count += 1
            self.is_done = not self._allows_several
        if is_last and not self.is_done:
            content += self._leftover_content()
        return content, deltas

    def _leftover_content(self) -> str:
        """What is pending at the end was no call after all. Only space that trails a call is dropped."""
        if self.call_count and not self._pending.strip():
            return ""
        return self._pending


def _leading_call(text: str, is_last: bool) -> _Call | None:
    """Parse the call with which `text`, the text after an opening tag, starts. Return None unless it is whole."""
    # The closing tag may also occur in a string, so each is tried. A reply's last call may lack it.
    ends = [tag.start() for tag in re.finditer(CLOSING_TAG, text)]
    if is_last:
        ends.append(len(text))
    for end in ends:
        try:
            call = from_json(text[:end], allow_inf_nan=False)
        except ValueError:
            continue
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            continue
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return _Call(call["name"], arguments, text_after=text[end + len(CLOSING_TAG) :])
    return None
