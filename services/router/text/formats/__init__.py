"""How each family of models marks its thoughts and writes its tool calls, and which way a chat template has.

These are only descriptions. `text.parsers` reads replies by them, and `pipeline.grammars` holds replies to them.
"""

from transom.services.router.text.formats.calls import Call, CallFormat
from transom.services.router.text.formats.detection import ReplyFormat, detect_format
from transom.services.router.text.formats.families import REASONING_PARSERS, TOOL_CALL_PARSERS
from transom.services.router.text.formats.thoughts import ThoughtFormat

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "Call",
    "CallFormat",
    "ReplyFormat",
    "ThoughtFormat",
    "detect_format",
]
