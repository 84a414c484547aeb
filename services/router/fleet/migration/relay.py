"""Runs an attempt, and those at the workers to which its stream moves, as `Moves` decides."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from transom.proto.generate import Failure, Output, PromptScores, Token
from transom.proto.migration import MovedOut, MoveOffer
from transom.services.router.fleet.attempt import AnyToken, Attempt, Reader
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.migration.moves import Moves, Next
from transom.services.router.fleet.routing import Placement
from transom.services.router.tracing import Trace

log = logging.getLogger(__name__)

Carry = Callable[[Attempt], Coroutine[Any, Any, None]]
"""Sends an attempt to its worker, and returns when it is over."""


class _TimedReader:
    """Stands before the reader of a stream that may move, to measure the pause. Other streams pay nothing for it."""

    def __init__(self, reader: Reader, on_pause: Callable[[float], None]) -> None:
        self.has_changed_worker = False
        self._reader = reader
        self._on_pause = on_pause
        self._last_token_at = time.monotonic()

    def on_accepted(self, worker: Member) -> None:
        self._reader.on_accepted(worker)

    def on_scores(self, scores: PromptScores) -> None:
        self._reader.on_scores(scores)

    def on_token(self, token: AnyToken) -> bool:
        now = time.monotonic()
        if self.has_changed_worker:
            self.has_changed_worker = False
            self._on_pause(now - self._last_token_at)
        self._last_token_at = now
        return self._reader.on_token(token)

    async def until_caught_up(self) -> None:
        await self._reader.until_caught_up()


class _Arrival(Attempt):
    """The attempt at a move's target. Its outputs go to `hold` until it takes over, and then it is like any other."""

    hold: Callable[["_Arrival", Output], None] | None = None

    def on_accepted(self) -> None:
        self.is_accepted = True

    def on_output(self, output: Output) -> None:
        if self.hold is None:
            super().on_output(output)
        else:
            self.hold(self, output)

    def on_plain_token(self, token_id: int, logprob: float) -> None:
        if self.hold is None:
            super().on_plain_token(token_id, logprob)
        else:
            self.hold(self, Token(id=token_id, logprob=logprob))


class Relay:
    """Passes one stream from worker to worker, until an attempt ends in any other way than by a move."""

    def __init__(self, carry: Carry, failover: Failover, moves: Moves, reader: Reader, trace: Trace) -> None:
        self._carry = carry
        self._failover = failover
        self._moves = moves
        self._reader = reader
        self._trace = trace
        self._timed_reader = _TimedReader(reader, trace.metrics.move_pause.observe)
        self._current: Attempt
        self._arrival: _Arrival | None = None
        # For each attempt, the last one that was begun to take over from it.
        self._successors: dict[Attempt, tuple[_Arrival, asyncio.Task[None]]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, placement: Placement) -> Attempt:
        """Return the last attempt that had the stream. If that one has moved out, the move has failed."""
        attempt = self._current = Attempt(placement, self._failover, self._reader, self._on_source_output)
        try:
            await self._carry(attempt)
            while attempt.has_moved_out and attempt in self._successors:
                arrival, task = self._successors.pop(attempt)
                await task
                if arrival.hold is None:
                    attempt = arrival
            return attempt
        finally:
            self._arrival = None
            self._moves.end()
            self._stop_timer()
            for _, task in self._successors.values():
                task.cancel()

    def _on_source_output(self, output: MoveOffer | MovedOut) -> None:
        if isinstance(output, MovedOut):
            self._do(self._moves.on_moved_out(output))
            return
        self._current.reader = self._timed_reader
        self._moves.on_offer(output, time.monotonic())
        self._try_to_begin()

    def _try_to_begin(self) -> None:
        self._stop_timer()
        now = time.monotonic()
        placement = self._moves.begin(now)
        if placement is not None:
            arrival = self._arrival = _Arrival(placement, self._failover, self._timed_reader, self._on_source_output)
            arrival.hold = self._on_target_output
            self._successors[self._current] = arrival, asyncio.create_task(self._carry_arrival(arrival))
        elif self._moves.next_try_at is not None:
            self._timer = asyncio.get_running_loop().call_later(self._moves.next_try_at - now, self._try_to_begin)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def _carry_arrival(self, arrival: _Arrival) -> None:
        await self._carry(arrival)
        if arrival is self._arrival:
            self._log_failure(arrival, "it is gone")
            on_end = self._moves.on_target_ended if arrival.fault is None else self._moves.on_target_lost
            self._do(on_end(time.monotonic()))

    def _on_target_output(self, arrival: _Arrival, output: Output) -> None:
        if arrival is not self._arrival:
            return  # It was on its way when its move was given up.
        if isinstance(output, Failure):
            self._log_failure(arrival, output.reason)
        self._do(self._moves.on_target_output(output, time.monotonic()))

    def _do(self, step: Next) -> None:
        if step is Next.WAIT or self._arrival is None:
            return
        arrival, self._arrival = self._arrival, None
        if step is Next.TAKE_OVER:
            self._take_over(arrival)
            return
        arrival.is_over.set()
        if step is Next.STAY:
            self._try_to_begin()

    def _take_over(self, arrival: _Arrival) -> None:
        log.info("a stream has moved to the %s", arrival.worker.name, extra={"request_id": self._trace.request_id})
        self._current = arrival
        self._timed_reader.has_changed_worker = True
        self._reader.on_accepted(arrival.worker)
        arrival.hold = None
        for output in self._moves.take_held():
            arrival.on_output(output)

    def _log_failure(self, arrival: _Arrival, reason: str) -> None:
        extra = {"request_id": self._trace.request_id}
        log.warning("a stream could not move to the %s: %s", arrival.worker.name, reason, extra=extra)
