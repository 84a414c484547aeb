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
# The closing tag may also occur in a string, so finding a call's end takes its quotes and its escapes too.
_LANDMARK = re.compile(rf'\\.|"|{CLOSING_TAG}', re.DOTALL)


def uses_hermes(template: str) -> bool:
    """Tell whether a chat template asks for this format. Some put `<function=...>`, not JSON, in the same tags."""
    return OPENING_TAG in template and "<function=" not in template


class _Call(NamedTuple):
    name: str
    arguments: str


class HermesParser(ToolCallParser):
    """Passes a call on only once it is whole, because nothing enforces the format.

    A malformed call is content, and so is all that follows it. Each character is scanned once, and parsed once.
    """

    def __init__(self, allows_several: bool) -> None:
        super().__init__()
        self._allows_several = allows_several
        self._space: list[str] = []
        """Space before a call belongs to the call, so it waits until it is clear what follows."""
        self._call_text: list[str] | None = None
        """What has been scanned since the opening tag, or None outside a call."""
        self._unscanned = ""
        """May be the start of a tag or of an escape."""
        self._is_in_string = False
        self._has_failed = False

    def add(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        self._unscanned += text
        content = ""
        deltas = []
        while not self.is_done:
            if self._has_failed:
                content += self._take_all()
                break
            if self._call_text is None:
                content += self._scan_content()
            if self._call_text is None:
                break
            call_text = self._scan_call(self._call_text, is_last)
            if call_text is None:
                break
            call = _parse_call(call_text)
            if call is None:
                self._has_failed = True
                continue
            deltas.append(ToolCallDelta(self.call_count, call.name, call.arguments))
            self._end_call()
        if is_last and not self.is_done:
            leftover = self._take_all()
            is_space_after_call = self.call_count > 0 and leftover.isspace()
            content += "" if is_space_after_call else leftover
        return content, deltas

    def _scan_content(self) -> str:
        """Return the text that is surely content, and begin a call if an opening tag follows it."""
        before, tag, after = self._unscanned.partition(OPENING_TAG)
        if tag:
            self._call_text = []
            self._unscanned = after
        else:
            end = partial_match_start(before, (OPENING_TAG,), len(OPENING_TAG))
            before, self._unscanned = before[:end], before[end:]
        words = before.rstrip()
        if not words:
            self._space.append(before)
            return ""
        content = "".join(self._space) + words
        self._space = [before[len(words) :]]
        return content

    def _scan_call(self, scanned: list[str], is_last: bool) -> str | None:
        """Return the call's text if it has ended. A reply's last call may lack its closing tag."""
        text = self._unscanned
        last_landmark_end = 0
        end = len(text) if is_last else None
        for landmark in _LANDMARK.finditer(text):
            if landmark[0] == CLOSING_TAG and not self._is_in_string:
                end = landmark.start()
                break
            if landmark[0] == '"':
                self._is_in_string = not self._is_in_string
            last_landmark_end = landmark.end()
        has_ended = end is not None
        if end is None:
            rest = text[last_landmark_end:]
            end = last_landmark_end + partial_match_start(rest, (CLOSING_TAG, "\\"), len(CLOSING_TAG))
        scanned.append(text[:end])
        self._unscanned = text[end:]
        return "".join(scanned) if has_ended else None

    def _end_call(self) -> None:
        self._space = []
        self._call_text = None
        self._unscanned = self._unscanned.removeprefix(CLOSING_TAG)
        self.call_count += 1
        self.is_done = not self._allows_several

    def _take_all(self) -> str:
        """Give up what is held back, which was no call after all."""
        call_text = [] if self._call_text is None else [OPENING_TAG, *self._call_text]
        text = "".join([*self._space, *call_text, self._unscanned])
        self._space = []
        self._call_text = None
        self._unscanned = ""
        return text


def _parse_call(text: str) -> _Call | None:
    try:
        call = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return _Call(call["name"], arguments)
