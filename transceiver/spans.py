"""Says where many slices are in a pool, without a Python object for each, and which of them share a message.

Theory of operation
-------------------

A span is slices of one group that go between one pair of ranks, in the order of their tokens. A message carries some
consecutive slices of a span, end to end. Its tag has the number of the first, and its length says how many follow:

    span       numbers    1     3     5     7     9          (the even ones go between two other ranks)
               offsets   800   200   300   000   600         in the sender's pool; the receiver has its own
                        \\_______________/ \\_________/
    messages              tag 1, 3 slices   tag 7, 2 slices

So the sender alone chooses where messages end, and can send all that a prefill step has written. A peer that cannot
pack sends one slice in each message, which is only the smallest case of the same rule.

Lengths of messages count bytes on the link. Those differ from the bytes in the pool if the span has a `Conversion`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Cut(NamedTuple):
    """The shape of each piece of a slice in its page: equal rows at equal distances. A whole page is one row."""

    row_bytes: int
    rows: int = 1
    stride_bytes: int = 0
    repeats: int = 1
    """The rows recur for each head, if the slice has only some of the page's caches."""
    repeat_bytes: int = 0
    alignment_bytes: int = 0
    """A row starts a whole number of rows after some multiple of this, such as the start of its page."""
    pieces: int = 1
    """Of one slice. They may be in different pages."""

    @property
    def piece_bytes(self) -> int:
        return self.repeats * self.rows * self.row_bytes

    @property
    def slice_bytes(self) -> int:
        return self.pieces * self.piece_bytes

    @property
    def is_contiguous(self) -> bool:
        """Whether each piece is."""
        return self.repeats == self.rows == 1

    @property
    def step_bytes(self) -> int:
        """Every row starts at a multiple of this in the pool. It is `row_bytes`, if rows divide a page."""
        return gcd(self.row_bytes, self.alignment_bytes)


class Conversion(NamedTuple):
    """The form in which slices cross the link, where that is not the form that they have in this worker's pool."""

    dtype: str
    slice_bytes: int
    group: int = 0


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """This worker's end of some slices."""

    numbers: range
    unshifted_offsets: Integers
    cut: Cut
    rank: int = 0
    peer: bytes = b""
    """The address of the rank at the other end. Empty between the first ranks, which the route connects."""
    conversion: Conversion | None = None
    shift_bytes: int = 0
    """With it, the spans of all stripes of some blocks can share one array."""

    @property
    def offsets(self) -> Integers:
        """Where each piece of each slice starts in the rank's pool, in bytes."""
        return self.unshifted_offsets + self.shift_bytes if self.shift_bytes else self.unshifted_offsets

    @property
    def slice_bytes(self) -> int:
        """On the link."""
        return (self.conversion or self.cut).slice_bytes

    @property
    def size_bytes(self) -> int:
        return len(self.numbers) * self.slice_bytes

    def part(self, start: int, stop: int) -> "Span":
        offsets = self.unshifted_offsets[start * self.cut.pieces : stop * self.cut.pieces]
        return Span(
            self.numbers[start:stop], offsets, self.cut, self.rank, self.peer, self.conversion, self.shift_bytes
        )

    def messages(self, most_bytes: int) -> Iterator["Span"]:
        """Split the span into as few messages as the limit allows. A message has at least one slice."""
        count = max(1, most_bytes // self.slice_bytes)
        for start in range(0, len(self.numbers), count):
            yield self.part(start, start + count)

    def row_offsets(self) -> Integers:
        """Where each of the span's rows starts in the pool, in bytes and in the order in which they travel."""
        cut = self.cut
        in_piece = np.arange(cut.repeats)[:, None] * cut.repeat_bytes + np.arange(cut.rows) * cut.stride_bytes
        return (self.offsets[:, None] + in_piece.ravel()).ravel()

    def rows(self) -> Integers:
        """The same as indices, into a view of the pool that has a row of the cut's length at each of its steps."""
        return self.row_offsets() // self.cut.step_bytes

    def runs(self) -> tuple[Integers, Integers]:
        """The offset and the length, in bytes, of each stretch of the span that has no gap in the pool."""
        offsets = self.row_offsets()
        bounds = np.concatenate([[0], np.flatnonzero(np.diff(offsets) != self.cut.row_bytes) + 1, [len(offsets)]])
        return offsets[bounds[:-1]], np.diff(bounds) * self.cut.row_bytes

    def as_run(self) -> slice | None:
        """The span's bytes in the pool, if they follow each other there without a gap."""
        if not self.cut.is_contiguous:
            return None
        offsets = self.offsets
        if len(offsets) > 1 and (np.diff(offsets) != self.cut.row_bytes).any():
            return None
        start = int(offsets[0])
        return slice(start, start + len(offsets) * self.cut.row_bytes)


class Claim(NamedTuple):
    """What a message that has arrived is taken for."""

    span: Span
    fault: str | None = None
    """Why the message must be dropped. The span then has only its first slice."""


class Expected:
    """The slices that one rank still expects of one transfer. Each can be claimed once."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = [(span, np.ones(len(span.numbers), bool)) for span in spans]

    @property
    def needs_conversion(self) -> bool:
        return any(span.conversion for span, _ in self._spans)

    def clear(self) -> None:
        self._spans.clear()

    def claim(self, number: int, size_bytes: int, most_bytes: int) -> Claim | None:
        """Find the slices of a message by its tag and length. Returns None if it is late, unknown or repeated."""
        for span, is_expected in self._spans:
            if number in span.numbers:
                return _claim(span, is_expected, span.numbers.index(number), size_bytes, most_bytes)
        return None


def _claim(span: Span, is_expected: NDArray[np.bool], start: int, size_bytes: int, most_bytes: int) -> Claim | None:
    if not is_expected[start]:
        return None
    slice_bytes = span.slice_bytes
    count, odd_bytes = divmod(size_bytes, slice_bytes)
    fault = None
    if odd_bytes or not count:
        fault = f"a message has {size_bytes} bytes, which is not some slices of {slice_bytes}"
    elif size_bytes > max(most_bytes, slice_bytes):
        fault = f"a message has {size_bytes} bytes; the limit is {most_bytes}"
    elif np.count_nonzero(is_expected[start : start + count]) < count:
        fault = f"a message has {count} slices, and not all of them are expected"
    stop = start + (1 if fault else count)
    is_expected[start:stop] = False
    return Claim(span.part(start, stop), fault)
