"""Chat templates: the Jinja programs that write a conversation out as a prompt."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from transom import TransomError
from transom.services.router.errors import ApiError
from transom.services.router.text.templates.chat import Chat
from transom.services.router.text.tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_DEVELOPER_ROLE = re.compile("""["']developer["']""")


class ChatTemplates:
    """Renders chats with the templates that came with the tokenizer, or with `override` in their place."""

    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._pretrained = tokenizer.pretrained
        if override is not None:
            self._pretrained.chat_template = override
        # A client must not reach these, above all `chat_template`, which is code.
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved_kwargs = {*parameters, "messages", "self"}

    @property
    def has_template(self) -> bool:
        return bool(self._pretrained.chat_template)

    def source(self, has_tools: bool) -> str:
        """Return the text of the template that applies. Some models have a separate one for chats with tools."""
        template = self._pretrained.chat_template
        if isinstance(template, dict):
            name = "tool_use" if has_tools and template.get("tool_use") else "default"
            template = template.get(name)
        if not template:
            raise ApiError(400, "this model has no chat template; use /v1/completions, or serve with --chat-template")
        return str(template)

    def render(self, chat: Chat) -> str:
        """Write the chat out as the text of a prompt, special tokens included."""
        reserved = self._reserved_kwargs.intersection(chat.template_kwargs)
        if reserved:
            raise ApiError(400, f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        template = self.source(has_tools=bool(chat.tools))
        messages = _messages_for(template, chat)
        kwargs = _kwargs_for(template, chat)
        try:
            text: str = self._pretrained.apply_chat_template(
                messages,
                tools=chat.tools or None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **kwargs,
            )
        except Exception as error:  # a template is a program, and fails in any way on data that it did not expect
            raise ApiError(400, f"the model's chat template refused the messages: {error}", "messages") from None
        return text

    def warm_up(self) -> None:
        """Have the template compiled, which otherwise happens for the first chat."""
        with suppress(ApiError):
            self.render(Chat([{"role": "user", "content": "Hello"}]))


def uses_harmony(template: str) -> bool:
    """Tell whether a template writes gpt-oss's harmony format, in which the model then replies too."""
    return "<|channel|>" in template


def _messages_for(template: str, chat: Chat) -> list[dict[str, Any]]:
    """Put the chat's messages in the terms that this template knows."""
    knows_developer = _DEVELOPER_ROLE.search(template) is not None
    is_harmony = uses_harmony(template)
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
        # gpt-oss goes on from the reasoning that led to a call, and its template takes that or content.
        if is_harmony and "tool_calls" in message and "reasoning_content" in message and not message["content"]:
            message["thinking"] = message["reasoning_content"]
    return messages


def _kwargs_for(template: str, chat: Chat) -> dict[str, Any]:
    if not chat.reasoning_effort:
        return chat.template_kwargs
    if "reasoning_effort" not in template:
        raise ApiError(400, "reasoning_effort is not supported by this chat template", "reasoning_effort")
    return {"reasoning_effort": chat.reasoning_effort} | chat.template_kwargs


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
