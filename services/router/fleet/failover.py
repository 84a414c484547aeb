"""Carries one choice of a reply on to another worker when its own is lost. No I/O, no clock.

Each attempt sends the prompt, the tokens that the client already has, and the seed, which is all that a worker needs
to continue. A request might itself be what kills workers, so the attempt after a loss is a trial: see quarantine.py.
"""

from enum import Enum, auto
from functools import cached_property

from transom.proto.capabilities import Capability
from transom.proto.generate import GenerateRequest, PromptScores
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.quarantine import TRIAL_TOKENS, Casualty, Stage, Suspect, fingerprint
from transom.services.router.fleet.routing import Placement, Routing

MOST_LOSSES = 16


class Loss(Enum):
    """How an attempt ended."""

    NOT_SENT = auto()
    UNANSWERED = auto()
    WHILE_RUNNING = auto()
    CONTEXT = auto()  # the generation worker lives, and has handed the request back


class Failover:
    """The attempts at one choice. The current one is counted in its workers' load, for routing to see."""

    def __init__(self, routing: Routing, request: GenerateRequest, preferred: Member | None = None) -> None:
        self.attempts = 0
        self.suspect: Suspect | None = None
        self._routing = routing
        self._fleet = routing.fleet
        self._request = request.model_copy(update={"reports_lost_context": True})
        self._preferred = preferred
        self._placement: Placement | None = None
        self._info: WorkerInfo | None = None
        self._is_prefilling = False
        self._losses = 0
        self._runs: dict[Member, str] = {}
        # What the current trial keeps other suspects from.
        self._trial_workers: list[Member] = []
        self._holds_fingerprint = False
        # What the client has got so far, and the identity of the model that it came from.
        self._generated = token_buffer(())
        self._scores_delivered = 0
        self._model: dict[str, str] | None = None
        self._scores_in_attempt = 0

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self._request)

    # Before an attempt

    def is_refused(self, now: float) -> bool:
        """Whether this request, or one like it, has lately been convicted."""
        convictions = self._fleet.convictions
        return convictions.has_any(now) and convictions.has(self.fingerprint, now)

    def has_a_worker(self) -> bool:
        """Whether a generation worker could take it, though perhaps not before another trial has ended."""
        return bool(self._routing.able_workers(self.next_request(), self._required_model()))

    def awaits_twin(self) -> bool:
        """Whether another choice or a copy of this request is on trial."""
        return self._needs_trial() and self.fingerprint in self._fleet.fingerprints_on_trial

    def awaits_free_worker(self) -> bool:
        if self.suspect is None or not self._needs_trial():
            return False
        return self._routing.is_every_worker_taken(self.next_request(), self._required_model(), self.suspect)

    def next_attempt(self) -> Placement | None:
        """Place a request that goes on from the tokens so far. None if no worker can take it now."""
        if self.awaits_twin():
            return None
        request = self.next_request()
        placement = self._routing.place(request, self._preferred, self._required_model(), self._begin, self.suspect)
        if placement is None or not request.can_move:
            return placement
        _, info = self.worker
        if info.can(Capability.MIGRATION):
            return placement
        return placement._replace(request=placement.request.model_copy(update={"can_move": False}))

    def _needs_trial(self) -> bool:
        return self.suspect is not None and self.suspect.needs_trial()

    def next_request(self) -> GenerateRequest:
        progress = {
            "generated": self._generated.tobytes(),
            "score_prompt": self._request.score_prompt and not self._generated,
        }
        return self._request.model_copy(update=progress)

    def _required_model(self) -> dict[str, str] | None:
        """A reply that has begun must not continue on other weights."""
        has_begun = bool(self._generated or self._scores_delivered)
        return self._model if has_begun else None

    def _begin(self, placement: Placement) -> None:
        assert placement.generation.info is not None
        self.attempts += 1
        self._placement = placement
        self._info = placement.generation.info
        self._model = self._info.model
        self._scores_in_attempt = 0
        self._is_prefilling = True
        placement.generation.counts.requests.add(1)
        _count_prefill(placement, +1)
        workers = [placement.generation, *placement.contexts]
        self._runs = {worker: worker.status.run for worker in workers}
        if placement.request.trial_tokens:
            self._keep_twins_waiting()
            self._trial_workers = workers
            for worker in workers:
                worker.trials.add(1)

    def _keep_twins_waiting(self) -> None:
        """If this one is to blame, its other choices and copies need not each prove that."""
        self._holds_fingerprint = True
        self._fleet.fingerprints_on_trial.add(self.fingerprint)

    def take_over(self, placement: Placement, info: WorkerInfo) -> None:
        """Go on with an attempt to which the stream has moved, and which so needs no prefill."""
        assert self._placement is None
        self.attempts += 1
        self._placement = placement
        self._info = info
        self._runs = {placement.generation: info.status.run}
        placement.generation.counts.requests.add(1)

    # During an attempt

    @property
    def worker(self) -> tuple[Member, WorkerInfo]:
        """Its generation worker, and that one's info as it began. A worker that drains soon answers no more polls."""
        assert self._placement is not None and self._info is not None
        return self._placement.generation, self._info

    @property
    def is_decoding(self) -> bool:
        return self._placement is not None and not self._is_prefilling

    @property
    def length(self) -> int:
        """That of the prompt and the tokens so far."""
        return self._request.prompt_length + len(self._generated)

    def on_scores(self, scores: PromptScores) -> PromptScores:
        """Note what a worker has sent, and return it less any scores that an earlier attempt has delivered."""
        delivered = self._scores_delivered - self._scores_in_attempt
        fresh = scores.tokens[delivered:]
        self._scores_in_attempt += len(scores.tokens)
        self._scores_delivered += len(fresh)
        return PromptScores(tokens=fresh, ranks=scores.ranks[delivered:])

    def on_token(self, token: int) -> None:
        if self._is_prefilling:
            self._end_prefill()
        self._generated.append(token)
        if self.suspect is not None:
            self._on_token_on_trial(self.suspect)

    def _on_token_on_trial(self, suspect: Suspect) -> None:
        self._free_trial_workers(keep=1)  # A context worker's part is over.
        suspect.tokens_to_clear -= 1
        if suspect.tokens_to_clear == 0:
            self._end_trial()
            self.suspect = None

    # After an attempt

    def on_loss(self, loss: Loss, worker: Member) -> None:
        """The attempt has lost this worker. `may_retry` says what follows."""
        was_on_trial = bool(self._trial_workers)
        stages = Stage.PREFILL if loss is Loss.CONTEXT else self._stages_on_generation_worker()
        # First, since `end` frees the worker for the trials of other processes.
        worker.losses.add(1)
        self.end()
        self._losses += 1
        if loss is Loss.NOT_SENT:
            return
        if was_on_trial:
            self._keep_twins_waiting()  # until the verdict, and the `end` after it

        if loss is Loss.CONTEXT:
            worker.first.last_failed_transfer = self._fleet.answers
        suspect = self.suspect = self.suspect or Suspect()
        may_live = loss is not Loss.WHILE_RUNNING
        suspect.casualties.append(Casualty(worker, self._runs[worker], self._fleet.answers, stages, may_live))
        suspect.tokens_to_clear = max(suspect.tokens_to_clear, 1) if loss is Loss.CONTEXT else TRIAL_TOKENS

    def _stages_on_generation_worker(self) -> Stage:
        assert self._placement is not None
        request = self._placement.request
        is_surely_remote = bool(request.contexts) and request.max_local_prefill == 0
        return Stage.DECODE | Stage.PREFILL if self._is_prefilling and not is_surely_remote else Stage.DECODE

    @property
    def is_accused(self) -> bool:
        return self.suspect is not None and self.suspect.has_cost_two_workers()

    @property
    def awaits_verdict(self) -> bool:
        """Whether it is accused, but a poll of a lost worker could still clear it."""
        return self.suspect is not None and self.is_accused and any(each.may_live for each in self.suspect.casualties)

    @property
    def may_retry(self) -> bool:
        is_hopeless = self.suspect is not None and self.suspect.is_hopeless
        return not (self.is_accused or is_hopeless or self._losses >= MOST_LOSSES)

    def end(self) -> None:
        """End the current attempt, if there is one. Another may follow, as after a pause for a slow client."""
        self._end_trial()
        if self._placement is not None:
            if not self._is_prefilling:
                self._routing.on_reply_ended(self._placement, self._generated)
            self._end_prefill()
            self._placement.generation.counts.requests.add(-1)
            self._placement = None

    def _end_trial(self) -> None:
        self._free_trial_workers(keep=0)
        if self._holds_fingerprint:
            self._holds_fingerprint = False
            self._fleet.fingerprints_on_trial.remove(self.fingerprint)

    def _free_trial_workers(self, keep: int) -> None:
        while len(self._trial_workers) > keep:
            self._trial_workers.pop().trials.add(-1)

    def _end_prefill(self) -> None:
        if self._is_prefilling and self._placement is not None:
            self._is_prefilling = False
            _count_prefill(self._placement, -1)


def _count_prefill(placement: Placement, sign: int) -> None:
    """Add the prefill to the load of the worker that is expected to do it, or take it off again."""
    placement.prefiller.counts.queued_tokens.add(sign * placement.prefill_tokens)
    if placement.prefiller is not placement.generation:
        placement.prefiller.counts.requests.add(sign)
