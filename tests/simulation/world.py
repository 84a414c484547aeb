"""The workers and a router. The router's HTTP is replaced; its fleet, routing and failover are real."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from simulation.drafts import Drafter
from simulation.models import Vision
from simulation.network import Network
from simulation.precision import Precision
from simulation.worker import MODEL, Worker
from transom.kvcache import Layout
from transom.proto.adapters import AdapterList
from transom.proto.generate import Failure, GenerateRequest, PromptScores
from transom.proto.tokens import token_buffer
from transom.services.router.fleet.client import VERDICT_SECONDS
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing

WORKER_TIMEOUT = 4.0


@dataclass
class Shape:
    layout: Layout
    pages: int
    longest: int
    tokens_per_step: int
    step_seconds: Callable[[int], float]
    cache_options: dict
    is_tracked: bool = True
    sequences: int = 16
    transfers: int = 4
    vision: Vision | None = None
    tiles_per_step: int = 2
    drafter: Drafter | None = None
    adapters: tuple[bytes, ...] = ()
    """The digests of those that every worker has."""
    adapter_slots: int = 1
    longest_reply: int = 12
    message_bytes: int | None = None
    """The largest message of pages, which must be the same for all workers. By default it has a few pages."""
    choose_precision: Callable[[], Precision] = Precision
    """Called each time that a worker starts."""
    reshape: Callable[["Shape", str], "Shape"] = lambda shape, role: shape
    """Likewise. It can give a worker a layout and a pool of its own."""


@dataclass(eq=False)
class Client:
    request: GenerateRequest
    on_end: Callable = lambda client: None
    is_slow: bool = False
    tokens: list = field(default_factory=list)
    scored: list = field(default_factory=list)
    endings: list = field(default_factory=list)
    losses: int = 0
    trials: int = 0
    pauses: int = 0
    failover: Failover | None = None
    connection: "Connection | None" = None

    @property
    def text(self):
        """The prompt, and the reply so far."""
        return [*token_buffer(self.request.prompt), *self.tokens]


@dataclass(eq=False)
class Connection:
    client: Client
    worker: Worker
    placement: object
    is_accepted: bool = False
    stream: object = None
    busy_until: float = 0.0


class World:
    def __init__(self, clock, shape, contexts, generations, policy, max_local_prefill, loss_rate=0.0):
        self.clock, self.shape, self.network = clock, shape, Network(clock, loss_rate)
        self.fleet = Fleet(MODEL)
        self.routing = Routing(self.fleet, [group.spec for group in shape.layout.groups], policy, max_local_prefill)
        self.workers, self.clients, self._runs = {}, [], count()
        self.before_step = lambda member, step: None
        self.request_overrides = {}
        for role, number in (("context", contexts), ("generation", generations)):
            self.fleet.set_members(role, {f"{role}-{index}": "" for index in range(number)})
        for member in self.fleet.members:
            self.start(member)
            self.poll(member)
            clock.every(1.0, lambda member=member: self.poll(member))

    def start(self, member):
        name = f"{member.address}-{next(self._runs)}"
        shape = self.shape.reshape(self.shape, member.role)
        self.workers[member] = Worker(self.clock, self.network, name, member.role, shape)
        self.workers[member].before_step = lambda step: self.before_step(member, step)

    def kill(self, member):
        worker = self.workers[member]
        worker.is_dead, worker.is_frozen = True, False
        self.network.on_death(worker.addresses)
        for connection in self._connections_to(worker):
            self._deliver(connection, self._lose, connection)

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
                for connection in self._connections_to(worker):
                    self._lose(connection)
                self.clock.after(WORKER_TIMEOUT, give_up)

        worker = self.workers[member]
        worker.is_frozen = not worker.is_dead
        self.clock.after(seconds, worker.thaw)
        self.clock.after(WORKER_TIMEOUT, give_up)

    def poll(self, member):
        worker = self.workers[member]
        if worker.is_dead:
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

    def ask(self, client, preferred=None):
        self.clients.append(client)
        client.failover = Failover(self.routing, client.request, preferred)
        self._attempt(client)

    def cancel(self, client):
        if not client.endings:
            self._end(client, "cancelled")

    def _connections_to(self, worker):
        return [each.connection for each in self.clients if each.connection and each.connection.worker is worker]

    def _attempt(self, client):
        if client.endings:
            return
        if client.failover.is_refused(self.clock.now):
            return self._end(client, "refused")
        if (placement := client.failover.next_attempt()) is None:
            return self.clock.after(0.1, self._attempt, client)
        client.trials += placement.request.trial_tokens > 0
        assert all(member.counts.trials.total <= 1 for member in (placement.generation, *placement.contexts))
        client.connection = connection = Connection(client, self.workers[placement.generation], placement)
        if connection.worker.is_dead:
            return self._lose(connection, Loss.NOT_SENT)

        def accept():
            request = placement.request.model_copy(update=self.request_overrides)
            self._deliver(connection, setattr, connection, "is_accepted", True)
            connection.stream = connection.worker.submit(
                request, lambda output: self._deliver(connection, self._take, client, output)
            )

        self.clock.after(0.001, connection.worker.do, accept)

    def _deliver(self, connection, action, *arguments):
        """In order, as on TCP, and only while the router has the connection open."""
        connection.busy_until = max(connection.busy_until + 1e-9, self.clock.now + self.clock.latency())
        self.clock.after(
            connection.busy_until - self.clock.now,
            lambda: connection.client.connection is connection and action(*arguments),
        )

    def _take(self, client, output):
        if isinstance(output, PromptScores):
            client.scored += [token.id for token in client.failover.on_scores(output).tokens]
        elif isinstance(output, Failure):
            self._lose(client.connection, Loss.CONTEXT, client.connection.placement.context_at(output.lost_context))
        else:
            client.failover.on_token(output.id)
            client.tokens.append(output.id)
            if output.finish:
                self._end(client, "finished")
            elif client.is_slow and self.clock.random.random() < 0.3:
                self._pause(client)

    def _pause(self, client):
        """The client has fallen behind, so its stream is cancelled until it has caught up."""
        self._hang_up(client)
        client.failover.end()
        client.pauses += 1
        self.clock.after(self.clock.random.uniform(0, 0.1), self._attempt, client)

    def _lose(self, connection, loss=None, member=None):
        client = connection.client
        loss = (Loss.WHILE_RUNNING if connection.is_accepted else Loss.UNANSWERED) if loss is None else loss
        self._hang_up(client)
        member = member or connection.placement.generation
        self.fleet.on_failure(member, "gone")
        self.clock.after(0.01, self.poll, member)
        client.losses += loss is not Loss.NOT_SENT
        client.failover.on_loss(loss, member)
        self._judge(client, self.clock.now + VERDICT_SECONDS)

    def _judge(self, client, deadline):
        failover = client.failover
        if client.endings:
            return
        if failover.awaits_verdict and self.clock.now < deadline:
            self.clock.after(0.1, self._judge, client, deadline)
        elif failover.may_retry:
            failover.end()
            self._attempt(client)
        else:
            if failover.is_accused:
                self.fleet.on_conviction(failover.fingerprint, self.clock.now)
            self._end(client, "failed")

    def _hang_up(self, client):
        connection, client.connection = client.connection, None
        if connection:
            worker = connection.worker
            self.clock.after(0.002 + self.clock.latency(), worker.do, lambda: worker.end(connection.stream))

    def _end(self, client, how):
        self._hang_up(client)
        client.failover.end()
        client.endings.append(how)
        client.on_end(client)
