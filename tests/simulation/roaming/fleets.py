"""Each seed mixes the ingredients of the other seeds by chance, and adds what makes streams and prefixes move."""

from dataclasses import replace
from functools import partial

from simulation.fleets import ADAPTERS, CACHES, least_pages, random_shape
from simulation.store import Store
from simulation.world import World

LONGEST = 64
SHARE_OF_EARLIER_RELEASE = 0.15


def roaming_world(clock):
    random, pick = clock.random, clock.random.choice
    mixes_precisions, is_sharded, has_drafters = (random.random() < 0.3 for _ in range(3))
    shape = random_shape(clock, mixes_precisions, pick(CACHES), is_sharded, has_drafters, LONGEST)
    shape.adapters, shape.adapter_slots = pick([(), (), ADAPTERS]), pick([1, 2])
    shape.cache_options["retention_share"] = pick([0, 0.1, 0.5, 0.9])
    if random.random() < 0.5:
        shape.reshape = partial(_with_unequal_pool, random, shape.reshape)
    shape.reshape = partial(_with_release, random, shape.reshape, pick([0, 0, SHARE_OF_EARLIER_RELEASE]))
    if mixes_precisions and random.random() < 0.5:  # Streams and prefixes move only between pools of one type.
        shape.choose_precision = partial(pick, [shape.choose_precision() for _ in range(2)])
    if shape.cache_options["reuse"] and random.random() < 0.5:
        shape.store = Store(clock)
    policy = pick(["cache", "cache", "least-load", "round-robin"])
    contexts, generations = pick([(0, 2), (0, 3), (1, 2), (1, 3), (1, 3), (2, 2), (2, 2), (2, 1)])
    max_local_prefill, loss_rate = pick([0, 0, 9, "auto"]), pick([0, 0, 0.003, 0.02])
    peer_reads = pick(["auto", "auto", "always", "never"])
    return World(clock, shape, contexts, generations, policy, max_local_prefill, loss_rate, peer_reads)


def _with_unequal_pool(random, reshape, shape, role):
    """A full pool is relieved only by one that has ample room."""
    own = reshape(shape, role)
    return replace(own, pages=least_pages(own, own.layout) * random.choice([1, 4]))


def _with_release(random, reshape, share_of_earlier_release, shape, role):
    if random.random() < share_of_earlier_release:
        return replace(reshape(shape, role), is_earlier_release=True, store=None)
    own = reshape(shape, "generation")
    if own.layout.sharding.degrees.context == 1 and random.random() < 0.8:
        return replace(own, can_change_role=True)
    return own if role == "generation" else reshape(shape, role)
