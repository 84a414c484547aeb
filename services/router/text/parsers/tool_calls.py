"""Tool calls as they stream."""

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
    id: str | None = None
    """The id that the model gave the call, if any, which comes with the name."""


def merge_call_deltas(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """Return one delta for each call. A call's deltas all come before those of the next."""
    merged = []
    for _, group in groupby(deltas, key=lambda delta: delta.number):
        parts = list(group)
        merged.append(parts[0]._replace(arguments="".join(part.arguments for part in parts)))
    return merged
