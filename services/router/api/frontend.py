"""A request's course from its HTTP body to its response, which is the same for every API."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Protocol, TypeVar

from fastapi import Request, Response

from transom.proto.adapters import AdapterEntry
from transom.services.router.api.bodies import SomeBody
from transom.services.router.api.encoding import CHUNK_BYTES, in_chunks
from transom.services.router.api.preprocessors.image_memory import ImageMemory
from transom.services.router.api.preprocessors.pool import Preprocessors
from transom.services.router.api.preprocessors.process import Result, Work
from transom.services.router.api.queue import join_queue
from transom.services.router.errors import ApiError
from transom.services.router.fleet.client import FleetClient
from transom.services.router.images.fetching import Fetcher
from transom.services.router.images.processor import ImageProcessor
from transom.services.router.images.tiling import HasImages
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

    def __init__(
        self,
        model: ServedModel,
        client: FleetClient,
        max_queued: int,
        sse_keep_alive: float,
        fetcher: Fetcher,
        image_memory: ImageMemory,
    ) -> None:
        self.model = model
        self._client = client
        self._max_queued = max_queued
        self.sse_keep_alive = sse_keep_alive
        self._fetcher = fetcher
        self._image_memory = image_memory
        self._preprocessors = Preprocessors(model, image_memory)

    @property
    def adapters(self) -> Mapping[str, AdapterEntry]:
        return self._client.fleet.adapters

    def current_model(self) -> ServedModel:
        """Return the model with its `max_model_len` lowered to what a ready worker can take, and its adapters."""
        limit = self.model.max_model_len
        fleet_limit = self._client.fleet.longest_request()
        if fleet_limit:
            limit = min(limit, fleet_limit)
        return replace(self.model, max_model_len=limit, adapters=self.adapters)

    async def preprocess(
        self, request: Request, body_type: type[SomeBody], function: Callable[[SomeBody, ServedModel], Result]
    ) -> Result:
        """Parse the request's body and give it to `function`, maybe in another process. Only the result is kept."""
        work = Work(body_type, function)
        outcome = await self._outcome_of(work, request)
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    async def _outcome_of(self, work: Work[Result], request: Request) -> Result | ApiError:
        try:
            data = await _read_body(request)
            outcome = await self._preprocessors.run(work, data, self.current_model())
        finally:
            # A body that waits for its images counts among those, so that it keeps no text from being read.
            request.scope["release_body"]()
        if not isinstance(outcome, HasImages):
            return outcome
        try:
            return await self._preprocess_images(work, data, outcome)
        except ApiError as refusal:
            refusal.__context__ = None
            return refusal.with_traceback(None)  # which would keep the body and the downloads in memory

    async def _preprocess_images(self, work: Work[Result], data: bytes, images: HasImages) -> Result | ApiError:
        assert isinstance(self.model.images, ImageProcessor)
        if self._client.fleet.lacks_vision_tower():
            cause = f"no generation worker has the vision tower of this {self.model.images.model_type} model"
            return ApiError(400, f"{images.field}: there is an image, but {cause}", images.field)
        with self._image_memory.holding_files() as hold:
            hold(len(data))
            downloads = await self._fetcher.fetch(images.remote, images.count, images.field, on_bytes=hold)
            return await self._preprocessors.run_with_images(work, data, self.current_model(), downloads)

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
            if preprocessed.pixel_bytes:
                # A failover needs the tiles, so they stay until the reply ends.
                cleanup.enter_context(self._image_memory.holding_tiles(preprocessed.pixel_bytes))
            is_streamed = preprocessed.reply.is_streamed
            trace = request.scope["trace"]
            model = self.model
            if name := preprocessed.adapter_name:
                preprocessed = preprocessed.with_adapter(self._digest_of(name))
                model = replace(model, name=name)
                trace.metrics.on_adapter_request(name)
            runner = ChoiceRunner(preprocessed, self._client, self.model.tokenizer, trace, leave_queue)
            keep_alive = self.sse_keep_alive if is_streamed else 0
            batches = await cleanup.enter_async_context(aclosing(runner.deltas(keep_alive)))
            # Until then, a failure can still be an HTTP status.
            await anext(batches)

            reply = new_reply(preprocessed, model)
            if not is_streamed:
                return _json_response(await reply.whole(batches))
            # A stream outlives this call, so it takes the clean-up with it.
            return GeneratorResponse(reply.events(batches), "text/event-stream", cleanup.pop_all())

    def _digest_of(self, name: str) -> bytes:
        self.current_model().check_name(name)  # It may have been unloaded during preprocessing.
        digest = self.adapters[name].digest
        assert digest is not None
        return digest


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
