"""A chat template as its makers wrote it: reading one from a file, and running it."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from jinja2 import Environment, TemplateSyntaxError

from transom import TransomError
from transom.services.models.loading.checkpoint import read_json
from transom.services.router.text.templates.built_in import kimi
from transom.services.router.text.templates.chat import Message, Tool

log = logging.getLogger(__name__)

SchemaSorter = Callable[[Any], Any]
"""Returns a schema with its properties in another order."""

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


@dataclass(frozen=True)
class Template:
    """A Jinja program, with the variables such as `bos_token` that its tokenizer gives it."""

    source: str
    special_tokens: dict[str, Any]
    needs_parts: bool = False
    """It leaves out a content that is a plain string, as SmolVLM's does."""

    def render(self, messages: list[Message], tools: list[Tool] | None, /, **variables: Any) -> str:
        """Run the template on exactly these messages. It may raise anything."""
        # Only here, since the import takes seconds, which not every command should pay.
        from transformers.utils.chat_template_utils import render_jinja_template

        if self.needs_parts:
            messages = [_with_parts(message) for message in messages]
        if tools and kimi.TOOLS_HEADER in self.source:
            tools = kimi.with_sorted_keys(tools)
        if tools and kimi.TYPESCRIPT_VARIABLE in self.source:
            variables = {kimi.TYPESCRIPT_VARIABLE: kimi.as_typescript(tools)} | variables
        # `apply_chat_template` would take out a null `content`, which is how some templates tell that calls follow.
        arguments = {**self.special_tokens, **variables, "tools": tools or None}
        prompts, _ = cast(Any, render_jinja_template([messages], chat_template=self.source, **arguments))
        return str(prompts[0])

    def schema_sorter(self, tools: list[Tool]) -> SchemaSorter | None:
        """Return what puts parameters in the order in which `render` shows them, or None if that is the client's."""
        if kimi.TYPESCRIPT_VARIABLE in self.source and kimi.as_typescript(tools):
            return kimi.with_required_first
        return kimi.with_sorted_keys if kimi.TOOLS_HEADER in self.source else None


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def read_processor_template(folder: Path) -> str | None:
    """Read the template that a model with a vision tower may keep for its processor, and that its tokenizer misses."""
    file = folder / "chat_template.json"
    try:
        template = read_json(file).get("chat_template") if file.exists() else None
    except TransomError as error:
        log.warning("the processor's chat template is not used: %s", error)
        return None
    return template if isinstance(template, str) else None


def read_template(file: Path) -> str:
    """Read the file of `--chat-template`, and refuse at start-up one that would fail every request."""
    try:
        template = file.read_text(encoding="utf-8-sig")
        # Only the syntax is checked, so the tags that transformers adds can simply be left out.
        plain_jinja = _GENERATION_TAG.sub("", template)
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_jinja)
    except TemplateSyntaxError as error:
        raise TransomError(f"--chat-template {file}, line {error.lineno}: {error.message}") from None
    except (OSError, UnicodeError) as error:
        raise TransomError(f"--chat-template {file} cannot be read as UTF-8 text: {error}") from None
    if "messages" not in template or "{{" not in template:
        raise TransomError(f"--chat-template {file} is not a Jinja template that writes out `messages`")
    return template
