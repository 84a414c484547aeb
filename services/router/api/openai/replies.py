"""OpenAI's shapes for replies, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from json.encoder import encode_basestring_ascii

from transom.services.router.api.bodies import Json
from transom.services.router.api.openai.logprobs import chat_logprobs, completion_logprobs
from transom.services.router.api.openai.requests import Body
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.postprocess import ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.parsers.tool_calls import ToolCallDelta

_MAX_INLINE_LOGPROBS = 64  # those of more tokens are written on a thread, while other streams go on
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_TEXT_PLACEHOLDER = "<text>"


class _Usage:
    """Counts a request's tokens for `usage`, as its deltas pass."""

    def __init__(self, request: PreprocessedRequest) -> None:
        self._n = request.n
        self._prompt_tokens = sum(len(job.prompt.tokens) for job in request.jobs)
        self._completion_tokens = 0
        self._cached_by_choice: dict[int, int] = {}

    def count(self, delta: ChoiceDelta) -> None:
        if delta.token_id is not None:
            self._completion_tokens += 1
        # A prompt counts once, by its first choice. The later ones always find it cached, and so may a resumed stream.
        if delta.choice % self._n == 0:
            self._cached_by_choice.setdefault(delta.choice, delta.reused_tokens)

    def to_json(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_by_choice.values())},
        }


class ChoicesReply(ABC):
    """Writes a reply that has a list of `choices`, as completions and chat completions do.

    A stream and a whole reply are made from the same deltas, so their texts are equal.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, request: PreprocessedRequest, model: ServedModel) -> None:
        self.is_streamed = body.stream
        self._body = body
        self._request = request
        self._tokenizer = model.tokenizer
        self._usage = _Usage(request)
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self._chunk_header: Json = {**self._header, "object": self.chunk_object}
        if body.stream_options.include_usage:
            self._chunk_header["usage"] = None
        self._has_running_usage = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self._event_opening = _event_opening(self._chunk_header)
        # Nearly all entries in a stream's `choices` differ only in their text, so the rest is encoded once for each.
        self._has_templates = not (request.has_logprobs or body.return_token_ids)
        self._templates: dict[int, tuple[str, str]] = {}
        self._begun_choices: set[int] = set()

    async def whole(self, batches: AsyncIterator[list[ChoiceDelta]]) -> bytes:
        """Wait for all choices to finish, and return the response's body."""
        deltas_by_choice: list[list[ChoiceDelta]] = [[] for _ in range(self._request.choice_count)]
        async for deltas in batches:
            for delta in deltas:
                deltas_by_choice[delta.choice].append(delta)
                self._usage.count(delta)
        choices = []
        for choice_deltas in deltas_by_choice:
            content = self._whole_content(choice_deltas)
            choices.append(await self._encode_choice(choice_deltas, content))
        header = {**self._header, "object": self.whole_object, "usage": self._usage.to_json()}
        return (_until_choices(header) + ",".join(choices) + "]}").encode()

    async def events(self, batches: AsyncIterator[list[ChoiceDelta]]) -> AsyncGenerator[bytes]:
        """Yield each batch's events, one for each delta. An error is an event too, since the status has been sent."""
        try:
            async for deltas in batches:
                events = ""
                for delta in deltas:
                    self._usage.count(delta)
                    opening = self._opening_with_usage() if self._has_running_usage else self._event_opening
                    choice = self._fill_template(delta) or await self._encode_chunk_choice(delta)
                    events += f"{opening}{choice}]}}\n\n"
                yield events.encode()
        except ApiError as error:
            yield f"data: {_ENCODER.encode(error.body())}\n\n".encode()
        else:
            if self._body.stream_options.include_usage:
                yield f"{self._opening_with_usage()}]}}\n\n".encode()
        yield b"data: [DONE]\n\n"

    def _opening_with_usage(self) -> str:
        return _event_opening(self._chunk_header | {"usage": self._usage.to_json()})

    def _fill_template(self, delta: ChoiceDelta) -> str | None:
        """Encode a chunk's entry of `choices` the quick way, if the delta has nothing but text."""
        template = self._templates.get(delta.choice)
        if template is None or delta.finish or delta.calls or delta.reasoning:
            return None
        before, after = template
        return f"{before}{encode_basestring_ascii(delta.text)}{after}"

    async def _encode_chunk_choice(self, delta: ChoiceDelta) -> str:
        is_first = delta.choice not in self._begun_choices
        self._begun_choices.add(delta.choice)
        if is_first and self._has_templates:
            example = ChoiceDelta(delta.choice, _TEXT_PLACEHOLDER, token_id=0, tokens=(), reused_tokens=0)
            encoded = await self._encode_choice([example], self._chunk_content(example, is_first=False))
            before, after = encoded.split(encode_basestring_ascii(_TEXT_PLACEHOLDER))
            self._templates[delta.choice] = (before, after)
        return await self._encode_choice([delta], self._chunk_content(delta, is_first))

    async def _encode_choice(self, deltas: list[ChoiceDelta], content: Json) -> str:
        """Encode one entry of `choices`, from all of a choice's deltas or, in a stream, from one."""
        choice = {"index": deltas[0].choice, **content, "logprobs": None, "finish_reason": deltas[-1].finish}
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.token_id for delta in deltas if delta.token_id is not None]
        if not self._request.has_logprobs:
            return _ENCODER.encode(choice)
        tokens = [token for delta in deltas for token in delta.tokens]
        if len(tokens) > _MAX_INLINE_LOGPROBS:
            return await asyncio.to_thread(self._encode_long_choice, choice, tokens)
        choice["logprobs"] = self._logprobs(tokens)
        return _ENCODER.encode(choice)

    def _encode_long_choice(self, choice: Json, tokens: list[PlacedToken]) -> str:
        choice["logprobs"] = self._logprobs(tokens)
        # In parts, because the encoder that writes all at once holds the GIL.
        return "".join(_ENCODER.iterencode(choice))

    @abstractmethod
    def _whole_content(self, deltas: list[ChoiceDelta]) -> Json:
        """Return the fields that hold what a finished choice says."""

    @abstractmethod
    def _chunk_content(self, delta: ChoiceDelta, is_first: bool) -> Json:
        """Return the fields that hold what one delta adds to a choice."""

    @abstractmethod
    def _logprobs(self, tokens: list[PlacedToken]) -> Json: ...


class CompletionReply(ChoicesReply):
    """The reply of `/v1/completions`, whose choices are plain text."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _whole_content(self, deltas: list[ChoiceDelta]) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

    def _chunk_content(self, delta: ChoiceDelta, is_first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: list[PlacedToken]) -> Json:
        return completion_logprobs(tokens, self._tokenizer)


class ChatReply(ChoicesReply):
    """The reply of `/v1/chat/completions`, whose choices are messages with content, reasoning and tool calls."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, deltas: list[ChoiceDelta]) -> Json:
        text = "".join(delta.text for delta in deltas)
        reasoning = "".join(delta.reasoning for delta in deltas)
        calls = _join_calls(call for delta in deltas for call in delta.calls)
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message |= _reasoning_fields(reasoning)
        if calls:
            message["content"] = text or None
            message["tool_calls"] = list(calls.values())
        return {"message": message}

    def _chunk_content(self, delta: ChoiceDelta, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = delta.text
        if delta.calls:
            calls = _join_calls(delta.calls)
            message["content"] = delta.text or None
            message["tool_calls"] = [{"index": number, **call} for number, call in calls.items()]
        if delta.reasoning:
            message |= _reasoning_fields(delta.reasoning)
        return {"delta": message}

    def _logprobs(self, tokens: list[PlacedToken]) -> Json:
        return chat_logprobs(tokens, self._tokenizer)


def _reasoning_fields(reasoning: str) -> Json:
    # Clients know it by either name.
    return {"reasoning_content": reasoning, "reasoning": reasoning}


def _join_calls(deltas: Iterable[ToolCallDelta]) -> dict[int, Json]:
    """Join deltas into tool calls, by number. A call that began in an earlier chunk has only its further arguments."""
    calls: dict[int, Json] = {}
    for number, name, arguments in deltas:
        if name is not None:
            # Nine letters or digits, which is all that Mistral's templates accept back.
            call_id = uuid.uuid4().hex[:9]
            calls[number] = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        elif number not in calls:
            calls[number] = {"function": {"arguments": ""}}
        calls[number]["function"]["arguments"] += arguments
    return calls


def _until_choices(header: Json) -> str:
    """Encode the header's fields, and leave the object open at the start of its list of `choices`."""
    unclosed_header = _ENCODER.encode(header)[:-1]
    return f'{unclosed_header},"choices":['


def _event_opening(header: Json) -> str:
    return f"data: {_until_choices(header)}"
