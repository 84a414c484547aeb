"""The workers, and what can befall them."""

from collections import Counter
from itertools import count

from simulation.network import Network
from simulation.router import Client, Router
from simulation.shape import Shape
from simulation.worker import MODEL, Worker
from transom.proto.adapters import AdapterList
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing

__all__ = ["WORKER_TIMEOUT", "Client", "Shape", "World"]

WORKER_TIMEOUT = 4.0
DRAIN_NOTICE_SECONDS = 1.5


class Observer:
    """Hears of what workers do, at the moment that they do it. It must not call into them."""

    def __init__(self):
        self.counts = Counter()

    def on_submitted(self, connection): ...

    def on_output(self, connection, output): ...

    def on_action(self, worker, action): ...

    def on_step(self, worker, step): ...


class World:
    def __init__(
        self, clock, shape, contexts, generations, policy, max_local_prefill, loss_rate=0.0, peer_reads="auto"
    ):
        self.clock, self.shape, self.network = clock, shape, Network(clock, loss_rate)
        self.fleet = Fleet(MODEL)
        specs = [group.spec for group in shape.layout.groups]
        self.routing = Routing(self.fleet, specs, policy, max_local_prefill, peer_reads=peer_reads)
        self.router = Router(self)
        self.workers, self.clients, self._runs = {}, [], count()
        self.before_step = lambda member, step: None
        self.observers = []
        self.request_overrides = {}
        self.rewrite = lambda request, worker: request
        for role, number in (("context", contexts), ("generation", generations)):
            self.fleet.set_members(role, {f"{role}-{index}": "" for index in range(number)})
        self.roles_at_start = {member: member.role for member in self.fleet.members}
        for member in self.fleet.members:
            self.start(member)
            self.poll(member)
            clock.every(1.0, lambda member=member: self.poll(member))

    def ask(self, client, preferred=None):
        self.clients.append(client)
        self.router.ask(client, preferred)

    def cancel(self, client):
        self.router.cancel(client)

    def start(self, member):
        def before_step(step):
            for observer in self.observers:
                observer.on_step(worker, step)
            self.before_step(member, step)

        def before_action(action):
            for observer in self.observers:
                observer.on_action(worker, action)

        name = f"{member.address}-{next(self._runs)}"
        role = self.roles_at_start[member]
        worker = Worker(self.clock, self.network, name, role, self.shape.reshape(self.shape, role))
        worker.before_step = before_step
        worker.before_action = before_action
        self.workers[member] = worker

    def change_role(self, member, role):
        worker = self.workers[member]
        worker.do(worker.change_role, role)
        self.clock.after(self.clock.latency(), self.poll, member)

    def drain(self, member, timeout_seconds, on_exit=lambda: None):
        """SIGTERM. The worker exits once it has no work, or at the timeout."""

        def exit_when_done():
            worker.is_listening = False
            if worker.is_dead or worker.has_lost_a_rank:
                return
            if worker.has_work and self.clock.now < deadline:
                self.clock.after(0.1, worker.do, exit_when_done)
            else:
                self.kill(member)
                on_exit()

        worker, deadline = self.workers[member], self.clock.now + timeout_seconds
        worker.do(worker.drain)
        self.clock.after(DRAIN_NOTICE_SECONDS, worker.do, exit_when_done)

    def kill(self, member, loses_outputs=False):
        """With `loses_outputs`, what it has sent the router and is still on its way never arrives."""
        worker = self.workers[member]
        worker.is_dead, worker.is_frozen = True, False
        self.network.on_death(worker.addresses)
        for connection in self.router.connections_to(worker):
            if loses_outputs:
                self.router.lose(connection)
            else:
                self.router.deliver(connection, self.router.lose, connection)

    def kill_rank(self, member, rank, seconds_to_notice):
        """One rank dies, and the others run on for a while."""
        worker = self.workers[member]
        worker.has_lost_a_rank = True
        self.network.links[worker.addresses[rank]].has_died_alone = True
        self.network.on_death([worker.addresses[rank]])
        self.clock.after(seconds_to_notice, self.kill, member)

    def freeze(self, member, seconds):
        def give_up():
            if worker.is_frozen:
                self.fleet.on_failure(member, "silent")
                for connection in self.router.connections_to(worker):
                    self.router.lose(connection)
                self.clock.after(WORKER_TIMEOUT, give_up)

        worker = self.workers[member]
        worker.is_frozen = not worker.is_dead
        self.clock.after(seconds, worker.thaw)
        self.clock.after(WORKER_TIMEOUT, give_up)

    def poll(self, member):
        worker = self.workers[member]
        if worker.is_dead or not worker.is_listening:
            self.fleet.on_failure(member, "cannot connect")
        elif not worker.is_frozen:
            self.fleet.on_info(member, info := worker.engine.describe(worker.is_draining), self.clock.now)
            self.fleet.on_adapters(member, AdapterList(run=info.status.run, digests=worker.shape.adapters))
            directory, groups = worker.engine.cache.directory, worker.shape.layout.groups
            events = directory.events_from(member.next_event) if member.run == info.status.run else None
            listed = [
                (kind, groups[g].label, key) for kind, g, key, _ in (directory.snapshot() if events is None else events)
            ]
            member.on_events(info.status.run, directory.next_event, events is None, listed)
