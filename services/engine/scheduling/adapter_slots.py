"""Decides which adapters are on the device. It does no I/O: the copies are made by the next step.

A sequence holds its adapter's slot for as long as it holds blocks. An adapter that has no slot takes the one that has
been without sequences for longest. Each rank runs steps in order, so a slot may be handed on while a step that reads
it is still in flight.

Slots cannot deadlock the two roles. A generation worker's sequence holds its slot while it waits for a context worker,
but one that holds a slot there waits for no other slot: its receiver already has all that it needs.
"""

from collections import OrderedDict
from typing import NamedTuple

from transom.services.models.adapters.adapter import Adapter


class PageIn(NamedTuple):
    slot: int
    adapter: Adapter


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.page_ins = 0
        self.sequences = 0
        """How many hold a slot."""
        self._loaded: dict[bytes, Adapter] = {}
        self._slot_of: dict[bytes, int] = {}
        self._held: OrderedDict[int, bytes | None] = OrderedDict.fromkeys(range(count))
        """The digest in each slot, least recently used first."""
        self._users = [0] * count
        self._pending: dict[int, Adapter] = {}

    # What new requests may ask for

    def add(self, adapter: Adapter) -> None:
        self._loaded.setdefault(adapter.digest, adapter)

    def remove(self, digest: bytes) -> None:
        """A sequence has its adapter by reference, and so keeps it to its end."""
        self._loaded.pop(digest, None)

    def find(self, digest: bytes) -> Adapter | None:
        return self._loaded.get(digest)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._loaded

    @property
    def in_slots(self) -> list[bytes]:
        return [digest for digest in self._slot_of if digest in self._loaded]

    # For admission

    def has_slot_for(self, adapter: Adapter, kept_for: Adapter | None = None) -> bool:
        """If `kept_for` has no slot, the one with the fewest sequences is closed to others, so that it drains."""
        return self._choose(adapter, kept_for) is not None

    def acquire(self, adapter: Adapter) -> None:
        """`has_slot_for` must have allowed it. That holds even if a preemption has since closed another slot."""
        slot = self._choose(adapter, kept_for=None)
        assert slot is not None
        evicted = self._held[slot]
        if evicted != adapter.digest:
            if evicted is not None:
                del self._slot_of[evicted]
            self._held[slot] = adapter.digest
            self._slot_of[adapter.digest] = slot
            self._pending[slot] = adapter
        self._users[slot] += 1
        self.sequences += 1

    def release(self, adapter: Adapter) -> None:
        slot = self.slot_of(adapter)
        self._users[slot] -= 1
        self.sequences -= 1
        self._held.move_to_end(slot)

    def _choose(self, adapter: Adapter, kept_for: Adapter | None) -> int | None:
        closed = None
        if kept_for is not None and kept_for.digest != adapter.digest and kept_for.digest not in self._slot_of:
            closed = self._users.index(min(self._users))
        own = self._slot_of.get(adapter.digest)
        if own is not None:
            return None if own == closed else own
        return next((slot for slot in self._held if not self._users[slot] and slot != closed), None)

    # For steps

    def slot_of(self, adapter: Adapter) -> int:
        return self._slot_of[adapter.digest]

    def take_page_ins(self) -> tuple[PageIn, ...]:
        page_ins = tuple(PageIn(*each) for each in self._pending.items())
        self._pending.clear()
        self.page_ins += len(page_ins)
        return page_ins
