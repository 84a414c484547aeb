"""Translates the bodies of Anthropic's routes to a ChatRequest."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from fastapi import Response
from fastapi.responses import JSONResponse

from transom.services.router.api.anthropic.history import loaded_tools, read_history
from transom.services.router.api.anthropic.messages import SystemMessage
from transom.services.router.api.anthropic.requests import ClientTool, CountTokensBody, MessagesBody
from transom.services.router.api.chat.preprocess import count_prompt_tokens, preprocess_chat
from transom.services.router.api.chat.request import ChatRequest
from transom.services.router.api.chat.tools import OfferedTool, callable_functions
from transom.services.router.pipeline.grammars import JsonSchema
from transom.services.router.pipeline.output import OutputWishes
from transom.services.router.pipeline.request import PreprocessedRequest, ReplyOptions
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import Chat, ReasoningEffort

_MODES: dict[str, Literal["none", "auto", "required"]] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}
_LEAST_BUDGET_FOR_MEDIUM = 4096
_LEAST_BUDGET_FOR_HIGH = 16384


@dataclass(frozen=True, kw_only=True)
class PreprocessedMessage(PreprocessedRequest):
    """Also has what the reply needs of the body, which is gone by then."""

    omits_thoughts: bool


def preprocess_message(body: MessagesBody, model: ServedModel) -> PreprocessedMessage:
    request = preprocess_chat(to_chat_request(body), model)
    omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"
    return PreprocessedMessage(**vars(request), omits_thoughts=omits_thoughts)


def answer_count_tokens(body: CountTokensBody, model: ServedModel) -> Response:
    return JSONResponse({"input_tokens": count_prompt_tokens(to_chat_request(body), model)})


def to_chat_request(body: CountTokensBody) -> ChatRequest:
    tools = [_offer(tool) for tool in loaded_tools(body)]
    return ChatRequest(
        model=body.model,
        chat=_chat(body, tools),
        output=_output_wishes(body, tools),
        sampling=body.sampling(),
        max_tokens=body.max_tokens,
        stop_strings=body.stop_sequences,
        cache_salt=body.cache_salt,
        retention=body.kv_cache_retention_config,
        priority=body.priority,
        reply=ReplyOptions(is_streamed=body.stream),
    )


def _offer(tool: ClientTool) -> OfferedTool:
    description = tool.description
    if tool.input_examples:
        examples = f"Examples of its input: {json.dumps(tool.input_examples, ensure_ascii=False)}"
        description = f"{description}\n\n{examples}" if description else examples
    return OfferedTool(tool.name, description, tool.input_schema, tool.strict)


def _chat(body: CountTokensBody, tools: list[OfferedTool]) -> Chat:
    return replace(
        read_history(body).to_chat(),
        tools=[tool.for_template() for tool in tools],
        template_kwargs=body.chat_template_kwargs,
        reasoning_effort=_reasoning_effort(body),
    )


def _reasoning_effort(body: CountTokensBody) -> ReasoningEffort | None:
    """Return None if the request leaves it to the template."""
    thinking = body.thinking
    if thinking and thinking.type == "disabled":
        return "none"
    effort = body.output_config.effort
    for message in body.messages:
        if isinstance(message, SystemMessage):
            effort = message.output_config.effort or effort
    if effort or thinking is None:
        return effort
    budget = thinking.budget_tokens
    if budget is None or _LEAST_BUDGET_FOR_MEDIUM <= budget < _LEAST_BUDGET_FOR_HIGH:
        return "medium"
    return "low" if budget < _LEAST_BUDGET_FOR_MEDIUM else "high"


def _output_wishes(body: CountTokensBody, tools: list[OfferedTool]) -> OutputWishes:
    choice = body.tool_choice
    return OutputWishes(
        functions=callable_functions(tools, None if choice.name is None else {choice.name}),
        mode=_MODES[choice.type],
        allows_several=choice.type != "tool" and not choice.disable_parallel_tool_use,
        constraint=_constraint(body),
        runs_on=body.sampling().runs_on,
    )


def _constraint(body: CountTokensBody) -> JsonSchema | None:
    if body.output_config.format:
        return JsonSchema(body.output_config.format.definition, "output_config.format")
    if body.output_format:
        return JsonSchema(body.output_format.definition, "output_format")
    return None
