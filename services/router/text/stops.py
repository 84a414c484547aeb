"""Finds stop strings in text that comes in pieces."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


def partial_match_start(text: str, sorted_needles: Sequence[str], longest_needle: int) -> int:
    """Find how much of a stream's text is safe to pass on, because more text cannot make it part of a needle.

    This is where the longest suffix starts with which some needle begins, or `len(text)` if there is none. What comes
    before it is passed on, so each character of a stream is ruled out only once.
    """
    for start in range(max(0, len(text) - longest_needle), len(text)):
        suffix = text[start:]
        # If any needle begins with the suffix, the first that is not less than it does.
        index = bisect_left(sorted_needles, suffix)
        if index < len(sorted_needles) and sorted_needles[index].startswith(suffix):
            return start
    return len(text)


class StopStrings:
    """Cuts one choice's text at its first stop string, and holds back text that may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        """The stop string that has cut the text."""
        self._stops = tuple(sorted(stop for stop in stops if stop))
        self._longest_stop = max(map(len, self._stops), default=0)
        self._pending = ""

    def add(self, text: str, may_stop: bool, is_last: bool) -> str:
        """Take the next piece of text, and return what can go to the client."""
        if not self._stops:
            return text
        searched = len(self._pending)
        text = self._pending + text
        stop_end = self._find_stop_end(text, searched) if may_stop else None
        if stop_end is not None:
            self.found = max((stop for stop in self._stops if text.endswith(stop, 0, stop_end)), key=len)
            return text[: stop_end - len(self.found)]
        end = len(text) if is_last else partial_match_start(text, self._stops, self._longest_stop)
        self._pending = text[end:]
        return text[:end]

    def _find_stop_end(self, text: str, searched: int) -> int | None:
        """Return the first place where a stop string ends, so that it does not matter how tokens cut the text.

        A match that ends within the first `searched` characters came while stopping was not allowed, and is ignored.
        """
        for end in range(searched + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                return end
        return None
