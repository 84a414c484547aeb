"""A conversation as every chat API hands it over, before any template has had a say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Call = dict[str, Any]
Tool = dict[str, Any]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


@dataclass(frozen=True)
class ImageUrl:
    url: str = field(repr=False)


Content = str | list[str | ImageUrl]
"""Only a message that has an image keeps its parts."""


def join_parts(parts: Sequence[str | ImageUrl]) -> Content:
    """Make a message's content. Every API does it in this way, so that a conversation has one prompt in all."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)


@dataclass(frozen=True)
class Chat:
    """All that decides the text of a prompt. Messages and tools have the shape that Hugging Face templates expect.

    A message's `content` is a `Content`.
    Past reasoning is under `reasoning_content`. A past call's arguments are an object, or the text that was sent.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def image_urls(self) -> list[str]:
        contents = [content for message in self.messages if isinstance(content := message.get("content"), list)]
        return [part.url for content in contents for part in content if isinstance(part, ImageUrl)]

    def continued_text(self) -> str | None:
        """Return the text that the reply goes on from, if it continues the last message."""
        if not self.continue_final_message:
            return None
        content: Content = self.messages[-1].get("content") or ""
        return content if isinstance(content, str) else "".join(part for part in content if isinstance(part, str))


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
