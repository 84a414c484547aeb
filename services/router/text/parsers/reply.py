"""The parser of replies: a thought, and then content and tool calls, in whichever format is expected."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import whitespace

import regex

from transom.services.router.text.formats import ThoughtFormat
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.parsers.arguments import read_arguments
from transom.services.router.text.parsers.expected import Content, ExpectedReply
from transom.services.router.text.parsers.patterns import after_gap, call_patterns, padded_marker
from transom.services.router.text.parsers.stream import Reading, TextStream, TrailingSpace, discard
from transom.services.router.text.parsers.tool_calls import ToolCallDelta, merge_call_deltas

_END_OF_NEWLINES = regex.compile(r"(?=[^\n])")


@dataclass(slots=True)
class ReplyDelta:
    """What is certain with one more piece of text."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCallDelta] = ()
    is_reasoning: bool = False
    """The piece is part of the thought, or completes one of its markers."""


class ReplyParser:
    """Splits one choice's text as it comes. Any text can be parsed: what is not a thought or a call is content."""

    def __init__(self, expected: ExpectedReply) -> None:
        self.call_count = 0
        self.is_done = False
        """The choice has made all the calls that it may or will, and should end."""
        self._expected = expected
        self._markers = expected.markers
        self._stream = TextStream()
        self._is_thinking = expected.stage is Stage.THINKING
        self._is_in_arguments = False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCallDelta] = []
        self._ids: set[str | None] = set()
        self._reading = self._read_reply()

    def needs_special_token(self, name: str) -> bool:
        """Tell whether the next piece of text should spell a special token out. Arguments would be wrong without it."""
        return self._is_in_arguments or name in self._markers

    def add(self, text: str, is_last: bool) -> ReplyDelta:
        """Take the next piece of text. What may yet turn out to be a marker is held back."""
        was_thinking = self._is_thinking
        self._stream.feed(text, is_last)
        next(self._reading, None)
        calls = merge_call_deltas(self._calls) if self._calls else ()
        delta = ReplyDelta("".join(self._reasoning), "".join(self._content), calls, was_thinking or self._is_thinking)
        self._reasoning.clear()
        self._content.clear()
        self._calls.clear()
        return delta

    def _read_reply(self) -> Reading[None]:
        expected = self._expected
        if expected.thought is not None:
            yield from self._read_thought(expected.thought)
        if not expected.functions:
            yield from self._stream.rest(self._content.append)
        elif expected.content is Content.CONSTRAINED:
            yield from self._read_calls_or_content()
        else:
            yield from self._read_calls_among_content()
        yield from self._stream.rest(discard)

    def _read_thought(self, thought: ThoughtFormat) -> Reading[None]:
        """Consume the thought, if there is one, and its padding."""
        stream = self._stream
        stage, is_continued = self._expected.stage, self._expected.is_continued
        if stage is not Stage.ANSWERING and not is_continued:
            # Some models open the thought again, though the prompt has.
            opening = yield from stream.take(after_gap(thought.opening))
            self._is_thinking |= opening is not None
        if stage is Stage.UNDECIDED and not self._is_thinking:
            return
        if thought.padding and not is_continued:
            yield from stream.until(_END_OF_NEWLINES, discard)
        if not self._is_thinking:
            return

        reasoning = TrailingSpace(self._reasoning.append, thought.padding)
        is_closed = yield from stream.until(padded_marker(thought.closing), reasoning.write)
        self._is_thinking = not is_closed
        if thought.padding:
            yield from stream.until(_END_OF_NEWLINES, discard)

    def _read_calls_or_content(self) -> Reading[None]:
        """Calls come first or not at all, so that content which a grammar holds can say anything."""
        first_header = call_patterns(self._expected.format.calls).first_header
        header = yield from self._stream.take(first_header)
        while header is not None and _is_wrapper(header):
            header = yield from self._stream.take(first_header)
        if header is not None and header["name"] in self._expected.functions:
            yield from self._read_calls(header)
            return
        self._content.append(header[0] if header else "")
        yield from self._stream.rest(self._content.append)

    def _read_calls_among_content(self) -> Reading[None]:
        calls = self._expected.format.calls
        first_header = call_patterns(calls).first_header
        sink = self._content.append if self._expected.content is Content.FREE else discard
        content = TrailingSpace(sink, whitespace if calls.lead else "")
        while not self.is_done:
            header = yield from self._stream.until(first_header, content.write)
            if header is None:
                if not self.call_count:
                    content.flush()
                return
            if _is_wrapper(header):
                continue
            if header["name"] in self._expected.functions:
                content.drop()
                header = yield from self._read_calls(header)
            if header is not None:
                content.write(header[0])

    def _read_calls(self, header: regex.Match[str]) -> Reading[regex.Match[str] | None]:
        """Consume a run of calls. If it ends at the header of a function that may not be called, return that."""
        calls = self._expected.format.calls
        patterns = call_patterns(calls)
        following: regex.Match[str] | None = header
        while following is not None:
            if following["name"] not in self._expected.functions:
                return following
            yield from self._read_call(following["name"], following.groupdict().get("id"))
            yield from self._stream.expect(patterns.tail)
            if not self._expected.allows_several:
                self.is_done = True
                return None
            following = yield from self._stream.expect(patterns.next_header)
        yield from self._stream.expect(patterns.closing)
        for wrapper in calls.wrappers:
            yield from self._stream.expect(padded_marker(wrapper))
        if calls.end_of_turn and (yield from self._stream.expect(after_gap(calls.end_of_turn))):
            self.is_done = not self._expected.runs_on
        return None

    def _read_call(self, name: str, own_id: str | None) -> Reading[None]:
        """Begin a call, and consume its arguments."""
        number = self.call_count
        self.call_count += 1
        # Clients tell calls apart by their ids, so one that the model repeats is of no use.
        self._calls.append(ToolCallDelta(number, name, "", None if own_id in self._ids else own_id))
        self._ids.add(own_id)

        def write(arguments: str) -> None:
            self._calls.append(ToolCallDelta(number, None, arguments))

        written = self._expected.format.calls.arguments
        self._is_in_arguments = True
        yield from read_arguments(self._stream, written, self._expected.functions[name], write)
        self._is_in_arguments = False


def _is_wrapper(header: regex.Match[str]) -> bool:
    return header["name"] is None
