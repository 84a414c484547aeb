"""Splits a reply in gpt-oss's format into reasoning, content and tool calls.

The reply is a run of messages: `HEADER<|message|>TEXT<|end|>`, where the header names a channel, and for a call
its recipient. The prompt has already begun the first header.
"""

import re
from typing import NamedTuple

from transom.services.router.text.parsers.tool_calls import CallPiece

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
_BEGINNINGS = ("<|start|>", CHANNEL, "<|constrain|>")
_ENDINGS = ("<|end|>", "<|return|>", "<|call|>")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class Said(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()


class Channels:
    def __init__(self, takes_calls: bool) -> None:
        self.calls = 0
        self._takes_calls = takes_calls
        self._header, self._is_in_header = "", True
        self._is_call = False

    def add(self, text: str, marker: str | None, is_last: bool) -> Said:
        """`marker` is the name of a special token, which comes after `text`."""
        said = Said()
        if not self._is_in_header:
            said = self._in_message(text)
        else:
            self._header += text
            # A model that never began the format has simply answered.
            if is_last and not marker and "<|" not in self._header:
                said = Said(content=self._header)
        if marker in _ENDINGS or (marker in _BEGINNINGS and not self._is_in_header):
            self._header, self._is_in_header = "", True
        if marker and self._is_in_header:
            self._header += marker
            if marker == MESSAGE:
                return self._begin_message()
        return said

    def _begin_message(self) -> Said:
        recipient = _RECIPIENT.search(self._header) if self._takes_calls else None
        self._is_in_header, self._is_call = False, recipient is not None
        if recipient is None:
            return Said()
        self.calls += 1
        return Said(calls=(CallPiece(self.calls - 1, recipient[1], ""),))

    def _in_message(self, text: str) -> Said:
        if self._is_call:
            return Said(calls=(CallPiece(self.calls - 1, None, text),) if text else ())
        return Said(reasoning=text) if f"{CHANNEL}analysis" in self._header else Said(content=text)
