"""Writes a client's regex, choices or Lark grammar as the right side of a rule in one of our grammars."""

import json
import re
from collections.abc import Sequence

from transom.services.router.errors import ApiError

_SLASH_OR_ESCAPE = re.compile(r"\\.|/", re.DOTALL)


def regex_rule(regex: str, field: str) -> str:
    escaped = _SLASH_OR_ESCAPE.sub(lambda match: r"\/" if match[0] == "/" else match[0], regex)
    return f"/(?:{escaped})/"


def choice_rule(choices: Sequence[str], field: str) -> str:
    if not choices:
        raise ApiError(400, f"{field}: there must be at least one choice", field)
    return "(" + " | ".join(map(json.dumps, choices)) + ")"


def lark_rule(grammar: str, field: str) -> str:
    return f"%lark {{\n{grammar}\n}}"
