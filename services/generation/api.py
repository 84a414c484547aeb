"""A generation worker's routes: `POST /channel` for all of a router's streams, and `POST /generate` for one."""

import asyncio
import time
from collections.abc import AsyncGenerator

from fastapi import Request, Response

from transom.proto.channel import CHANNEL_PATH
from transom.proto.codec import MEDIA_TYPE, ProtocolError, decode
from transom.proto.generate import KEEP_ALIVE_SECONDS, Failure, GenerateRequest, KeepAlive, Output, ends_stream, frame
from transom.proto.tokens import token_buffer
from transom.services.engine.loop import StepLoop
from transom.services.engine.sequence import Constraint
from transom.services.engine.worker import Worker, failure_response
from transom.services.generation.channel import Channel
from transom.services.generation.generator import TokenGenerator
from transom.services.generation.grammar import Grammars
from transom.services.generation.outlet import SingleStreamOutlet
from transom.services.generation.validation import RejectedError, check_request
from transom.services.server.http import DuplexResponse, GeneratorResponse

MOST_UNREAD_OUTPUTS = 4096


def add_stream_routes(worker: Worker, generator: TokenGenerator) -> None:
    grammars = Grammars(worker.checkpoint.folder, worker.engine.config.vocab_size)

    async def read_request(data: bytes) -> tuple[GenerateRequest, Constraint | None]:
        request = decode(data, GenerateRequest)
        check_request(request, worker.engine.config)
        if request.grammar is None:
            return request, None
        return request, await asyncio.to_thread(grammars.compile, request.grammar, token_buffer(request.generated))

    @worker.app.post(CHANNEL_PATH)
    async def channel() -> Response:
        return DuplexResponse(Channel(generator, worker.loop, worker.drain, read_request).serve, MEDIA_TYPE)

    @worker.app.post("/generate")
    async def generate(http_request: Request) -> Response:
        try:
            request, grammar = await read_request(await http_request.body())
        except (ProtocolError, RejectedError) as error:
            return failure_response(400, str(error))
        return GeneratorResponse(frames(generator, worker.loop, request, grammar), MEDIA_TYPE)


async def frames(
    generator: TokenGenerator, loop: StepLoop, request: GenerateRequest, grammar: Constraint | None
) -> AsyncGenerator[bytes]:
    """Submit the request, and yield the body of its response. Closing this cancels the request."""
    outputs: asyncio.Queue[Output] = asyncio.Queue()

    def emit(output: Output) -> None:
        # Pausing the stream instead would keep its blocks from others.
        if outputs.qsize() >= MOST_UNREAD_OUTPUTS:
            generator.end(stream)
            output = Failure(reason=f"the client reads too slowly: it is {MOST_UNREAD_OUTPUTS} tokens behind")
        outputs.put_nowait(output)

    stream = generator.submit(request, SingleStreamOutlet(emit), 0, time.monotonic(), grammar)
    loop.notify()
    try:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    output = await outputs.get()
            except TimeoutError:
                # A stalled worker stays silent, so that the router fails the stream over.
                if loop.is_live:
                    yield frame(KeepAlive())
                continue
            yield frame(output)
            if ends_stream(output):
                return
    finally:
        generator.end(stream)
        loop.notify()
