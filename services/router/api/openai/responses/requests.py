"""The body of `POST /v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from transom.services.router.api.blocks.bodies import TurnBody
from transom.services.router.api.bodies import Json, Part
from transom.services.router.api.limits import MAX_MESSAGES, MAX_PAST_CALLS, MAX_TOOLS
from transom.services.router.api.openai.responses.items import InputItem
from transom.services.router.api.openai.responses.tools import AnyTool, ToolChoice
from transom.services.router.api.sampling import OneOrSeveralStops
from transom.services.router.api.unions import ChosenBy
from transom.services.router.errors import ApiError
from transom.services.router.text.templates import ReasoningEffort, Verbosity

_FIELDS_THAT_NEED_STATE = ("previous_response_id", "conversation", "prompt")
# Those for hosted tools and images add nothing to a response that has none.
_Includable = Literal[
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class PlainFormat(Part):
    """Asks for free text, or for any JSON object."""

    type: Literal["text", "json_object"]


class SchemaFormat(Part):
    """Asks for JSON that follows a schema, which is enforced whatever `strict` says."""

    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None


class TextConfig(Part):
    format: Annotated[PlainFormat | SchemaFormat, ChosenBy("type")] = PlainFormat(type="text")
    verbosity: Verbosity | None = None

    def required_schema(self) -> Json | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.definition
        return None if self.format.type == "text" else {"type": "object"}


class ReasoningConfig(Part):
    """A response has the whole thought, so it has no summary of it."""

    without_effect = ("summary", "generate_summary")
    neutral_values: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: ReasoningEffort | None = None


class ResponsesBody(TurnBody):
    """A request for the assistant's next items in a conversation."""

    without_effect = (
        "store",
        "user",
        "safety_identifier",
        "client_metadata",
        "request_id",
        "service_tier",
        "stream_options",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "max_tool_calls",  # It counts only the calls of hosted tools.
    )
    neutral_values: ClassVar = {
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "context_management": ([],),
    }

    input: list[InputItem] = Field(max_length=MAX_MESSAGES + MAX_PAST_CALLS, fail_fast=True)
    instructions: str | None = None
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[_Includable] = Field([], fail_fast=True)
    max_output_tokens: int | None = Field(None, ge=1)
    stop: OneOrSeveralStops = Field([])
    metadata: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: Any) -> Any:
        for name in _FIELDS_THAT_NEED_STATE:
            if data.get(name) is not None:
                message = f"{name} is not supported, since Transom stores nothing: send the whole conversation as input"
                raise ApiError(400, message, name)
        return data

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _text_is_from_the_user(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include", mode="before")
    @classmethod
    def _refuse_logprobs(cls, include: Any) -> Any:
        if isinstance(include, list) and "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; /v1/chat/completions has logprobs")
        return include
