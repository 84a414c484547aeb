"""What all parsers of tool calls have in common."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple


class ToolCallDelta(NamedTuple):
    """The next part of a tool call."""

    number: int
    """Which of the choice's calls it belongs to, from 0."""
    name: str | None
    """Only a call's first delta has its name."""
    arguments: str


def merge_call_deltas(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """Return one delta for each call. A call's deltas all come before those of the next."""
    merged = []
    for number, group in groupby(deltas, key=lambda delta: delta.number):
        parts = list(group)
        merged.append(ToolCallDelta(number, parts[0].name, "".join(part.arguments for part in parts)))
    return merged


class ToolCallParser:
    """Splits one choice's text, as it comes, into content and tool calls.

    This base class finds no calls, and serves the requests that expect none.
    """

    def __init__(self) -> None:
        self.call_count = 0
        self.is_done = False
        """The choice has made all the calls that it may, and should end."""

    def add(self, text: str, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Take the next piece of text, and return the content and the calls that are certain with it."""
        return text, []
