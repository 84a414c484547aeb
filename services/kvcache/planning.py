"""Works out which blocks a sequence would start with, and what that would cost, without changing anything.

The scheduler looks at a plan to decide whether to admit the sequence. `CacheManager.start` then carries it out.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.matching import Hit, count_leading_blocks, longest_hit, partial_matches_by_key
from transom.services.kvcache.spans import NO_SPANS, IndivisibleSpans
from transom.services.kvcache.tiers import Entry
from transom.services.kvcache.tree import PrefixTree

Fetched = Mapping[Entry, bytes]
"""The blocks that have been read from disk for a sequence."""


class Source(NamedTuple):
    """Where the KV for one of a sequence's first blocks is to come from.

    key    block      is_shared
    set    set        True        The device has it, and the sequence uses that very block.
    set    set        False       The device has it, but the sequence will write to it, and so takes a copy.
    set    NO_BLOCK   False       It is copied from the host or the disk.
    None   NO_BLOCK   False       It is missing here, and a peer is to send it.
    """

    key: bytes | None
    block: int = NO_BLOCK
    is_shared: bool = False


@dataclass
class Plan:
    """How a sequence would start. A plan is valid only until the cache next changes."""

    keys: Keys
    tokens: int
    """How many tokens need not be computed, at once or after a peer has sent the missing blocks."""
    needed_from: int
    """The caller needs the windows at this length, and at all greater ones, to be in real blocks."""
    fetched: Fetched
    positions: list[range]
    """For each group, the positions of the blocks that the sequence starts with."""
    indivisible: IndivisibleSpans = NO_SPANS
    sources: list[list[Source]] = field(default_factory=list)
    """For each group, a source for each of those positions."""
    pages: int = 0
    """How many of the arena's available pages it takes to start."""
    borrowed_pages: int = 0
    """How many of those are only copied from, and are available again at once."""
    on_disk: list[Entry] = field(default_factory=list)
    """The blocks that only the disk has. They must be in `fetched` for the plan to be carried out."""

    @property
    def missing(self) -> list[list[int]]:
        """For each group, the positions of the blocks that a peer is to send."""
        return [
            [position for position, source in zip(positions, sources, strict=True) if source.key is None]
            for positions, sources in zip(self.positions, self.sources, strict=True)
        ]


@dataclass
class _KeysInMemory:
    """The keys of a group's blocks that can be used without waiting: on the device, on the host, or fetched."""

    group: int
    tiers_of: dict[bytes, int]
    fetched: Fetched

    def __contains__(self, key: object) -> bool:
        tier_mask = self.tiers_of.get(key, 0)  # type: ignore[call-overload]
        if tier_mask == Tier.DISK:
            return (self.group, key) in self.fetched
        return bool(tier_mask)


class Planner:
    """Makes plans from what the cache has at this moment.

    Where a method takes `fetched`, a block that only the disk has counts as cached if it is in there. With None all
    such blocks count, which is how the scheduler learns what is worth fetching. matching.py explains `is_estimate`.
    """

    def __init__(
        self, layout: Layout, arena: Arena, directory: Directory, tree: PrefixTree, has_lower_tiers: bool
    ) -> None:
        self._layout = layout
        self._specs = [group.spec for group in layout.groups]
        self._can_rewind = not layout.fixed_groups
        self._arena = arena
        self._directory = directory
        self._tree = tree
        self._has_lower_tiers = has_lower_tiers

    def match(
        self,
        keys: Keys,
        limit: int,
        fetched: Fetched | None,
        indivisible: IndivisibleSpans = NO_SPANS,
        is_estimate: bool = False,
    ) -> Hit:
        """Find the longest cached prefix of at most `limit` tokens that does not end inside a span."""
        cached = self._cached_keys(fetched)
        partial_matches = self._partial_matches if self._can_rewind else partial_matches_by_key
        while True:
            hit = longest_hit(keys, limit, self._specs, cached, partial_matches, is_estimate)
            limit = indivisible.round_down(hit.tokens)
            if limit == hit.tokens:
                return hit

    def received_tokens(self, keys: Keys) -> int:
        """How many of a sequence's tokens, in whole blocks, a peer is known to have computed for an earlier one."""
        if not self._tree.received_keys:
            return 0
        whole_blocks = (len(keys.tokens) - 1) // keys.tokens_per_block
        return count_leading_blocks(keys, self._tree.received_keys, whole_blocks) * keys.tokens_per_block

    def plan_resume(
        self,
        keys: Keys,
        limit: int,
        fetched: Fetched | None,
        needed_from: int,
        indivisible: IndivisibleSpans = NO_SPANS,
        is_estimate: bool = False,
    ) -> Plan:
        """Plan to start on the longest cached prefix that is no longer than `limit` or `needed_from`."""
        limit = min(limit, needed_from)
        while True:
            hit = self.match(keys, limit, fetched, indivisible, is_estimate)
            plan = Plan(keys, hit.tokens, needed_from, fetched or {}, self._layout.live_blocks(hit.tokens), indivisible)
            last_key = keys.prefix_key(hit.tokens) if hit.partial_key is None else hit.partial_key
            self._find_sources(plan, self._cached_keys(fetched), last_key)
            if plan.pages <= self._arena.page_count:
                return plan
            # The copy of the last block would never fit beside its source, so do without that block.
            limit = hit.tokens - (hit.tokens % self._layout.tokens_per_block or 1)

    def plan_receive(
        self,
        keys: Keys,
        positions: list[range],
        tokens: int | None = None,
        needed_from: int | None = None,
        indivisible: IndivisibleSpans = NO_SPANS,
    ) -> Plan:
        """Plan to start with the given blocks, of which a peer sends those that are not cached here.

        They are for the first `tokens` tokens, or by default for all but the last. Each cached block counts by itself,
        even if the rest of its window is missing. A state is always sent.
        """
        if tokens is None:
            tokens = len(keys.tokens) - 1
        plan = Plan(keys, tokens, needed_from or tokens, {}, positions, indivisible)
        self._find_sources(plan, self._cached_keys(fetched={}), last_key=None)
        return plan

    def _cached_keys(self, fetched: Fetched | None) -> list[Container[bytes]]:
        if fetched is None or not self._has_lower_tiers:
            return list(self._directory.tiers_of)
        return [_KeysInMemory(group, tiers_of, fetched) for group, tiers_of in enumerate(self._directory.tiers_of)]

    def _partial_matches(self, keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
        yield from self._tree.partial_matches(keys, position)
        if self._has_lower_tiers:
            # The lower tiers keep no tokens, so there a part of a block is found only if it is all that the block has.
            yield from partial_matches_by_key(keys, position)

    def _find_sources(self, plan: Plan, cached: list[Container[bytes]], last_key: bytes | None) -> None:
        """Complete a plan with a source for each of its positions, and with what those cost.

        `last_key` names the source of the block that the sequence will go on to write, if it has one here.
        """
        for group, positions in enumerate(plan.positions):
            # The sequence will write to the rest of a partial block, and overwrite a state, so it can share neither.
            can_rewind = self._specs[group].can_rewind
            whole_blocks = plan.tokens // self._layout.tokens_per_block if can_rewind else positions.start
            whole_keys = plan.keys.block_keys(positions.start, whole_blocks)
            block_keys = [key if key in cached[group] else None for key in whole_keys]
            block_keys.append(last_key)  # left over if all its blocks are whole

            sources = []
            for position, key in zip(positions, block_keys, strict=False):
                block = NO_BLOCK if key is None else self._tree.block_of(group, key)
                is_shared = block != NO_BLOCK and position < whole_blocks
                sources.append(Source(key, block, is_shared))
            plan.sources.append(sources)
            self._add_costs(plan, group, sources)

    def _add_costs(self, plan: Plan, group: int, sources: list[Source]) -> None:
        pages_per_block = self._layout.groups[group].pages_per_block
        for key, block, is_shared in sources:
            if not is_shared:
                plan.pages += pages_per_block
            if block == NO_BLOCK:
                if key is not None and self._directory.tiers_of[group][key] == Tier.DISK:
                    plan.on_disk.append(Entry(group, key))
            elif self._arena.ref_counts[block] == 0:
                # A cached block counts as available, and stops doing so while the sequence has a reference to it.
                plan.pages += pages_per_block
                if not is_shared:
                    plan.borrowed_pages += pages_per_block
