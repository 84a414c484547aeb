"""Translates the body of `POST /v1/responses` to a ChatRequest."""

from dataclasses import dataclass, replace

from pydantic_core import to_json

from transom.proto.generate import Sampling
from transom.services.router.api.blocks.transcript import Transcript
from transom.services.router.api.chat.preprocess import preprocess_chat
from transom.services.router.api.chat.request import ChatRequest, FieldNames
from transom.services.router.api.chat.tools import callable_functions
from transom.services.router.api.openai.responses.requests import ResponsesBody
from transom.services.router.api.openai.responses.tools import ChosenFunction, QualifiedName, Toolbox, mode_of
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.grammars import JsonSchema
from transom.services.router.pipeline.output import OutputWishes
from transom.services.router.pipeline.request import PreprocessedRequest, ReplyOptions
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.text.templates import Chat

# The router holds these for as long as the request runs.
_MAX_SETTINGS_BYTES = 8 << 20
_REPEATED_FIELDS = {
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "max_output_tokens",
    "metadata",
}


@dataclass(frozen=True, kw_only=True)
class PreprocessedResponse(PreprocessedRequest):
    """Also has what the reply needs of the body, which is gone by then."""

    settings: str
    """The request's fields that every response object repeats, as JSON. They can be large, so are encoded here."""
    client_names: dict[str, QualifiedName]
    packs_thoughts: bool


def preprocess_response(body: ResponsesBody, model: ServedModel) -> PreprocessedResponse:
    toolbox = Toolbox(body.tools)
    request = preprocess_chat(to_chat_request(body, toolbox), model)
    return PreprocessedResponse(
        **vars(request),
        settings=_encode_settings(body, request.jobs[0].sampling),
        client_names=toolbox.client_names,
        packs_thoughts="reasoning.encrypted_content" in body.include,
    )


def _encode_settings(body: ResponsesBody, sampling: Sampling) -> str:
    settings = body.model_dump(include=_REPEATED_FIELDS, by_alias=True)
    settings |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
    encoded = to_json(settings, ensure_ascii=True, inf_nan_mode="null")
    if len(encoded) > _MAX_SETTINGS_BYTES:
        fields = "instructions, tools, text and metadata, which a response repeats,"
        raise LimitError(f"{fields} have {len(encoded)} bytes; the limit is {_MAX_SETTINGS_BYTES}")
    return encoded.decode()


def to_chat_request(body: ResponsesBody, toolbox: Toolbox) -> ChatRequest:
    return ChatRequest(
        model=body.model,
        chat=_chat(body, toolbox),
        output=_output_wishes(body, toolbox),
        sampling=body.sampling(),
        max_tokens=body.max_output_tokens,
        stop_strings=body.stop,
        cache_salt=body.cache_salt,
        retention=body.kv_cache_retention_config,
        priority=body.priority,
        reply=ReplyOptions(is_streamed=body.stream),
        fields=FieldNames(messages="input", max_tokens="max_output_tokens"),
    )


def _chat(body: ResponsesBody, toolbox: Toolbox) -> Chat:
    transcript = Transcript("input")
    if body.instructions:
        transcript.add_content("system", body.instructions)
    for item in body.input:
        item.add_to(transcript)
    return replace(
        transcript.to_chat(),
        tools=[tool.for_template() for tool in toolbox.offered],
        template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
    )


def _output_wishes(body: ResponsesBody, toolbox: Toolbox) -> OutputWishes:
    choice = body.tool_choice
    schema = body.text.required_schema()
    return OutputWishes(
        functions=callable_functions(toolbox.offered, toolbox.chosen_names(choice)),
        mode=mode_of(choice),
        allows_several=body.parallel_tool_calls and not isinstance(choice, ChosenFunction),
        constraint=None if schema is None else JsonSchema(schema, "text.format"),
        runs_on=body.sampling().runs_on,
    )
