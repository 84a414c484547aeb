"""Streams a choice's tokens from the generation workers, as `Routing` and `Failover` decide."""

import asyncio
import logging
import time
from weakref import WeakValueDictionary

import aiohttp

from transom.proto.generate import Failure, GenerateRequest
from transom.services.router.errors import ApiError
from transom.services.router.fleet.attempt import Attempt, Reader
from transom.services.router.fleet.connections import Connections
from transom.services.router.fleet.convictions import REFUSED_FOR_SECONDS
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.health import QUICK_POLL_SECONDS, Health, describe_fault
from transom.services.router.fleet.members import Member, why_unavailable
from transom.services.router.fleet.migration.moves import Moves
from transom.services.router.fleet.migration.relay import Relay
from transom.services.router.fleet.routing import Placement, Routing
from transom.services.router.tracing import Trace

log = logging.getLogger(__name__)

NEW_REQUEST_WAIT_SECONDS = 1.5  # a little over one poll, so that a worker that has just come back is seen
# How long a worker that a trial has lost gets to show, by answering a poll, that only its connection failed.
VERDICT_SECONDS = 2.0
TRIAL_POLL_SECONDS = 0.004
# A worker refuses an adapter only until the next poll shows that it lacks it.
MOST_ADAPTER_REFUSALS = 30


class FleetClient:
    """Makes the fleet look like one worker: a stream whose worker is lost goes on at another.

    Such a stream waits up to `failover_wait_seconds` for a worker that can take it. A stream whose reader falls behind
    is cancelled, which frees its blocks, and goes on in the same way once the reader has caught up. With `migrates`,
    a stream that its worker offers moves to another with its KV.
    """

    def __init__(
        self,
        routing: Routing,
        health: Health,
        session: aiohttp.ClientSession,
        failover_wait_seconds: float,
        migrates: bool = True,
    ) -> None:
        self.fleet = routing.fleet
        self._routing = routing
        self._health = health
        self._session = session
        self._connections = Connections(session)
        self._failover_wait_seconds = failover_wait_seconds
        self._migrates = migrates
        self.fleet.on_leaving = self._connections.move_streams_off
        self.fleet.on_removed = self._connections.stop_streams_on
        self._line_of_suspects = asyncio.Lock()
        self._lines_of_twins: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def generate(self, request: GenerateRequest, preferred: Member | None, trace: Trace, reader: Reader) -> None:
        """Generate one choice, and give `reader` each output once, however many workers it takes. Raises ApiError."""
        request = request.model_copy(update={"request_id": trace.request_id, "can_move": self._migrates})
        failover = Failover(self._routing, request, preferred)
        moves = Moves(self._routing, failover, trace.metrics.on_move)
        last_loss = ""  # once a worker is lost, every message about the request begins with that
        adapter_refusals = 0
        try:
            while True:
                await reader.until_caught_up()
                placement = await self._wait_for_placement(failover, request.adapter, last_loss)
                if placement.request.trial_tokens:
                    trace.metrics.trials.inc()
                attempt = await Relay(self._run, failover, moves, reader, trace).run(placement)
                if attempt.is_finished:
                    return
                if attempt.failure is not None and attempt.failure.lacks_adapter:
                    failover.end()
                    adapter_refusals += 1
                    if adapter_refusals > MOST_ADAPTER_REFUSALS:
                        raise ApiError(503, f"{last_loss}the {attempt.worker.name} refuses: {attempt.failure.reason}")
                    self._health.poll_soon(attempt.worker)
                    await asyncio.sleep(QUICK_POLL_SECONDS)
                    continue
                if attempt.failure is not None:
                    last_loss = self._on_failure(attempt.failure, attempt.placement, failover)
                elif attempt.fault is not None:
                    problem = describe_fault(attempt.fault, self._session)
                    last_loss = f"the {attempt.worker.name} is gone: {problem}; "
                    failover.on_loss(_kind_of_loss(attempt), attempt.worker)
                else:
                    failover.end()
                    log.info(_why_stopped(attempt), extra={"request_id": trace.request_id})
                    continue
                await self._judge(failover, trace, last_loss)
                if attempt.fault is not None:
                    trace.metrics.failovers.inc()
                log.warning("%sa request moves on", last_loss, extra={"request_id": trace.request_id})
        finally:
            failover.end()

    def _on_failure(self, failure: Failure, placement: Placement, failover: Failover) -> str:
        """Raise the worker's failure, unless it is the loss of a context worker. Then describe that."""
        context = None if failure.lost_context is None else placement.context_at(failure.lost_context)
        if context is None:
            raise ApiError(400 if failure.is_requests_fault else 500, failure.reason)
        # Until it answers a poll, no other request need wait for it.
        self.fleet.on_failure(context, f"a transfer from it failed: {failure.reason}")
        self._health.poll_soon(context)
        failover.on_loss(Loss.CONTEXT, context)
        return f"the {context.name} is gone: {failure.reason}; "

    async def _judge(self, failover: Failover, trace: Trace, last_loss: str) -> None:
        """After a loss, raise the error that ends the request, unless it may be tried again."""
        deadline = time.monotonic() + VERDICT_SECONDS
        while failover.awaits_verdict and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(TRIAL_POLL_SECONDS)
        if failover.may_retry:
            failover.end()
            return
        if failover.is_accused:
            self.fleet.on_conviction(failover.fingerprint, time.monotonic())
            trace.metrics.convictions.inc()
            log.error("%sthis request has cost two workers", last_loss, extra={"request_id": trace.request_id})
        reason = "other workers were lost under this request too, so it may be the cause"
        raise ApiError(502, last_loss + reason, code="retries_exhausted")

    async def _wait_for_placement(self, failover: Failover, adapter: bytes, last_loss: str) -> Placement:
        wait_seconds = self._failover_wait_seconds if failover.attempts else NEW_REQUEST_WAIT_SECONDS
        deadline = None
        while True:
            placement = await self._place_trial(failover) if failover.suspect else self._place(failover)
            if placement is not None:
                return placement
            if failover.has_a_worker():
                deadline = None
                await asyncio.sleep(TRIAL_POLL_SECONDS)
                continue
            deadline = deadline or time.monotonic() + wait_seconds
            if time.monotonic() > deadline:
                raise ApiError(503, last_loss + why_unavailable(self.fleet, adapter))
            await asyncio.sleep(QUICK_POLL_SECONDS)

    async def _place_trial(self, failover: Failover) -> Placement | None:
        """Wait for the trials of requests with the same fingerprint, of which only one at a time joins the line."""
        line_of_twins = self._lines_of_twins.setdefault(failover.fingerprint, asyncio.Lock())
        async with line_of_twins:
            while failover.awaits_twin():  # noqa: ASYNC110
                await asyncio.sleep(TRIAL_POLL_SECONDS)
            return await self._place_in_turn(failover)

    async def _place_in_turn(self, failover: Failover) -> Placement | None:
        """Wait in line for a worker that has no trial. The first polls, since other processes end trials too."""
        assert failover.suspect is not None
        async with self._line_of_suspects:
            for member in self.fleet.members:
                if member.problem is None and not failover.suspect.is_known_alive(member):
                    self._health.poll_soon(member)
            while failover.awaits_free_worker():  # noqa: ASYNC110
                await asyncio.sleep(TRIAL_POLL_SECONDS)
            return self._place(failover)

    def _place(self, failover: Failover) -> Placement | None:
        if failover.is_refused(time.monotonic()):
            reason = "two workers were lost under a request like this one, so it may be the cause"
            raise ApiError(502, f"{reason}; it is refused for {REFUSED_FOR_SECONDS:g} s", code="retries_exhausted")
        return failover.next_attempt()

    async def _run(self, attempt: Attempt) -> None:
        """Run an attempt until it is over, and bring the fleet up to date with what that shows."""
        try:
            await self._connections.run(attempt)
            if attempt.fault is not None:
                self.fleet.on_failure(attempt.worker, describe_fault(attempt.fault, self._session))
        finally:
            # The workers' caches have changed, and the next turn may follow at once.
            for member in (attempt.worker, attempt.placement.prefiller):
                if member.problem or self._routing.needs_events(member):
                    self._health.poll_soon(member)


def _why_stopped(attempt: Attempt) -> str:
    if attempt.has_moved_out:
        return "a move has failed at its end, so the stream goes on from its tokens"
    if attempt.worker.is_leaving:
        return "a stream leaves a worker that has been removed, and goes on from its tokens"
    return "a stream pauses until its client has caught up"


def _kind_of_loss(attempt: Attempt) -> Loss:
    if isinstance(attempt.fault, aiohttp.ClientConnectorError):
        return Loss.NOT_SENT
    return Loss.WHILE_RUNNING if attempt.is_accepted else Loss.UNANSWERED
