"""Tries a template on small conversations, to learn what it writes, what it leaves out and what it raises on.

Each text in these conversations is a word that begins with `zq`, which no template has of its own.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from transom.services.router.text.templates.chat import Message, Tool
from transom.services.router.text.templates.template import Template

_WORD = re.compile(r"zq[a-z]+")
NONSENSE = "zqnonsense"

SYSTEM = {"role": "system", "content": "zqrules"}
QUESTION = {"role": "user", "content": "zqquestion"}
ANSWER = {"role": "assistant", "content": "zqanswer"}
FOLLOW_UP = {"role": "user", "content": "zqmore"}


def sample_tool(properties: dict[str, Any] | None = None, **keywords: Any) -> Tool:
    properties = properties or {"city": {"type": "string", "description": "Where"}}
    parameters = {"type": "object", "properties": properties, "required": list(properties), **keywords}
    return {"type": "function", "function": {"name": "zqtool", "description": "zqpurpose", "parameters": parameters}}


def has_words(text: str, sent: object) -> bool:
    """Tell whether a prompt has all the probe's words that occur anywhere in `sent`."""
    return all(word in text for word in _WORD.findall(repr(sent)))


@dataclass(frozen=True)
class Probe:
    """Renders conversations with one template, and with the same tools each time."""

    template: Template
    tools: list[Tool] = field(default_factory=list)

    def text(self, *messages: Message, **variables: Any) -> str:
        """Return the prompt, which is empty if the template raises."""
        try:
            return self.template.render(list(messages), self.tools, **{"add_generation_prompt": True} | variables)
        except Exception:  # a template is a program, and fails in any way on data that it did not expect
            return ""

    def shows(self, *messages: Message, **variables: Any) -> bool:
        """Tell whether all that the messages say reaches the prompt."""
        return has_words(self.text(*messages, **variables), messages)


def is_understood(word: str, with_word: str, with_nonsense: str) -> bool:
    """Tell from two prompts whether a template treats a word as its own, or only copies or ignores it."""
    return bool(with_word) and with_word.lower() != with_nonsense.lower().replace(NONSENSE, word)
