"""Faults that are aimed at a transfer between two workers."""


def strike_worker(world, worker, how):
    """Returns whether the worker was in a state to be struck."""
    if worker.is_dead or worker.is_frozen or worker.has_lost_a_rank:
        return False
    pick = world.clock.random.choice
    member = next(member for member, each in world.workers.items() if each is worker)
    if how == "kill":
        world.kill(member, loses_outputs=pick([False, True]))
        world.clock.after(pick([0.3, 2.5]), world.start, member)
    elif how == "freeze":
        world.freeze(member, pick([0.3, 0.8, 3.0, 6.0]))
    else:
        worker.do(worker.reset_cache)
    return True


def strike_message(world, one, other, is_lost):
    """The one between two workers that is being sent, or else the next."""
    world.network.next_delays[frozenset([one.address, other.address])] = None if is_lost else random_delay(world)


def random_delay(world):
    return world.clock.random.choice([0.05, 0.6, 3.0])
