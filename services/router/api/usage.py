"""The counts of tokens that every API reports."""

from transom.services.router.pipeline.postprocess import ChoiceDelta
from transom.services.router.pipeline.request import PreprocessedRequest


class Usage:
    """Counts a request's tokens, as its deltas pass. A prompt counts once, however many choices it has."""

    def __init__(self, request: PreprocessedRequest) -> None:
        self.prompt_tokens = sum(len(job.prompt.tokens) for job in request.jobs)
        self.cached_tokens = 0
        """Those of the prompt tokens that came from a prefix cache."""
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        """Those of the completion tokens that belong to a thought."""
        # Later choices always find a prompt cached, and so may a resumed stream. So only its first delta counts.
        self._unseen_first_choices = set(range(0, request.choice_count, request.n))

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def count(self, delta: ChoiceDelta) -> None:
        if delta.token_id is not None:
            self.completion_tokens += 1
        if delta.is_reasoning:
            self.reasoning_tokens += 1
        if delta.choice in self._unseen_first_choices:
            self._unseen_first_choices.remove(delta.choice)
            self.cached_tokens += delta.reused_tokens
