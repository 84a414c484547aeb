"""`/v1/chat/completions`: a body's translation to the internal request, and the shape of the reply."""

import uuid
from collections.abc import Iterable
from typing import Literal

from transom.services.router.api.bodies import Json
from transom.services.router.api.chat.preprocess import preprocess_chat
from transom.services.router.api.chat.request import ChatRequest, FieldNames
from transom.services.router.api.chat.tools import callable_functions
from transom.services.router.api.encoding import with_field
from transom.services.router.api.openai.logprobs import chat_logprobs
from transom.services.router.api.openai.replies import ChoicesReply
from transom.services.router.api.openai.requests import ChatBody
from transom.services.router.api.openai.tools import ChosenTools
from transom.services.router.pipeline.output import OutputWishes
from transom.services.router.pipeline.postprocess import ChoiceDelta, PlacedToken
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.parsers.tool_calls import ToolCallDelta, merge_call_deltas


def preprocess_chat_completion(body: ChatBody, model: ServedModel) -> PreprocessedRequest:
    return preprocess_chat(to_chat_request(body), model)


def to_chat_request(body: ChatBody) -> ChatRequest:
    sampling = body.sampling()
    mode, chosen_names = _read_tool_choice(body)
    is_named = isinstance(body.tool_choice, ChosenTools) and body.tool_choice.type == "function"
    output = OutputWishes(
        functions=callable_functions([tool.offered() for tool in body.tools], chosen_names),
        mode=mode,
        allows_several=body.parallel_tool_calls and not is_named,
        constraint=body.constraint(),
        runs_on=sampling.runs_on,
        skip_special_tokens=body.skip_special_tokens,
    )
    return ChatRequest(
        model=body.model,
        chat=body.to_chat(),
        output=output,
        sampling=sampling,
        # Of the limit's two names, the newer wins.
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop_strings=body.stop,
        n=body.n,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        cache_salt=body.cache_salt,
        retention=body.kv_cache_retention_config,
        priority=body.priority,
        reply=body.reply_options(),
        fields=FieldNames(max_tokens="max_completion_tokens" if body.max_completion_tokens else "max_tokens"),
    )


def _read_tool_choice(body: ChatBody) -> tuple[Literal["none", "auto", "required"], set[str] | None]:
    """Tell whether the model may or must make a call, and the names of the functions if only some are allowed."""
    if not isinstance(body.tool_choice, ChosenTools):
        return body.tool_choice, None
    allowed = body.tool_choice.as_allowed_tools()
    return allowed.mode, {each.function.name for each in allowed.tools}


class ChatReply(ChoicesReply):
    """A reply whose choices are messages with content, reasoning and tool calls."""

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
        return chat_logprobs(tokens, self._request.top_logprobs, self._tokenizer)

    def _usage_json(self) -> Json:
        details = {"reasoning_tokens": self._usage.reasoning_tokens}
        return super()._usage_json() | {"completion_tokens_details": details}

    async def _body(self, choices: list[list[bytes]]) -> list[bytes]:
        """The one prompt's `prompt_logprobs` stand beside the choices."""
        body = await super()._body(choices)
        top_count = self._request.prompt_logprobs
        if top_count is None:
            return body
        return with_field(body, "prompt_logprobs", await self._prompt_logprobs(0, top_count, copies=1))


def _reasoning_fields(reasoning: str) -> Json:
    # Clients know it by either name.
    return {"reasoning_content": reasoning, "reasoning": reasoning}


def _join_calls(deltas: Iterable[ToolCallDelta]) -> dict[int, Json]:
    """Join deltas into tool calls, by number. A call that began in an earlier chunk has only its further arguments."""
    calls: dict[int, Json] = {}
    for call in merge_call_deltas(deltas):
        if call.name is None:
            calls[call.number] = {"function": {"arguments": call.arguments}}
            continue
        # Nine letters or digits, which is all that Mistral's templates accept back.
        call_id = call.id or uuid.uuid4().hex[:9]
        function = {"name": call.name, "arguments": call.arguments}
        calls[call.number] = {"id": call_id, "type": "function", "function": function}
    return calls
