"""Scratch: short-lived room for the windowed blocks that one prefill step both writes and leaves behind.

When a chunk is longer than a window, the KV in its middle is read only while the step runs, and each layer's part of
it only while that layer runs. So such a transient block needs no room for all of its layers. It gets a slot for one
layer, which every layer of every windowed group overwrites in turn:

                        |<--------------- the step's chunk --------------->|
    position     0   1    2     3     4     5     6     7      8      9
    full         #   #    #     #     #     #     #     #      #      #         #: a real block
    windowed     #   #   s0    s1    s2    s3    s4    s5      #      #         s: a scratch slot
               old window                                     new window

The slots are in pages that the lease borrows from the arena for that step. A tight pool can thus run large steps. It
cannot run longer prompts, since without scratch the steps would shrink until they fit.

A layer's buffers get the same slots as its window, so a compressor neither writes nor reads them (kernels/sparse.py).
"""

from array import array

from transom.services.kvcache.arena import Arena
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import Lease


class Scratch:
    """Decides which blocks of a step can be in scratch, and lends the pages for them."""

    def __init__(self, layout: Layout, arena: Arena) -> None:
        self._layout = layout
        self._arena = arena

    def is_of_use(self, lease: Lease, end: int) -> bool:
        """Whether the step that ends at `end` has any block that could be in scratch."""
        return any(self._transient_positions(lease, end))

    def pages_saved(self, lease: Lease, end: int) -> int:
        """How many pages fewer the step that ends at `end` takes with scratch than without."""
        transient = self._transient_positions(lease, end)
        return self._layout.pages_in(transient) - self._pages_for(transient)

    def borrow(self, lease: Lease, end: int) -> list[dict[int, int]]:
        """Take free pages for the step that ends at `end`. Returns each group's scratch slots by block position."""
        transient = self._transient_positions(lease, end)
        lease.scratch_pages = self._arena.take_pages(self._pages_for(transient))
        return [
            dict(zip(positions, group.scratch_slots(lease.scratch_pages), strict=False))
            for group, positions in zip(self._layout.groups, transient, strict=True)
        ]

    def give_back(self, lease: Lease) -> None:
        self._arena.return_pages(lease.scratch_pages)
        lease.scratch_pages = array("i")

    def _pages_for(self, transient: list[list[int]]) -> int:
        # All groups use the same pages, so the one that needs the most decides.
        groups = self._layout.groups
        return max(group.scratch_pages(len(positions)) for group, positions in zip(groups, transient, strict=True))

    def _transient_positions(self, lease: Lease, end: int) -> list[list[int]]:
        """For each group, the new blocks that nothing needs once the step that ends at `end` has run."""
        block_size = self._layout.tokens_per_block
        transient: list[list[int]] = []
        for group, table in zip(self._layout.groups, lease.tables, strict=True):
            spec = group.spec
            if not spec.can_rewind:
                transient.append([])
                continue
            first_needed = spec.live_blocks(min(end, lease.no_scratch_from), block_size).start
            left_behind = range(table.end, first_needed)
            # A branch point becomes a resume point only if its window is in real blocks.
            kept_windows = [spec.live_blocks(length, block_size) for length in lease.branch_points]
            positions = [at for at in left_behind if not any(at in window for window in kept_windows)]
            transient.append(positions)
        return transient
