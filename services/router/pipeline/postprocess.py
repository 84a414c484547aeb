"""Turns a choice's tokens into the deltas from which replies are written."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transom.services.router.fleet.attempt import AnyToken
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.parsers.reply import ReplyParser
from transom.services.router.text.parsers.tool_calls import ToolCallDelta
from transom.services.router.text.stops import StopStrings
from transom.services.router.text.tokenizer import Tokenizer

# Some vocabularies have these as special tokens. A client that finds the calls by itself needs them in the text.
KEPT_SPECIAL_TOKENS = ("<tool_call>", "</tool_call>")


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
    is_reasoning: bool = False
    """The token counts as one of the thought's."""
    stop_string: str | None = None
    """The one that has ended the choice."""


class Postprocessor:
    """Makes a delta of each token of one choice, and decides whether the text ends the choice.

    The text passes through the detokenizer and the parser, if there is one, and its content then through the stop
    strings. Each may hold some back, so a delta can be empty.
    """

    def __init__(self, index: int, request: PreprocessedRequest, job: PromptJob, tokenizer: Tokenizer) -> None:
        self._index = index
        self._parser = request.new_parser() if request.new_parser else None
        kept_special: Container[str] = KEPT_SPECIAL_TOKENS if self._parser is None else _KeptSpecial(self._parser)
        if not request.skip_special_tokens:
            kept_special = tokenizer.special_tokens
        self._detokenizer = Detokenizer(tokenizer, job.prompt.tokens, kept_special)
        self._stops = StopStrings(request.stop_strings)
        self._is_parsed = bool(self._parser or request.stop_strings)
        self._has_logprobs = request.has_logprobs
        self._min_tokens = job.sampling.min_tokens
        self._token_count = 0
        self._text_offset = len(job.echo or "")

    def add(self, token: AnyToken) -> ChoiceDelta:
        finish = token.finish
        token_id = token.id
        text = self._last_text(token_id, finish) if finish else self._detokenizer.add(token_id)
        delta = ChoiceDelta(self._index, text, token_id, (), token.reused_tokens, finish)
        if self._has_logprobs:
            delta.tokens = [PlacedToken(token_id, token.logprob, token.top, self._text_offset)]
            self._text_offset += len(text)
        if self._is_parsed:
            self._parse(delta)
        return delta

    def _last_text(self, token_id: int, finish: str) -> str:
        # A stop token is no part of the text.
        text = "" if finish == "stop" else self._detokenizer.add(token_id)
        return text + self._detokenizer.pending_text()

    def _parse(self, delta: ChoiceDelta) -> None:
        """Move reasoning and calls out of the delta's text, and give it a finish if the text ends the choice."""
        parser = self._parser
        if parser is not None:
            parsed = parser.add(delta.text, is_last=delta.finish is not None)
            delta.reasoning, delta.text, delta.calls = parsed.reasoning, parsed.content, parsed.calls
            delta.is_reasoning = parsed.is_reasoning
            if parser.is_done and not delta.finish:
                delta.finish = "stop"

        self._token_count += 1
        may_stop = self._token_count > self._min_tokens
        # A stop string cannot span a call, so what is held back need not wait behind one.
        delta.text = self._stops.add(delta.text, may_stop, is_last=bool(delta.finish or delta.calls))
        if self._stops.found is not None:
            delta.finish, delta.stop_string = "stop", self._stops.found
        if delta.finish == "stop" and parser is not None and parser.call_count:
            delta.finish = "tool_calls"


class _KeptSpecial:
    """The names of the special tokens that are spelled out for a parser, which depends on where it is."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser

    def __contains__(self, name: object) -> bool:
        return name in KEPT_SPECIAL_TOKENS or self._parser.needs_special_token(str(name))
