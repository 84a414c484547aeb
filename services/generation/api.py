"""A generation worker's `POST /generate`."""

import asyncio
import time
from collections.abc import AsyncGenerator

from fastapi import Request, Response

from transom.proto.codec import MEDIA_TYPE, ProtocolError, decode
from transom.proto.generate import KEEP_ALIVE_SECONDS, Failure, GenerateRequest, KeepAlive, Output, Token, frame
from transom.proto.tokens import token_buffer
from transom.services.engine.loop import StepLoop
from transom.services.engine.scheduler import Constraint
from transom.services.engine.worker import Worker, failure_response
from transom.services.generation.grammar import Grammars
from transom.services.generation.role import GenerationRole, RejectedError
from transom.services.server.http import GeneratorResponse

MOST_UNREAD_OUTPUTS = 4096


def add_generate_route(worker: Worker[GenerationRole]) -> None:
    grammars = Grammars(worker.checkpoint.folder, worker.role.config.vocab_size)

    @worker.app.post("/generate")
    async def generate(http_request: Request) -> Response:
        try:
            request, grammar = decode(await http_request.body(), GenerateRequest), None
            worker.role.check(request)
            if request.grammar is not None:
                grammar = await asyncio.to_thread(grammars.compile, request.grammar, token_buffer(request.generated))
        except (ProtocolError, RejectedError) as error:
            return failure_response(400, str(error))
        return GeneratorResponse(frames(worker.role, worker.loop, request, grammar), MEDIA_TYPE)


async def frames(
    role: GenerationRole, loop: StepLoop, request: GenerateRequest, grammar: Constraint | None
) -> AsyncGenerator[bytes]:
    outputs: asyncio.Queue[Output] = asyncio.Queue()

    def emit(output: Output) -> None:
        # Pausing the stream instead would keep its blocks from others.
        if outputs.qsize() >= MOST_UNREAD_OUTPUTS:
            role.end(stream)
            output = Failure(reason=f"the client reads too slowly: it is {MOST_UNREAD_OUTPUTS} tokens behind")
        outputs.put_nowait(output)

    stream = role.submit(request, emit, time.monotonic(), grammar)
    loop.notify()
    try:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    output = await outputs.get()
            except TimeoutError:
                if loop.is_live:
                    yield frame(KeepAlive())
                continue
            yield frame(output)
            if isinstance(output, Failure) or (isinstance(output, Token) and output.finish):
                return
    finally:
        role.end(stream)
        loop.notify()
