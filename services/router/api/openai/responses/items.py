"""The items of a request's `input`, each of which adds itself to the transcript."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from transom.services.router.api.blocks.packed_thoughts import unpack_thought
from transom.services.router.api.blocks.transcript import Transcript, join_texts
from transom.services.router.api.bodies import Part
from transom.services.router.api.openai.responses.tools import QualifiedName
from transom.services.router.api.unions import ChosenBy, TextOrList
from transom.services.router.text.templates import Content, ImageUrl, join_parts


class TextPart(Part):
    without_effect = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Part):
    """An image, as a `data:` URL or one on a host of `--allowed-media-domains`."""

    # The model's processor decides the resolution.
    without_effect = ("detail", "prompt_cache_breakpoint")

    type: Literal["input_image"]
    image_url: str


_ContentPart = Annotated[TextPart | RefusalPart | ImagePart, ChosenBy("type")]


def _content(parts: list[_ContentPart]) -> Content:
    return join_parts([ImageUrl(part.image_url) if isinstance(part, ImagePart) else part.text for part in parts])


class ReasoningPart(Part):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class Item(Part):
    without_effect: ClassVar[tuple[str, ...]] = ("id", "phase", "parsed_arguments")
    neutral_values: ClassVar = {"caller": ({"type": "direct"},), "async": (False,)}

    status: Literal["in_progress", "completed", "incomplete"] = "completed"


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOrList[_ContentPart]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_content(self.role, _content(self.content))
        if self.role == "assistant" and self.status != "completed":
            transcript.leave_unfinished()


class ReasoningItem(Item):
    """An earlier thought. It is read from `content`, or else from `encrypted_content`, or else from `summary`."""

    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field([], fail_fast=True)
    encrypted_content: str = ""
    summary: list[ReasoningPart] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def _unpack(self) -> Self:
        if self.content or not self.encrypted_content:
            return self
        try:
            text = unpack_thought(self.encrypted_content, "encrypted_content")
        except ValueError:
            if not self.summary:
                raise
        else:
            self.content = [ReasoningPart(type="reasoning_text", text=text)]
        return self

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_thought(join_texts([part.text for part in self.content or self.summary]))


class FunctionCallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, QualifiedName(self.namespace, self.name).for_model(), self.arguments)


class FunctionCallOutputItem(Item):
    """A call's result. It finds its function by `call_id`."""

    without_effect = (*Item.without_effect, "name", "namespace")

    type: Literal["function_call_output"]
    call_id: str
    output: TextOrList[_ContentPart]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, _content(self.output))


InputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionCallOutputItem, ChosenBy("type", default="message")
]
