"""Carries one choice of a reply on to another generation worker when its own is lost. No I/O, no clock.

Each attempt sends the prompt, the tokens that the client already has, and the seed, which is all that a worker needs
to continue. A request might itself be what kills workers, so retries are bounded: each loss adds to a suspicion, which
the next token clears.
"""

from enum import IntEnum

from transom.proto.generate import GenerateRequest, PromptScores
from transom.proto.tokens import token_buffer
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement, Routing

MOST_SUSPICION = 4
MOST_LOSSES = 16


class Loss(IntEnum):
    """How an attempt ended. The value is how much that suggests that the request itself is to blame."""

    NOT_SENT = 0
    UNANSWERED = 1
    WHILE_RUNNING = 2


class Failover:
    """The attempts at one choice. The current one is counted in its workers' load, for routing to see."""

    def __init__(self, routing: Routing, request: GenerateRequest, preferred: Member | None = None) -> None:
        self.attempts = 0
        self._routing = routing
        self._request = request
        self._preferred = preferred
        self._placement: Placement | None = None
        self._is_prefilling = False
        self._losses = 0
        self._suspicion = 0
        # What the client has got so far, and the identity of the model that it came from.
        self._generated = token_buffer(())
        self._scores_delivered = 0
        self._model: dict[str, str] | None = None
        self._scores_in_attempt = 0

    def next_attempt(self) -> Placement | None:
        """Place a request that goes on from the tokens so far. None if no worker can take it now."""
        progress = {
            "generated": self._generated.tobytes(),
            "score_prompt": self._request.score_prompt and not self._generated,
        }
        # A reply that has begun must not continue on other weights.
        has_begun = bool(self._generated or self._scores_delivered)
        required_model = self._model if has_begun else None
        request = self._request.model_copy(update=progress)
        return self._routing.place(request, self._preferred, required_model, add_load=self._begin)

    def on_scores(self, scores: PromptScores) -> PromptScores:
        """Note what a worker has sent, and return it less any scores that an earlier attempt has delivered."""
        fresh = scores.tokens[self._scores_delivered - self._scores_in_attempt :]
        self._scores_in_attempt += len(scores.tokens)
        self._scores_delivered += len(fresh)
        return PromptScores(tokens=fresh)

    def on_token(self, token: int) -> None:
        if self._is_prefilling:
            self._end_prefill()
        self._generated.append(token)
        self._suspicion = 0

    def on_loss(self, loss: Loss) -> bool:
        """Returns whether to try again. A request under which two workers die with no token in between is given up."""
        self.end()
        self._losses += 1
        self._suspicion += loss
        return self._suspicion < MOST_SUSPICION and self._losses < MOST_LOSSES

    def end(self) -> None:
        """End the current attempt, if there is one. Another may follow, as after a pause for a slow client."""
        if self._placement is not None:
            self._end_prefill()
            self._placement.generation.counts.requests.add(-1)
            self._placement = None

    def _begin(self, placement: Placement) -> None:
        assert placement.generation.info is not None
        self.attempts += 1
        self._placement = placement
        self._model = placement.generation.info.model
        self._scores_in_attempt = 0
        self._is_prefilling = True
        placement.generation.counts.requests.add(1)
        _count_prefill(placement, +1)

    def _end_prefill(self) -> None:
        if self._is_prefilling and self._placement is not None:
            self._is_prefilling = False
            _count_prefill(self._placement, -1)


def _count_prefill(placement: Placement, sign: int) -> None:
    """Add the prefill to the load of the worker that is expected to do it, or take it off again."""
    placement.prefiller.counts.queued_tokens.add(sign * placement.prefill_tokens)
    if placement.prefiller is not placement.generation:
        placement.prefiller.counts.requests.add(sign)
