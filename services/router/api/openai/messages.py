"""The parts of a body that a chat template sees: messages and tools."""

from typing import Any, Literal, TypeVar

from pydantic import Field, field_validator
from pydantic_core import from_json

from transom.services.router.api.bodies import Json, Strict
from transom.services.router.api.limits import (
    MAX_COMMAS,
    MAX_MESSAGES,
    MAX_OPENING_BRACKETS,
    MAX_PAST_CALLS,
    MAX_TOOL_NAME_CHARACTERS,
    MAX_TOOLS,
)
from transom.services.router.errors import LimitError
from transom.services.router.text.templates import Chat

Member = TypeVar("Member")


class Function(Strict):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str = Field(max_length=MAX_TOOL_NAME_CHARACTERS, pattern=r"^[A-Za-z0-9_.:/-]+$")
    description: str | None = None
    parameters: Json | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Strict):
    name: str
    arguments: Any = ""

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Parse the arguments, since templates expect an object. Those of a call that was cut short stay text."""
        if not isinstance(arguments, str):
            return arguments
        try:
            return from_json(arguments or "{}")
        except ValueError:
            return arguments


class PastCall(Strict):
    """A tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Strict):
    """One turn of a conversation. Its content is a string, or text parts that are joined with newlines."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return "\n".join(_text_of(part) for part in content)

    def for_template(self) -> Json:
        """Leave out the fields that are not set, since templates test for their presence."""
        fields = self.model_dump(exclude_none=True)
        if not self.tool_calls:
            del fields["tool_calls"]
        return fields


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        text = part.get("text", part.get("refusal"))
        if isinstance(text, str):
            return text
    raise ValueError("only text parts are supported")


def _check_past_calls(messages: list[Any]) -> None:
    """Hold all messages' calls to their limits before any is validated. What is malformed is refused later."""
    calls = [call for message in messages for call in _member(message, "tool_calls", list)]
    if len(calls) > MAX_PAST_CALLS:
        raise LimitError(f"the messages have {len(calls)} tool calls; the limit is {MAX_PAST_CALLS}", "messages")
    # Arguments are parsed in their turn, and escapes can hide their brackets and commas from the body's own count.
    arguments = "".join(_member(_member(call, "function", dict), "arguments", str) for call in calls)
    if arguments.count("[") + arguments.count("{") > MAX_OPENING_BRACKETS or arguments.count(",") > MAX_COMMAS:
        message = f"the tool calls' arguments have over {MAX_OPENING_BRACKETS} opening brackets or {MAX_COMMAS} commas"
        raise LimitError(message, "messages")


def _member(parent: Any, name: str, kind: type[Member]) -> Member:
    """Return a field of unvalidated JSON, or an empty value if there is none of that kind."""
    value = parent.get(name) if isinstance(parent, dict) else None
    return value if isinstance(value, kind) else kind()


class Conversation(Strict):
    """The fields of a body that decide what the chat template writes."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Json = Field({})
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _count_calls_first(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            _check_past_calls(messages)
        return messages

    def to_chat(self) -> Chat:
        return Chat(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
