"""The log-probabilities of a prompt, from when a worker sends them until the reply is written."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from transom.proto.generate import PromptScores
from transom.services.router.pipeline.postprocess import KEPT_SPECIAL_TOKENS, ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PromptJob
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.tokenizer import Tokenizer

_UNKNOWN_RANK = 0


class Score(NamedTuple):
    """How likely a token of the prompt was, and which tokens were the likeliest in its place."""

    id: int
    logprob: float
    rank: int | None
    """None if the worker is too old to tell."""
    top: tuple[tuple[int, float], ...]


class ScoredPrompt:
    """Keeps the scores in arrays. As objects they would take many times the memory, and make collections long."""

    def __init__(self, job: PromptJob, tokenizer: Tokenizer) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._logprobs = array("d")
        self._ranks = array("q")
        self._top_ends = array("q")
        self._top_ids = array("q")
        self._top_logprobs = array("d")

    def add(self, scores: PromptScores) -> None:
        """Take the next scores. The first is that of the prompt's second token."""
        self._ranks.extend(scores.ranks or [_UNKNOWN_RANK] * len(scores.tokens))
        for score in scores.tokens:
            self._logprobs.append(score.logprob)
            if score.top:
                ids, logprobs = zip(*score.top, strict=True)
                self._top_ids.extend(ids)
                self._top_logprobs.extend(logprobs)
            self._top_ends.append(len(self._top_ids))

    def scores(self) -> Iterator[Score]:
        """Give the score of each token from the second on."""
        columns = zip(self._job.prompt.tokens[1:], self._logprobs, self._ranks, self._tops(), strict=True)
        for token, logprob, rank, top in columns:
            yield Score(token, logprob, None if rank == _UNKNOWN_RANK else rank, top)

    def __iter__(self) -> Iterator[PlacedToken]:
        """Give each token with its score, and where it starts in the echo."""
        detokenizer = Detokenizer(self._tokenizer, [], KEPT_SPECIAL_TOKENS)
        echo = self._job.echo or ""
        offset = 0
        scores = chain([(None, ())], zip(self._logprobs, self._tops(), strict=True))
        for token, (logprob, top) in zip(self._job.prompt.tokens, scores, strict=True):
            yield PlacedToken(token, logprob, top, offset)
            # A special token has no text, unless the prompt spelled it out.
            name = self._tokenizer.special_name(token)
            if name and echo.startswith(name, offset):
                offset += len(name)
            else:
                offset += len(detokenizer.add(token))

    def _tops(self) -> Iterator[tuple[tuple[int, float], ...]]:
        start = 0
        for end in self._top_ends:
            yield tuple(zip(self._top_ids[start:end], self._top_logprobs[start:end], strict=True))
            start = end


@dataclass(slots=True)
class PromptDelta(ChoiceDelta):
    """Comes before a choice's first token if the reply has the prompt's text, or its scores."""

    scored_prompt: ScoredPrompt | None = None
