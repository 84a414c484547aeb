"""Finds a request that kills workers, at the cost of two of them at most. No I/O, no clock.

When a worker is lost, every request that it had becomes a *suspect*. A suspect is retried as a *trial*, and a worker
has one trial at a time, so a second death has only one request to blame:

                 its worker is lost             a worker is free               that worker dies too
    innocent  ---------------------->  suspect  ---------------->  on trial  ---------------------->  convicted
        ^                                                             |
        +------------------------- TRIAL_TOKENS tokens ---------------+

A trial goes only to workers that have answered a poll since the loss. So workers that die together, as when their host
does, convict nobody. Nor do a death in prefill and one in decode, which cannot have one cause. The loss of a worker
that was draining, or that still answers polls behind a broken KV link, is *explained*, and needs no trial.

A worker's replicas die together, though not in the same moment. So they have one trial among them, and only once all
have answered.

Clients retry errors, so a convicted request is refused for a while, whoever sends it.
"""

from dataclasses import dataclass, field
from enum import Flag, auto
from hashlib import sha256

from transom.proto.codec import encode
from transom.proto.generate import GenerateRequest
from transom.proto.workers import RoleName
from transom.services.router.fleet.members import Member

# A worker can die a few tokens further on than the router has heard of, so one token would not clear a request.
TRIAL_TOKENS = 4
CONTEXTS_TRIED = 2
MOST_GENERATIONS_TRIED = 4


def fingerprint(request: GenerateRequest) -> bytes:
    """What a request has in common with its other choices, and with a client's retry of it."""
    essentials = GenerateRequest(
        prompt=request.prompt,
        salt=request.salt,
        adapter=request.adapter,
        # A digest stands for its pixels, which would be slow to hash.
        tiles=tuple(tile.model_copy(update={"pixels": b""}) for tile in request.tiles),
        grammar=request.grammar,
        sampling=request.sampling.model_copy(update={"seed": 0, "choice": 0}),
        max_tokens=0,
    )
    return sha256(encode(essentials)).digest()


class Stage(Flag):
    PREFILL = auto()
    DECODE = auto()


@dataclass
class Casualty:
    """A worker that was lost while it had the request."""

    worker: Member
    run: str
    answers: int
    """The fleet's count of answered polls at that time."""
    stages: Stage
    """What it may have been doing for the request."""
    may_live: bool
    """It may be only a connection that has failed."""
    _is_explained: bool = False

    def is_explained(self) -> bool:
        """Whether the worker is known not to have died of a request: it was draining, or it still answers."""
        worker = self.worker
        has_answered = worker.info is not None and worker.last_answer > self.answers
        has_survived = self.may_live and has_answered and worker.status.run == self.run
        self._is_explained |= has_survived or worker.first.drained_run == self.run
        return self._is_explained


@dataclass
class Suspect:
    """A request that has lost a worker, and has not been cleared since."""

    casualties: list[Casualty] = field(default_factory=list)
    tokens_to_clear: int = 0

    def needs_trial(self) -> bool:
        return not all(casualty.is_explained() for casualty in self.casualties)

    def has_cost_two_workers(self) -> bool:
        dead = [casualty for casualty in self.casualties if not casualty.is_explained()]
        return any(sum(stage in casualty.stages for casualty in dead) >= 2 for stage in Stage)

    @property
    def is_hopeless(self) -> bool:
        """Its connections keep breaking, however well the workers turn out to be."""
        return len(self._lost("generation")) >= MOST_GENERATIONS_TRIED

    def is_known_alive(self, worker: Member) -> bool:
        answers_at_loss = self.casualties[-1].answers
        return all(
            replica.last_answer > answers_at_loss and not replica.is_lost_since_last_answer
            for replica in worker.reached_replicas
        )

    def free_among(self, workers: list[Member]) -> list[Member]:
        """Those that could take its trial now."""
        # In this order, since another process counts a loss before it ends the trial.
        return [worker for worker in workers if not worker.has_trial and self.is_known_alive(worker)]

    def untried_among(self, contexts: list[Member]) -> list[Member]:
        """Those that have failed neither this request, nor any other since it became a suspect."""
        if len(self._lost("context")) >= CONTEXTS_TRIED:
            return []
        return [context for context in contexts if context.first.last_failed_transfer < self.casualties[0].answers]

    def _lost(self, role: RoleName) -> list[Member]:
        return [each.worker for each in self.casualties if each.worker.role == role]
