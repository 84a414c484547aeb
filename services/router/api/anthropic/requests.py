"""The bodies of `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from transom.services.router.api.anthropic.messages import Effort, Message, TextBlock
from transom.services.router.api.blocks.bodies import ToolName, TurnBody
from transom.services.router.api.bodies import Json, Part
from transom.services.router.api.limits import MAX_MESSAGES, MAX_TOOLS
from transom.services.router.api.sampling import StopStrings
from transom.services.router.api.unions import ChosenBy, TextOrList


class ClientTool(Part):
    """A function that the model may call. `input_schema` is the JSON schema of its arguments."""

    # Arguments always stream as they come.
    without_effect = ("cache_control", "eager_input_streaming")
    neutral_values: ClassVar = {"allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False


_AnyTool = Annotated[ClientTool, ChosenBy("type", default="custom", advice=", since Transom has no tools of its own")]


class ToolUseChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_a_tool_if_it_should(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" needs a name, and no other type takes one')
        return self


class ThinkingConfig(Part):
    """`budget_tokens` chooses an effort, and is no limit. A thought is shown in full unless it is omitted."""

    # No thought is bound to the conversation that it came from.
    without_effect = ("block_binding",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: OutputFormat | None = None


class KeepThinking(Part):
    """The one edit of the context that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]

    @field_validator("keep", mode="before", json_schema_input_type=Literal["all"] | dict[str, str])
    @classmethod
    def _may_be_an_object(cls, keep: Any) -> Any:
        return "all" if keep == {"type": "all"} else keep


class ContextManagement(Part):
    edits: list[Annotated[KeepThinking, ChosenBy("type")]] = Field([], fail_fast=True)


class CountTokensBody(TurnBody):
    """A request for the number of tokens in the prompt that a conversation makes."""

    without_effect = ("metadata", "cache_control", "service_tier", "speed")
    neutral_values: ClassVar = {"mcp_servers": ([],)}

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextOrList[Annotated[TextBlock, ChosenBy("type")]] = Field([])
    tools: list[_AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier place of `output_config.format`."""
    context_management: ContextManagement | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: StopStrings = Field([])

    @model_validator(mode="after")
    def _has_one_format(self) -> Self:
        if self.output_format and self.output_config.format:
            raise ValueError("give either output_config.format or output_format")
        return self


class MessagesBody(CountTokensBody):
    """A request for the assistant's next message in a conversation."""

    max_tokens: int = Field(ge=1)
