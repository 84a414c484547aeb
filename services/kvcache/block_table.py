"""A sequence's blocks in one group.

A block's position is its index in the sequence. A full-attention table has every position. A windowed table drops
blocks from its front as they leave the window. With 4 tokens to a block and 18 tokens written:

    position        0       1       2       3       4
    tokens         0-3     4-7    8-11   12-15   16-17
                +-------+-------+-------+-------+-------+
    full        |   2   |   5   |   8   |  11   |  14   |      first = 0, end = 5
                +-------+-------+-------+-------+-------+
    window of 8                 |   6   |   0   |   3   |      first = 2, end = 5
                                +-------+-------+-------+
                                       ^ token 18 attends to tokens 11 to 18
"""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class BlockTable:
    """Maps the positions from `first` up to `end` to blocks. Whoever changes it must see to their ref counts."""

    first: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    """Block ids. A negative number is a scratch slot, which stands in for a block during one step."""
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    """The pages of each block in turn. This is what the attention kernels read."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def lacks(self, blocks: int) -> range:
        """The positions that it has yet to get, for a sequence of that many blocks."""
        return range(self.end, blocks)

    def has(self, position: int) -> bool:
        """Whether there is a real block at the position, rather than scratch or nothing."""
        index = position - self.first
        return 0 <= index < len(self.blocks) and self.blocks[index] >= 0

    def at(self, position: int) -> int:
        if not self.has(position):
            raise IndexError(f"block {position} is not held")
        return self.blocks[position - self.first]

    def pages_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row of pages for each of some positions that the table has."""
        return np.array(self.pages, np.int64).reshape(len(self.blocks), -1)[positions - self.first]

    def has_scratch_from(self, position: int) -> bool:
        return any(block < 0 for block in self.blocks[position - self.first :])

    def append(self, block: int, pages: "array[int]") -> None:
        self.blocks.append(block)
        self.pages += pages

    def append_scratch(self, slot: int, pages_per_block: int) -> None:
        self.blocks.append(slot)
        self.pages.extend([slot] * pages_per_block)

    def replace(self, position: int, block: int, pages: "array[int]") -> None:
        index = position - self.first
        self.blocks[index] = block
        self.pages[index * len(pages) : (index + 1) * len(pages)] = pages

    def drop_before(self, position: int, pages_per_block: int) -> list[int]:
        """Move `first` on to `position`, and return the real blocks that this takes out of the table."""
        count = position - self.first
        dropped = [block for block in self.blocks[:count] if block >= 0]
        del self.blocks[:count]
        del self.pages[: count * pages_per_block]
        self.first = position
        return dropped

    def drop_all(self) -> list[int]:
        """Empty the table, and return its real blocks."""
        dropped = [block for block in self.blocks if block >= 0]
        self.first = self.end
        del self.blocks[:]
        del self.pages[:]
        return dropped


@dataclass(slots=True)
class WorkingTable(BlockTable):
    """The table of a group that cannot rewind. It has one block, which stands at every position, and `first` is 0."""

    def lacks(self, blocks: int) -> range:
        return range(len(self.blocks), min(1, blocks))

    def has(self, position: int) -> bool:
        """The block is about to be overwritten, so it must never be shared as that of some position."""
        return False

    def at(self, position: int) -> int:
        return self.blocks[0]

    def pages_at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.tile(np.array(self.pages, np.int64), (len(positions), 1))

    def drop_before(self, position: int, pages_per_block: int) -> list[int]:
        return []
