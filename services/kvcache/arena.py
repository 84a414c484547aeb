"""The device's pool of equal pages, from which every group draws its blocks.

A block's pages need not be adjacent, and its id is the number of its first page. Here a block of the windowed group
takes two pages, and a block of the full group takes one:

    page     0     1     2     3     4     5     6     7
          +-----+-----+-----+-----+-----+-----+-----+-----+
          | win | win | full|     | win | full| win |     |      free_pages = [7, 3]
          +-----+-----+-----+-----+-----+-----+-----+-----+
    block    0     0     2           4     5     4               pages_of[4] = [4, 6]

Two counts decide the state of a block:

    state    ref count   tree links
    active   1 or more   any          A sequence or a transfer is using it.
    cached   0           1 or more    Only the prefix tree has it. It can be reused, or evicted.
    free     0           0            It is gone, and its pages are back in the pool.
"""

from array import array
from operator import mul

from transom.services.kvcache.layout import Layout

NO_BLOCK = -1


class Arena:
    """Hands out blocks and counts their references. It never evicts: a caller first makes sure of free pages."""

    def __init__(self, layout: Layout, page_count: int) -> None:
        self.page_count = page_count
        # A stack, so that a pool in host memory touches no more pages than it must.
        self.free_pages = list(reversed(range(page_count)))

        # These three are indexed by block id.
        self.pages_of: dict[int, array[int]] = {}
        self.ref_counts = [0] * page_count
        self.tree_links = [0] * page_count

        # These three are indexed by group.
        self.active_blocks = [0] * len(layout.groups)
        self.cached_blocks = [0] * len(layout.groups)
        self._pages_per_block = [group.pages_per_block for group in layout.groups]

    @property
    def available_pages(self) -> int:
        """How many pages are free, or would be after evicting every cached block."""
        cached_pages = sum(map(mul, self.cached_blocks, self._pages_per_block))
        return len(self.free_pages) + cached_pages

    def line_up(self, count: int) -> None:
        """Sort the next `count` free pages, so that neighbours are taken as runs, which a link need not pack."""
        if count > 1:
            self.free_pages[-count:] = sorted(self.free_pages[-count:], reverse=True)

    def take_pages(self, count: int) -> "array[int]":
        return array("i", [self.free_pages.pop() for _ in range(count)])

    def return_pages(self, pages: "array[int]") -> None:
        self.free_pages += reversed(pages)

    def allocate(self, group: int) -> int:
        """Make an active block out of free pages. The caller has its one reference."""
        pages = self.take_pages(self._pages_per_block[group])
        block = pages[0]
        self.pages_of[block] = pages
        self.ref_counts[block] = 1
        self.active_blocks[group] += 1
        return block

    def add_ref(self, group: int, block: int) -> None:
        """Add a reference to an active or cached block, so that it cannot be evicted."""
        if self.ref_counts[block] == 0:
            self.cached_blocks[group] -= 1
            self.active_blocks[group] += 1
        self.ref_counts[block] += 1

    def drop_ref(self, group: int, block: int) -> None:
        """Drop a reference. After the last one the block is cached if the tree links to it, and otherwise free."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        self.active_blocks[group] -= 1
        if self.tree_links[block]:
            self.cached_blocks[group] += 1
        else:
            self.return_pages(self.pages_of.pop(block))

    def link(self, block: int) -> None:
        """Note that a node of the prefix tree points to the block, which must be active."""
        self.tree_links[block] += 1

    def unlink(self, group: int, block: int) -> None:
        """Drop a link from the prefix tree. A cached block is freed when its last link goes."""
        self.tree_links[block] -= 1
        if self.tree_links[block] == 0 and self.ref_counts[block] == 0:
            self.cached_blocks[group] -= 1
            self.return_pages(self.pages_of.pop(block))
