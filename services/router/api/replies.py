"""OpenAI's shapes for replies, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

from transom.proto.generate import Token
from transom.services.router.api.choices import Piece, Placed
from transom.services.router.api.fields import Json
from transom.services.router.api.preprocess import Order, ServedModel
from transom.services.router.errors import ApiError
from transom.services.router.text.parsers.tool_calls import CallPiece

# JSON has no -inf. This is OpenAI's value for a token that is all but impossible.
LOWEST_LOGPROB = -9999.0
_INLINE_TOKENS = 64  # more are formatted on a thread, while other streams go on


class Reply(ABC):
    """A stream and a whole reply are made from the same pieces, so their texts are equal."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, model: ServedModel) -> None:
        self._order, self._tokenizer = order, model.tokenizer
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self._prompt_tokens = sum(len(prompt.request.prompt) // 4 for prompt in order.prompts)
        self._completion_tokens = 0
        self._reused: dict[int, int] = {}

    async def whole(self, pieces: AsyncIterator[Piece]) -> bytes:
        choices: list[list[Piece]] = [[] for _ in range(len(self._order.prompts) * self._order.body.n)]
        async for piece in pieces:
            choices[piece.choice].append(piece)
            self._count(piece)
        written = [await self._written_choice(each, self._whole_content(each)) for each in choices]
        return _with_choices({**self._header, "object": self.whole_object, "usage": self._usage()}, written)

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncGenerator[bytes]:
        header: Json = {**self._header, "object": self.chunk_object}
        options, begun = self._order.body.stream_options, set()
        try:
            async for piece in pieces:
                self._count(piece)
                if options.include_usage:
                    header["usage"] = self._usage() if options.continuous_usage_stats else None
                content = self._chunk_content(piece, is_first=piece.choice not in begun)
                begun.add(piece.choice)
                yield _event(_with_choices(header, [await self._written_choice([piece], content)]))
        except ApiError as error:
            yield _event(_written(error.body()))
        else:
            if options.include_usage:
                yield _event(_with_choices({**header, "usage": self._usage()}, []))
        yield _event(b"[DONE]")

    async def _written_choice(self, pieces: list[Piece], content: Json) -> bytes:
        tokens = [token for piece in pieces for token in piece.tokens]
        choice = {"index": pieces[0].choice, **content, "logprobs": None, "finish_reason": pieces[-1].finish}
        if self._order.body.return_token_ids:
            choice["token_ids"] = [piece.tokens[0].id for piece in pieces if not piece.is_echo]
        if not self._order.has_logprobs:
            return _written(choice)
        if len(tokens) <= _INLINE_TOKENS:
            return _written(choice | {"logprobs": self._logprobs(tokens)})
        # In parts, because the encoder that writes all at once holds the GIL.
        parts = json.JSONEncoder(separators=(",", ":"), allow_nan=False).iterencode
        return await asyncio.to_thread(lambda: "".join(parts(choice | {"logprobs": self._logprobs(tokens)})).encode())

    def _count(self, piece: Piece) -> None:
        self._completion_tokens += not piece.is_echo
        # Later choices always find their prompt cached, but it counts once.
        if piece.choice % self._order.body.n == 0:
            self._reused[piece.choice] = piece.reused_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._reused.values())},
        }

    @abstractmethod
    def _whole_content(self, pieces: list[Piece]) -> Json: ...

    @abstractmethod
    def _chunk_content(self, piece: Piece, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[Placed]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def _chunk_content(self, piece: Piece, is_first: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, tokens: list[Placed]) -> Json:
        return {
            "tokens": [self._tokenizer.token_text(token.id) for token in tokens],
            "token_logprobs": [score and max(score.logprob, LOWEST_LOGPROB) for _, score, _ in tokens],
            "top_logprobs": [score and self._alternatives(score) for _, score, _ in tokens],
            "text_offset": [token.text_offset for token in tokens],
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

    def _whole_content(self, pieces: list[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
        message |= _reasoning("".join(piece.reasoning for piece in pieces))
        if calls := _joined_calls(call for piece in pieces for call in piece.calls):
            message |= {"content": message["content"] or None, "tool_calls": list(calls.values())}
        return {"message": message}

    def _chunk_content(self, piece: Piece, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        if piece.calls:
            delta["content"] = piece.text or None
            delta["tool_calls"] = [{"index": number, **call} for number, call in _joined_calls(piece.calls).items()]
        return {"delta": delta | _reasoning(piece.reasoning)}

    def _logprobs(self, tokens: list[Placed]) -> Json:
        content = [
            {**self._entry(score.id, score.logprob), "top_logprobs": [self._entry(*top) for top in score.top]}
            for _, score, _ in tokens
            if score
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _reasoning(text: str) -> Json:
    """Clients know it by either name."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _joined_calls(pieces: Iterable[CallPiece]) -> dict[int, Json]:
    calls: dict[int, Json] = {}
    for number, name, arguments in pieces:
        if name is not None:
            # Nine letters or digits, which is all that Mistral's templates accept back.
            calls[number] = {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": name}}
        function = calls.setdefault(number, {"function": {}})["function"]
        function["arguments"] = function.get("arguments", "") + arguments
    return calls


def _written(payload: Json) -> bytes:
    return json.dumps(payload, separators=(",", ":"), allow_nan=False).encode()


def _with_choices(header: Json, choices: list[bytes]) -> bytes:
    return b'%b,"choices":[%b]}' % (_written(header)[:-1], b",".join(choices))


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
