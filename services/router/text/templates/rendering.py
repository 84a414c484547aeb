"""Writes a chat out as a prompt, with nothing of it lost on the way through the model's template."""

import inspect
from dataclasses import replace
from typing import Any

from transom.services.router.errors import ApiError
from transom.services.router.text.formats import ReplyFormat, detect_format
from transom.services.router.text.templates.calls.habits import CallHabits, learn_call_habits, speaks
from transom.services.router.text.templates.calls.writer import CallWriter
from transom.services.router.text.templates.chat import Chat, Message, Tool, join_messages
from transom.services.router.text.templates.images import ImageHabits, ImageTags, PromptText
from transom.services.router.text.templates.probe import ANSWER, FOLLOW_UP, QUESTION, Probe, sample_tool
from transom.services.router.text.templates.reasoning import ReasoningHabits, with_whole_content
from transom.services.router.text.templates.splices import Splices
from transom.services.router.text.templates.system import SYSTEM_ROLES
from transom.services.router.text.templates.template import SchemaSorter, Template
from transom.services.router.text.templates.tools import ToolHabits, shows_tool
from transom.services.router.text.templates.turns import TurnHabits
from transom.services.router.text.tokenizer import Tokenizer


class ChatTemplates:
    """Renders chats with the templates that came with the tokenizer, or with `override` in their place.

    `image_marker` is what a template writes for an image, if the model takes any.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        reasoning_parser: str = "auto",
        tool_call_parser: str = "auto",
        image_marker: str | None = None,
    ) -> None:
        pretrained = tokenizer.pretrained
        # A client must not reach these, above all `chat_template`, which is code.
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved_kwargs = {*parameters, "messages", "self"}

        self._renderers: dict[bool, _Renderer] = {}
        for has_tools in (False, True):
            source = _choose_source(override or pretrained.chat_template, has_tools)
            if source:
                template = _in_its_form(Template(source, pretrained.special_tokens_map))
                reply_format = detect_format(template.render, reasoning_parser, tool_call_parser)
                self._renderers[has_tools] = _Renderer(template, reply_format, has_tools, image_marker)

    @property
    def has_template(self) -> bool:
        return bool(self._renderers)

    def reply_format(self, has_tools: bool) -> ReplyFormat:
        """Return how the model marks its thoughts and writes its calls."""
        return self._renderer(has_tools).reply_format

    def schema_sorter(self, tools: list[Tool]) -> SchemaSorter | None:
        """Return what puts parameters in the order that the model sees them in, or None if that is the client's."""
        return self._renderer(bool(tools)).schema_sorter(tools)

    def render(self, chat: Chat) -> str:
        """Write a chat without images out as the text of a prompt, special tokens included."""
        return self._renderer_for(chat).render(chat)

    def render_with_images(self, chat: Chat) -> PromptText:
        return self._renderer_for(chat).render_with_images(chat)

    def _renderer_for(self, chat: Chat) -> "_Renderer":
        reserved = self._reserved_kwargs.intersection(chat.template_kwargs)
        if reserved:
            raise ApiError(400, f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        return self._renderer(bool(chat.tools))

    def _renderer(self, has_tools: bool) -> "_Renderer":
        if has_tools not in self._renderers:
            raise ApiError(400, "this model has no chat template; use /v1/completions, or serve with --chat-template")
        return self._renderers[has_tools]


def _choose_source(templates: str | dict[str, str] | None, has_tools: bool) -> str | None:
    """Some models have a separate template for chats with tools."""
    if not isinstance(templates, dict):
        return templates
    return (has_tools and templates.get("tool_use")) or templates.get("default")


def _in_its_form(template: Template) -> Template:
    """Have a template given lists of parts, if it shows only those."""
    with_parts = replace(template, needs_parts=True)
    return with_parts if not Probe(template).shows(QUESTION) and Probe(with_parts).shows(QUESTION) else template


class _Renderer:
    """One template, and what it has been found to do with chats that have tools, or with those that have none."""

    def __init__(
        self, template: Template, reply_format: ReplyFormat, has_tools: bool, image_marker: str | None
    ) -> None:
        self.reply_format = reply_format
        self._template = template
        probe = Probe(template, [sample_tool()] if has_tools else [])
        # Tools are of no use to the model if the template asks for calls in a format that we cannot read.
        self._shows_tools = has_tools and shows_tool(probe, sample_tool()) and speaks(probe, reply_format.calls)
        if not self._shows_tools:
            probe = Probe(template)

        self._tools = ToolHabits.learn(probe) if self._shows_tools else ToolHabits()
        # Nothing can be learnt about the roles of a template that fails on the simplest chat, perhaps for want of
        # one of its variables.
        is_ordinary = probe.shows(QUESTION, ANSWER, FOLLOW_UP)
        self._turns = TurnHabits.learn(probe, has_tools) if is_ordinary else TurnHabits()
        self._calls = learn_call_habits(probe, reply_format.calls) if is_ordinary else CallHabits()
        self._reasoning = ReasoningHabits.learn(probe, reply_format.thought, self._calls.sample())
        self._images = ImageHabits.learn(probe, image_marker) if image_marker else ImageHabits()

    def schema_sorter(self, tools: list[Tool]) -> SchemaSorter | None:
        return self._template.schema_sorter(tools) if self._shows_tools else None

    def render_with_images(self, chat: Chat) -> PromptText:
        tags = ImageTags(self._images)
        tagged = replace(chat, messages=[tags.into_text(message) for message in chat.messages])
        return tags.cut(self.render(tagged, tags))

    def render(self, chat: Chat, image_tags: ImageTags | None = None) -> str:
        splices = Splices()
        variables = self._reasoning.variables(chat)
        messages = self._messages(chat, splices, variables)
        if image_tags is not None:
            messages = [image_tags.into_parts(message) for message in messages]
        tools = [self._tools.adapt(tool) for tool in chat.tools] if self._shows_tools else None
        try:
            prompt = self._template.render(
                messages,
                tools,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and fails in any way on data that it did not expect
            raise ApiError(400, f"the model's chat template refused the messages: {error}", "messages") from None
        return splices.fill(prompt)

    def _messages(self, chat: Chat, splices: Splices, variables: dict[str, Any]) -> list[Message]:
        messages = [self._turns.normalize(message) for message in chat.messages]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = CallWriter(self._calls, self.reply_format, splices).adapt(messages, chat.continue_final_message)
        if self.reply_format.thought is not None:
            messages = [with_whole_content(message, self.reply_format.thought, splices) for message in messages]
        if chat.tools and not self._shows_tools:
            messages = _with_instructions(messages, self.reply_format.calls.instructions(chat.tools))
        messages = self._turns.adapt(messages, self._calls.needs_answer, chat.continue_final_message)
        return self._reasoning.adapt(messages, variables)


def _with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    added = {"role": "system", "content": instructions}
    if messages and messages[0]["role"] in SYSTEM_ROLES:
        return [join_messages([messages[0], added]), *messages[1:]]
    return [added, *messages]
