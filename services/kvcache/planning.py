"""Works out what a sequence would start with, and what that would cost, without changing anything."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.matching import Hit, exact_endings, longest_hit
from transom.services.kvcache.tiers import Entry
from transom.services.kvcache.tree import PrefixTree

Fetched = Mapping[Entry, bytes]


class Source(NamedTuple):
    """Where a block's KV is. Without a key it is nowhere here, and a peer is to send it."""

    key: bytes | None
    block: int = NO_BLOCK
    """On the device."""
    is_shared: bool = False


@dataclass
class Plan:
    """It holds only until the cache next changes."""

    keys: Keys
    tokens: int
    """How many need not be computed, now or once a peer has sent the rest."""
    needed_from: int
    fetched: Fetched
    positions: list[range] = field(default_factory=list)
    sources: list[list[Source]] = field(default_factory=list)
    pages: int = 0
    """How many pages opening takes of those available."""
    borrowed_pages: int = 0
    """Those of them that are only copied from, and come back at once."""
    on_disk: list[Entry] = field(default_factory=list)

    @property
    def missing(self) -> list[list[int]]:
        return [
            [position for position, source in zip(positions, sources, strict=True) if source.key is None]
            for positions, sources in zip(self.positions, self.sources, strict=True)
        ]


@dataclass
class _AtHand:
    """A group's blocks, less those that only the disk has and that have not been read."""

    group: int
    tiers_of: dict[bytes, int]
    fetched: Fetched

    def __contains__(self, key: object) -> bool:
        tiers = self.tiers_of.get(key, 0)  # type: ignore[call-overload]
        return (self.group, key) in self.fetched if tiers == Tier.DISK else bool(tiers)


class Planner:
    def __init__(self, layout: Layout, arena: Arena, directory: Directory, tree: PrefixTree, has_tiers: bool) -> None:
        self._layout, self._arena, self._directory, self._tree = layout, arena, directory, tree
        self._has_tiers = has_tiers

    def match(self, keys: Keys, limit: int, fetched: Fetched | None) -> Hit:
        """With `fetched` None, whatever is on disk counts."""
        return longest_hit(
            keys, limit, [group.window for group in self._layout.groups], self._held(fetched), self._endings
        )

    def resuming(self, keys: Keys, limit: int, fetched: Fetched | None, needed_from: int) -> Plan:
        hit = self.match(keys, min(limit, needed_from), fetched)
        plan = Plan(keys, hit.tokens, needed_from, fetched or {})
        plan = self._filled(plan, self._layout.live_blocks(hit.tokens), self._held(fetched), hit.partial_key)
        if plan.pages <= self._arena.page_count:
            return plan
        # The copy of a partial block would never fit beside its source.
        return self.resuming(keys, hit.tokens - hit.tokens % self._layout.tokens_per_block, fetched, needed_from)

    def receiving(self, keys: Keys, positions: list[range]) -> Plan:
        """For the given blocks of all but the last token. A window need not be whole for its blocks to count."""
        tokens = len(keys.tokens) - 1
        return self._filled(Plan(keys, tokens, tokens, {}), positions, self._held({}), None)

    def _held(self, fetched: Fetched | None) -> list[Container[bytes]]:
        if fetched is None or not self._has_tiers:
            return list(self._directory.tiers_of)
        return [_AtHand(group, tiers_of, fetched) for group, tiers_of in enumerate(self._directory.tiers_of)]

    def _endings(self, keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
        # The lower tiers keep no tokens, so there a part of a block is found only if it is all that the block has.
        return chain(self._tree.endings(keys, position), exact_endings(keys, position) if self._has_tiers else ())

    def _filled(self, plan: Plan, positions: list[range], held: list[Container[bytes]], partial: bytes | None) -> Plan:
        whole, plan.positions = plan.tokens // self._layout.tokens_per_block, positions
        for group, some in enumerate(positions):
            size, sources = self._layout.groups[group].pages_per_block, []
            keys = [key if key in held[group] else None for key in plan.keys.whole(some.start, whole)]
            for position, key in zip(some, [*keys, partial], strict=False):
                block = node.blocks[group] if key and (node := self._tree.nodes.get(key)) else NO_BLOCK
                # A block that will be written to is copied.
                sources.append(source := Source(key, block, block != NO_BLOCK and position < whole))
                is_idle = block != NO_BLOCK and not self._arena.holders[block]
                plan.pages += size * (is_idle + (not source.is_shared))
                plan.borrowed_pages += size * (is_idle and not source.is_shared)
                if key and self._directory.tiers_of[group][key] == Tier.DISK:
                    plan.on_disk.append(Entry(group, key))
            plan.sources.append(sources)
        return plan
