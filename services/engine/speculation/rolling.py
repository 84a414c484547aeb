"""Rolling snapshots of a reply's recurrent state (kvcache/snapshots.py), on a worker that speculates.

A copy at the head of a step holds exactly what the step before has accepted. The host may not know that yet, so it asks
for a copy whenever the reply may have reached a new block, and tells the cache its length afterwards:

    device    | step 1, with drafts          | copy | step 2          |
    host        | build 2: ask for the copy  | apply 1: label it |
"""

import numpy as np

from transom.services.engine.scheduling.scheduler import Schedule, Scheduler
from transom.services.kvcache.lease import Lease


class RollingSnapshots:
    def __init__(self, scheduler: Scheduler) -> None:
        self._cache = scheduler.cache
        self._decoding = scheduler.decoding
        self._due_from = np.zeros(self._decoding.capacity, np.int32)
        self._unlabelled: dict[int, Lease] = {}
        """By slot."""

    def take(self, schedule: Schedule) -> None:
        """Ask for the copies that are due. Call it before the step's drafts count as scheduled."""
        decoding = self._decoding
        for sequence in schedule.joined:
            self._due_from[sequence.slot] = self._end_of_block(len(sequence.tokens) - 1)
        slots = schedule.sampled_slots[: len(schedule.decode_tokens)]
        for slot in slots[decoding.scheduled[slots] > self._due_from[slots]].tolist():
            most_tokens = int(decoding.scheduled[slot]) - 1
            self._due_from[slot] = self._end_of_block(most_tokens)
            self._cache.take_unlabelled_snapshot(decoding.leases[slot])
            if decoding.accepted[slot] == most_tokens:
                self._label(slot)
            else:
                self._unlabelled[slot] = decoding.leases[slot]

    def label(self) -> None:
        """Call it after each step is applied. No other was in flight when the copies were asked for."""
        for slot, lease in self._unlabelled.items():
            if lease is self._decoding.leases[slot]:
                self._label(slot)
        self._unlabelled.clear()

    def _label(self, slot: int) -> None:
        self._cache.label_snapshot(self._decoding.leases[slot], int(self._decoding.accepted[slot]))
        self._decoding.read_lease(slot)

    def _end_of_block(self, position: int) -> int:
        layout = self._cache.layout
        return layout.blocks_for(position + 1) * layout.tokens_per_block
