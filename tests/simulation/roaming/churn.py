"""What an operator does to a running fleet."""

LAST_CHANGE_AT = 4.0


def add_change(world):
    """Most often it waits a little for a stream that has time to move, and concerns that one's worker."""
    clock, pick = world.clock, world.clock.random.choice
    young = [each for each in world.clients if each.connection and 0 < len(each.tokens) < each.request.max_tokens - 12]
    if not young and clock.now < LAST_CHANGE_AT and clock.random.random() < 0.9:
        clock.after(0.05, add_change, world)
        return
    member = pick(6 * [client.connection.placement.generation for client in young] + world.fleet.members)
    worker = world.workers[member]
    if worker.is_dead or worker.is_draining or worker.shape.is_earlier_release:
        return
    match pick(["drain", "role", "role", "reset"]):
        case "drain":
            world.drain(member, pick([0, 30, 30]), on_exit=lambda: clock.after(pick([0.3, 2.5]), world.start, member))
        case "role" if worker.shape.can_change_role:
            usual = world.roles_at_start[member]
            world.change_role(member, "generation" if usual == "context" else "context")
            clock.after(pick([0.02, 1, 3]), _change_back, world, member, worker)
        case "reset":
            worker.do(worker.reset_cache)


def _change_back(world, member, worker):
    if world.workers[member] is worker:
        world.change_role(member, world.roles_at_start[member])
