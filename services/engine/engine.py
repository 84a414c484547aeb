"""The engine: a scheduler and its KV cache, shared by the roles that a worker is composed with.

A role brings sequences in, and decides what happens once their tokens are computed. The `KvSender` of a context worker
sends their blocks; the `TokenGenerator` of a generation worker appends the sampled token. An engine can have both.

Neither the engine nor its roles do any I/O. They are told of events and of the time, and leave what the link should do
in `link_actions`. The step loop connects them to the world.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from transom.proto.capabilities import Capability
from transom.proto.identity import model_scope
from transom.proto.transfer import RequestInfo
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.engine.scheduler import Admission, Scheduler
from transom.services.engine.sequence import Chunk, Sequence, State
from transom.services.engine.stats import Stats
from transom.services.engine.step import Sample, Step, build_step
from transom.transceiver.link import LinkAction, LinkEvent, Route
from transom.transceiver.slices import Sharding


@dataclass(frozen=True)
class EngineConfig:
    info: WorkerInfo
    """Without the capabilities, which come from the roles."""
    vocab_size: int
    kv_heads: int
    """On all ranks together."""
    transfer_timeout_seconds: float


class Role(Protocol):
    """What the engine asks of each of its roles."""

    @property
    def capabilities(self) -> Collection[Capability]: ...

    @property
    def open_transfers(self) -> Collection[Route]: ...

    def on_admitted(self, admission: Admission) -> None:
        """One of the role's sequences has got its blocks."""

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        """No step or copy touches the missing blocks of a receiving sequence any more, so a peer may write them."""

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        """A step has run a chunk of one of the role's sequences. The role must advance the sequence."""

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned this role."""

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        """What to tell a peer that speaks of a transfer which no role has."""

    def on_tick(self, now: float) -> None:
        """Time has passed, so deadlines may have."""


class Engine:
    def __init__(self, scheduler: Scheduler, config: EngineConfig) -> None:
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.layout = scheduler.cache.layout
        self.config = config
        self.info = config.info
        self.scope = model_scope(config.info.model)
        self.sharding = self.sharding_of(config.info)
        self.stats = Stats(self.layout)
        self.link_actions: list[LinkAction] = []
        self._roles: list[Role] = []
        self._owners: dict[Sequence, Role] = {}
        self._to_receive: list[Admission] = []

    def add_role(self, role: Role) -> None:
        self._roles.append(role)
        capabilities = {capability.value for each in self._roles for capability in each.capabilities}
        self.info = self.info.model_copy(update={"capabilities": tuple(sorted(capabilities))})

    # For roles

    def add(self, sequence: Sequence, owner: Role) -> None:
        self._owners[sequence] = owner
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence in whatever state it is. Finishing it again does nothing."""
        self._owners.pop(sequence, None)
        self.scheduler.finish(sequence)

    def sharding_of(self, worker: WorkerInfo | RequestInfo) -> Sharding:
        """How a worker of this model spreads its KV over ranks and blocks."""
        return Sharding(self.config.kv_heads, 1 + len(worker.other_ranks), worker.tokens_per_block)

    # For the step loop

    def schedule(self, now: float) -> Step | None:
        """Prepare the next step, if there is anything to do. Call this only while no step is running."""
        for admission in self.scheduler.admit(now):
            self._owners[admission.sequence].on_admitted(admission)
            if any(admission.missing):
                self._to_receive.append(admission)
        if not self.cache.tiers.moves:
            self._report_moves_made(now)

        chunks = self.scheduler.schedule()
        for chunk in chunks:
            if chunk.sequence.first_step_at is None:
                chunk.sequence.first_step_at = now
        return build_step(chunks, self.cache)

    def apply(self, step: Step, samples: list[Sample], now: float) -> None:
        """Hand each chunk of a finished step, with its samples, to the role that owns its sequence."""
        self._report_moves_made(now)
        remaining_samples = iter(samples)
        for chunk in step.chunks:
            own_samples = list(islice(remaining_samples, len(chunk.predicted)))
            # The sequence may have been cancelled while the step ran.
            if chunk.sequence.state is State.RUNNING:
                self._owners[chunk.sequence].on_chunk_computed(chunk, own_samples, now)

    def on_link_event(self, event: LinkEvent, now: float) -> None:
        # Every role sees it, since a lost peer can concern several.
        concerned = [role.on_link_event(event, now) for role in self._roles]
        if not any(concerned):
            for role in self._roles:
                self.link_actions += role.answer_unknown_transfer(event)

    def on_tick(self, now: float) -> None:
        for role in self._roles:
            role.on_tick(now)

    def take_link_actions(self) -> list[LinkAction]:
        actions = self.link_actions
        self.link_actions = []
        return actions

    def _report_moves_made(self, now: float) -> None:
        for admission in self._to_receive:
            if admission.sequence.state is State.RECEIVING:
                self._owners[admission.sequence].on_blocks_quiet(admission, now)
        self._to_receive.clear()

    # For observers

    @property
    def open_transfers(self) -> int:
        return sum(len(role.open_transfers) for role in self._roles)

    @property
    def page_bytes(self) -> int:
        """The size of a page on all ranks together."""
        return self.layout.page_bytes * self.sharding.ranks

    def describe(self, is_draining: bool = False, transports: tuple[str, ...] = ()) -> WorkerInfo:
        """The worker's info with its status as of now, which is the answer to `GET /info`."""
        scheduler = self.scheduler
        arena = self.cache.arena
        stats = self.stats
        status = WorkerStatus(
            run=self.info.status.run,
            next_event=self.cache.directory.next_event,
            is_draining=is_draining,
            requests=len(scheduler.waiting) + len(scheduler.receiving) + len(scheduler.running),
            queued_tokens=self._tokens_to_prefill(),
            remote_prefill_failures=stats.remote_prefill_failures,
            token_seconds=stats.prefill_token.seconds,
            decode_seconds=stats.decode_step.seconds,
            transfer_seconds=stats.transfer_tail.seconds,
            pool_bytes=arena.page_count * self.page_bytes,
            active_bytes=(arena.page_count - arena.available_pages) * self.page_bytes,
            cached_bytes=(arena.available_pages - len(arena.free_pages)) * self.page_bytes,
            transferred_bytes=sum(stats.transfers.bytes),
            window_saved_bytes=stats.transfers.bytes_outside_windows,
            sending_seconds=stats.transfers.sending_seconds,
            transports=transports,
        )
        return self.info.model_copy(update={"status": status})

    def _tokens_to_prefill(self) -> int:
        waiting = sum(len(sequence.tokens) for sequence in self.scheduler.waiting if sequence.remote_prefill is None)
        # A sequence's last token is a decode.
        running = sum(sequence.uncomputed_tokens - 1 for sequence in self.scheduler.running)
        return waiting + running
