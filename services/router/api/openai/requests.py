"""The bodies that OpenAI's routes accept."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from transom.proto.generate import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS
from transom.services.router.api.bodies import Closed, Strict
from transom.services.router.api.limits import MAX_MESSAGES, MAX_N, MAX_PROMPTS
from transom.services.router.api.openai.constraints import Constrained
from transom.services.router.api.openai.messages import ChatMessage, Conversation
from transom.services.router.api.openai.tools import ToolChoice
from transom.services.router.api.prompts import AS_MANY_AS_FIT
from transom.services.router.api.sampling import OneOrSeveralStops, SampledBody, SamplingParams
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.request import ReplyOptions

TokenKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,20}$")]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(SampledBody, Constrained):
    """The fields that completions and chat completions share."""

    without_effect = (
        "user",
        "safety_identifier",
        "metadata",
        "store",
        "service_tier",
        "request_id",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "parallel_tool_calls",
    )
    neutral_values: ClassVar = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "spaces_between_special_tokens": (False,),
        "guided_decoding_backend": ("auto", "guidance"),
        "include_stop_str_in_output": (False,),
    }

    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=0)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_LISTED_TOKENS)
    stop: OneOrSeveralStops = Field([])
    stop_token_ids: list[int] = Field([], max_length=MAX_LISTED_TOKENS, fail_fast=True)
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    truncate_prompt_tokens: int | None = None
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_first(cls, biases: Any) -> Any:
        """pydantic counts a dict's entries only after it has collected an error for each faulty one."""
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            message = f"logit_bias: should have at most {MAX_LISTED_TOKENS} items, not {len(biases)}"
            raise LimitError(message, "logit_bias")
        return biases

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_a_token(cls, length: int) -> int:
        if length < 1 and length != AS_MANY_AS_FIT:
            raise ValueError(f"must be at least 1, or {AS_MANY_AS_FIT} for as many as fit")
        return length

    @model_validator(mode="after")
    def _has_a_place_for_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs is not supported in a stream", "prompt_logprobs")
        return self

    def sampling(self) -> SamplingParams:
        logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        return replace(super().sampling(), logit_bias=logit_bias, stop_token_ids=self.stop_token_ids)

    def reply_options(self) -> ReplyOptions:
        usage = self.stream_options
        return ReplyOptions(
            is_streamed=self.stream,
            has_token_ids=self.return_token_ids,
            has_final_usage=usage.include_usage,
            has_running_usage=usage.include_usage and usage.continuous_usage_stats,
        )


class CompletionBody(Body):
    """A request to continue one prompt or several, each given as text or as token ids."""

    prompt: list[Any] = Field(max_length=MAX_PROMPTS)
    """Each is a string or a list of token ids."""
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        if _is_one_prompt(prompt):
            return [prompt]
        # Too long a list is passed on unread, for the field's own limit to refuse.
        if isinstance(prompt, list) and (len(prompt) > MAX_PROMPTS or all(map(_is_one_prompt, prompt))):
            return prompt
        raise ValueError("must be a string, a list of token ids, or a list of either")


def _is_one_prompt(value: Any) -> bool:
    if isinstance(value, list):
        item_types = set(map(type, value))
        return item_types <= {int}
    return isinstance(value, str)


class ChatBody(Body, Conversation):
    """A request for the assistant's next message in a conversation."""

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Closed, Conversation):
    """A request for the tokens of either a prompt or a conversation."""

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None
    """Default: for a prompt, and not for messages."""
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        has_prompt = self.prompt is not None
        has_messages = bool(self.messages)
        if has_prompt == has_messages:
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Closed):
    """A request for the text of some tokens, special ones included."""

    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)
