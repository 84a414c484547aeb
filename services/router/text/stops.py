"""Finds stop strings in text that comes in pieces."""

from collections.abc import Iterable


def partial_match_start(text: str, needles: tuple[str, ...]) -> int:
    """Find how much of a stream's text is safe to pass on, because more text cannot make it part of a needle.

    This is where the longest suffix starts with which some needle begins, or `len(text)` if there is none.
    """
    longest_needle = max(map(len, needles), default=0)
    earliest = max(0, len(text) - longest_needle)
    for start in range(earliest, len(text)):
        suffix = text[start:]
        if any(needle.startswith(suffix) for needle in needles):
            return start
    return len(text)


class StopStrings:
    """Cuts one choice's text at its first stop string, and holds back text that may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.has_stopped = False
        self._stops = tuple(stop for stop in stops if stop)
        self._pending = ""

    def add(self, text: str, may_stop: bool, is_last: bool) -> str:
        """Take the next piece of text, and return what can go to the client."""
        if not self._stops:
            return text
        searched = len(self._pending)
        text = self._pending + text
        stop_start = self._find_stop(text, searched) if may_stop else None
        if stop_start is not None:
            self.has_stopped = True
            return text[:stop_start]
        end = len(text) if is_last else partial_match_start(text, self._stops)
        self._pending = text[end:]
        return text[:end]

    def _find_stop(self, text: str, searched: int) -> int | None:
        """Return where the stop string starts that ends first, so that it does not matter how tokens cut the text.

        A match that ends within the first `searched` characters came while stopping was not allowed, and is ignored.
        """
        matches = []
        for stop in self._stops:
            earliest = max(0, searched + 1 - len(stop))
            start = text.find(stop, earliest)
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        _, start = min(matches)
        return start
