"""Small chat templates of our own, each with the markers and the quirks of one family's. A file's head lists them.

The templates that Transom has built in are tested along with these.
"""

import re
from pathlib import Path

from transom.services.router.text.templates import built_in

FOLDER = Path(__file__).parent
_FILES = {file.stem: file for folder in (FOLDER, Path(built_in.__file__).parent) for file in folder.glob("*.jinja")}
FAMILIES = sorted(_FILES)

_MARKER = re.compile(
    r"""
      \uff5cDSML\uff5c
    | <(?!\uff5cDSML)[|\uff5c][^\s<>]+> | <[^\s<>|]+\|>
    | </?(?:think|tool_call|tool_response|arg_key|arg_value|minimax:tool_call|start_of_turn|end_of_turn|sop)>
    | </?TOOLCALL> | <SPECIAL_\d+>
    | \[/?[A-Z][A-Z_]{3,}\] | \[gMASK\]
    | \]~!b\[ | \]~b\] | \[e~\[
    """,
    re.VERBOSE,
)


def template_file(family):
    return _FILES[family]


def template_of(family):
    return template_file(family).read_text()


def markers_in(template):
    """List the markers that a model with this template may have as single tokens."""
    return sorted(set(_MARKER.findall(template)))
