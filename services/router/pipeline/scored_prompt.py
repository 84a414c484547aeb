"""The log-probabilities of a prompt, from when a worker sends them until the reply is written."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from transom.proto.generate import Token
from transom.services.router.pipeline.postprocess import KEPT_SPECIAL_TOKENS, ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PromptJob
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.tokenizer import Tokenizer


class ScoredPrompt:
    """Keeps the scores in arrays. As objects they would take many times the memory, and make collections long."""

    def __init__(self, job: PromptJob, tokenizer: Tokenizer) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._logprobs = array("d")
        self._top_ends = array("q")
        self._top_ids = array("q")
        self._top_logprobs = array("d")

    def add(self, scores: Iterable[Token]) -> None:
        """Take the next scores. The first is that of the prompt's second token."""
        for score in scores:
            self._logprobs.append(score.logprob)
            if score.top:
                ids, logprobs = zip(*score.top, strict=True)
                self._top_ids.extend(ids)
                self._top_logprobs.extend(logprobs)
            self._top_ends.append(len(self._top_ids))

    def scores(self) -> Iterator[tuple[int, float, tuple[tuple[int, float], ...]]]:
        """Give each token from the second on, with its log-probability and the likeliest tokens in its place."""
        return zip(self._job.prompt.tokens[1:], self._logprobs, self._tops(), strict=True)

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
