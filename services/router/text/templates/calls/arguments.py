"""A past call's arguments, which clients send as JSON text or as an object, in the form that a template takes."""

import json
import re
from typing import Any

from pydantic_core import from_json

_STRING_OR_SPACING = re.compile(r'"(?:[^"\\]++|\\.)*+"|[,:]|\s+')


def as_object(arguments: Any) -> dict[str, Any]:
    """What is no JSON object, such as the text of a call that was cut short, becomes the value of one argument."""
    if arguments is None or arguments == "":
        return {}
    parsed = _parsed(arguments) if isinstance(arguments, str) else arguments
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def as_text(arguments: Any) -> str:
    """Spell arguments as the model did, whose grammar has one way to write JSON. Many clients write it anew in theirs.

    Numbers have many spellings there too, such as `19.90`, and so stay as they are.
    """
    if not isinstance(arguments, str) or not arguments:
        return json.dumps(as_object(arguments), ensure_ascii=False)
    return arguments if _parsed(arguments) is None else _STRING_OR_SPACING.sub(_respelled, arguments)


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def _respelled(match: re.Match[str]) -> str:
    text = match[0]
    if text.startswith('"'):
        return json.dumps(json.loads(text), ensure_ascii=False) if "\\u" in text else text
    return "" if text.isspace() else f"{text} "
