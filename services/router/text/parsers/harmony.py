"""Parses gpt-oss's harmony format into reasoning, content and tool calls.

A reply is a run of messages, `HEADER<|message|>TEXT<|end|>`. The header names a channel, and for a call its
recipient. The prompt has already begun the first header:

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>CONTENT<|return|>
    <|start|>assistant<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS<|call|>
"""

import re
from typing import NamedTuple

from transom.services.router.text.parsers.tool_calls import ToolCallDelta

_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_HEADER_MARKERS = ("<|start|>", _CHANNEL, "<|constrain|>")
_END_MARKERS = ("<|end|>", "<|return|>", "<|call|>")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_REASONING_CHANNEL = f"{_CHANNEL}analysis"

FINAL_HEADER = f"{_CHANNEL}final{_MESSAGE}"
"""At the end of a prompt, this makes the model answer at once, without reasoning."""


class HarmonyDelta(NamedTuple):
    """What one token adds to a reply."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class HarmonyParser:
    """Sorts one choice's text by the header of the message that it is in.

    Without `allows_calls`, a message to a function counts by its channel like any other.
    """

    def __init__(self, allows_calls: bool) -> None:
        self.call_count = 0
        self._allows_calls = allows_calls
        self._header: list[str] = []
        self._is_in_header = True
        self._is_call = False
        self._is_reasoning = False

    def add(self, text: str, marker: str | None, is_last: bool) -> HarmonyDelta:
        """Take what one token brought: its `text`, and then the `marker`, if it is a special token with that name."""
        if self._is_in_header:
            delta = self._add_to_header(text, is_end_of_reply=is_last and not marker)
        else:
            delta = self._add_to_message(text)
        if not marker:
            return delta

        # A model may also start the next header without having ended its message.
        if marker in _END_MARKERS or (marker in _HEADER_MARKERS and not self._is_in_header):
            self._header = []
            self._is_in_header = True
        if self._is_in_header:
            self._header.append(marker)
            if marker == _MESSAGE:
                return self._begin_message()
        return delta

    def _add_to_header(self, text: str, is_end_of_reply: bool) -> HarmonyDelta:
        self._header.append(text)
        if not is_end_of_reply:
            return HarmonyDelta()
        # A model that never began the format has simply answered.
        header = "".join(self._header)
        return HarmonyDelta() if "<|" in header else HarmonyDelta(content=header)

    def _begin_message(self) -> HarmonyDelta:
        header = "".join(self._header)
        recipient = _RECIPIENT.search(header) if self._allows_calls else None
        self._is_reasoning = _REASONING_CHANNEL in header
        self._is_in_header = False
        self._is_call = recipient is not None
        if recipient is None:
            return HarmonyDelta()
        call = ToolCallDelta(self.call_count, name=recipient[1], arguments="")
        self.call_count += 1
        return HarmonyDelta(calls=(call,))

    def _add_to_message(self, text: str) -> HarmonyDelta:
        if not text:
            return HarmonyDelta()
        if self._is_call:
            call = ToolCallDelta(self.call_count - 1, None, text)
            return HarmonyDelta(calls=(call,))
        if self._is_reasoning:
            return HarmonyDelta(reasoning=text)
        return HarmonyDelta(content=text)
