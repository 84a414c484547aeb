"""`python -m simulation.faults FIRST_SEED [COUNT]`: small fleets under crashes, freezes, cuts, losses and cancels."""

from contextlib import nullcontext
from functools import partial

from simulation.clients import add_client, check_answer
from simulation.clock import Clock
from simulation.counts import count_happenings
from simulation.fleets import CACHES, random_shape, random_world
from simulation.roaming.chats import add_chat
from simulation.roaming.churn import add_change
from simulation.roaming.fleets import roaming_world
from simulation.roaming.reads import Reads
from simulation.roaming.stages import Migrations
from simulation.roaming.stores import add_store_fault, scaled_store
from simulation.shardings import add_rank_fault
from simulation.sweep import main
from simulation.worker import TIMEOUT
from simulation.world import WORKER_TIMEOUT

BUSY_SECONDS = 8.0
SEEDS_OF_A_KIND = 200
"""So many seeds have exact workers, and the next so many a mix of KV types. Both follow for each of `CACHES`."""
FIRST_SHARDED_SEED = 2 * SEEDS_OF_A_KIND * len(CACHES)
"""From here on, all those kinds come again with a random sharding for each worker."""
FIRST_DRAFTING_SEED = 2 * FIRST_SHARDED_SEED
"""From here on, everything so far comes again with workers that speculate, and in half the fleets with adapters."""
FIRST_ROAMING_SEED = 2 * FIRST_DRAFTING_SEED
"""From here on, streams and prefixes move between workers, among a random mix of everything so far."""
ROAMING_SECONDS = 1.5


def add_fault(world):
    clock, member = world.clock, world.clock.random.choice(world.fleet.members)
    worker, seconds = world.workers[member], clock.random.choice([0.3, 2.5, 6.0])
    if worker.is_dead or worker.is_frozen or worker.has_lost_a_rank:
        return
    match clock.random.choice(["kill", "freeze", "freeze", "cut", "freeze under pages"]):
        case "kill":
            world.kill(member)
            clock.after(seconds, world.start, member)
        case "freeze":
            world.freeze(member, seconds)
        case "freeze under pages":
            # A freeze at a random time seldom finds pages on their way, which is when it is most dangerous.
            # It is long enough for the sender to give up, and too short for the router to.
            seconds = (TIMEOUT + WORKER_TIMEOUT) / 2
            world.network.links[worker.address].before_next_pages[:] = [partial(world.freeze, member, seconds)]
        case "cut":
            world.network.cut.add(worker.address)
            clock.after(seconds, world.network.cut.discard, worker.address)


def simulate(seed):
    """Returns counts of what happened."""
    clock = Clock(seed)
    try:
        world = _plan(clock, seed) if seed < FIRST_ROAMING_SEED else _plan_roaming(clock)
        with scaled_store(clock.random) if world.shape.store else nullcontext():
            _run(world)
        for client in world.clients:
            check_answer(client)
        _check_rest(world)
    except Exception as error:
        error.add_note(f"At {clock.now:.3f} s. To replay it, in tests/: python -m simulation.faults {seed}")
        raise
    return count_happenings(world)


def _plan(clock, seed):
    kind, mixes_precisions = divmod(seed // SEEDS_OF_A_KIND, 2)
    is_sharded = seed % FIRST_DRAFTING_SEED >= FIRST_SHARDED_SEED
    shape = random_shape(clock, mixes_precisions, CACHES[kind % len(CACHES)], is_sharded, seed >= FIRST_DRAFTING_SEED)
    shape.is_earlier_release = True
    world = random_world(clock, shape)
    _scatter(world, add_client, 24)
    _scatter(world, add_fault, clock.random.randrange(7))
    _scatter(world, add_rank_fault, clock.random.randrange(5) if is_sharded else 0)
    return world


def _plan_roaming(clock):
    world = roaming_world(clock)
    reads = Reads(world)
    world.observers += [Migrations(world), reads]
    world.rewrite = reads.name_any_holder
    smallest = min(world.fleet.generations, key=lambda member: world.workers[member].shape.pages)
    _scatter(world, partial(add_chat, crowded=clock.random.choice([None, None, smallest])), 3, ROAMING_SECONDS / 4)
    clock.after(clock.random.uniform(0.5, 2) * ROAMING_SECONDS, add_chat, world)  # It finds the caches warm.
    _scatter(world, add_change, clock.random.randrange(4), ROAMING_SECONDS)
    _scatter(world, add_fault, clock.random.choice([0, 0, 0, 1, 2]), ROAMING_SECONDS)
    _scatter(world, add_rank_fault, clock.random.randrange(2), ROAMING_SECONDS)
    _scatter(world, add_store_fault, clock.random.randrange(4) if world.shape.store else 0, 2 * ROAMING_SECONDS)
    return world


def _scatter(world, event, times, seconds=BUSY_SECONDS):
    for _ in range(times):
        world.clock.after(world.clock.random.uniform(0, seconds), event, world)


def _run(world):
    clock = world.clock
    for _ in range(4):
        clock.run(BUSY_SECONDS / 4)
        for worker in world.workers.values():
            worker.audit()
    clock.run(600, until=lambda: clock.now > BUSY_SECONDS and all(client.endings for client in world.clients))
    clock.run(15)


def _check_rest(world):
    for member, worker in world.workers.items():
        worker.audit()
        arena = worker.engine.cache.arena
        assert arena.available_pages == arena.page_count, f"{member.address} has not drained"
        assert not (
            worker.engine.open_transfers
            or worker.engine.scheduler.waiting
            or worker.engine.adapters.sequences
            or member.requests
            or member.queued_tokens
            or member.has_trial
            or member.counts.moving_bytes.total
        )
        store = worker.engine.store
        assert not store or not (store.reader.held_bytes or store.writer.is_busy), "a job for the store has not ended"
    assert not world.fleet.fingerprints_on_trial


if __name__ == "__main__":
    main(simulate)
