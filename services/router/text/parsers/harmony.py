"""Reads harmony's messages, whose headers say whether they are reasoning, content or a call."""

import regex

from transom.services.router.text.formats import harmony
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.parsers.expected import Content
from transom.services.router.text.parsers.patterns import GAP, NAME, any_of, padded_marker
from transom.services.router.text.parsers.reply import ReplyParser
from transom.services.router.text.parsers.stream import Reading, discard

_HEADER_MARKERS = any_of([harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE])
_HEADER_START = regex.compile(f"(?={GAP}(?:to=|{_HEADER_MARKERS}))")
# A model may also start the next header without having ended its message.
_MESSAGE_END = regex.compile(f"{any_of([harmony.END, harmony.CALL, harmony.RETURN])}|(?={_HEADER_MARKERS})")
_RECIPIENT = regex.compile(rf"to=functions\.{NAME}")
_OBJECT_START = regex.compile(rf"{GAP}(?=\{{)")


class HarmonyParser(ReplyParser):
    """A message to a function that may not be called counts by its channel, like any other."""

    def _read_reply(self) -> Reading[None]:
        if self._expected.stage is not Stage.UNDECIDED:
            yield from self._read_text("", is_thought=self._expected.stage is Stage.THINKING)
        while not self.is_done and not (yield from self._stream.is_at_end()):
            yield from self._read_message()
        yield from self._stream.rest(discard)

    def _read_message(self) -> Reading[None]:
        has_header = yield from self._stream.take(_HEADER_START)
        if not has_header:
            # A model that does not begin the format has simply answered.
            yield from self._read_text("", is_thought=False)
            return
        parts: list[str] = []
        is_whole = yield from self._stream.until(padded_marker(harmony.MESSAGE), parts.append)
        header = "".join(parts) + (harmony.MESSAGE if is_whole else "")
        recipient = _RECIPIENT.search(header)
        may_call = recipient is not None and recipient["name"] in self._expected.functions
        if recipient and may_call and (yield from self._stream.take(_OBJECT_START)):
            yield from self._read_call(recipient["name"], None)
            yield from self._end_call()
        else:
            yield from self._read_text(header, is_thought=harmony.ANALYSIS in header)

    def _end_call(self) -> Reading[None]:
        self.is_done = not self._expected.allows_several
        end = yield from self._stream.until(_MESSAGE_END, discard)
        if end is not None and end[0] == harmony.CALL and not self._expected.runs_on:
            self.is_done = True

    def _read_text(self, header: str, is_thought: bool) -> Reading[None]:
        """Consume a message that is no call, from after its header."""
        expected = self._expected
        if expected.thought is None and expected.content is Content.FREE:
            self._is_thinking = False
            self._content.append(header)
            end = yield from self._stream.until(_MESSAGE_END, self._content.append)
            self._content.append(end[0] if end else "")
        elif is_thought:
            self._is_thinking = True
            end = yield from self._stream.until(_MESSAGE_END, self._reasoning.append)
            self._is_thinking = end is None
        elif expected.content is Content.CONSTRAINED:
            yield from self._stream.rest(self._content.append)
        else:
            yield from self._stream.until(_MESSAGE_END, self._content.append)
