"""A conversation as every chat API hands it over, before any template has had a say."""

from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Call = dict[str, Any]
Tool = dict[str, Any]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


@dataclass(frozen=True)
class Chat:
    """All that decides the text of a prompt. Messages and tools have the shape that Hugging Face templates expect.

    Past reasoning is under `reasoning_content`. A past call's arguments are an object, or the text that was sent.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def join_messages(messages: list[Message]) -> Message:
    """Make one message of several that have the same role."""
    joined = dict(messages[0])
    for key in ("content", "reasoning_content"):
        texts = [message[key] for message in messages if message.get(key)]
        if texts:
            joined[key] = "\n\n".join(texts)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        joined["tool_calls"] = calls
    return joined
