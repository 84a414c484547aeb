"""How KV is cut into slices, so that workers with different numbers of ranks or block sizes can pair.

A slice lies within one page of one rank on either side. Here a sender with 2 ranks and blocks of 4 tokens fills one
page of a receiver with 1 rank and blocks of 8. The model has 4 KV heads.

    sender           tokens 0-3    tokens 4-7         receiver       tokens 0-7
                    +---------+   +---------+                   +---------+---------+
    rank 0, h0 h1   | slice 0 |   | slice 2 |             h0 h1 | slice 0 : slice 2 |
                    +---------+   +---------+    -->            + - - - - + - - - - +
    rank 1, h2 h3   | slice 1 |   | slice 3 |             h2 h3 | slice 1 : slice 3 |
                    +---------+   +---------+                   +---------+---------+

Between equal layouts every slice is a whole page. `plan` numbers the slices of a transfer.
"""

from math import gcd
from typing import NamedTuple

MOST_RANKS = 256


class Pairing(NamedTuple):
    """Some heads, on their way from one rank to another."""

    heads: range
    sender: int
    receiver: int


class Sharding(NamedTuple):
    """How a worker holds KV. Ranks split the heads; where there are fewer heads than ranks, neighbours have copies."""

    kv_heads: int
    ranks: int
    tokens_per_block: int

    def fault(self) -> str | None:
        """Say why no worker can have this sharding, if none can. A peer's numbers are checked with it."""
        is_power_of_two = self.tokens_per_block.bit_count() == 1
        if self.tokens_per_block < 4 or not is_power_of_two:
            return f"tokens_per_block is {self.tokens_per_block}, which is not a power of two from 4 up"
        divides_evenly = self.kv_heads % self.ranks == 0 or self.ranks % self.kv_heads == 0
        if self.ranks > MOST_RANKS or not divides_evenly:
            return f"{self.ranks} ranks cannot share {self.kv_heads} KV heads"
        return None

    def heads_of(self, rank: int) -> range:
        first = rank * self.kv_heads // self.ranks
        return range(first, first + max(1, self.kv_heads // self.ranks))


def pair_ranks(sender: Sharding, receiver: Sharding) -> list[Pairing]:
    """List which heads go from which of the sender's ranks to which of the receiver's. All have equally many."""
    slice_heads = gcd(len(sender.heads_of(0)), len(receiver.heads_of(0)))
    copies = max(1, sender.ranks // sender.kv_heads)
    pairings = []
    for receiving_rank in range(receiver.ranks):
        for head in receiver.heads_of(receiving_rank)[::slice_heads]:
            first_holder = head * sender.ranks // sender.kv_heads
            # Copies of a head take turns, so that they share the work.
            sending_rank = first_holder + receiving_rank % copies
            pairings.append(Pairing(range(head, head + slice_heads), sending_rank, receiving_rank))
    return pairings
