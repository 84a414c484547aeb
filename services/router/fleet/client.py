"""Streams a choice's tokens from the generation workers. This is the I/O that `Routing` and `Failover` decide on."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import aiohttp

from transom.proto.codec import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.generate import FRAME_HEADER_BYTES, Failure, GenerateRequest, KeepAlive, PromptScores, Token
from transom.services.router.errors import ApiError
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.health import QUICK_POLL_SECONDS, WORKER_FAULTS, HealthChecker
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement, Routing
from transom.services.router.tracing import Trace

log = logging.getLogger(__name__)

NEW_REQUEST_WAIT_SECONDS = 1.5  # a little over one poll, so that a worker that has just come back is seen


class FleetClient:
    """Makes the fleet look like one worker: a stream whose worker is lost goes on at another.

    Such a stream waits up to `failover_wait_seconds` for a worker that can take it.
    """

    def __init__(
        self, routing: Routing, health: HealthChecker, session: aiohttp.ClientSession, failover_wait_seconds: float
    ) -> None:
        self.fleet = routing.fleet
        self._routing = routing
        self._health = health
        self._session = session
        self._failover_wait_seconds = failover_wait_seconds

    async def generate(
        self, request: GenerateRequest, preferred: Member | None, trace: Trace
    ) -> AsyncGenerator[Member | PromptScores | Token]:
        """Generate one choice. Yield each worker once it has accepted the request, followed by its outputs.

        No output comes twice, however many workers it takes. Raises ApiError.
        """
        request = request.model_copy(update={"request_id": trace.request_id})
        failover = Failover(self._routing, request, preferred)
        last_loss = ""  # once a worker is lost, every message about the request begins with that
        try:
            while True:
                placement = await self._wait_for_placement(failover, last_loss)
                worker = placement.generation
                is_accepted = False
                try:
                    async with aclosing(self._attempt(placement)) as outputs:
                        async for output in outputs:
                            if output is None:
                                is_accepted = True
                                yield worker
                            else:
                                yield failover.on_output(output)
                    return
                except WORKER_FAULTS as error:
                    problem = self._health.describe_fault(error)
                    self.fleet.on_failure(worker, problem)
                    last_loss = f"the generation worker at {worker.url} is gone: {problem}; "
                    may_retry = failover.on_loss(_kind_of_loss(error, is_accepted))
                    if not may_retry:
                        reason = "other workers were lost under this request too, so it may be the cause"
                        raise ApiError(502, last_loss + reason, code="retries_exhausted") from None
                    trace.metrics.failovers.inc()
                    log.warning("%sa request moves on", last_loss, extra={"request_id": trace.request_id})
                finally:
                    self._poll_soon(placement)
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

    async def _attempt(self, placement: Placement) -> AsyncGenerator[PromptScores | Token | None]:
        """Send the request to one worker. Yield None once it has accepted, and then its outputs."""
        url = f"{placement.generation.address}/generate"
        async with self._session.post(url, data=encode(placement.request)) as response:
            if response.status != 200:
                failure = decode(await response.read(), Failure)
                if response.status in (400, 413):
                    raise ApiError(400, failure.reason)
                raise ProtocolError(failure.reason)
            yield None
            while True:
                output = await _read_output(response.content)
                yield output
                if isinstance(output, Token) and output.finish:
                    break
            with suppress(*WORKER_FAULTS):
                await response.read()  # to its end, so that the connection can be used again

    def _poll_soon(self, placement: Placement) -> None:
        """Catch up with an attempt's workers: their caches have changed, and the next turn may follow at once."""
        for member in (placement.generation, placement.prefiller):
            if member.problem or self._routing.needs_events(member):
                self._health.poll_soon(member)


def _kind_of_loss(error: Exception, was_accepted: bool) -> Loss:
    if isinstance(error, aiohttp.ClientConnectorError):
        return Loss.NOT_SENT
    return Loss.WHILE_RUNNING if was_accepted else Loss.UNANSWERED


async def _read_output(frames: aiohttp.StreamReader) -> Token | PromptScores:
    """Read a worker's next output, past any keep-alives. A `Failure` is raised as an ApiError."""
    while True:
        header = await frames.readexactly(FRAME_HEADER_BYTES)
        size = int.from_bytes(header, "little")
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a frame has {size} bytes")
        data = await frames.readexactly(size)
        match decode(data, Token, PromptScores, Failure, KeepAlive):
            case Token() | PromptScores() as output:
                return output
            case Failure() as failure:
                status = 400 if failure.is_requests_fault else 500
                raise ApiError(status, failure.reason)
