"""Encodes a long reply's JSON a little at a time, so that it neither holds the event loop nor piles up objects."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable
from typing import Any

encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

CHUNK_BYTES = 256 << 10
VALUES_PER_TURN = 64
"""A reply encodes about this many log-probabilities, or tokens, before other requests get their turn."""


class Turns:
    """Counts the values that a reply has encoded since it last let the event loop run."""

    def __init__(self) -> None:
        self._values = 0

    async def count(self, values: int) -> None:
        self._values += values
        if self._values >= VALUES_PER_TURN:
            self._values = 0
            await asyncio.sleep(0)


class EncodedList:
    """A JSON array that is encoded as it grows."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[bytes] = []

    def extend(self, values: list[Any]) -> None:
        if values:
            separator = "," if self._parts else ""
            part = (separator + encode_json(values)[1:-1]).encode()
            self._parts.append(part)
            self.size += len(part)

    def parts(self) -> list[bytes]:
        return [b"[", *self._parts, b"]"]


class EncodedColumns:
    """A JSON object whose values are all such arrays."""

    def __init__(self) -> None:
        self._columns: dict[str, EncodedList] = {}

    @property
    def size(self) -> int:
        return sum(column.size for column in self._columns.values())

    def extend(self, columns: dict[str, list[Any]]) -> None:
        for name, values in columns.items():
            self._columns.setdefault(name, EncodedList()).extend(values)

    def parts(self) -> list[bytes]:
        parts = [b"{"]
        for number, (name, column) in enumerate(self._columns.items()):
            separator = "," if number else ""
            parts += [f"{separator}{encode_json(name)}:".encode(), *column.parts()]
        return [*parts, b"}"]


def with_field(encoded_object: list[bytes], name: str, value: list[bytes]) -> list[bytes]:
    """Add a field to an object that has some, and whose last part is its closing brace."""
    *fields, closing_brace = encoded_object
    return [*fields, f",{encode_json(name)}:".encode(), *value, closing_brace]


async def in_chunks(parts: Iterable[bytes]) -> AsyncGenerator[bytes]:
    """Join small parts into chunks that are worth a write. Other requests get their turn between two."""
    chunk = bytearray()
    for part in parts:
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
            await asyncio.sleep(0)
        chunk += part
    yield bytes(chunk)
