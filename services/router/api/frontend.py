"""A request's course from its HTTP body to its response, which is the same for every API."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Protocol, TypeVar

from fastapi import Request, Response

from transom.services.router.api.bodies import SomeBody
from transom.services.router.api.encoding import CHUNK_BYTES, in_chunks
from transom.services.router.api.preprocessors.pool import Preprocessors
from transom.services.router.api.preprocessors.process import Result, Work
from transom.services.router.api.queue import join_queue
from transom.services.router.errors import ApiError
from transom.services.router.fleet.client import FleetClient
from transom.services.router.pipeline.choices import ChoiceRunner
from transom.services.router.pipeline.postprocess import ChoiceDelta
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.server.http import GeneratorResponse

Preprocessed = TypeVar("Preprocessed", bound=PreprocessedRequest)


class Reply(Protocol):
    """Writes one request's deltas in an API's shape: as the parts of one body, or as server-sent events."""

    async def whole(self, batches: AsyncIterator[list[ChoiceDelta]]) -> list[bytes]: ...

    def events(self, batches: AsyncIterator[list[ChoiceDelta]]) -> AsyncGenerator[bytes]:
        """A batch without deltas asks for a keep-alive."""


class Frontend:
    """Admits requests, preprocesses them off the event loop, and runs them. An API's routes supply the shapes."""

    def __init__(self, model: ServedModel, client: FleetClient, max_queued: int, sse_keep_alive: float) -> None:
        self.model = model
        self._client = client
        self._max_queued = max_queued
        self.sse_keep_alive = sse_keep_alive
        self._preprocessors = Preprocessors(model)

    def current_model(self) -> ServedModel:
        """Return the model with its `max_model_len` lowered to the most that a ready worker can take."""
        limit = self.model.max_model_len
        fleet_limit = self._client.fleet.longest_request()
        if fleet_limit:
            limit = min(limit, fleet_limit)
        return replace(self.model, max_model_len=limit)

    async def preprocess(
        self, request: Request, body_type: type[SomeBody], function: Callable[[SomeBody, ServedModel], Result]
    ) -> Result:
        """Parse the request's body and give it to `function`, maybe in another process. Only the result is kept."""
        work = Work(body_type, function)
        try:
            outcome = await self._preprocessors.run(work, await _read_body(request), self.current_model())
        finally:
            request.scope["release_body"]()
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    async def generate(
        self,
        request: Request,
        body_type: type[SomeBody],
        preprocess: Callable[[SomeBody, ServedModel], Preprocessed],
        new_reply: Callable[[Preprocessed, ServedModel], Reply],
    ) -> Response:
        """Answer a request that generates tokens. However it ends, its work stops and it leaves the queue."""
        async with AsyncExitStack() as cleanup:
            leave_queue = join_queue(self._client.fleet.counts, self._max_queued).leave
            cleanup.callback(leave_queue)
            preprocessed = await self.preprocess(request, body_type, preprocess)
            is_streamed = preprocessed.reply.is_streamed
            trace = request.scope["trace"]
            runner = ChoiceRunner(preprocessed, self._client, self.model.tokenizer, trace, leave_queue)
            keep_alive = self.sse_keep_alive if is_streamed else 0
            batches = await cleanup.enter_async_context(aclosing(runner.deltas(keep_alive)))
            # Until then, a failure can still be an HTTP status.
            await anext(batches)

            reply = new_reply(preprocessed, self.model)
            if not is_streamed:
                return _json_response(await reply.whole(batches))
            # A stream outlives this call, so it takes the clean-up with it.
            return GeneratorResponse(reply.events(batches), "text/event-stream", cleanup.pop_all())


async def _read_body(request: Request) -> bytes:
    # `request.body()` would keep the bytes for as long as the request lasts.
    return b"".join([chunk async for chunk in request.stream() if chunk])


def _json_response(parts: list[bytes]) -> Response:
    """Send a body in parts, without ever making a copy of a large one."""
    size = sum(map(len, parts))
    if size <= CHUNK_BYTES:
        return Response(b"".join(parts), media_type="application/json")
    response = GeneratorResponse(in_chunks(parts), "application/json")
    response.headers["Content-Length"] = str(size)
    return response
