"""What one reply may consist of. Its parser and its grammar are both made from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from transom.services.router.text.formats import ReplyFormat, ThoughtFormat, harmony
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.parsers.arguments import ArgumentTypes


class Content(Enum):
    """What a reply's content may be."""

    FREE = auto()
    """Any text, before and after calls too."""
    CONSTRAINED = auto()
    """Text that a grammar holds to something, in place of calls."""
    NONE = auto()
    """There must be calls, and nothing else."""


@dataclass(frozen=True)
class ExpectedReply:
    format: ReplyFormat
    stage: Stage = Stage.UNDECIDED
    content: Content = Content.FREE
    functions: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    """Those that may be called, by name."""
    allows_several: bool = True
    is_continued: bool = False
    """The reply goes on in the middle of some text, so a newline at its start is no padding."""
    runs_on: bool = False
    """It does not end with the model's turn."""

    @property
    def thought(self) -> ThoughtFormat | None:
        """The format of the thought that is to be told from the answer, if any."""
        return self.format.thought if self.format.splits_thought else None

    @property
    def markers(self) -> str:
        """Some text that has all the markers which the parser needs to see."""
        if self.format.is_harmony:
            return "".join(harmony.MARKERS)
        thought = self.format.thought.write("") if self.format.thought else ""
        return thought + self.format.calls.fixed_text if self.functions else thought
