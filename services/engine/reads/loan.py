"""The cached blocks that a holder sends for one read. Those on the device are sent from where they are."""

from collections.abc import Mapping

from transom.services.kvcache.arena import NO_BLOCK
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.tiers import Entry, Move

Wanted = list[dict[int, Entry]]
"""For each group, the cached blocks to send, by their positions in ascending order."""


def find_blocks(cache: CacheManager, keys: Keys, tokens: int, positions: list[list[int]]) -> Wanted | None:
    """The blocks at some positions of each group, as they are after `tokens` tokens. None if the cache lacks any."""
    hit = cache.planner.match(keys, tokens, fetched=None, is_estimate=True)
    if hit.tokens != tokens:
        return None
    block_keys = [*keys.block_keys(0, tokens // keys.tokens_per_block), hit.partial_key]
    wanted: Wanted = []
    for group, group_positions in enumerate(positions):
        wanted.append({})
        for position in group_positions:
            # A reader with larger blocks can want some from before this worker's window.
            key = block_keys[position]
            if key is None or key not in cache.directory.tiers_of[group]:
                return None
            wanted[group][position] = Entry(group, key)
    return wanted


def only_on_disk(cache: CacheManager, wanted: Wanted) -> list[Entry]:
    return [entry for entry in _entries(wanted) if cache.directory.tiers_of[entry.group][entry.key] == Tier.DISK]


def pages_to_lend(cache: CacheManager, wanted: Wanted) -> int:
    """How many of the pool's available pages a loan takes. A block that is active already takes none."""
    pages = 0
    for entry in _entries(wanted):
        block = cache.tree.block_of(*entry)
        if block == NO_BLOCK or cache.arena.ref_counts[block] == 0:
            pages += cache.layout.groups[entry.group].pages_per_block
    return pages


class Loan:
    """Has a reference to each wanted block, and asks for those of lower tiers to be copied to the device.

    The pool must have `pages_to_lend` available, and `fetched` the blocks that are `only_on_disk`. No block may be
    sent before a fence, since the step or the copy that fills it may still be queued.
    """

    def __init__(self, cache: CacheManager, wanted: Wanted, fetched: Mapping[Entry, bytes]) -> None:
        self._cache = cache
        self._blocks: dict[Entry, int] = {}
        offloaded = []
        for entry in _entries(wanted):
            block = cache.tree.block_of(*entry)
            if block == NO_BLOCK:
                offloaded.append(entry)
            else:
                cache.arena.add_ref(entry.group, block)
                self._blocks[entry] = block
        if offloaded:
            self._copy_to_device(offloaded, fetched)
        self.tables = [self._table_of(group, entries) for group, entries in enumerate(wanted)]

    @property
    def held_blocks(self) -> list[tuple[int, int]]:
        return [(entry.group, block) for entry, block in self._blocks.items()]

    def release(self) -> None:
        """Releasing it again does nothing."""
        for group, block in self.held_blocks:
            self._cache.arena.drop_ref(group, block)
        self._blocks = {}

    def _copy_to_device(self, entries: list[Entry], fetched: Mapping[Entry, bytes]) -> None:
        cache = self._cache
        page_count = sum(cache.layout.groups[entry.group].pages_per_block for entry in entries)
        with cache.tiers.pinned(entries) as host_pages:
            cache.tree.evict_until_free(page_count)
            cache.arena.line_up(page_count)
            for entry in entries:
                block = self._blocks[entry] = cache.arena.allocate(entry.group)
                pages = cache.arena.pages_of[block]
                if entry in host_pages:
                    cache.tiers.moves.append(Move(Tier.HOST, host_pages[entry], Tier.DEVICE, pages, entry))
                else:
                    cache.tiers.moves.append(Move(Tier.DISK, (), Tier.DEVICE, pages, entry, fetched[entry]))

    def _table_of(self, group: int, entries: dict[int, Entry]) -> BlockTable:
        table = BlockTable(first=min(entries, default=0))
        for position, entry in entries.items():
            while table.end < position:  # The reader has these.
                table.append_scratch(NO_BLOCK, self._cache.layout.groups[group].pages_per_block)
            block = self._blocks[entry]
            table.append(block, self._cache.arena.pages_of[block])
        return table


def _entries(wanted: Wanted) -> list[Entry]:
    return [entry for entries in wanted for entry in entries.values()]
