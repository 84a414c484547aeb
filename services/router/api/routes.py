"""The OpenAI routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema

from transom.services.router.api.choices import Choices
from transom.services.router.api.fields import Json, SomeBody, Strict, parse_body
from transom.services.router.api.preprocess import Order, ServedModel, chat_order, completion_order
from transom.services.router.api.replies import ChatReply, CompletionReply, Reply
from transom.services.router.api.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.services.router.errors import ApiError
from transom.services.router.fleet.streams import Workers
from transom.services.server.http import GeneratorResponse

Result = TypeVar("Result")

LARGE_BODY_BYTES = 64 << 10
_SCHEMAS = "#/components/schemas/"


class Api:
    def __init__(self, model: ServedModel, workers: Workers, most_queued: int) -> None:
        self._model, self._workers, self._most_queued = model, workers, most_queued
        self._created = int(time.time())
        # Weak, for a response that is dropped before its stream has begun.
        self._queued: WeakSet[AsyncExitStack] = WeakSet()
        # Their own few threads, so that large bodies neither delay small ones nor use all memory together.
        self._for_large_bodies = ThreadPoolExecutor(2, "large-bodies")

    def queued(self) -> int:
        return len(self._queued)

    def add_routes(self, app: FastAPI) -> None:
        """Call this last: it also writes the OpenAPI document, since FastAPI does not see the bodies' types."""
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        routes: dict[str, tuple[Callable[[Request], Awaitable[Response]], type[Strict]]] = {
            "/v1/completions": (self.completions, CompletionBody),
            "/v1/chat/completions": (self.chat_completions, ChatBody),
            "/tokenize": (self.tokenize, TokenizeBody),
            "/detokenize": (self.detokenize, DetokenizeBody),
        }
        for path, (handler, kind) in routes.items():
            content = {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
            app.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(handler)
        _, schemas = models_json_schema(
            [(kind, "validation") for _, kind in routes.values()], ref_template=_SCHEMAS + "{model}"
        )
        app.openapi()["components"]["schemas"] |= schemas["$defs"]

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._model.name)]}

    async def model(self, name: str) -> Json:
        self._model.check_name(name)
        description = {"id": name, "object": "model", "created": self._created, "owned_by": "transom"}
        return {**description, "max_model_len": self._as_served_now().max_model_len}

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, completion_order, CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, chat_order, ChatReply)

    async def tokenize(self, request: Request) -> Response:
        return await self._off_the_loop(request, TokenizeBody, _tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._off_the_loop(request, DetokenizeBody, _detokenize)

    def _as_served_now(self) -> ServedModel:
        own = self._model.max_model_len
        return replace(self._model, max_model_len=min(own, self._workers.fleet.longest_request() or own))

    async def _off_the_loop(
        self, request: Request, kind: type[SomeBody], work: Callable[[SomeBody, ServedModel], Result]
    ) -> Result:
        data, model = await request.body(), self._as_served_now()
        threads = self._for_large_bodies if len(data) > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: work(parse_body(kind, data), model))

    async def _answer(
        self,
        request: Request,
        kind: type[SomeBody],
        make_order: Callable[[SomeBody, ServedModel], Order],
        reply_kind: type[Reply],
    ) -> Response:
        if len(self._queued) >= self._most_queued:
            message = f"the queue is full: {self._most_queued} requests are waiting for their first token"
            raise ApiError(429, message, code="queue_full")
        async with AsyncExitStack() as cleanup:
            self._queued.add(cleanup)
            leave_queue = cleanup.callback(partial(self._queued.discard, cleanup))
            order = await self._off_the_loop(request, kind, make_order)
            choices = Choices(order, self._workers, self._model.tokenizer, request.scope["trace"], leave_queue)
            progress = await cleanup.enter_async_context(aclosing(choices.pieces()))
            # Until a worker has accepted the request, a failure can still be an HTTP status.
            await anext(progress)
            reply, pieces = reply_kind(order, self._model), (piece async for piece in progress if piece)
            if not order.body.stream:
                return Response(await reply.whole(pieces), media_type="application/json")
            handed_over = cleanup.pop_all()

        async def events() -> AsyncGenerator[bytes]:
            async with handed_over:
                async for event in reply.events(pieces):
                    yield event

        return GeneratorResponse(events(), "text/event-stream")


def _tokenize(body: TokenizeBody, model: ServedModel) -> Response:
    model.check_name(body.model)
    text = model.tokenizer.render(body) if body.prompt is None else body.prompt
    add_special_tokens = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
    tokens = model.tokenizer.encode(text, add_special_tokens)
    names = list(map(model.tokenizer.token_text, tokens)) if body.return_token_strs else None
    return JSONResponse(
        {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}
    )


def _detokenize(body: DetokenizeBody, model: ServedModel) -> Response:
    model.check_name(body.model)
    model.check_tokens(body.tokens, "tokens")
    return JSONResponse({"prompt": model.tokenizer.spell_out(body.tokens)})
