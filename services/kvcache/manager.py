"""Hands out blocks from one arena of pages, and takes them back as they leave their windows."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from transom.services.kernels.batch import Indices
from transom.services.kvcache.layout import Layout


@dataclass
class BlockTable:
    """A sequence's blocks in one group: `blocks[i]` is at position `first + i`."""

    first: int = 0
    blocks: "array[int]" = field(default_factory=lambda: array("i"))

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def at(self, position: int) -> int:
        if not self.first <= position < self.end:
            raise IndexError(f"block {position} is not held")
        return self.blocks[position - self.first]


Tables = list[BlockTable]


class CacheManager:
    """A block is named by its first page. It is freed when its last holder, sequence or transfer, lets go."""

    def __init__(self, layout: Layout, page_count: int) -> None:
        self.layout = layout
        self.page_count = page_count
        self.active_blocks = [0] * len(layout.groups)
        # A stack, so that a pool in host memory touches no more pages than its peak load needs.
        self.free_pages = list(reversed(range(page_count)))
        self._holders = [0] * page_count
        self._pages = [np.zeros((page_count, group.pages_per_block), np.int32) for group in layout.groups]

    def new_tables(self) -> Tables:
        return [BlockTable() for _ in self.layout.groups]

    def pages_held(self, tables: Tables) -> int:
        return self.layout.pages_in([table.blocks for table in tables])

    def pages_of(self, group: int, blocks: "Sequence[int] | array[int]") -> Indices:
        """The pages of `blocks`, in order, as one flat array."""
        return self._pages[group][np.asarray(blocks, np.int32)].ravel()

    def grow(self, tables: Tables, start: int, end: int) -> int:
        """Make room for tokens `start` to `end`, or as many as fit. Returns the end that was reached."""
        if self._pages_to_reach(tables, end) > len(self.free_pages):
            ends = range(start + 1, end)
            end = start + bisect_right(ends, len(self.free_pages), key=lambda n: self._pages_to_reach(tables, n))
        for group, table in enumerate(tables):
            for _ in range(table.end, self.layout.blocks_for(end)):
                table.blocks.append(self._allocate(group))
        return end

    def reserve(self, positions: list[range]) -> Tables:
        """Tables with a new block at each of the positions of each group. The caller has checked for room."""
        return [
            BlockTable(some.start, array("i", [self._allocate(group) for _ in some]))
            for group, some in enumerate(positions)
        ]

    def slide(self, tables: Tables, cached_tokens: int) -> None:
        """Let go of the blocks that no later token reads."""
        for group, live in enumerate(self.layout.live_blocks(cached_tokens)):
            self._drop_before(group, tables[group], live.start)

    def clear(self, tables: Tables) -> None:
        for group, table in enumerate(tables):
            self._drop_before(group, table, table.end)
            table.first = 0

    def hold(self, block: int) -> None:
        self._holders[block] += 1

    def release(self, group: int, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            self.free_pages += self._pages[group][block, ::-1].tolist()
            self.active_blocks[group] -= 1

    def _pages_to_reach(self, tables: Tables, tokens: int) -> int:
        end = self.layout.blocks_for(tokens)
        return self.layout.pages_in([range(table.end, end) for table in tables])

    def _allocate(self, group: int) -> int:
        pages = [self.free_pages.pop() for _ in range(self.layout.groups[group].pages_per_block)]
        block = pages[0]
        self._pages[group][block] = pages
        self._holders[block] = 1
        self.active_blocks[group] += 1
        return block

    def _drop_before(self, group: int, table: BlockTable, position: int) -> None:
        if (count := position - table.first) > 0:
            for block in table.blocks[:count]:
                self.release(group, block)
            del table.blocks[:count]
            table.first = position
