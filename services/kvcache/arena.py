"""One pool of equal pages, from which every group draws its blocks."""

from array import array

from transom.services.kvcache.layout import Layout

NO_BLOCK = -1


class Arena:
    """A block is named by its first page.

    It is active while a sequence or a transfer holds it, cached while only the prefix tree links to it, and free
    otherwise.
    """

    def __init__(self, layout: Layout, page_count: int) -> None:
        self.page_count = page_count
        # A stack, so that a pool in host memory touches no more pages than it must.
        self.free_pages = list(reversed(range(page_count)))
        self.pages_of: dict[int, array[int]] = {}
        self.holders = [0] * page_count
        self.links = [0] * page_count
        self.active_blocks = [0] * len(layout.groups)
        self.cached_blocks = [0] * len(layout.groups)
        self._sizes = [group.pages_per_block for group in layout.groups]

    @property
    def available_pages(self) -> int:
        """Those that are free, or that eviction would free."""
        return len(self.free_pages) + sum(map(int.__mul__, self.cached_blocks, self._sizes))

    def take_pages(self, count: int) -> "array[int]":
        return array("i", [self.free_pages.pop() for _ in range(count)])

    def give_pages(self, pages: "array[int]") -> None:
        self.free_pages += reversed(pages)

    def allocate(self, group: int) -> int:
        pages = self.take_pages(self._sizes[group])
        self.pages_of[block := pages[0]] = pages
        self.holders[block] = 1
        self.active_blocks[group] += 1
        return block

    def hold(self, group: int, block: int) -> None:
        if not self.holders[block]:
            self.cached_blocks[group] -= 1
            self.active_blocks[group] += 1
        self.holders[block] += 1

    def release(self, group: int, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            self.active_blocks[group] -= 1
            if self.links[block]:
                self.cached_blocks[group] += 1
            else:
                self.give_pages(self.pages_of.pop(block))

    def link(self, block: int) -> None:
        """The block must be held."""
        self.links[block] += 1

    def unlink(self, group: int, block: int) -> None:
        self.links[block] -= 1
        if not self.links[block] and not self.holders[block]:
            self.cached_blocks[group] -= 1
            self.give_pages(self.pages_of.pop(block))
