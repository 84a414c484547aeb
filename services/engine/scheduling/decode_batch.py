"""The sequences that are decoding, as arrays that are updated in place.

Each has a *slot*, which is its index in these arrays, and in those of the sampler. A plain decode step reads and
writes whole arrays. It looks at a single sequence only when that needs a new block, or fills or drops one.

With steps overlapped, a sequence is scheduled further than it is known:

    position       0   1   2   3   4   5
    tokens         a   b   c   d   ?           The running step samples token 4, and leaves it on the device.
    KV accepted    #   #   #                   accepted = 3: only this much may be reused.
    KV scheduled   #   #   #   #   #           scheduled = 5: the running step writes 3, and the next one 4.

If token 4 turns out to end the reply, the next step's work on it is thrown away.
"""

from array import array
from collections import deque
from itertools import count

import numpy as np
from numpy.typing import NDArray

from transom.services.engine.sequence import Sequence
from transom.services.kernels.batch import Indices

Slots = NDArray[np.int64]


def last_sample_of(slots: Slots) -> Slots:
    """What stands in a batch's tokens for the token that was last sampled in each slot, and is still on the device."""
    return ~slots


class DecodeBatch:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.sequences = np.empty(capacity, object)
        self.leases = np.empty(capacity, object)
        self.tenancies = np.zeros(capacity, np.int64)
        """A new number each time that a slot is taken, and 0 while it is free. It tells whether a result is stale."""
        self.inputs = np.zeros(capacity, np.int32)
        """The token to run next."""
        self.scheduled = np.zeros(capacity, np.int32)
        self.accepted = np.zeros(capacity, np.int32)
        """The lease's `written` is brought up to this only when the cache has something to do about it."""
        self.allocated = np.zeros(capacity, np.int32)
        """How many tokens the lease has blocks for."""
        self.final_lengths = np.zeros(capacity, np.int64)
        self._tenancy_numbers = count(1)
        self._arrivals = np.zeros(capacity, np.int64)
        self._tokens = np.empty(capacity, object)
        self._boundaries = np.zeros(capacity, np.int32)

    def join(self, sequence: Sequence) -> int:
        """Give a slot to a sequence whose prompt is scheduled up to its last token, with or without that one."""
        slot = int(self.tenancies.argmin())
        assert self.tenancies[slot] == 0, "admission keeps the running sequences within the capacity"
        sequence.slot = slot
        self.sequences[slot] = sequence
        self.leases[slot] = sequence.allocated
        self.tenancies[slot] = next(self._tenancy_numbers)
        self._arrivals[slot] = sequence.arrival
        self.inputs[slot] = sequence.tokens[-1]
        self.scheduled[slot] = sequence.scheduled_tokens
        # Every reply has a token, even one whose max_tokens is 0.
        self.final_lengths[slot] = max(sequence.final_length, len(sequence.tokens) + 1)
        self._tokens[slot] = sequence.tokens
        self.read_lease(slot)
        return slot

    def leave(self, slot: int) -> None:
        self.sequences[slot].slot = None
        self.sequences[slot] = self.leases[slot] = self._tokens[slot] = None
        self.tenancies[slot] = self.allocated[slot] = 0

    def read_lease(self, slot: int) -> None:
        """Catch up with what the cache manager has done to a slot's lease."""
        lease = self.leases[slot]
        self.accepted[slot] = lease.written
        self.allocated[slot] = lease.allocated_tokens
        self._boundaries[slot] = lease.next_boundary

    def runnable(self) -> Slots:
        """The slots whose last token is not scheduled yet, oldest first."""
        # Running the token at `scheduled` samples the one after it.
        has_tokens_left = self.scheduled + 1 < self.final_lengths
        slots = np.flatnonzero(has_tokens_left & (self.tenancies > 0))
        return slots[self._arrivals[slots].argsort()]

    def has_room(self, slots: Slots) -> NDArray[np.bool_]:
        """Whether each slot has a block for its next token. A free slot has not."""
        return self.scheduled[slots] < self.allocated[slots]

    def is_at_boundary(self, slots: Slots) -> NDArray[np.bool_]:
        """Whether the cache has to hear of each slot's accepted tokens, as when they fill a block."""
        return self.accepted[slots] >= self._boundaries[slots]

    def append_tokens(self, slots: Slots, tokens: Indices) -> None:
        """Add a token to each slot's sequence."""
        # A deque of no length runs the appends without a line of Python for each.
        deque(map(array.append, self._tokens[slots], tokens.tolist()), maxlen=0)
