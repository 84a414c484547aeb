"""The bodies that the routes accept."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from transom.proto.generate import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS
from transom.services.router.api.conversation import ChatMessage, Conversation
from transom.services.router.api.fields import (
    MAX_MESSAGES,
    MAX_N,
    MAX_PROMPTS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    Closed,
    Json,
    Strict,
)

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,20}$")]
StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    definition: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing")
        return self

    def required_schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return None if self.type == "text" else {"type": "object"}


class Body(Closed):
    without_effect = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
    )
    neutral_values: ClassVar = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "priority": (0,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, gt=0)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LISTED_TOKENS)
    seed: int | None = None
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_LISTED_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=1024)

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(Body):
    prompt: list[Any] = Field(max_length=MAX_PROMPTS)
    """Each is a string or a list of token ids."""
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_single(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if is_single(prompt):
            return [prompt]
        if isinstance(prompt, list) and (len(prompt) > MAX_PROMPTS or all(map(is_single, prompt))):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(Body, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Closed, Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None
    """Default: for a prompt, and not for messages."""
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Closed):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)
