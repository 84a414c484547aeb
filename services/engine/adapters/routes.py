"""The routes by which routers list and change a worker's adapters."""

import asyncio

from fastapi import FastAPI, Request, Response

from transom import TransomError
from transom.proto.adapters import ADAPTERS_PATH, PREPARE_PATH, OfferAdapters, PrepareAdapter, PreparedAdapter
from transom.proto.codec import MEDIA_TYPE, Message, decode, encode
from transom.proto.generate import Failure
from transom.services.engine.adapters.names import NamedAdapters


def add_adapter_routes(app: FastAPI, adapters: NamedAdapters) -> None:
    @app.get(ADAPTERS_PATH)
    async def describe() -> Response:
        return _response(adapters.describe())

    @app.post(ADAPTERS_PATH)
    async def offer(request: Request) -> Response:
        try:
            entries = decode(await request.body(), OfferAdapters).entries
        except TransomError as error:
            return _refusal(error)
        for entry in entries:
            await asyncio.shield(adapters.take(entry))
        return _response(adapters.describe())

    @app.post(PREPARE_PATH)
    async def prepare(request: Request) -> Response:
        try:
            path = decode(await request.body(), PrepareAdapter).path
            # A router that hangs up must not leave an adapter that is loaded, but never dropped.
            return _response(PreparedAdapter(digest=await asyncio.shield(adapters.read(path))))
        except TransomError as error:
            return _refusal(error)


def _refusal(error: TransomError) -> Response:
    return _response(Failure(reason=str(error), is_requests_fault=True), 400)


def _response(message: Message, status: int = 200) -> Response:
    return Response(encode(message), status, media_type=MEDIA_TYPE)
