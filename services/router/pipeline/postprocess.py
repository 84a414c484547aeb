"""Turns a choice's tokens into the deltas from which replies are written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transom.services.router.fleet.attempt import AnyToken
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.parsers import hermes
from transom.services.router.text.parsers.tool_calls import ToolCallDelta, ToolCallParser
from transom.services.router.text.stops import StopStrings
from transom.services.router.text.tokenizer import Tokenizer

# Some vocabularies have these as special tokens, and the parser must still find them in the text.
KEPT_SPECIAL_TOKENS = hermes.TAGS


class PlacedToken(NamedTuple):
    """A token as logprobs report it: with its score, and where in the choice's text it starts."""

    id: int
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: Sequence[tuple[int, float]]
    text_offset: int


@dataclass(slots=True)
class ChoiceDelta:
    """What one generated token adds to a choice, or what the echo of the whole prompt does."""

    choice: int
    text: str
    token_id: int | None
    """None for an echo."""
    tokens: Iterable[PlacedToken]
    """Empty unless the request wants logprobs. Those of an echo are made as they are read."""
    reused_tokens: int
    finish: str | None = None
    calls: Sequence[ToolCallDelta] = ()
    reasoning: str = ""


class Postprocessor:
    """Makes a delta of each token of one choice, and decides whether the text ends the choice.

    The text passes through the detokenizer, the harmony parser if there is one, the stop strings, and the tool call
    parser. Each may hold some back, so a delta can be empty.
    """

    def __init__(self, index: int, request: PreprocessedRequest, job: PromptJob, tokenizer: Tokenizer) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, job.prompt.tokens, KEPT_SPECIAL_TOKENS)
        self._harmony = request.new_harmony_parser() if request.new_harmony_parser else None
        self._stops = StopStrings(request.stop_strings)
        self._tool_parser = request.new_tool_parser()
        self._is_parsed = bool(self._harmony or request.stop_strings) or request.new_tool_parser is not ToolCallParser
        self._has_logprobs = request.has_logprobs
        self._min_tokens = job.sampling.min_tokens
        self._token_count = 0
        self._text_offset = len(job.echo or "")

    def add(self, token: AnyToken) -> ChoiceDelta:
        finish = token.finish
        # A stop token is no part of the text.
        text = "" if finish == "stop" else self._detokenizer.add(token.id)
        if finish:
            text += self._detokenizer.pending_text()
        delta = ChoiceDelta(self._index, text, token.id, (), token.reused_tokens, finish)
        if self._has_logprobs:
            delta.tokens = [PlacedToken(token.id, token.logprob, token.top, self._text_offset)]
            self._text_offset += len(text)
        if self._is_parsed:
            self._parse(delta, token.id)
        return delta

    def _parse(self, delta: ChoiceDelta, token_id: int) -> None:
        """Move reasoning and calls out of the delta's text, and give it a finish if the text ends the choice."""
        text = delta.text
        is_last = delta.finish is not None
        if self._harmony is not None:
            marker = None if is_last else self._tokenizer.special_name(token_id)
            text, delta.reasoning, delta.calls = self._harmony.add(text, marker, is_last)

        self._token_count += 1
        may_stop = self._token_count > self._min_tokens
        text = self._stops.add(text, may_stop, is_last)
        if self._stops.has_stopped:
            delta.finish = "stop"

        delta.text, calls = self._tool_parser.add(text, delta.finish is not None)
        delta.calls = [*delta.calls, *calls]
        if self._tool_parser.is_done or (delta.finish == "stop" and self._has_made_calls()):
            delta.finish = "tool_calls"

    def _has_made_calls(self) -> bool:
        parser = self._tool_parser if self._harmony is None else self._harmony
        return parser.call_count > 0
