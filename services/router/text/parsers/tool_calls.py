"""Splits a reply's text, as it comes, into content and tool calls."""

import json
import re
from typing import NamedTuple

from pydantic_core import from_json

from transom.services.router.text.stops import unfinished_match

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
_CALL_OPENING = re.compile(r'\{"name": "([^"]*)", "arguments": ')


class CallPiece(NamedTuple):
    """Only a call's first piece has its name."""

    number: int
    name: str | None
    arguments: str


class Splitter:
    """All is content."""

    def __init__(self) -> None:
        self.calls = 0
        self.is_done = False
        """No more text is wanted."""
        self._held = ""

    def add(self, text: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        return text, []


class ForcedCalls(Splitter):
    """For text that follows `calls_grammar`. Arguments are passed on as they come."""

    def __init__(self) -> None:
        super().__init__()
        self._is_in_arguments = False

    def add(self, text: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        self._held += text
        pieces = []
        while self._held:
            name = None
            if not self._is_in_arguments:
                if not (opening := _CALL_OPENING.match(self._held)):
                    break
                name, self._held, self.calls = opening[1], self._held[opening.end() :], self.calls + 1
            line, newline, rest = self._held.partition("\n")
            # A last brace may be the call's own, until more of the line follows it.
            arguments = line.removesuffix("}")
            self._held, self._is_in_arguments = rest if newline else line[len(arguments) :], not newline
            if name or arguments:
                pieces.append(CallPiece(self.calls - 1, name, arguments))
            if not newline:
                break
        return "", pieces


class TaggedCalls(Splitter):
    """For JSON between tags. A call is passed on once it is whole, and one that is malformed is content."""

    def __init__(self, allows_several: bool) -> None:
        super().__init__()
        self._allows_several = allows_several

    def add(self, text: str, is_last: bool) -> tuple[str, list[CallPiece]]:
        self._held += text
        content, pieces = "", []
        while not self.is_done:
            before, tag, inside = self._held.partition(OPENING_TAG)
            # Space before a call belongs to the call.
            end = len((before if tag else before[: unfinished_match(before, (OPENING_TAG,))]).rstrip())
            content, self._held = content + before[:end], self._held[end:]
            if not tag or not (call := _leading_call(inside, is_last)):
                break
            name, arguments, self._held = call
            pieces.append(CallPiece(self.calls, name, arguments))
            self.calls += 1
            self.is_done = not self._allows_several
        if is_last and not self.is_done and (self._held.strip() or not self.calls):
            content += self._held
        return content, pieces


def _leading_call(text: str, is_last: bool) -> tuple[str, str, str] | None:
    """The name, the arguments, and the text after the call. The closing tag may also occur in a string."""
    ends = [tag.start() for tag in re.finditer(CLOSING_TAG, text)] + [len(text)] * is_last
    for end in ends:
        try:
            call = from_json(text[:end], allow_inf_nan=False)
        except ValueError:
            continue
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters", {}))
            written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            return call["name"], written, text[end + len(CLOSING_TAG) :]
    return None
