"""Streams a choice's tokens from the generation workers, and carries it on elsewhere if one is lost."""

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
from transom.services.router.fleet.health import QUICK_POLL_SECONDS, WORKER_FAULTS, Watcher
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Placement, Routing
from transom.services.router.tracing import Trace

log = logging.getLogger(__name__)

NEW_REQUEST_WAIT_SECONDS = 1.5  # a little over one poll, so that a worker that has just come back is seen


class Workers:
    def __init__(self, routing: Routing, watcher: Watcher, session: aiohttp.ClientSession, wait_seconds: float) -> None:
        """A request that has lost its worker waits `wait_seconds` for another."""
        self.fleet = routing.fleet
        self._routing, self._watcher, self._session, self._wait_seconds = routing, watcher, session, wait_seconds

    async def generate(
        self, request: GenerateRequest, preferred: Member | None, trace: Trace
    ) -> AsyncGenerator[Member | PromptScores | Token]:
        """Yields each worker once it has accepted the request, and the outputs in between. Raises ApiError."""
        request = request.model_copy(update={"request_id": trace.request_id})
        failover, last_loss = Failover(self._routing, request, preferred), ""
        try:
            while True:
                placement, loss = await self._depart(failover, last_loss), Loss.UNANSWERED
                worker = placement.generation
                try:
                    async with aclosing(self._attempt(placement)) as outputs:
                        async for output in outputs:
                            loss = Loss.WHILE_RUNNING
                            yield worker if output is None else failover.on_output(output)
                    return
                except WORKER_FAULTS as error:
                    problem = self._watcher.describe(error)
                    self.fleet.on_failure(worker, problem)
                    last_loss = f"the generation worker at {worker.url} is gone: {problem}; "
                    if not failover.on_loss(Loss.NOT_SENT if isinstance(error, aiohttp.ClientConnectorError) else loss):
                        reason = "other workers were lost under this request too, so it may be the cause"
                        raise ApiError(502, last_loss + reason, code="retries_exhausted") from None
                    trace.metrics.failovers.inc()
                    log.warning("%sa request moves on", last_loss, extra={"request_id": trace.request_id})
                finally:
                    # Their caches have changed, and the next turn may follow at once.
                    for member in (worker, placement.prefiller):
                        if member.problem or self._routing.needs_events(member):
                            self._watcher.look_soon(member)
        finally:
            failover.end()

    async def _depart(self, failover: Failover, last_loss: str) -> Placement:
        deadline = time.monotonic() + (self._wait_seconds if failover.attempts else NEW_REQUEST_WAIT_SECONDS)
        while (placement := failover.next_attempt()) is None:
            if time.monotonic() > deadline:
                raise ApiError(503, last_loss + self.fleet.why_unavailable())
            await asyncio.sleep(QUICK_POLL_SECONDS)
        return placement

    async def _attempt(self, placement: Placement) -> AsyncGenerator[PromptScores | Token | None]:
        url = f"{placement.generation.address}/generate"
        async with self._session.post(url, data=encode(placement.request)) as response:
            if response.status != 200:
                reason = decode(await response.read(), Failure).reason
                raise ApiError(400, reason) if response.status in (400, 413) else ProtocolError(reason)
            yield None
            while True:
                yield (output := await _next_output(response.content))
                if isinstance(output, Token) and output.finish:
                    break
            with suppress(*WORKER_FAULTS):
                await response.read()  # to its end, so that the connection can be used again


async def _next_output(frames: aiohttp.StreamReader) -> Token | PromptScores:
    while True:
        size = int.from_bytes(await frames.readexactly(FRAME_HEADER_BYTES), "little")
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a frame has {size} bytes")
        match decode(await frames.readexactly(size), Token, PromptScores, Failure, KeepAlive):
            case Token() | PromptScores() as output:
                return output
            case Failure() as failure:
                raise ApiError(400 if failure.is_requests_fault else 500, failure.reason)
