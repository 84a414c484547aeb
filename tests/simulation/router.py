"""A router whose HTTP and asyncio are replaced. Its fleet, routing, failover and moves are real."""

from collections.abc import Callable
from dataclasses import dataclass, field

from simulation.releases import as_read_by_earlier_release
from simulation.worker import Worker
from transom.proto.generate import Failure, GenerateRequest, PromptScores
from transom.proto.migration import MovedOut, MoveOffer
from transom.proto.tokens import token_buffer
from transom.services.router.fleet.client import VERDICT_SECONDS
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.migration.moves import Moves, Next


@dataclass(eq=False)
class Client:
    request: GenerateRequest
    on_end: Callable = lambda client: None
    is_slow: bool = False
    tokens: list = field(default_factory=list)
    token_times: list = field(default_factory=list)
    scored: list = field(default_factory=list)
    endings: list = field(default_factory=list)
    losses: int = 0
    trials: int = 0
    pauses: int = 0
    move_outcomes: list = field(default_factory=list)
    """The cause and the outcome of each."""
    failover: Failover | None = None
    moves: Moves | None = None
    connection: "Connection | None" = None
    arrival: "Connection | None" = None
    """That to the target of a move, until it takes over."""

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

    @property
    def is_open(self):
        return self is self.client.connection or self is self.client.arrival


class Router:
    def __init__(self, world):
        self._world, self._clock, self._fleet = world, world.clock, world.fleet

    def ask(self, client, preferred):
        routing = self._world.routing
        client.failover = Failover(routing, client.request, preferred)
        client.moves = Moves(routing, client.failover, lambda *report: client.move_outcomes.append(report))
        self._attempt(client)

    def cancel(self, client):
        if not client.endings:
            self._end(client, "cancelled")

    def ask_to_move(self, connection):
        if connection.is_accepted and connection.placement.request.can_move:
            worker = connection.worker
            self._clock.after(self._clock.latency(), worker.do, worker.offer, connection.stream)

    def connections_to(self, worker):
        connections = [each for client in self._world.clients for each in (client.connection, client.arrival)]
        return [each for each in connections if each and each.worker is worker]

    def deliver(self, connection, action, *arguments):
        """In order, as on TCP, and only while the router has the connection open."""
        clock = self._clock
        connection.busy_until = max(connection.busy_until + 1e-9, clock.now + clock.latency())
        clock.after(connection.busy_until - clock.now, lambda: connection.is_open and action(*arguments))

    def lose(self, connection, loss=None, member=None):
        """The connection's worker is gone, or else `member`, its context worker."""
        if not connection.is_open:
            return
        client = connection.client
        is_arrival = connection is client.arrival
        if not is_arrival:
            self._hang_up(client)
        member = member or connection.placement.generation
        self._fleet.on_failure(member, "gone")
        self._clock.after(0.01, self._world.poll, member)
        if is_arrival:
            return self._follow(client, client.moves.on_target_lost(self._clock.now))
        loss = (Loss.WHILE_RUNNING if connection.is_accepted else Loss.UNANSWERED) if loss is None else loss
        client.losses += loss is not Loss.NOT_SENT
        client.failover.on_loss(loss, member)
        self._judge(client, self._clock.now + VERDICT_SECONDS)

    # One attempt after another

    def _attempt(self, client):
        if client.endings:
            return
        if client.failover.is_refused(self._clock.now):
            return self._end(client, "refused")
        if (placement := client.failover.next_attempt()) is None:
            return self._clock.after(0.1, self._attempt, client)
        client.trials += placement.request.trial_tokens > 0
        assert all(member.counts.trials.total <= 1 for member in (placement.generation, *placement.contexts))
        client.connection = Connection(client, self._world.workers[placement.generation], placement)
        self._open(client.connection)

    def _open(self, connection):
        def accept():
            request = connection.placement.request.model_copy(update=self._world.request_overrides)
            if is_rolled_back:
                request = as_read_by_earlier_release(request)
            request = self._world.rewrite(request, worker)
            self.deliver(connection, setattr, connection, "is_accepted", True)
            connection.stream = worker.submit(request, emit)
            for observer in self._world.observers:
                observer.on_submitted(connection)

        def emit(output):
            for observer in self._world.observers:
                observer.on_output(connection, output)
            self.deliver(connection, self._take, connection, output)

        worker = connection.worker
        # No router can know before its next poll that a worker has been restarted with an earlier release.
        is_restarted = connection.placement.generation.info.address != worker.address
        is_rolled_back = is_restarted and worker.shape.is_earlier_release
        if worker.is_dead or not worker.is_listening:
            self.lose(connection, Loss.NOT_SENT)
        else:
            self._clock.after(0.001, worker.do, accept)

    def _take(self, connection, output):
        client, now = connection.client, self._clock.now
        if connection is client.arrival:
            self._follow(client, client.moves.on_target_output(output, now))
        elif isinstance(output, PromptScores):
            client.scored += [token.id for token in client.failover.on_scores(output).tokens]
        elif isinstance(output, Failure):
            assert output.lost_context, f"a request failed because {output.reason}"
            self.lose(connection, Loss.CONTEXT, connection.placement.context_at(output.lost_context))
        elif isinstance(output, MoveOffer):
            assert connection.placement.request.can_move, "a stream was offered to a router that cannot move it"
            client.moves.on_offer(output, now)
            self._try_to_move(connection)
        elif isinstance(output, MovedOut):
            assert output.end_length == len(client.text), "a stream moved out at another length than it had"
            client.connection = None
            self._follow(client, client.moves.on_moved_out(output))
        else:
            self._take_token(client, output)

    def _take_token(self, client, token):
        client.failover.on_token(token.id)
        client.tokens.append(token.id)
        client.token_times.append(self._clock.now)
        if token.finish:
            self._end(client, "finished")
        elif client.is_slow and self._clock.random.random() < 0.3:
            self._pause(client)

    def _pause(self, client):
        """The client has fallen behind, so its stream is cancelled until it has caught up."""
        self._hang_up(client)
        client.failover.end()
        client.pauses += 1
        self._clock.after(self._clock.random.uniform(0, 0.1), self._attempt, client)

    def _judge(self, client, deadline):
        failover = client.failover
        if client.endings:
            return
        if failover.awaits_verdict and self._clock.now < deadline:
            self._clock.after(0.1, self._judge, client, deadline)
        elif failover.may_retry:
            failover.end()
            self._attempt(client)
        else:
            if failover.is_accused:
                self._fleet.on_conviction(failover.fingerprint, self._clock.now)
            self._end(client, "failed")

    def _hang_up(self, client):
        client.moves.end()
        self._close(client.connection)
        self._close(client.arrival)
        client.connection = client.arrival = None

    def _close(self, connection):
        if connection:
            worker = connection.worker
            delay = 0.002 + self._clock.latency()
            self._clock.after(delay, worker.do, lambda: connection.stream and worker.end(connection.stream))

    def _end(self, client, how):
        self._hang_up(client)
        client.failover.end()
        client.endings.append(how)
        client.on_end(client)

    # Moves

    def _try_to_move(self, source):
        client, clock = source.client, self._clock
        if source is not client.connection:
            return
        placement = client.moves.begin(clock.now)
        if placement is not None:
            client.arrival = Connection(client, self._world.workers[placement.generation], placement)
            self._open(client.arrival)
        elif client.moves.next_try_at is not None:
            clock.after(client.moves.next_try_at - clock.now + 1e-9, self._try_to_move, source)

    def _follow(self, client, step):
        if step is Next.WAIT:
            return
        arrival, client.arrival = client.arrival, None
        if step is Next.TAKE_OVER:
            client.connection = arrival
            for output in client.moves.take_held():
                if arrival.is_open:
                    self._take(arrival, output)
            return
        self._close(arrival)
        if step is Next.STAY:
            self._try_to_move(client.connection)
        else:
            self._attempt(client)
