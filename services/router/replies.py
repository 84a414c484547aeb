"""OpenAI's shapes for replies, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, NamedTuple

from transom.proto.generate import Token
from transom.services.router.errors import ApiError
from transom.services.router.requests import Body
from transom.services.router.text import Detokenizer, Tokenizer

Json = dict[str, Any]

# JSON has no -inf. This is OpenAI's value for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0


class Piece(NamedTuple):
    token: Token
    text: str
    text_offset: int


class Reply(ABC):
    """A stream and a whole reply are made from the same pieces, so their texts are equal."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model: str, tokenizer: Tokenizer, prompt: list[int], logprobs: bool) -> None:
        self._body, self._tokenizer, self._prompt, self._has_logprobs = body, tokenizer, prompt, logprobs
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, tokens: AsyncIterator[Token]) -> Json:
        pieces = [piece async for piece in self._pieces(tokens)]
        choice = self._choice(pieces, self._whole_content("".join(piece.text for piece in pieces)))
        return {**self._header, "object": self.whole_object, "choices": [choice], "usage": self._usage(len(pieces))}

    async def events(self, tokens: AsyncIterator[Token]) -> AsyncGenerator[bytes]:
        header: Json = {**self._header, "object": self.chunk_object}
        if self._body.stream_options.include_usage:
            header["usage"] = None
        count = 0
        try:
            async for piece in self._pieces(tokens):
                choice = self._choice([piece], self._chunk_content(piece.text, is_first=count == 0))
                count += 1
                yield _event({**header, "choices": [choice]})
        except ApiError as error:
            yield _event(error.body())
        else:
            if self._body.stream_options.include_usage:
                yield _event({**header, "choices": [], "usage": self._usage(count)})
        yield b"data: [DONE]\n\n"

    async def _pieces(self, tokens: AsyncIterator[Token]) -> AsyncIterator[Piece]:
        detokenizer, offset = Detokenizer(self._tokenizer, self._prompt), 0
        async for token in tokens:
            text = "" if token.finish == "stop" else detokenizer.add(token.id)
            if token.finish:
                text += detokenizer.held_back()
            yield Piece(token, text, offset)
            offset += len(text)

    def _choice(self, pieces: list[Piece], content: Json) -> Json:
        choice = {
            "index": 0,
            **content,
            "logprobs": self._logprobs(pieces) if self._has_logprobs else None,
            "finish_reason": pieces[-1].token.finish,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.token.id for piece in pieces]
        return choice

    def _usage(self, completion_tokens: int) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": completion_tokens,
            "total_tokens": len(self._prompt) + completion_tokens,
            # No KV outlives its request, so every prompt token is computed.
            "prompt_tokens_details": {"cached_tokens": 0},
        }

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[Piece]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        tokens = [piece.token for piece in pieces]
        return {
            "tokens": [self._tokenizer.token_text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [piece.text_offset for piece in pieces],
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for candidate, logprob in (*token.top, (token.id, token.logprob)):
            alternatives.setdefault(self._tokenizer.token_text(candidate), max(logprob, LOWEST_LOGPROB))
        return alternatives


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_content(self, text: str, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        content = [
            {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.top]}
            for token, _, _ in pieces
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _event(payload: Json) -> bytes:
    return b"data: " + json.dumps(payload, separators=(",", ":")).encode() + b"\n\n"
