"""Records which tiers have each block, and keeps a numbered log of the changes.

The planner looks prefixes up here. A router follows the log, to know what each worker has cached.
"""

from collections import deque
from enum import IntEnum
from itertools import islice
from typing import Literal, NamedTuple

BUFFERED_EVENTS = 1 << 16


class Tier(IntEnum):
    """Where a block is stored. A lower value is faster, and each is one bit, so a set of tiers is a bit mask."""

    DEVICE = 1
    HOST = 2
    DISK = 4


class Event(NamedTuple):
    """A block has entered the cache, has left it, or has a different fastest tier."""

    kind: Literal["stored", "removed", "moved"]
    group: int
    key: bytes
    tier: Tier
    """The fastest tier that has the block. For a removal, the last one that had it."""


_FASTEST_IN_MASK = {mask: min(tier for tier in Tier if tier & mask) for mask in range(1, sum(Tier) + 1)}


def fastest(tier_mask: int) -> Tier:
    return _FASTEST_IN_MASK[tier_mask]


class Directory:
    """The index of all cached blocks. The prefix tree and the lower tiers report to it what they gain and lose."""

    def __init__(self, groups: int, buffered_events: int = BUFFERED_EVENTS) -> None:
        self.tiers_of: list[dict[bytes, int]] = [{} for _ in range(groups)]
        """For each group, a mask of tiers by block key."""
        self.counts = [dict.fromkeys(Tier, 0) for _ in range(groups)]
        """For each group, how many blocks each tier has."""
        self.next_event = 0
        self._events: deque[Event] = deque(maxlen=buffered_events)

    def add(self, group: int, key: bytes, tier: Tier) -> None:
        other_tiers = self.tiers_of[group].get(key, 0)
        self.tiers_of[group][key] = other_tiers | tier
        self.counts[group][tier] += 1
        if not other_tiers:
            self._log(Event("stored", group, key, tier))
        elif tier < fastest(other_tiers):
            self._log(Event("moved", group, key, tier))

    def remove(self, group: int, key: bytes, tier: Tier) -> None:
        self.counts[group][tier] -= 1
        other_tiers = self.tiers_of[group].pop(key) ^ tier
        if not other_tiers:
            self._log(Event("removed", group, key, tier))
            return
        self.tiers_of[group][key] = other_tiers
        if tier < fastest(other_tiers):
            self._log(Event("moved", group, key, fastest(other_tiers)))

    def events_from(self, number: int) -> list[Event] | None:
        """The events from `number` on. None if the log does not cover it, and the reader needs a snapshot."""
        count = self.next_event - number
        if not 0 <= count <= len(self._events):
            return None
        newest_first = list(islice(reversed(self._events), count))
        return newest_first[::-1]

    def snapshot(self) -> list[Event]:
        """All that is cached, as the events that would bring a new reader up to date."""
        return [
            Event("stored", group, key, fastest(tier_mask))
            for group, blocks in enumerate(self.tiers_of)
            for key, tier_mask in blocks.items()
        ]

    def _log(self, event: Event) -> None:
        self._events.append(event)
        self.next_event += 1
