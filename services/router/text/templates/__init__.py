"""Chat templates: the Jinja programs that write a conversation out as a prompt."""

from transom.services.router.text.templates.chat import Chat, ReasoningEffort, Verbosity
from transom.services.router.text.templates.rendering import ChatTemplates, read_template, uses_harmony

__all__ = ["Chat", "ChatTemplates", "ReasoningEffort", "Verbosity", "read_template", "uses_harmony"]
