"""The parts of a body that a chat template sees: the messages, with the tools and the template's settings."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PlainValidator, field_validator, model_validator

from transom.services.router.api.bodies import Json, Open, Part, Strict
from transom.services.router.api.chat.history import check_past_calls
from transom.services.router.api.limits import MAX_MESSAGES, MAX_TOOLS
from transom.services.router.api.openai.tools import Tool
from transom.services.router.text.templates import Chat, Content, ImageUrl, ReasoningEffort, Verbosity, join_parts

Member = TypeVar("Member")

# What SDKs and gateways leave in a message that they send back. None of it is for the model.
_LABELS = frozenset(
    {
        *("annotations", "audio", "parsed", "index", "id", "type", "status", "metadata"),
        *("cache_control", "provider_specific_fields", "extra_content", "reasoning_details", "thinking_blocks"),
    }
)
_REASONING_KEYS = ("reasoning", "thinking")
_MOST_QUOTED_CHARACTERS = 100


class CalledFunction(Open):
    name: str
    arguments: Any = ""
    """JSON text, or the object itself."""

    @model_validator(mode="after")
    def _lose_no_arguments(self) -> Self:
        for key, value in self.unknown.items():
            if value and isinstance(value, str | dict) and self.given("arguments") is None and key not in _LABELS:
                raise ValueError(f"a call has no key {key[:_MOST_QUOTED_CHARACTERS]!r}; did you mean 'arguments'?")
        self.unknown.clear()
        return self


class PastCall(Strict):
    """A tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatTextPart(Strict):
    type: Literal["text"]
    text: str


class ChatImageUrl(Strict):
    url: str
    """A `data:` URL, or one on a host of `--allowed-media-domains`."""


class ChatImagePart(Strict):
    type: Literal["image_url"]
    image_url: ChatImageUrl | str


def _read_content(content: Any) -> Content:
    """The classes of the parts only describe them. Validating each would be slow, and refuse what clients send."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("Input should be a valid string, or a list of parts")
    return join_parts([_read_part(part) for part in content])


_Content = Annotated[
    Any, PlainValidator(_read_content, json_schema_input_type=str | list[ChatTextPart | ChatImagePart])
]


class ChatMessage(Open):
    """One turn of a conversation. Its content is a string, or parts. Without an image, newlines join those."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    """Also read under the names `reasoning` and `thinking`."""

    @model_validator(mode="after")
    def _lose_nothing(self) -> Self:
        if self.model_extra:
            self._read_other_names()
            self._refuse_unread_keys()
            self.model_extra.clear()  # the rest are labels
        return self

    def _read_other_names(self) -> None:
        """Move what clients send under other names into the fields."""
        unknown = self.unknown
        for key in _REASONING_KEYS:
            if isinstance(unknown.get(key), str):
                reasoning = unknown.pop(key)
                self.reasoning_content = self.reasoning_content or reasoning
        if isinstance(unknown.get("refusal"), str):
            parts = self.content if isinstance(self.content, list) else [self.content]
            self.content = join_parts([part for part in (*parts, unknown.pop("refusal")) if part])
        if _member(_member(unknown, "function_call", dict), "name", str):
            function = CalledFunction.model_validate(unknown.pop("function_call"))
            self.tool_calls = self.tool_calls or [PastCall(function=function)]

    def _refuse_unread_keys(self) -> None:
        """Programs keep their own notes in messages, so a key is refused only where the model would miss something."""
        is_empty = self.given("content") is None and not self.tool_calls and not self.reasoning_content
        for key, value in self.unknown.items():
            if key in _LABELS or not value:
                continue
            shown_key = key[:_MOST_QUOTED_CHARACTERS]
            meant = _field_spelled_like(shown_key)
            if meant and not getattr(self, meant):
                raise ValueError(f"a message has no key {shown_key!r}; did you mean {meant!r}?")
            if is_empty and not isinstance(value, int | float):
                raise ValueError(f"a message has no key {shown_key!r}; its text goes in 'content'")

    def for_template(self) -> Json:
        """Leave out the fields that are not set, since templates test for their presence."""
        fields = self.model_dump(exclude_none=True)
        fields["content"] = self.content  # Its images would be dumped as dicts.
        if not self.tool_calls:
            del fields["tool_calls"]
        return fields


@lru_cache(maxsize=256)
def _field_spelled_like(key: str) -> str | None:
    matches = get_close_matches(key.lower(), [*ChatMessage.model_fields, "reasoning"], n=1, cutoff=0.8)
    if matches == ["reasoning"]:
        return "reasoning_content"
    return matches[0] if matches else None


def _read_part(part: Any) -> str | ImageUrl:
    if not isinstance(part, dict):
        raise ValueError('a part must be an object, such as {"type": "text", "text": "Hello"}')
    # Some clients send every field of a part, with those of the other types blank.
    if "image_url" in part:
        url = _member(part, "image_url", str) or _member(part["image_url"], "url", str)
        if url:
            return ImageUrl(url)
    if part.get("type") == "image_url":
        raise ValueError('an image part must be like {"type": "image_url", "image_url": {"url": "data:..."}}')
    text = part.get("text", part.get("refusal"))
    if isinstance(text, str):
        return text
    kind = _member(part, "type", str)[:_MOST_QUOTED_CHARACTERS]
    if kind in ("", "text"):
        raise ValueError("a text part needs a string under the key 'text'")
    raise ValueError(f"a part has the type {kind!r}, but only text and image_url parts are supported")


def _member(parent: Any, name: str, kind: type[Member]) -> Member:
    """Return a field of unvalidated JSON, or an empty value if there is none of that kind."""
    value = parent.get(name) if isinstance(parent, dict) else None
    return value if isinstance(value, kind) else kind()


def _called_functions(message: Any) -> list[Any]:
    """List the calls of an unvalidated message, under the older name if it has none under the newer."""
    functions = [_member(call, "function", dict) for call in _member(message, "tool_calls", list)]
    older = _member(message, "function_call", dict)
    return [older] if older and not functions else functions


class ThinkingSwitch(Part):
    """How the APIs of DeepSeek, Kimi and GLM turn thinking on and off."""

    type: Literal["enabled", "disabled"]


class Conversation(Strict):
    """The fields of a body that decide what the chat template writes."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Json = Field({})
    reasoning_effort: ReasoningEffort | None = None
    thinking: ThinkingSwitch | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _count_calls_first(cls, messages: Any) -> Any:
        """Hold the calls to their limits before any is validated. What is malformed is refused later."""
        if isinstance(messages, list):
            functions = [function for message in messages for function in _called_functions(message)]
            check_past_calls([_member(function, "arguments", str) for function in functions], "messages")
        return messages

    def to_chat(self) -> Chat:
        return Chat(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.offered().for_template() for tool in self.tools],
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
            verbosity=self.verbosity,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _effort(self) -> ReasoningEffort | None:
        """`thinking` means what it does in the Messages API."""
        if self.thinking is None:
            return self.reasoning_effort
        if self.thinking.type == "disabled":
            return "none"
        return self.reasoning_effort or "medium"
