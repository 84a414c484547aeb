"""Streams a choice's tokens from the generation workers, as `Routing` and `Failover` decide."""

import asyncio
import logging
import time

import aiohttp

from transom.proto.generate import GenerateRequest
from transom.services.router.errors import ApiError
from transom.services.router.fleet.attempt import Attempt, Reader
from transom.services.router.fleet.connections import Connections
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.health import QUICK_POLL_SECONDS, Health, describe_fault
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement, Routing
from transom.services.router.tracing import Trace

log = logging.getLogger(__name__)

NEW_REQUEST_WAIT_SECONDS = 1.5  # a little over one poll, so that a worker that has just come back is seen


class FleetClient:
    """Makes the fleet look like one worker: a stream whose worker is lost goes on at another.

    Such a stream waits up to `failover_wait_seconds` for a worker that can take it. A stream whose reader falls behind
    is cancelled, which frees its blocks, and goes on in the same way once the reader has caught up.
    """

    def __init__(
        self, routing: Routing, health: Health, session: aiohttp.ClientSession, failover_wait_seconds: float
    ) -> None:
        self.fleet = routing.fleet
        self._routing = routing
        self._health = health
        self._session = session
        self._connections = Connections(session)
        self._failover_wait_seconds = failover_wait_seconds

    async def generate(self, request: GenerateRequest, preferred: Member | None, trace: Trace, reader: Reader) -> None:
        """Generate one choice, and give `reader` each output once, however many workers it takes. Raises ApiError."""
        request = request.model_copy(update={"request_id": trace.request_id})
        log_fields = {"request_id": trace.request_id}
        failover = Failover(self._routing, request, preferred)
        last_loss = ""  # once a worker is lost, every message about the request begins with that
        try:
            while True:
                await reader.until_caught_up()
                placement = await self._wait_for_placement(failover, last_loss)
                attempt = Attempt(placement, failover, reader)
                await self._run(attempt, placement)
                if attempt.is_finished:
                    return
                if attempt.failure is not None:
                    raise ApiError(400 if attempt.failure.is_requests_fault else 500, attempt.failure.reason)
                if attempt.fault is None:
                    failover.end()
                    log.info("a stream pauses until its client has caught up", extra=log_fields)
                    continue

                problem = describe_fault(attempt.fault, self._session)
                last_loss = f"the generation worker at {attempt.worker.url} is gone: {problem}; "
                may_retry = failover.on_loss(_kind_of_loss(attempt))
                if not may_retry:
                    reason = "other workers were lost under this request too, so it may be the cause"
                    raise ApiError(502, last_loss + reason, code="retries_exhausted")
                trace.metrics.failovers.inc()
                log.warning("%sa request moves on", last_loss, extra=log_fields)
        finally:
            failover.end()

    async def _wait_for_placement(self, failover: Failover, last_loss: str) -> Placement:
        wait_seconds = self._failover_wait_seconds if failover.attempts else NEW_REQUEST_WAIT_SECONDS
        deadline = time.monotonic() + wait_seconds
        while True:
            placement = failover.next_attempt()
            if placement is not None:
                return placement
            if time.monotonic() > deadline:
                raise ApiError(503, last_loss + self.fleet.why_unavailable())
            await asyncio.sleep(QUICK_POLL_SECONDS)

    async def _run(self, attempt: Attempt, placement: Placement) -> None:
        """Run an attempt until it is over, and bring the fleet up to date with what that shows."""
        try:
            await self._connections.run(attempt)
            if attempt.fault is not None:
                self.fleet.on_failure(attempt.worker, describe_fault(attempt.fault, self._session))
        finally:
            # The workers' caches have changed, and the next turn may follow at once.
            for member in (placement.generation, placement.prefiller):
                if member.problem or self._routing.needs_events(member):
                    self._health.poll_soon(member)


def _kind_of_loss(attempt: Attempt) -> Loss:
    if isinstance(attempt.fault, aiohttp.ClientConnectorError):
        return Loss.NOT_SENT
    return Loss.WHILE_RUNNING if attempt.is_accepted else Loss.UNANSWERED
