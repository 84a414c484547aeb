"""How a model marks the thought that precedes its answer."""

from dataclasses import dataclass
from enum import Enum, auto


class Stage(Enum):
    """Where a prompt leaves the model."""

    UNDECIDED = auto()
    """It may open a thought, or answer at once."""
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True)
class ThoughtFormat:
    """The markers around a thought."""

    opening: str
    closing: str
    padding: str = ""
    """What sets the markers off from the thought and the answer. Templates add it, so it belongs to neither."""

    def write(self, thought: str) -> str:
        return f"{self.opening}{self.padding}{thought}{self.padding}{self.closing}"

    def stage_after(self, prompt: str, continued: str | None) -> Stage:
        """Tell where a prompt ends. `continued` is the text of the message that the reply goes on with, if any.

        Only the very end of a prompt counts, since a user's message may mention the markers.
        """
        if continued and not continued.isspace():
            is_open = continued.rfind(self.opening) > continued.rfind(self.closing)
            return Stage.THINKING if is_open else Stage.ANSWERING
        ending = prompt.rstrip()
        if ending.endswith(self.opening):
            return Stage.THINKING
        return Stage.ANSWERING if ending.endswith(self.closing) else Stage.UNDECIDED
