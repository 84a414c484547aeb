"""The OpenAI routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.http import GeneratorResponse
from transom.services.router.errors import ApiError
from transom.services.router.replies import ChatReply, CompletionReply, Json, Reply
from transom.services.router.requests import Body, ChatBody, CompletionBody, parse_body
from transom.services.router.text import Tokenizer
from transom.services.router.workers import Workers

DEFAULT_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    stop_tokens: tuple[int, ...]


class Api:
    def __init__(self, model: ServedModel, workers: Workers) -> None:
        self._model, self._workers = model, workers
        self._created = int(time.time())

    def add_routes(self, app: FastAPI) -> None:
        app.get("/v1/models")(self.models)
        app.post("/v1/completions")(self.completions)
        app.post("/v1/chat/completions")(self.chat_completions)

    async def models(self) -> Json:
        model = {"id": self._model.name, "object": "model", "created": self._created, "owned_by": "transom"}
        return {"object": "list", "data": [{**model, "max_model_len": self._length_limit()}]}

    async def completions(self, request: Request) -> Response:
        body, tokenizer = parse_body(CompletionBody, await request.body()), self._model.tokenizer
        self._check_model(body)
        prompt = await asyncio.to_thread(tokenizer.encode, body.prompt) if isinstance(body.prompt, str) else body.prompt
        room = self._room_after(prompt, body.max_tokens, "prompt")
        max_tokens = body.max_tokens or min(room, DEFAULT_COMPLETION_TOKENS)
        reply = CompletionReply(body, self._model.name, tokenizer, prompt, body.logprobs is not None)
        return await self._answer(body, self._request(body, prompt, max_tokens, body.logprobs or 0), reply)

    async def chat_completions(self, request: Request) -> Response:
        body, tokenizer = parse_body(ChatBody, await request.body()), self._model.tokenizer
        self._check_model(body)
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        prompt = await asyncio.to_thread(tokenizer.encode_chat, messages)
        max_tokens = body.max_completion_tokens or body.max_tokens
        room = self._room_after(prompt, max_tokens, "messages")
        reply = ChatReply(body, self._model.name, tokenizer, prompt, body.logprobs)
        return await self._answer(body, self._request(body, prompt, max_tokens or room, body.top_logprobs), reply)

    def _check_model(self, body: Body) -> None:
        if body.model and body.model != self._model.name:
            message = f"the model {body.model!r} is not served here; {self._model.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def _length_limit(self) -> int:
        own = self._model.max_model_len
        return min(own, self._workers.fleet.longest_request() or own)

    def _room_after(self, prompt: list[int], max_tokens: int | None, field: str) -> int:
        """Check the prompt, and return how many tokens may follow it."""
        limit, vocab_size = self._length_limit(), self._model.vocab_size
        if not prompt:
            raise ApiError(400, "the prompt is empty", field)
        if len(prompt) + (max_tokens or 1) > limit:
            message = (
                f"the maximum context length is {limit} tokens, but the prompt has {len(prompt)} "
                f"and the reply needs room for {max_tokens or 1}"
            )
            raise ApiError(400, message, field, "context_length_exceeded")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocab_size:
                raise ApiError(400, f"token id {token} is outside the vocabulary of {vocab_size}", field)
        return limit - len(prompt)

    def _request(self, body: Body, prompt: list[int], max_tokens: int, top_logprobs: int) -> GenerateRequest:
        seed = secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)
        return GenerateRequest(
            prompt=token_buffer(prompt).tobytes(),
            max_tokens=max_tokens,
            stop_tokens=() if body.ignore_eos else self._model.stop_tokens,
            sampling=Sampling(seed=seed, temperature=body.temperature, top_p=body.top_p, top_logprobs=top_logprobs),
        )

    async def _answer(self, body: Body, request: GenerateRequest, reply: Reply) -> Response:
        generation = self._workers.generate(request)
        # Until a worker has accepted the request, a failure can still be an HTTP status.
        await anext(generation)
        tokens = (token async for token in generation if token is not None)
        if not body.stream:
            async with aclosing(generation):
                return JSONResponse(await reply.whole(tokens))

        async def events() -> AsyncGenerator[bytes]:
            async with aclosing(generation):
                async for event in reply.events(tokens):
                    yield event

        return GeneratorResponse(events(), "text/event-stream")
