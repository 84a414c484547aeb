"""A generation worker's routes: `POST /channel` for all of a router's streams, and `POST /generate` for one."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, suppress
from functools import partial

from fastapi import Request, Response

from transom.proto.channel import CHANNEL_PATH
from transom.proto.codec import MEDIA_TYPE, ProtocolError, encode
from transom.proto.generate import KEEP_ALIVE_SECONDS, Failure, KeepAlive, Output, ends_stream, frame
from transom.services.engine.loop import StepLoop
from transom.services.engine.worker import Worker, failure_response
from transom.services.generation.channel import Channel
from transom.services.generation.generator import TokenGenerator
from transom.services.generation.grammars.launcher import Launcher
from transom.services.generation.grammars.pool import GrammarPool
from transom.services.generation.opening import Opening, OpenTiles, read_request
from transom.services.generation.outlet import SingleStreamOutlet
from transom.services.generation.validation import LacksAdapterError, RejectedError
from transom.services.models.config import read_stop_tokens
from transom.services.server.http import DuplexResponse, GeneratorResponse

MOST_UNREAD_OUTPUTS = 4096
# A router takes a few seconds of silence for a dead worker. So a slower grammar is refused in the response's body.
SECONDS_TO_REFUSE_BY_STATUS = 1.0


def add_stream_routes(worker: Worker, generator: TokenGenerator) -> None:
    config = worker.engine.config
    folder = worker.checkpoint.folder
    grammars = GrammarPool(Launcher(folder, read_stop_tokens(folder)), config.vocab_size)
    read = partial(read_request, config, worker.engine.adapters, grammars, OpenTiles())

    @worker.app.post(CHANNEL_PATH)
    async def channel() -> Response:
        return DuplexResponse(Channel(generator, worker.loop, worker.drain, read).serve, MEDIA_TYPE)

    @worker.app.post("/generate")
    async def generate(http_request: Request) -> Response:
        async with AsyncExitStack() as cleanup:
            try:
                opening = read(await http_request.body())
                cleanup.callback(opening.abandon)
                if opening.request.can_move or opening.request.source:
                    raise RejectedError("streams move only on a channel")
                with suppress(TimeoutError):
                    async with asyncio.timeout(SECONDS_TO_REFUSE_BY_STATUS):
                        await opening.until_ready()
            except LacksAdapterError as error:
                return Response(encode(error.failure()), 404, media_type=MEDIA_TYPE)
            except (ProtocolError, RejectedError) as error:
                return failure_response(400, str(error))
            return GeneratorResponse(frames(generator, worker.loop, opening), MEDIA_TYPE, cleanup.pop_all())


async def frames(generator: TokenGenerator, loop: StepLoop, opening: Opening) -> AsyncGenerator[bytes]:
    """Submit the request, and yield the body of its response. Closing this cancels the request."""
    outputs: asyncio.Queue[Output] = asyncio.Queue()

    def emit(output: Output) -> None:
        # Pausing the stream instead would keep its blocks from others.
        if outputs.qsize() >= MOST_UNREAD_OUTPUTS:
            handle.end()
            output = Failure(reason=f"the client reads too slowly: it is {MOST_UNREAD_OUTPUTS} tokens behind")
        outputs.put_nowait(output)

    handle = opening.submit(generator, loop, SingleStreamOutlet(emit), 0)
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
            # The tokens of a step that accepts drafts leave in one write.
            frames_ready = [frame(output)]
            while not outputs.empty():
                output = outputs.get_nowait()
                frames_ready.append(frame(output))
            yield b"".join(frames_ready)
            if ends_stream(output):
                return
    finally:
        handle.end()
        loop.notify()
