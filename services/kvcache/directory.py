"""Which tiers have each block, and the numbered events that tell readers of changes."""

from collections import deque
from enum import IntEnum
from itertools import islice
from typing import Literal, NamedTuple

BUFFERED_EVENTS = 1 << 16


class Tier(IntEnum):
    """Each is a bit, and a lower one is faster."""

    DEVICE = 1
    HOST = 2
    DISK = 4


class Event(NamedTuple):
    kind: Literal["stored", "removed", "moved"]
    group: int
    key: bytes
    tier: Tier
    """The fastest that has the block; for a removal, the last that had it."""


def fastest(tiers: int) -> Tier:
    return Tier.DEVICE if tiers & 1 else Tier.HOST if tiers & 2 else Tier.DISK


class Directory:
    def __init__(self, groups: int, buffered_events: int = BUFFERED_EVENTS) -> None:
        self.tiers_of: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self.counts = [dict.fromkeys(Tier, 0) for _ in range(groups)]
        self.next_event = 0
        self._events: deque[Event] = deque(maxlen=buffered_events)

    def add(self, group: int, key: bytes, tier: Tier) -> None:
        before = self.tiers_of[group].get(key, 0)
        self.tiers_of[group][key] = before | tier
        self.counts[group][tier] += 1
        if not before or tier < fastest(before):
            self._note(Event("moved" if before else "stored", group, key, tier))

    def remove(self, group: int, key: bytes, tier: Tier) -> None:
        self.counts[group][tier] -= 1
        if left := self.tiers_of[group].pop(key) ^ tier:
            self.tiers_of[group][key] = left
            if tier < fastest(left):
                self._note(Event("moved", group, key, fastest(left)))
        else:
            self._note(Event("removed", group, key, tier))

    def events_from(self, number: int) -> list[Event] | None:
        """None if the reader is too far behind, and must start again from a snapshot."""
        count = self.next_event - number
        return list(islice(reversed(self._events), count))[::-1] if 0 <= count <= len(self._events) else None

    def snapshot(self) -> list[Event]:
        return [
            Event("stored", group, key, fastest(tiers))
            for group, blocks in enumerate(self.tiers_of)
            for key, tiers in blocks.items()
        ]

    def _note(self, event: Event) -> None:
        self._events.append(event)
        self.next_event += 1
