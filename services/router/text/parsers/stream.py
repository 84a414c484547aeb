"""Lets a parser be written as if it had the whole text, though that comes in pieces.

A parser is a generator, which yields whenever it must wait for more. It sees the text only through the methods here,
whose results do not depend on where the pieces were cut. For that, a pattern must not match a text and also a longer
one that begins with it. Its matches must be of bounded length too: then little text waits, and the work is linear.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]


def discard(text: str) -> None:
    """The sink for text that means nothing."""


class TextStream:
    """The text that has come, and that the parser has yet to consume."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_complete = False

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._is_complete = is_last

    def is_at_end(self) -> Reading[bool]:
        while self._position == len(self._text) and not self._is_complete:
            yield
        return self._position == len(self._text)

    def rest(self, sink: Sink) -> Reading[None]:
        """Pass on all the text to its end."""
        self._pass_on(len(self._text), sink)
        while not self._is_complete:
            yield
            self._pass_on(len(self._text), sink)

    def until(self, pattern: Pattern[str], sink: Sink, drops_cut_match: bool = False) -> Reading[Match[str] | None]:
        """Pass on the text before the next match, and consume that. Returns None if the text ends without one.

        The beginning of a match, at the very end of the text, is passed on too, unless `drops_cut_match`.
        """
        while True:
            match = pattern.search(self._text, self._position, partial=drops_cut_match or not self._is_complete)
            self._pass_on(match.start() if match else len(self._text), sink)
            if match and not match.partial:
                self._position = match.end()
                return match
            if self._is_complete:
                self._position = len(self._text)
                return None
            yield

    def take(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        """Consume a match if the text goes on with one, and otherwise nothing."""
        while True:
            match = pattern.match(self._text, self._position, partial=not self._is_complete)
            if match is None:
                return None
            if not match.partial:
                self._position = match.end()
                return match
            yield

    def expect(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        """Like `take`, but also consume a match that the end of the text cuts short."""
        match = yield from self.take(pattern)
        if match is None and pattern.match(self._text, self._position, partial=True):
            self._position = len(self._text)
        return match

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self._position:
            sink(self._text[self._position : end])
            self._position = end


class TrailingSpace:
    """A sink that holds back white space until other text follows, since before a marker it is only padding."""

    def __init__(self, sink: Sink, characters: str) -> None:
        self._sink = sink
        self._characters = characters
        self._held: list[str] = []

    def write(self, text: str) -> None:
        words = text.rstrip(self._characters)
        if words:
            self.flush()
            self._sink(words)
        if len(words) < len(text):
            self._held.append(text[len(words) :])

    def flush(self) -> None:
        if self._held:
            self._sink("".join(self._held))
            self.drop()

    def drop(self) -> None:
        self._held.clear()
