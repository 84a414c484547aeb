"""How KV is cut into slices, so that workers with different numbers of ranks or block sizes can pair.

A slice lies within one block of one rank on either side. Here a sender with 2 ranks and blocks of 4 tokens fills one
page of a receiver with 1 rank and blocks of 8. The model has 4 KV heads.

    sender           tokens 0-3    tokens 4-7         receiver       tokens 0-7
                    +---------+   +---------+                   +---------+---------+
    rank 0, h0 h1   | slice 0 |   | slice 2 |             h0 h1 | slice 0 : slice 2 |
                    +---------+   +---------+    -->            + - - - - + - - - - +
    rank 1, h2 h3   | slice 1 |   | slice 3 |             h2 h3 | slice 1 : slice 3 |
                    +---------+   +---------+                   +---------+---------+

Between equal layouts of one shape every slice is a whole page. `parts` has the slices of other layouts, and `plan`
numbers the slices of a transfer.
"""

from math import gcd
from typing import NamedTuple

from transom.transceiver.sharding import Sharding


class Pairing(NamedTuple):
    """Some heads, on their way from one rank to another."""

    heads: range
    sender: int
    receiver: int


def pair_ranks(heads: int, sender: Sharding, receiver: Sharding) -> list[Pairing]:
    """List which of a group's heads go from which rank to which. All pairings have equally many."""
    slice_heads = gcd(sender.heads_per_rank(heads), receiver.heads_per_rank(heads))
    copies = max(1, sender.ranks // heads)
    pairings = []
    for receiving_rank in range(receiver.ranks):
        for head in receiver.heads_of(receiving_rank, heads)[::slice_heads]:
            first_holder = head * sender.ranks // heads
            # Copies of a head take turns, so that they share the work.
            sending_rank = first_holder + receiving_rank % copies
            pairings.append(Pairing(range(head, head + slice_heads), sending_rank, receiving_rank))
    return pairings
