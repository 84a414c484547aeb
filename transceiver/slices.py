"""How KV is cut into slices, so that any two shardings of a model can pair.

A slice lies within one block of one rank on either side. Here a sender with 2 ranks and blocks of 4 tokens fills one
page of a receiver with 1 rank and blocks of 8. The model has 4 KV heads.

    sender           tokens 0-3    tokens 4-7         receiver       tokens 0-7
                    +---------+   +---------+                   +---------+---------+
    rank 0, h0 h1   | slice 0 |   | slice 2 |             h0 h1 | slice 0 : slice 2 |
                    +---------+   +---------+    -->            + - - - - + - - - - +
    rank 1, h2 h3   | slice 1 |   | slice 3 |             h2 h3 | slice 1 : slice 3 |
                    +---------+   +---------+                   +---------+---------+

Stages and stripes cut it two more ways. Two ranks exchange the caches, heads and tokens that both have:

    cache        0   1   2   3   4   5          token        0   1   2   3   4   5   6   7
    sender     [   0   |   1   |   2   ]        sender     [   0   |   1   |   0   |   1   ]   2 stripes, blocks of 4
    receiver   [     0     |     1     ]        receiver   [       0       |       1       ]   2 stripes, blocks of 8
    pairings   [ 0>0   |1>0|1>1|  2>1  ]        pairings   [  0>0  |  1>0  |  0>1  |  1>1  ]

Between equal layouts of one shape every slice is a whole page. `parts` has the slices of other layouts, and `plan`
numbers the slices of a transfer.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import gcd
from typing import NamedTuple

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.sharding import Place, Sharding
from transom.transceiver.stretches import Comb


class End(NamedTuple):
    """One rank of a pairing, and where the pairing starts among that rank's own caches of the group and its heads."""

    rank: int
    stage: int
    first_cache: int
    first_head: int


class Pairing(NamedTuple):
    """Some of a group's caches, heads and tokens, on their way from one rank to another."""

    sender: End
    receiver: End
    caches: int
    heads: int
    """All of a group's pairings have equally many."""
    tokens: Comb


class _SharedCaches(NamedTuple):
    sending_stage: int
    receiving_stage: int
    first_at_sender: int
    first_at_receiver: int
    caches: int


@lru_cache(maxsize=128)  # Every request asks, and a worker has few kinds of peer.
def pair_ranks(spec: CacheSpec, caches: tuple[int, ...], sender: Sharding, receiver: Sharding) -> Sequence[Pairing]:
    """List what goes from which rank to which. `caches` are those of the group, as indices among the model's."""
    slice_heads = gcd(sender.heads_per_rank(spec.heads), receiver.heads_per_rank(spec.heads))
    receiving_copies = max(1, receiver.tensor_ranks // spec.heads)
    degrees = sender.degrees
    pairings = []
    for shared, context in product(_shared_caches(caches, sender, receiver), range(receiver.context_ranks)):
        first_receiver = receiver.degrees.rank_at(Place(shared.receiving_stage, context, tensor=0))
        # The ranks that need one head take consecutive turns, so its copies share the work.
        first_turn = first_receiver // receiver.tensor_ranks * receiving_copies
        stripes = list(_shared_tokens(spec, sender, receiver, context))
        for tensor, (contexts, tokens) in product(range(receiver.tensor_ranks), stripes):
            receiving_rank = first_receiver + tensor
            needed = receiver.heads_of(receiving_rank, spec.heads)
            for head in needed[::slice_heads]:
                holders = sender.holders_of(head, spec.heads)
                which_context, which_holder = divmod(first_turn + tensor, len(holders))
                place = Place(shared.sending_stage, contexts[which_context % len(contexts)], holders[which_holder])
                sending_rank = degrees.rank_at(place)
                held = sender.heads_of(sending_rank, spec.heads)
                source = End(sending_rank, shared.sending_stage, shared.first_at_sender, head - held.start)
                target = End(receiving_rank, shared.receiving_stage, shared.first_at_receiver, head - needed.start)
                pairings.append(Pairing(source, target, shared.caches, slice_heads, tokens))
    return tuple(pairings)


def _shared_caches(caches: Sequence[int], sender: Sharding, receiver: Sharding) -> Iterator[_SharedCaches]:
    stages = product(enumerate(sender.by_stage(caches)), enumerate(receiver.by_stage(caches)))
    for (sending_stage, held), (receiving_stage, needed) in stages:
        shared = _overlap(held, needed)
        if shared:
            starts = shared.start - held.start, shared.start - needed.start
            yield _SharedCaches(sending_stage, receiving_stage, *starts, len(shared))


def _shared_tokens(spec: CacheSpec, sender: Sharding, receiver: Sharding, context: int) -> Iterator[tuple[range, Comb]]:
    """Split a receiving context rank's tokens by the sending context ranks that have them, or have copies of them."""
    stretch, period = sorted([sender.tokens_per_block, receiver.tokens_per_block])
    if not spec.is_cut_by_position:
        yield range(sender.context_ranks), Comb(stretch, period, range(stretch), range(period))
        return
    needed = _comb_of(receiver, spec, context, stretch, period)
    for sending_context in range(sender.context_ranks):
        held = _comb_of(sender, spec, sending_context, stretch, period)
        in_stretch = _overlap(held.in_stretch, needed.in_stretch)
        in_period = _overlap(held.in_period, needed.in_period)
        if in_stretch:
            yield range(sending_context, sending_context + 1), Comb(stretch, period, in_stretch, in_period)


def _comb_of(sharding: Sharding, spec: CacheSpec, context: int, stretch: int, period: int) -> Comb:
    """A context rank's stripes. Sizes are powers of two, so a stripe is within a stretch, or is some whole ones."""
    stripe = sharding.stripe_of(sharding.degrees.rank_at(Place(stage=0, context=context, tensor=0)), spec)
    first, tokens = stripe.start, len(stripe)
    in_stretch = range(first % stretch, first % stretch + min(tokens, stretch))
    if sharding.tokens_per_block < period:
        return Comb(stretch, period, in_stretch, range(period))
    first_stretch = first - first % stretch
    return Comb(stretch, period, in_stretch, range(first_stretch, first_stretch + max(tokens, stretch)))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
