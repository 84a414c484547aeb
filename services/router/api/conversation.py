"""The parts of a body that a chat template sees: messages and tools."""

from typing import Any, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json

from transom.services.router.api.fields import MAX_MESSAGES, MAX_TOOLS, Json, Strict


class Function(Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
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
        """Templates expect an object. A call that was cut short is no JSON, and stays text."""
        try:
            return from_json(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class PastCall(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Strict):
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
        texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only text parts are supported")
        return "\n".join(map(str, texts))


class Conversation(Strict):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Json = Field({})
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
