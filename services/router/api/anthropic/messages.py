"""A request's messages and their content blocks."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from transom.services.router.api.blocks.bodies import ToolName
from transom.services.router.api.blocks.packed_thoughts import unpack_thought
from transom.services.router.api.bodies import Json, Part
from transom.services.router.api.unions import ChosenBy, TextOrList
from transom.services.router.images.data_urls import is_data_url

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class ContentBlock(Part):
    # Every prefix is cached, so it needs no mark.
    without_effect: ClassVar[tuple[str, ...]] = ("cache_control",)


class TextBlock(ContentBlock):
    without_effect = (*ContentBlock.without_effect, "citations", "parsed_output")

    type: Literal["text"]
    text: str


class Base64Source(Part):
    # The file's own header tells its format.
    without_effect = ("media_type",)

    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return self.data if is_data_url(self.data) else f"data:;base64,{self.data}"


class UrlSource(Part):
    """A `data:` URL, or one on a host of `--allowed-media-domains`."""

    type: Literal["url"]
    url: str


class ImageBlock(ContentBlock):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ChosenBy("type")]


class ThinkingBlock(ContentBlock):
    """An earlier thought. If its text was omitted, it is read from `signature`."""

    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    @model_validator(mode="after")
    def _unpack(self) -> Self:
        if self.signature and not self.thinking:
            self.thinking = unpack_thought(self.signature, "thinking.signature")
        return self


class ToolUseBlock(ContentBlock):
    neutral_values: ClassVar = {"caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReferenceBlock(ContentBlock):
    """The result of a search among the tools, which loads one that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: ToolName

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is loaded."


_ResultBlock = Annotated[TextBlock | ImageBlock | ToolReferenceBlock, ChosenBy("type")]


class ToolResultBlock(ContentBlock):
    neutral_values: ClassVar = {"status": ("completed",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOrList[_ResultBlock] = Field([])
    is_error: bool = False


class ToolReference(Part):
    type: Literal["tool_reference"]
    name: ToolName


class ToolChangeBlock(ContentBlock):
    """Offers one of the request's tools from here on, or withdraws it."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReference, ChosenBy("type")]

    @property
    def is_addition(self) -> bool:
        return self.type == "tool_addition"

    @property
    def text(self) -> str:
        return f"The tool {self.tool.name} is {'now' if self.is_addition else 'no longer'} available."


_UserBlock = Annotated[TextBlock | ImageBlock | ToolResultBlock, ChosenBy("type")]
_AssistantBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock, ChosenBy("type")]
_SystemBlock = Annotated[TextBlock | ToolChangeBlock, ChosenBy("type")]


class UserMessage(Part):
    role: Literal["user"]
    content: TextOrList[_UserBlock]


class AssistantMessage(Part):
    """An earlier reply or, as the last message, the beginning of this one."""

    role: Literal["assistant"]
    content: TextOrList[_AssistantBlock]


class EffortChange(Part):
    effort: Effort | None = None


class SystemMessage(Part):
    """Instructions in the middle of a conversation."""

    role: Literal["system"]
    content: TextOrList[_SystemBlock] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortChange = EffortChange()


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, ChosenBy("role")]
