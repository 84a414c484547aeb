"""Runs of tokens that all see each other, as those of an image may. Their KV is right only if one step computes it."""

from bisect import bisect_left
from collections.abc import Iterable


class IndivisibleSpans:
    """Neither a step nor a reused prefix may end inside one of these. They are given in order, and do not overlap."""

    def __init__(self, spans: Iterable[range] = ()) -> None:
        self.spans = tuple(spans)
        self.longest = max(map(len, self.spans), default=0)
        self._starts = [span.start for span in self.spans]

    def round_down(self, length: int) -> int:
        """The greatest length up to this one that cuts no span."""
        span = self._cut_by(length)
        return length if span is None else span.start

    def round_up(self, length: int) -> int:
        """The least length from this one on that cuts no span."""
        span = self._cut_by(length)
        return length if span is None else span.stop

    def _cut_by(self, length: int) -> range | None:
        begun = bisect_left(self._starts, length)
        if begun and length < self.spans[begun - 1].stop:
            return self.spans[begun - 1]
        return None


NO_SPANS = IndivisibleSpans()
