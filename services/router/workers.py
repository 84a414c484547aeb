"""The router's HTTP to its workers: it watches them, and streams tokens from them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator

import aiohttp

from transom.proto.codec import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.generate import FRAME_HEADER_BYTES, Failure, GenerateRequest, KeepAlive, PromptScores, Token
from transom.proto.workers import WorkerInfo
from transom.services.engine.http import os_cause
from transom.services.router.errors import ApiError
from transom.services.router.options import RouterOptions
from transom.services.router.routing import Fleet, Member

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
STARTUP_POLL_SECONDS = 0.2
STARTUP_SECONDS = 60.0
_WORKER_FAULTS = (aiohttp.ClientError, TimeoutError, asyncio.IncompleteReadError, ProtocolError)


class Workers:
    def __init__(self, fleet: Fleet, options: RouterOptions) -> None:
        self.fleet = fleet
        self._options = options
        self._started_at = time.monotonic()
        self._reported = {member: member.problem for member in fleet.members}
        timeout = aiohttp.ClientTimeout(sock_connect=options.worker_timeout, sock_read=options.worker_timeout)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)

    def unready(self) -> str | None:
        """Why the router should get no traffic yet, or any more."""
        if self.fleet.longest_request() is None:
            return self.fleet.why_unavailable()
        return next((f"waiting for {m.url}" for m in self.fleet.members if self._is_starting(m)), None)

    async def watch(self) -> None:
        async with self._session, asyncio.TaskGroup() as tasks:
            for member in self.fleet.members:
                tasks.create_task(self._watch(member))

    async def generate(
        self, request: GenerateRequest, preferred: Member | None
    ) -> AsyncGenerator[Member | PromptScores | Token]:
        """Yields the worker once it has accepted the request, and then its outputs. Raises ApiError."""
        prompt_tokens = len(request.prompt) // 4
        generation = self.fleet.pick_generation(prompt_tokens + request.max_tokens, preferred)
        if generation is None or generation.info is None:
            raise ApiError(503, self.fleet.why_unavailable())
        context = None
        # A context worker makes no logits, so it cannot score.
        if self.fleet.contexts and prompt_tokens > self._options.max_local_prefill_length and not request.score_prompt:
            context = self.fleet.pick_context(generation.info)
            request = request.model_copy(
                update={
                    "remote_prefill": True,
                    "max_local_prefill": self._options.max_local_prefill_length,
                    "context": context and context.info,
                }
            )
        generation.load += 1
        if context:
            context.load += 1
        try:
            async with self._session.post(f"{generation.url}/generate", data=encode(request)) as response:
                if response.status != 200:
                    reason = decode(await response.read(), Failure).reason
                    raise ApiError(400 if response.status == 400 else 502, reason)
                yield generation
                while True:
                    output = await _next_output(response.content)
                    if context:
                        context.load -= 1
                        context = None
                    yield output
                    if isinstance(output, Token) and output.finish:
                        await response.read()  # to its end, so that the connection can be used again
                        return
        except _WORKER_FAULTS as error:
            problem = self._describe(error)
            self.fleet.on_failure(generation, problem)
            raise ApiError(503, f"the generation worker at {generation.url} is gone: {problem}") from None
        finally:
            generation.load -= 1
            if context:
                context.load -= 1

    def _is_starting(self, member: Member) -> bool:
        return not member.has_answered and time.monotonic() - self._started_at < STARTUP_SECONDS

    async def _watch(self, member: Member) -> None:
        while True:
            try:
                async with self._session.get(f"{member.url}/info") as response:
                    member.has_answered = True
                    answer = decode(await response.read(), WorkerInfo, Failure)
                if isinstance(answer, WorkerInfo):
                    self.fleet.on_info(member, answer)
                elif isinstance(answer, Failure):
                    self.fleet.on_failure(member, answer.reason)
            except _WORKER_FAULTS as error:
                self.fleet.on_failure(member, self._describe(error))
            if not self._is_starting(member) and member.problem != self._reported[member]:
                self._reported[member] = member.problem
                level = logging.WARNING if member.problem else logging.INFO
                log.log(level, "%s worker at %s: %s", member.role, member.url, member.problem or "ready")
            await asyncio.sleep(STARTUP_POLL_SECONDS if self._is_starting(member) else POLL_SECONDS)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"it was silent for {self._options.worker_timeout:g} s"
        if isinstance(error, ProtocolError):
            return f"its answer is unreadable: {error}"
        if isinstance(error, aiohttp.ClientConnectorError):
            return f"cannot connect: {os_cause(error.os_error)}"
        return "the connection broke"


async def _next_output(frames: aiohttp.StreamReader) -> Token | PromptScores:
    while True:
        size = int.from_bytes(await frames.readexactly(FRAME_HEADER_BYTES), "little")
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a frame has {size} bytes")
        match decode(await frames.readexactly(size), Token, PromptScores, Failure, KeepAlive):
            case Token() | PromptScores() as output:
                return output
            case Failure(reason=reason):
                raise ApiError(500, reason)
