"""One attempt at a choice, on one worker: it passes on what the worker sends, and notes how that ends."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from transom.proto.generate import Failure, Output, PromptScores, Token
from transom.proto.migration import MovedOut, MoveOffer
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement


@dataclass(slots=True)
class PlainToken:
    """Stands in for a `Token` that is neither first nor last and has no alternatives, at a fraction of its cost."""

    id: int
    logprob: float
    reused_tokens: int
    top: ClassVar[tuple[tuple[int, float], ...]] = ()
    finish: ClassVar[None] = None


AnyToken = Token | PlainToken


class Reader(Protocol):
    """Takes one choice's outputs. It is called between the outputs of other requests, so it only puts them aside."""

    def on_accepted(self, worker: Member) -> None: ...

    def on_scores(self, scores: PromptScores) -> None: ...

    def on_token(self, token: AnyToken) -> bool:
        """Take a token, and return whether there is room for more. A few may follow even if there is not."""

    async def until_caught_up(self) -> None: ...


class Attempt:
    """A connection to a worker calls the `on_` methods, and closes the stream once `is_over` is set.

    An attempt that is over without a finish, a failure or a fault has moved out, or was stopped by the router, as
    when its reader is behind.
    """

    def __init__(
        self,
        placement: Placement,
        failover: Failover,
        reader: Reader,
        on_move: Callable[[MoveOffer | MovedOut], None] = lambda _: None,
    ) -> None:
        self.placement = placement
        self.worker = placement.generation
        self.request = placement.request
        self.is_accepted = False
        self.is_over = asyncio.Event()
        self.is_finished = False
        self.has_moved_out = False
        self.failure: Failure | None = None
        """The worker's word that the request cannot be served."""
        self.fault: Exception | None = None
        """The one of the `WORKER_FAULTS` by which the worker was lost."""
        self.reader = reader
        self._failover = failover
        self._on_move = on_move
        self._reused_tokens = 0

    @property
    def is_ended_by_worker(self) -> bool:
        return self.is_finished or self.has_moved_out or self.failure is not None

    def on_accepted(self) -> None:
        self.is_accepted = True
        self.reader.on_accepted(self.worker)

    def on_output(self, output: Output) -> None:
        match output:
            case Token():
                self._reused_tokens = output.reused_tokens
                self.is_finished = output.finish is not None
                self._failover.on_token(output.id)
                has_room = self.reader.on_token(output)
                if self.is_finished or not has_room:
                    self.is_over.set()
            case PromptScores():
                self.reader.on_scores(self._failover.on_scores(output))
            case Failure():
                self.failure = output
                self.is_over.set()
            case MoveOffer():
                self._on_move(output)
            case MovedOut():
                self.has_moved_out = True
                self._on_move(output)
                self.is_over.set()

    def on_plain_token(self, token_id: int, logprob: float) -> None:
        self._failover.on_token(token_id)
        has_room = self.reader.on_token(PlainToken(token_id, logprob, self._reused_tokens))
        if not has_room:
            self.is_over.set()

    def on_fault(self, error: Exception) -> None:
        if not self.is_ended_by_worker:
            self.fault = error
            self.is_over.set()
