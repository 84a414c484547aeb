"""What the replies of completions and chat completions share, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import islice
from json.encoder import encode_basestring_ascii

from transom.services.router.api.bodies import Json
from transom.services.router.api.encoding import (
    VALUES_PER_TURN,
    EncodedColumns,
    EncodedList,
    Turns,
    encode_json,
    in_chunks,
)
from transom.services.router.api.openai.logprobs import prompt_logprobs
from transom.services.router.api.reply_size import check_gathered_bytes
from transom.services.router.api.usage import Usage
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.postprocess import ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.scored_prompt import PromptDelta, ScoredPrompt
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.parsers.tool_calls import merge_call_deltas

_KEEP_ALIVE = b": keep-alive\n\n"
_DELTAS_PER_FOLD = 32
_CHARACTERS_PER_VALUE = 1000  # Encoding this much text takes about as long as one log-probability.
_PLACEHOLDER = "<text>"


class _GatheredChoice:
    """A choice's deltas so far. Every few are folded into one, and their logprobs and token ids are encoded."""

    def __init__(self) -> None:
        self.recent: list[ChoiceDelta] = []
        self.folded: list[ChoiceDelta] = []
        self.logprobs = EncodedColumns()
        self.token_ids = EncodedList()
        self._characters = 0

    @property
    def size(self) -> int:
        return self._characters + self.logprobs.size + self.token_ids.size

    def fold_text(self) -> None:
        deltas, self.recent = self.recent, []
        text = "".join(delta.text for delta in deltas)
        reasoning = "".join(delta.reasoning for delta in deltas)
        calls = merge_call_deltas(call for delta in deltas for call in delta.calls)
        last = deltas[-1]
        self.folded.append(ChoiceDelta(last.choice, text, None, (), last.reused_tokens, last.finish, calls, reasoning))
        self._characters += len(text) + len(reasoning) + sum(len(call.arguments) for call in calls)


class ChoicesReply(ABC):
    """Writes a reply that has a list of `choices`, as completions and chat completions do.

    A stream and a whole reply are made from the same deltas, so their texts are equal.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: PreprocessedRequest, model: ServedModel) -> None:
        self._options = request.reply
        self._turns = Turns()
        self._request = request
        self._tokenizer = model.tokenizer
        self._usage = Usage(request)
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self._chunk_header: Json = {**self._header, "object": self.chunk_object}
        if self._options.has_final_usage:
            self._chunk_header["usage"] = None
        self._event_opening = _event_opening(self._chunk_header)
        # Nearly all entries in a stream's `choices` differ only in their text, so the rest is encoded once for each.
        self._has_templates = not (request.has_logprobs or self._options.has_token_ids)
        self._templates: dict[int, list[str]] = {}
        self._reasoning_templates: dict[int, list[str]] = {}
        self._begun_choices: set[int] = set()
        self._scored_prompts: dict[int, ScoredPrompt] = {}
        self._gathered_bytes = 0

    async def whole(self, batches: AsyncIterator[list[ChoiceDelta]]) -> list[bytes]:
        """Wait for all choices to finish, and return the parts of the response's body."""
        running: defaultdict[int, _GatheredChoice] = defaultdict(_GatheredChoice)
        finished: dict[int, list[bytes]] = {}
        async for deltas in batches:
            for delta in deltas:
                self._usage.count(delta)
                gathered = running[delta.choice]
                gathered.recent.append(delta)
                if len(gathered.recent) < _DELTAS_PER_FOLD and not delta.finish:
                    continue
                self._gathered_bytes -= gathered.size
                await self._fold(gathered)
                if delta.finish:
                    del running[delta.choice]
                    finished[delta.choice] = self._choice_parts(gathered, self._whole_content(gathered.folded))
                    self._gathered_bytes += sum(map(len, finished[delta.choice]))
                else:
                    self._gathered_bytes += gathered.size
                check_gathered_bytes(self._gathered_bytes)
        return await self._body([finished[index] for index in range(self._request.choice_count)])

    async def _body(self, choices: list[list[bytes]]) -> list[bytes]:
        header = {**self._header, "object": self.whole_object, "usage": self._usage_json()}
        parts = [_until_choices(header).encode(), *choices[0]]
        for choice in choices[1:]:
            parts += [b",", *choice]
        return [*parts, b"]", b"}"]

    async def _prompt_logprobs(self, prompt_index: int, top_count: int, copies: int) -> list[bytes]:
        """Encode a prompt's `prompt_logprobs`, of which the body will have so many copies."""
        places = prompt_logprobs(self._scored_prompts.pop(prompt_index), top_count, self._tokenizer)
        encoded = EncodedList()
        while some_places := list(islice(places, VALUES_PER_TURN // (1 + top_count))):
            encoded.extend(some_places)
            check_gathered_bytes(self._gathered_bytes + copies * encoded.size)
            await self._turns.count(len(some_places) * (1 + top_count))
        self._gathered_bytes += copies * encoded.size
        return encoded.parts()

    def _usage_json(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt_tokens,
            "completion_tokens": self._usage.completion_tokens,
            "total_tokens": self._usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached_tokens},
        }

    async def events(self, batches: AsyncIterator[list[ChoiceDelta]]) -> AsyncGenerator[bytes]:
        """Yield each batch's events, one for each delta. An error is an event too, since the status has been sent."""
        has_running_usage = self._options.has_running_usage
        try:
            async for deltas in batches:
                if not deltas:
                    yield _KEEP_ALIVE
                events = ""
                for delta in deltas:
                    self._usage.count(delta)
                    opening = self._opening_with_usage() if has_running_usage else self._event_opening
                    if delta.token_id is not None:
                        choice = self._fill_template(delta) or await self._encode_token(delta)
                        events += f"{opening}{choice}]}}\n\n"
                        continue
                    # An echo can have megabytes, and a batch can have one for each choice.
                    parts = [f"{events}{opening}".encode(), *await self._echo_parts(delta), b"]}\n\n"]
                    events = ""
                    async for chunk in in_chunks(parts):
                        yield chunk
                if events:
                    yield events.encode()
        except ApiError as error:
            yield f"data: {encode_json(error.body())}\n\n".encode()
        else:
            if self._options.has_final_usage:
                yield f"{self._opening_with_usage()}]}}\n\n".encode()
        yield b"data: [DONE]\n\n"

    def _opening_with_usage(self) -> str:
        return _event_opening(self._chunk_header | {"usage": self._usage_json()})

    def _fill_template(self, delta: ChoiceDelta) -> str | None:
        """Encode a chunk's entry of `choices` the quick way, if the delta has nothing but text or reasoning."""
        template = self._templates.get(delta.choice)
        if template is None or delta.finish or delta.calls:
            return None
        if delta.reasoning:
            return None if delta.text else self._fill_reasoning_template(delta)
        before, after = template
        return f"{before}{encode_basestring_ascii(delta.text)}{after}"

    def _fill_reasoning_template(self, delta: ChoiceDelta) -> str:
        if delta.choice not in self._reasoning_templates:
            self._reasoning_templates[delta.choice] = self._template_of(delta.choice, reasoning=_PLACEHOLDER)
        return encode_basestring_ascii(delta.reasoning).join(self._reasoning_templates[delta.choice])

    def _template_of(self, choice: int, text: str = "", reasoning: str = "") -> list[str]:
        """Encode a later chunk's entry of `choices`, and return what is around the placeholders."""
        example = ChoiceDelta(choice, text, token_id=0, tokens=(), reused_tokens=0, reasoning=reasoning)
        return self._encode_chunk_choice(example, is_first=False).split(encode_basestring_ascii(_PLACEHOLDER))

    async def _encode_token(self, delta: ChoiceDelta) -> str:
        """Encode a chunk's entry of `choices` in full, and make the choice's template if this is its first."""
        is_first = delta.choice not in self._begun_choices
        self._begun_choices.add(delta.choice)
        if is_first and self._has_templates:
            self._templates[delta.choice] = self._template_of(delta.choice, text=_PLACEHOLDER)
        await self._turns.count(self._request.logprobs_per_token)
        return self._encode_chunk_choice(delta, is_first)

    def _encode_chunk_choice(self, delta: ChoiceDelta, is_first: bool) -> str:
        logprobs = self._logprobs(list(delta.tokens)) if self._request.has_logprobs else None
        content = self._chunk_content(delta, is_first)
        choice = {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": delta.finish}
        if self._options.has_token_ids:
            choice["token_ids"] = [delta.token_id]
        return encode_json(choice)

    async def _echo_parts(self, echo: ChoiceDelta) -> list[bytes]:
        gathered = _GatheredChoice()
        gathered.recent.append(echo)
        await self._fold(gathered)
        return self._choice_parts(gathered, self._chunk_content(echo, is_first=True))

    async def _fold(self, gathered: _GatheredChoice) -> None:
        deltas = gathered.recent
        gathered.fold_text()
        first = deltas[0]
        if self._request.prompt_logprobs is not None and isinstance(first, PromptDelta) and first.scored_prompt:
            self._scored_prompts[first.choice // self._request.n] = first.scored_prompt
        if self._options.has_token_ids:
            gathered.token_ids.extend([delta.token_id for delta in deltas if delta.token_id is not None])
        if self._request.has_logprobs:
            per_token = self._request.logprobs_per_token
            tokens = (token for delta in deltas for token in delta.tokens)
            while some_tokens := list(islice(tokens, VALUES_PER_TURN // per_token)):
                gathered.logprobs.extend(self._logprobs(some_tokens))
                await self._turns.count(len(some_tokens) * per_token)
        await self._turns.count(len(gathered.folded[-1].text) // _CHARACTERS_PER_VALUE)

    def _choice_parts(self, gathered: _GatheredChoice, content: Json) -> list[bytes]:
        """Encode one entry of `choices`, from deltas that are all folded."""
        last = gathered.folded[-1]
        unclosed_choice = encode_json({"index": last.choice, **content})[:-1]
        parts = [f'{unclosed_choice},"logprobs":'.encode()]
        parts += gathered.logprobs.parts() if self._request.has_logprobs else [b"null"]
        parts.append(f',"finish_reason":{encode_json(last.finish)}'.encode())
        if self._options.has_token_ids:
            parts += [b',"token_ids":', *gathered.token_ids.parts()]
        return [*parts, b"}"]

    @abstractmethod
    def _whole_content(self, deltas: list[ChoiceDelta]) -> Json:
        """Return the fields that hold what a finished choice says."""

    @abstractmethod
    def _chunk_content(self, delta: ChoiceDelta, is_first: bool) -> Json:
        """Return the fields that hold what one delta adds to a choice."""

    @abstractmethod
    def _logprobs(self, tokens: list[PlacedToken]) -> Json: ...


def _until_choices(header: Json) -> str:
    """Encode the header's fields, and leave the object open at the start of its list of `choices`."""
    unclosed_header = encode_json(header)[:-1]
    return f'{unclosed_header},"choices":['


def _event_opening(header: Json) -> str:
    return f"data: {_until_choices(header)}"
