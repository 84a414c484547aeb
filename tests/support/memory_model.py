"""A stand-in for the KV tensors, in which each slot remembers which prefix it was computed from."""

from collections import defaultdict

from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.tiers import Fetch


def _row_offsets(group, tokens_per_block):
    row_bytes = group.page_shape[-1] * group.item_bytes if group.spec.can_rewind else 0
    return [token // group.spec.tokens_per_row * row_bytes for token in range(tokens_per_block)]


class MemoryModel:
    """Makes a cache manager's copies and runs its steps, and fails when a step reads KV that is not its own.

    A page is a dict from a row's offset in it, in bytes, to (hash of the prefix, group, column).
    """

    def __init__(self, layout):
        self.layout = layout
        self.pages = {tier: defaultdict(dict) for tier in (Tier.DEVICE, Tier.HOST)}
        self.device = self.pages[Tier.DEVICE]
        self.files = {}
        self._offsets = [_row_offsets(group, layout.tokens_per_block) for group in layout.groups]

    def make(self, moves):
        """Carry out what `take_moves` has listed."""
        for move in moves:
            if isinstance(move, Fetch):
                move.payloads = {entry: self.files[entry] for entry in move.entries if entry in self.files}
            elif move.target is None:
                self.files.pop(move.entry, None)
            else:
                self._copy(move)

    def _copy(self, move):
        contents = move.payload
        if contents is None:
            contents = [dict(self.pages[move.source][page]) for page in move.source_pages]
        if move.target is Tier.DISK:
            self.files[move.entry] = contents
            return
        for page, content in zip(move.target_pages, contents, strict=True):
            self.pages[move.target][page] = dict(content)

    def view_of(self, lease):
        """A copy of what a step reads of the lease."""
        tables = [BlockTable(table.first, table.blocks[:], table.pages[:]) for table in lease.tables]
        return Lease(lease.keys, tables, scratch_pages=lease.scratch_pages[:])

    def pages_of(self, lease, group, position):
        """Those of a position's block. Scratch has negative numbers."""
        table = lease.tables[group]
        pages = table.pages
        if self.layout.groups[group].spec.can_rewind:
            index = position // self.layout.tokens_per_block - table.first
            assert 0 <= index < len(table.blocks), f"position {position} has no block"
            pages_per_block = self.layout.groups[group].pages_per_block
            pages = pages[index * pages_per_block : (index + 1) * pages_per_block]
        assert pages, f"position {position} has no state"
        return pages

    def slots(self, lease, group, position):
        """The pages that have the row which a position finishes, each with what it should hold. Scratch has none."""
        pages = self.pages_of(lease, group, position)
        # The position counts too, since the keys lack the last token of a cancelled sequence.
        prefix = hash((lease.keys.parent_key(0), lease.keys.content(0, position + 1), position))
        return [(self.device[page], (prefix, group, column)) for column, page in enumerate(pages) if page >= 0]

    def offset(self, group, position):
        """Where a token's row is in its page. A state has one place, which each token overwrites."""
        return self._offsets[group][position % self.layout.tokens_per_block]

    def with_rows(self, group, positions):
        """Those of the positions that finish a row."""
        rate = self.layout.groups[group].spec.tokens_per_row
        return [position for position in positions if (position + 1) % rate == 0]

    def write(self, lease, group, positions):
        for position in self.with_rows(group, positions):
            for page, value in self.slots(lease, group, position):
                page[self.offset(group, position)] = value

    def run(self, lease, start, end):
        """Do what a forward pass does: write the chunk, and read all that it attends to."""
        for page in lease.scratch_pages:
            self.device[page].clear()
        for group, spec in enumerate(group.spec for group in self.layout.groups):
            earlier = range(spec.first_live_token(start), start)
            assert all(self.slots(lease, group, at) for at in earlier), "scratch from an earlier step was read"
            self._read(lease, group, earlier)
            self.write(lease, group, range(start, end))
            if spec.can_rewind:
                self._read(lease, group, range(earlier.start, end))

    def _read(self, lease, group, positions):
        for position in self.with_rows(group, positions):
            for page, value in self.slots(lease, group, position):
                assert page.get(self.offset(group, position)) == value, "wrong or unwritten KV was read"
