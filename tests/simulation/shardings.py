"""Workers of several ranks in the random fleets: their layouts, and the faults that strike one rank alone."""

from dataclasses import replace
from functools import partial

from transom.kvcache import Layout
from transom.transceiver.cache_specs import KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

MOST_RANKS = 8
BLOCK_SIZES = (4, 4, 8)


def deepened(random, layout):
    """The caches of a model like the layout's, with enough layers and heads to be cut in many ways."""
    heads = random.choice([1, 2, 4])
    is_latent = heads == 1 and random.random() < 0.5
    caches = []
    for slot in layout.slots:
        spec = slot and layout.groups[slot.group].spec
        if isinstance(spec, KvSpec):
            spec = replace(spec, heads=heads, is_latent=is_latent)
        elif isinstance(spec, StateSpec):
            spec = replace(spec, heads=2)
        caches.append(spec)
    return (caches * 4)[: max(len(caches), random.randint(4, 6))]


def random_layout(random, caches, role):
    while True:
        stages = random.choice([1, 2, 2, 3, 4])
        sharding = Sharding(
            tensor_ranks=random.choice([1, 1, 2, 4]),
            tokens_per_block=random.choice(BLOCK_SIZES),
            context_ranks=random.choice([1, 2, 4]) if role == "generation" else 1,
            stage_starts=(0, *sorted(random.sample(range(1, len(caches)), stages - 1))),
        )
        if sharding.ranks <= MOST_RANKS:
            return Layout.for_sharding(caches, sharding, 1)


def largest_block_bytes(caches):
    """In any random layout. No slice is larger."""
    return max(group.used_bytes for group in Layout.for_sharding(caches, Sharding(1, max(BLOCK_SIZES)), 1).groups)


def add_rank_fault(world):
    clock, network = world.clock, world.network
    pick = clock.random.choice
    member = pick(world.fleet.members)
    worker, seconds = world.workers[member], pick([0.3, 3.0, 6.0])
    if worker.is_dead or worker.is_frozen or worker.has_lost_a_rank or len(worker.addresses) == 1:
        return
    own = network.links[pick(worker.addresses)]
    match pick(["kill", "cut", "freeze under pages", "break under pages"]):
        case "kill":
            seconds_to_notice = pick([0.01, 0.5])
            world.kill_rank(member, own.rank, seconds_to_notice)
            clock.after(seconds_to_notice + seconds, world.start, member)
        case "cut":
            network.cut.add(own.address)
            clock.after(seconds, network.cut.discard, own.address)
        case "freeze under pages":
            own.before_next_pages[:] = [partial(own.freeze, seconds)]
        case "break under pages":
            own.before_next_pages[:] = [partial(_break_connections, network, own)]


def _break_connections(network, own):
    """Each end notices in its own time."""
    for other in network.links.values():
        if other.worker is not own.worker and not other.is_dead:
            own.turn_after(network.clock.latency(), own.disconnect, other.address, "the connection broke")
            other.turn_after(network.clock.latency(), other.disconnect, own.address, "the connection broke")
