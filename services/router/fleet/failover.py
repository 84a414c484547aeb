"""One choice's way through the fleet, from worker to worker if it must. No I/O, no clock."""

from enum import IntEnum

from transom.proto.generate import GenerateRequest, PromptScores, Token
from transom.proto.tokens import token_buffer
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement, Routing

MOST_SUSPICION = 4
MOST_ATTEMPTS = 16


class Loss(IntEnum):
    """How an attempt ended, and how much that suggests that the request itself is to blame."""

    NOT_SENT = 0
    UNANSWERED = 1
    WHILE_RUNNING = 2


class Failover:
    def __init__(self, routing: Routing, request: GenerateRequest, preferred: Member | None = None) -> None:
        self.attempts = 0
        self._routing, self._request, self._preferred = routing, request, preferred
        self._generated = token_buffer(())
        self._model: dict[str, str] | None = None
        self._placement: Placement | None = None
        self._is_prefilling = False
        self._suspicion = self._scores_passed = self._scores_seen = 0

    def next_attempt(self) -> Placement | None:
        """The next attempt, which goes on from the tokens so far. None if no worker can take it now."""
        scores = self._request.score_prompt and not self._generated
        request = self._request.model_copy(update={"generated": self._generated.tobytes(), "score_prompt": scores})
        has_begun = bool(self._generated or self._scores_passed)
        if placement := self._routing.place(request, self._preferred, self._model if has_begun else None):
            assert placement.generation.info is not None
            self._placement, self._model = placement, placement.generation.info.model
            self.attempts, self._scores_seen, self._is_prefilling = self.attempts + 1, 0, True
            placement.generation.requests += 1
            self._count_prefill(placement, +1)
        return placement

    def on_output(self, output: Token | PromptScores) -> Token | PromptScores:
        """The output, less any scores that an earlier attempt has given."""
        if isinstance(output, PromptScores):
            fresh = output.tokens[self._scores_passed - self._scores_seen :]
            self._scores_seen += len(output.tokens)
            self._scores_passed += len(fresh)
            return PromptScores(tokens=fresh)
        self._end_prefill()
        self._generated.append(output.id)
        self._suspicion = 0
        return output

    def on_loss(self, loss: Loss) -> bool:
        """Whether to try again. A request under which two workers fall with no token in between is given up."""
        self.end()
        self._suspicion += loss
        return self._suspicion < MOST_SUSPICION and self.attempts < MOST_ATTEMPTS

    def end(self) -> None:
        if self._placement is not None:
            self._end_prefill()
            self._placement.generation.requests -= 1
            self._placement = None

    def _end_prefill(self) -> None:
        if self._is_prefilling and self._placement is not None:
            self._is_prefilling = False
            self._count_prefill(self._placement, -1)

    def _count_prefill(self, placement: Placement, sign: int) -> None:
        placement.prefiller.queued_tokens += sign * placement.prefill_tokens
        if placement.prefiller is not placement.generation:
            placement.prefiller.requests += sign
