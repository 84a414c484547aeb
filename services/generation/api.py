"""A generation worker's `POST /generate`."""

import asyncio
from collections.abc import AsyncGenerator

from fastapi import Request, Response

from transom.proto.codec import MEDIA_TYPE, ProtocolError, decode
from transom.proto.generate import KEEP_ALIVE_SECONDS, Failure, GenerateRequest, KeepAlive, Token, frame
from transom.services.engine.http import GeneratorResponse
from transom.services.engine.worker import Worker, failure_response
from transom.services.generation.role import GenerationRole, RejectedError


def add_generate_route(worker: Worker[GenerationRole]) -> None:
    @worker.app.post("/generate")
    async def generate(http_request: Request) -> Response:
        try:
            request = decode(await http_request.body(), GenerateRequest)
            worker.role.check(request)
        except (ProtocolError, RejectedError) as error:
            return failure_response(400, str(error))
        return GeneratorResponse(_frames(worker, request), MEDIA_TYPE)


async def _frames(worker: Worker[GenerationRole], request: GenerateRequest) -> AsyncGenerator[bytes]:
    outputs: asyncio.Queue[Token | Failure] = asyncio.Queue()
    stream = worker.role.submit(request, outputs.put_nowait)
    worker.loop.notify()
    try:
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    output = await outputs.get()
            except TimeoutError:
                if worker.loop.is_live:
                    yield frame(KeepAlive())
                continue
            yield frame(output)
            if isinstance(output, Failure) or output.finish:
                return
    finally:
        worker.role.end(stream)
        worker.loop.notify()
