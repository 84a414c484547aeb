"""A request's course from its HTTP body to its response, which is the same for every API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Protocol, TypeVar

from fastapi import Request, Response

from transom.services.router.api.bodies import SomeBody, parse_body
from transom.services.router.api.queue import join_queue
from transom.services.router.fleet.client import FleetClient
from transom.services.router.pipeline.choices import ChoiceRunner
from transom.services.router.pipeline.postprocess import ChoiceDelta
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.server.http import GeneratorResponse

Result = TypeVar("Result")

LARGE_BODY_BYTES = 64 << 10


class Reply(Protocol):
    """Writes one request's deltas in an API's shape: as server-sent events if `is_streamed`, or else as one body."""

    is_streamed: bool

    async def whole(self, batches: AsyncIterator[list[ChoiceDelta]]) -> bytes: ...

    def events(self, batches: AsyncIterator[list[ChoiceDelta]]) -> AsyncGenerator[bytes]: ...


class Frontend:
    """Admits requests, preprocesses them off the event loop, and runs them. An API's routes supply the shapes."""

    def __init__(self, model: ServedModel, client: FleetClient, max_queued: int, sse_keep_alive: float = 15.0) -> None:
        self.model = model
        self._client = client
        self._max_queued = max_queued
        self._sse_keep_alive = sse_keep_alive
        # Their own few threads, so that large bodies neither delay small ones nor use all memory together.
        self._large_body_threads = ThreadPoolExecutor(2, "large-bodies")

    def current_model(self) -> ServedModel:
        """Return the model with its `max_model_len` lowered to the most that a ready worker can take."""
        limit = self.model.max_model_len
        fleet_limit = self._client.fleet.longest_request()
        if fleet_limit:
            limit = min(limit, fleet_limit)
        return replace(self.model, max_model_len=limit)

    async def run_on_thread(
        self, request: Request, body_type: type[SomeBody], work: Callable[[SomeBody, ServedModel], Result]
    ) -> Result:
        """Parse the request's body and give it to `work`, on a thread, so that other streams go on meanwhile."""
        data = await request.body()
        model = self.current_model()
        threads = self._large_body_threads if len(data) > LARGE_BODY_BYTES else None

        def parse_and_work() -> Result:
            return work(parse_body(body_type, data), model)

        return await asyncio.get_running_loop().run_in_executor(threads, parse_and_work)

    async def generate(
        self,
        request: Request,
        body_type: type[SomeBody],
        preprocess: Callable[[SomeBody, ServedModel], PreprocessedRequest],
        new_reply: Callable[[SomeBody, PreprocessedRequest, ServedModel], Reply],
    ) -> Response:
        """Answer a request that generates tokens. However it ends, its work stops and it leaves the queue."""
        async with AsyncExitStack() as cleanup:
            leave_queue = join_queue(self._client.fleet.counts, self._max_queued).leave
            cleanup.callback(leave_queue)
            body, preprocessed = await self.run_on_thread(
                request, body_type, lambda body, model: (body, preprocess(body, model))
            )
            runner = ChoiceRunner(preprocessed, self._client, self.model.tokenizer, request.scope["trace"], leave_queue)
            batches = await cleanup.enter_async_context(aclosing(runner.deltas()))
            # Until a worker has accepted the request, a failure can still be an HTTP status.
            await anext(batches)

            reply = new_reply(body, preprocessed, self.model)
            if not reply.is_streamed:
                return Response(await reply.whole(batches), media_type="application/json")
            # A stream outlives this call, so it takes the clean-up with it.
            return GeneratorResponse(reply.events(batches), "text/event-stream", cleanup.pop_all())
