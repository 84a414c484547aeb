"""The description of a format of tool calls, and how to write calls in it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transom.services.router.text.formats.arguments import ArgumentFormat, JsonArguments

NAME = "$name"
ARGUMENTS = "$arguments"
ID = "$id"
INDEX = "$index"
FIELD_PATTERNS = {ID: "[A-Za-z0-9]{9}", INDEX: "[0-9]{1,6}"}
_FIRST_MARKER = re.compile(r"<[^>]+>|\[[A-Z_]+\]")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls: `opening`, then each `call` with a `separator` between two, then `closing`.

    A model may leave out any newline of these.
    """

    call: str
    """One call, with `$name`, then `$arguments`, and perhaps an `$id` or the call's `$index`."""
    arguments: ArgumentFormat = field(default_factory=JsonArguments)
    opening: str = ""
    separator: str = ""
    closing: str = ""
    variants: tuple[str, ...] = ()
    """Other ways in which models write `call`."""
    lead: str = ""
    """The white space that templates put between content and calls. If there is any, it is not content."""
    end_of_turn: str = ""
    """What the model writes to wait for the results, if a checkpoint may fail to list that as an EOS token."""
    wrappers: tuple[str, ...] = ()
    """Markers that a model may put before or after calls, or leave out. They are not content."""

    @property
    def heads(self) -> list[str]:
        """Each spelling of what precedes a call's name."""
        return _distinct([spelling.partition(NAME)[0] for spelling in self._spellings])

    @property
    def middles(self) -> list[str]:
        """Each spelling of what stands between its name and its arguments."""
        return _distinct([spelling.partition(NAME)[2].partition(ARGUMENTS)[0] for spelling in self._spellings])

    @property
    def tails(self) -> list[str]:
        """Each spelling of what follows its arguments."""
        return _distinct([spelling.partition(ARGUMENTS)[2] for spelling in self._spellings])

    @property
    def _spellings(self) -> tuple[str, ...]:
        return (self.call, *self.variants)

    @property
    def trigger(self) -> str | None:
        """The marker with which calls begin. Without one, only a function's name tells a call from content."""
        marker = _FIRST_MARKER.match(self.opening + self.call)
        return marker[0] if marker else None

    @property
    def needs_separator(self) -> bool:
        """Calls with no marker and no list around them may do without. Llama 3 writes one, and Llama 4 does not."""
        return self.trigger is not None or bool(self.closing)

    @property
    def heads_by_trigger(self) -> dict[str, list[str]]:
        """For each text that begins calls, what may lead from it to the first name. It is empty without a `trigger`."""
        if self.trigger is None:
            return {}
        heads: dict[str, list[str]] = {}
        for head in self.heads:
            beginning = self.opening + head
            trigger = self.trigger if beginning.startswith(self.trigger) else beginning
            heads.setdefault(trigger, []).append(beginning.removeprefix(trigger))
        return heads

    @property
    def fixed_text(self) -> str:
        """Some text that has the markers of `call` and those around it."""
        return self.write([Call("", {"": ""})]) + self.end_of_turn

    def write(self, calls: Sequence[Call]) -> str:
        """Write the calls of one turn as the model would."""
        written = [self._write_call(call, index) for index, call in enumerate(calls)]
        return self.opening + self.separator.join(written) + self.closing

    def _write_call(self, call: Call, index: int) -> str:
        values = {NAME: call.name, ARGUMENTS: self.arguments.write(call.arguments), ID: call.id, INDEX: str(index)}
        return re.sub(r"\$[a-z]+", lambda placeholder: values[placeholder[0]], self.call)

    def instructions(self, tools: Sequence[dict[str, Any]]) -> str:
        """Tell a model of its tools and of this format, for a template that does not."""
        definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.write([Call("function_name", {"parameter_name": "value"}, "a1b2c3d4e")])
        return (
            f"You can call these functions. Each line has one, with the JSON schema of its parameters:\n\n"
            f"{definitions}\n\n"
            f"To call a function, write exactly this form, and then end your turn to wait for the result:\n\n"
            f"{example}\n\n"
            "If no function is needed, simply answer."
        )


def _distinct(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(texts))
