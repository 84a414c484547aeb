"""Gets a chat's images through a template, and finds their places in the prompt.

While a chat is fitted to the template, each image is a tag in its message's text. No client can know the tag, so no
text can take an image's place, not even the marker that the template itself writes for one.
"""

import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from transom.services.router.errors import ApiError
from transom.services.router.text.templates.chat import Content, ImageUrl, Message
from transom.services.router.text.templates.probe import ANSWER, FOLLOW_UP, QUESTION, Probe

_IMAGE_PART = {"type": "image"}
# For each role, the messages before and after one that has it.
_SURROUNDINGS: dict[str, tuple[list[Message], list[Message]]] = {
    "system": ([], [QUESTION]),
    "user": ([], []),
    "assistant": ([QUESTION], [FOLLOW_UP]),
    "tool": ([QUESTION, ANSWER], []),
}


class PromptText(NamedTuple):
    """A prompt that is cut at its images."""

    pieces: list[str]
    image_positions: list[int]
    """For each cut, which of the chat's images belongs there. A template may have changed their order."""


@dataclass(frozen=True)
class ImageHabits:
    """Where a template takes images as parts of a message. In any other role, an image stands in the text."""

    marker: str = ""
    """What it writes for such a part."""
    roles: frozenset[str] = frozenset()

    @classmethod
    def learn(cls, probe: Probe, marker: str) -> Self:
        return cls(marker, frozenset(role for role in _SURROUNDINGS if _takes_parts(probe, role, marker)))


def _takes_parts(probe: Probe, role: str, marker: str) -> bool:
    before, after = _SURROUNDINGS[role]
    parts = [_text_part("zqfirst"), _IMAGE_PART, _text_part("zqsecond"), _IMAGE_PART, _text_part("zqthird")]
    text = probe.text(*before, {"role": role, "content": parts}, *after)
    return marker.join(["zqfirst", "zqsecond", "zqthird"]) in text


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


class ImageTags:
    """The tags of one chat. Each holds an image's position, or nothing where two of the client's text parts meet."""

    def __init__(self, habits: ImageHabits) -> None:
        self._habits = habits
        self._secret = f"x{secrets.token_hex(12)}x"
        self._tag = re.compile(rf"{self._secret}(\d*){self._secret}")
        self._count = 0
        self._given_as_parts: set[int] = set()

    def into_text(self, message: Message) -> Message:
        content: Content | None = message.get("content")
        if not isinstance(content, list):
            return message
        texts = []
        for place, part in enumerate(content):
            if isinstance(part, ImageUrl):
                texts.append(self._write(str(self._count)))
                self._count += 1
            else:
                follows_text = place > 0 and isinstance(content[place - 1], str)
                texts += [self._write(""), part] if follows_text else [part]
        return message | {"content": "".join(texts)}

    def into_parts(self, message: Message) -> Message:
        """Give the template the parts that the client sent, where it takes them. Each image's tag follows it."""
        content = message.get("content")
        if message["role"] not in self._habits.roles or not isinstance(content, str) or self._secret not in content:
            return message
        first, *rest = self._tag.split(content)
        parts = [_text_part(first)]
        for position, text in zip(rest[::2], rest[1::2], strict=True):
            if position:
                parts += [_IMAGE_PART, _text_part(self._write(position))]
                self._given_as_parts.add(int(position))
            parts.append(_text_part(text))
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def cut(self, prompt: str) -> PromptText:
        """Take the tags and the template's markers out of the prompt."""
        first, *rest = self._tag.split(prompt.replace(self._write(""), "\n"))
        pieces = [first, *rest[1::2]]
        positions = [int(position) for position in rest[::2]]
        if sorted(positions) != list(range(self._count)):
            message = "the model's chat template does not show each of the images once, where these messages have them"
            raise ApiError(400, message, "messages")
        for cut, position in enumerate(positions):
            if position in self._given_as_parts:
                pieces[cut] = pieces[cut].removesuffix(self._habits.marker)
        return PromptText(pieces, positions)

    def _write(self, content: str) -> str:
        return f"{self._secret}{content}{self._secret}"
