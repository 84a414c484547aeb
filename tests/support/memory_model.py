"""A stand-in for the KV tensors, in which each slot remembers which prefix it was computed from."""

from collections import defaultdict

from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.tiers import Fetch


class MemoryModel:
    """Makes a cache manager's copies and runs its steps, and fails when a step reads KV that is not its own.

    A page is a dict from a token's offset in its block to (hash of the prefix, group, column).
    """

    def __init__(self, layout):
        self.layout = layout
        self.pages = {tier: defaultdict(dict) for tier in (Tier.DEVICE, Tier.HOST)}
        self.device = self.pages[Tier.DEVICE]
        self.files = {}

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

    def scope_of(self, lease):
        return lease.keys.parent_key(0)

    def slots(self, lease, group, position):
        """The pages that have the token at a position, each with what it should hold there. Scratch has none."""
        table = lease.tables[group]
        pages = table.pages
        if self.layout.groups[group].spec.can_rewind:
            index = position // self.layout.tokens_per_block - table.first
            assert 0 <= index < len(table.blocks), f"position {position} has no block"
            pages_per_block = self.layout.groups[group].pages_per_block
            pages = pages[index * pages_per_block : (index + 1) * pages_per_block]
        assert pages, f"position {position} has no state"
        # The position counts too, since the keys lack the last token of a cancelled sequence.
        prefix = hash((self.scope_of(lease), lease.keys.content(0, position + 1), position))
        return [(self.device[page], (prefix, group, column)) for column, page in enumerate(pages) if page >= 0]

    def offset(self, group, position):
        """Where a token is in its page. A state has one place, which each token overwrites."""
        return position % self.layout.tokens_per_block if self.layout.groups[group].spec.can_rewind else 0

    def write(self, lease, group, positions):
        for position in positions:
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
        for position in positions:
            for page, value in self.slots(lease, group, position):
                assert page.get(self.offset(group, position)) == value, "wrong or unwritten KV was read"
