"""What one open sequence has of the cache."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from transom.services.kvcache.keys import Keys

if TYPE_CHECKING:
    from transom.services.kvcache.tree import Node


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one group, from position `first` on. A negative number is a scratch slot."""

    first: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """The pages of each block in turn."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def has(self, position: int) -> bool:
        return self.first <= position < self.end and self.blocks[position - self.first] >= 0

    def at(self, position: int) -> int:
        if not self.has(position):
            raise IndexError(f"block {position} is not held")
        return self.blocks[position - self.first]


@dataclass(eq=False, slots=True)
class Lease:
    """`tables` and `written` are for the engine to read. All else is the manager's."""

    keys: Keys
    tables: list[BlockTable]
    written: int = 0
    """How many tokens have their KV in the blocks."""
    room: int = 0
    """How many tokens the tables have blocks for."""
    quiet_until: int = 0
    """`written` can grow to just below this without a block filling up or leaving its window."""
    prompt_end: int | None = None
    """Where a repeat of the prompt would resume, until that has a checkpoint."""
    marks: tuple[int, ...] = ()
    """The ends of the blocks at which other prompts are likely to branch off."""
    real_from: int = 0
    """The windows from this many tokens on are never in scratch."""
    scratch_pages: "array[int]" = field(default_factory=lambda: array("i"))
    tail: "Node | None" = None
    """Its last whole block in the prefix tree."""
    checkpoints: "list[Node]" = field(default_factory=list)
