"""Finds stop strings in text that comes in pieces."""


def unfinished_match(text: str, needles: tuple[str, ...]) -> int:
    """Where the longest end of `text` begins that more text could turn into a needle."""
    earliest = max(0, len(text) - max(map(len, needles), default=0))
    for start in range(earliest, len(text)):
        tail = text[start:]
        if any(needle.startswith(tail) for needle in needles):
            return start
    return len(text)


class StopStrings:
    """Lets text through once it cannot be the start of a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self.has_stopped = False
        self._stops = tuple(filter(None, stops))
        self._held = ""

    def add(self, text: str, may_stop: bool, is_last: bool) -> str:
        # A match that ends in the held text came while stopping was not allowed.
        seen, text = len(self._held), self._held + text
        found = [
            (at + len(stop), at) for stop in self._stops if (at := text.find(stop, max(0, seen + 1 - len(stop)))) >= 0
        ]
        if found and may_stop:
            # The first to end, so that the result does not depend on how tokens cut the text.
            self.has_stopped = True
            return text[: min(found)[1]]
        end = len(text) if is_last else unfinished_match(text, self._stops)
        self._held = text[end:]
        return text[:end]
