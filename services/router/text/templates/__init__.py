"""Chat templates: the Jinja programs that write a conversation out as a prompt.

Each template drops, or raises on, some part of what clients send. At start-up, `probe` tries it on small conversations.
What that shows is kept as the template's habits, and each chat is rewritten to suit them before it is rendered.
"""

from transom.services.router.text.templates.chat import Chat, Content, ImageUrl, ReasoningEffort, Verbosity, join_parts
from transom.services.router.text.templates.rendering import ChatTemplates
from transom.services.router.text.templates.template import read_processor_template, read_template

__all__ = [
    "Chat",
    "ChatTemplates",
    "Content",
    "ImageUrl",
    "ReasoningEffort",
    "Verbosity",
    "join_parts",
    "read_processor_template",
    "read_template",
]
