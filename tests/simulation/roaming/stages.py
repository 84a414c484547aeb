"""Follows each migration through its stages, aims faults at them, and checks that one which succeeds computes nothing.

A fault at a random time seldom finds a migration at all, and almost never its commit on the way.
"""

from dataclasses import dataclass

from simulation.roaming.strikes import random_delay, strike_message, strike_worker
from simulation.world import Observer
from support.steps import spans_of
from transom.proto.generate import Token
from transom.proto.migration import MovedIn, MovedOut, MoveOffer
from transom.proto.transfer import StreamCommit, StreamRequest
from transom.transceiver.link import SendMessage, SendPages

STAGES = ("offer", "admission", "bulk", "between rounds", "tail", "hold", "commit", "moved out", "just after")
_SOURCE_FAULTS = ("kill the source", "freeze the source", "reset the source", "delay a message", "cancel", "preempt")
FAULTS = (
    *_SOURCE_FAULTS,
    "kill the target",
    "freeze the target",
    "reset the target",
    "break the link",
    "lose a message",
)
MOST_FAULTS = 3
_CHANCES = {"offer": 0.1, "admission": 0.3, "bulk": 0.2, "tail": 0.3}
"""Of a fault at a stage that is aimed at. Those that come often would otherwise leave none for the others."""


@dataclass
class Migration:
    source: object
    """The router's connection to it."""
    target: object = None
    stage: str = "offer"


class Migrations(Observer):
    def __init__(self, world):
        super().__init__()
        self._world, self._clock = world, world.clock
        self._aimed_at = world.clock.random.sample(STAGES, world.clock.random.randrange(4))
        self._faults_left = MOST_FAULTS
        self._by_ticket, self._by_connection, self._by_transfer = {}, {}, {}
        self._arriving = {}
        """By a target's sequence that has yet to be run, the position from which it may be. None before MovedIn."""

    def on_submitted(self, connection):
        source = connection.stream.request.source
        if source:
            migration = Migration(self._by_ticket[source.ticket], connection)
            self._by_connection[migration.source] = self._by_connection[connection] = migration
            self._arriving[connection.stream.sequence] = None
            self._reach(migration, "admission")

    def on_output(self, connection, output):
        migration = self._by_connection.get(connection)
        if isinstance(output, MoveOffer):
            self._by_ticket[output.ticket] = connection
            self._reach(Migration(connection), "offer")
        elif isinstance(output, MovedOut):
            self._reach(migration, "moved out")
        elif isinstance(output, MovedIn):
            sequence = connection.stream.sequence
            self._arriving[sequence] = (sequence.lease, output.start_length - 1)
            self._reach(migration, "just after")
        elif isinstance(output, Token) and output.finish and migration and migration.target.is_open:
            self.counts[f"streams that ended at: {migration.stage}"] += connection is migration.source

    def on_action(self, worker, action):
        if not isinstance(action, SendMessage | SendPages):
            return
        message, transfer_id = getattr(action, "message", None), action.route.transfer_id
        if isinstance(message, StreamRequest):
            target = worker.roles.generator.open_transfers[action.route].arrival.stream
            migration = next(each for each in self._by_connection.values() if each.target.stream is target)
            self._by_transfer[transfer_id] = migration, message.handover_length
        if transfer_id not in self._by_transfer:
            return
        migration, handover_length = self._by_transfer[transfer_id]
        if isinstance(message, StreamCommit):
            self._reach(migration, "commit" if handover_length else "between rounds")
        elif message is None and len(migration.source.stream.sequence.tokens) == handover_length:
            self._reach(migration, "hold")
        elif message is None or isinstance(message, StreamRequest):
            self._reach(migration, "tail" if handover_length else "bulk")

    def on_step(self, worker, step):
        if not self._arriving:
            return
        for sequence, start, _ in spans_of(step, worker.engine.scheduler):
            if sequence in self._arriving:
                arrival = self._arriving.pop(sequence)
                assert arrival, "a target ran a stream that had yet to arrive"
                lease, first_position = arrival
                assert sequence.lease is not lease or start == first_position, "a stream that had moved was recomputed"

    def _reach(self, migration, stage):
        random = self._clock.random
        migration.stage = stage
        if stage not in self._aimed_at or not self._faults_left or random.random() > _CHANCES.get(stage, 0.7):
            return
        fault = random.choice(FAULTS if migration.target else _SOURCE_FAULTS)
        self._faults_left -= 1
        if fault.endswith("message"):
            self._hit_message(migration, stage, fault)
        else:
            self._clock.after(random.choice([0, 0.001]), self._hit, migration, stage, fault)

    def _hit_message(self, migration, stage, fault):
        """Those to the router travel on TCP, and are only ever late."""
        if stage in ("offer", "moved out", "just after"):
            connection = migration.target if stage == "just after" else migration.source
            connection.busy_until = max(connection.busy_until, self._clock.now + random_delay(self._world))
            fault = "delay a message"
        else:
            strike_message(self._world, migration.source.worker, migration.target.worker, fault == "lose a message")
        self._count(stage, fault)

    def _hit(self, migration, stage, fault):
        world, source, target = self._world, migration.source, migration.target
        match fault.split():
            case ["break", *_]:
                world.network.break_connection(source.worker, target.worker)
            case ["cancel"]:
                world.cancel(source.client)
            case ["preempt"]:
                owner = target if stage in ("commit", "moved out", "just after") else source
                owner.worker.do(owner.worker.preempt, owner.stream)
            case [how, "the", end]:
                if not strike_worker(world, (source if end == "source" else target).worker, how):
                    return
        self._count(stage, fault)

    def _count(self, stage, fault):
        self.counts[f"faults at: {stage}"] += 1
        self.counts[f"faults that: {fault}"] += 1
