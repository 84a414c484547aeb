"""The engine: a scheduler and its KV cache, shared by the roles that a worker is composed with.

A role brings sequences in, and decides what happens once their tokens are computed. The `KvSender` of a context worker
sends their blocks; the `TokenGenerator` of a generation worker appends the sampled token. An engine can have both.

Neither the engine nor its roles do any I/O. They are told of events and of the time, and leave what the link should do
in `link_actions`. The step loop connects them to the world.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

from transom.proto.capabilities import Capability
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.engine.adapter_rows import with_adapters
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Chunk, Sequence
from transom.services.engine.speculation.speculator import Speculation, Speculator
from transom.services.engine.stats import Stats
from transom.services.engine.step import PlainSteps, Sample, Samples, Step, StepResult
from transom.services.engine.store.jobs import Driver
from transom.services.engine.store.patience import Patience
from transom.services.engine.store.tier import StoreTier
from transom.services.engine.tiles import ImageSupport
from transom.services.kvcache.lease import Lease
from transom.transceiver.link import LinkAction, LinkEvent, Route


@dataclass(frozen=True)
class EngineConfig:
    info: WorkerInfo
    """Without the capabilities, which come from the roles."""
    vocab_size: int
    transfer_timeout_seconds: float
    narrow_row_bytes: tuple[Mapping[str, int], ...]
    """For each group, the size of one head's key or value in each 8-bit type that the link can convert it to."""
    images: ImageSupport | None = None
    speculation: Speculation | None = None


class OpenTransfer(Protocol):
    """Either end of a transfer."""

    @property
    def held_blocks(self) -> list[tuple[int, int]]:
        """The group and block of each reference that it has, for as long as the link may touch them."""


class Role(Protocol):
    """What the engine asks of each of its roles."""

    @property
    def capabilities(self) -> Collection[Capability]: ...

    @property
    def open_transfers(self) -> Mapping[Route, OpenTransfer]: ...

    def on_admitted(self, admission: Admission) -> None:
        """One of the role's sequences has got its blocks."""

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        """No step or copy touches the missing blocks of a receiving sequence any more, so a peer may write them."""

    def on_chunk_left_stage(self, chunk: Chunk, stage: int, now: float) -> None:
        """A stage before the last has the KV of a chunk. Later stages may still be at earlier chunks."""

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        """A step has run a chunk of one of the role's sequences, which the role must advance. `samples` are scores."""

    def on_tokens_sampled(self, slots: Slots, samples: Samples, now: float) -> None:
        """A step has sampled for these slots of the decode batch. Their role must append the tokens, or end them."""

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned this role."""

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        """What to tell a peer that speaks of a transfer which no role has."""

    def on_tick(self, now: float) -> None:
        """Time has passed, so deadlines may have."""


class _Fence(NamedTuple):
    """Keeps a peer away from some blocks while steps may still use what was in them, or have yet to fill them.

    Each rank runs steps in order, but a peer's reads and writes take no place in that order. A step is applied only
    once every stage has finished it.
    """

    lift: Callable[[float], None]
    steps: int
    """How many steps must have been applied."""


class Engine:
    def __init__(self, scheduler: Scheduler, config: EngineConfig, first_transfer_id: int = 1) -> None:
        """Two workers that send to each other must not count their transfers from the same number."""
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.adapters = scheduler.adapters
        self.layout = scheduler.cache.layout
        self.config = config
        self.info = config.info
        self.scope = config.info.scope(config.info.local_path)
        """Of the keys of the KV that it computes by itself."""
        self.sharding = self.layout.sharding
        self.stats = Stats(self.layout)
        self.link_actions: list[LinkAction] = []
        self.due_sequences: set[Sequence] = set()
        """Those that may be ready at any moment, in mid-reply. Meanwhile no step is queued for them to wait behind."""
        self.tick_after: Callable[[float], None] = lambda seconds: None
        """Asks for a tick between the regular ones, for a deadline that is shorter than a transfer's."""
        self.store: StoreTier | None = None
        self._steps = (
            PlainSteps(scheduler)
            if config.speculation is None
            else Speculator(scheduler, config.speculation, self.stats)
        )
        self._roles: list[Role] = []
        self._owners: dict[Sequence, Role] = {}
        self._fences: deque[_Fence] = deque()
        self._transfer_ids = count(first_transfer_id)
        self._scheduled_steps = 0
        self._applied_steps = 0

    def add_role(self, role: Role) -> None:
        self._roles.append(role)
        capabilities = {capability.value for each in self._roles for capability in each.capabilities}
        capabilities |= {Capability.ADAPTERS.value, Capability.RETENTION.value, Capability.CACHE_RESET.value}
        if self.config.images is not None:
            capabilities.add(Capability.IMAGES.value)
        self.info = self.info.model_copy(update={"capabilities": tuple(sorted(capabilities))})

    def use_store(self, driver: Driver) -> None:
        """Read and write an outside store. Call it before any sequence is added."""
        longest_wait = self.config.transfer_timeout_seconds
        patience = Patience(self.stats.prefill_token, longest_wait, lambda seconds: self.tick_after(seconds))
        self.store = StoreTier(self.scheduler, driver, patience)
        self.scheduler.use_store(self.store)

    # For roles

    def add(self, sequence: Sequence, owner: Role) -> None:
        self.stats.reads.link.forget_old(sequence.waiting_since)
        self._owners[sequence] = owner
        self.scheduler.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence in whatever state it is. Finishing it again does nothing."""
        self._owners.pop(sequence, None)
        self.due_sequences.discard(sequence)
        self.scheduler.finish(sequence)

    def next_transfer_id(self) -> int:
        return next(self._transfer_ids)

    def fence(self, lift: Callable[[float], None]) -> None:
        """Have `lift` called, with the time, once the steps in flight and the copies asked for so far have ended."""
        # The copies are made by the step that comes next.
        self._fences.append(_Fence(lift, self._scheduled_steps + bool(self.cache.tiers.moves)))

    # For the step loop

    def schedule(self, now: float) -> Step | None:
        """Prepare the next step, if there is one to run yet. Earlier steps may still be in flight."""
        if self.store is not None:
            self.store.poll(now)
        for admission in self.scheduler.admit(now):
            self._owners[admission.sequence].on_admitted(admission)
            if any(admission.missing):
                self.fence(partial(self._on_blocks_quiet, admission, admission.sequence.allocated))
        self._lift_fences(now)
        if self.store is not None:
            self.store.reader.poll(now)  # Admission may have given it more to read.

        schedule = self.scheduler.schedule(is_ahead=self._scheduled_steps > self._applied_steps)
        if schedule is None:
            return None
        for sequence in schedule.joined + [chunk.sequence for chunk in schedule.chunks]:
            if sequence.first_step_at is None:
                sequence.first_step_at = now

        step = self._steps.build(schedule)
        if self.adapters.sequences:
            step = with_adapters(step, self.scheduler)
        if step is not None:
            self._scheduled_steps += 1
        return step

    def on_stage_finished(self, step: Step, stage: int, now: float) -> None:
        """Tell the roles that a stage before the last has finished a step which has yet to be applied."""
        for chunk in step.chunks:
            if chunk.sequence.lease is chunk.lease:
                self._owners[chunk.sequence].on_chunk_left_stage(chunk, stage, now)

    def apply(self, step: Step, result: StepResult, now: float) -> None:
        """Hand the oldest step's results to the roles, but for sequences that have since lost their blocks."""
        self._applied_steps += 1
        self._lift_fences(now)
        self.stats.time_step(step, result.device_seconds)
        if self.store is not None:
            self.store.on_moves_made(step.moves)
        self._steps.before_apply(step, result)
        self._apply_chunks(step.chunks, result.scored, now)
        for slots, positions, samples in self._steps.rounds(step, result):
            self.scheduler.accept(slots, positions, samples.ids[:, 0])
            for role in self._roles:
                role.on_tokens_sampled(slots, samples, now)

    def _apply_chunks(self, chunks: list[Chunk], scores: Samples, now: float) -> None:
        next_row = 0
        for chunk in chunks:
            rows = range(next_row, next_row + len(chunk.scored))
            next_row = rows.stop
            sequence = chunk.sequence
            if sequence.lease is chunk.lease:
                alternatives = sequence.sampling.top_logprobs if sequence.sampling else 0
                self._owners[sequence].on_chunk_computed(chunk, [scores.row(row, alternatives) for row in rows], now)

    def on_link_event(self, event: LinkEvent, now: float) -> None:
        # Every role sees it, since a lost peer can concern several.
        concerned = [role.on_link_event(event, now) for role in self._roles]
        if not any(concerned):
            answers = (answer for role in self._roles for answer in role.answer_unknown_transfer(event))
            self.link_actions += dict.fromkeys(answers)

    def on_tick(self, now: float) -> None:
        for role in self._roles:
            role.on_tick(now)

    def take_link_actions(self) -> list[LinkAction]:
        actions = self.link_actions
        self.link_actions = []
        return actions

    def _lift_fences(self, now: float) -> None:
        while self._fences and self._fences[0].steps <= self._applied_steps:
            self._fences.popleft().lift(now)

    def _on_blocks_quiet(self, admission: Admission, lease: Lease, now: float) -> None:
        if admission.sequence.lease is lease:
            self._owners[admission.sequence].on_blocks_quiet(admission, now)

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
            role_changes=self.info.status.role_changes,
            requests=len(scheduler.waiting) + len(scheduler.receiving) + len(scheduler.running),
            queued_tokens=self._tokens_to_prefill(),
            remote_prefill_failures=stats.remote_prefill_failures,
            read_rates=stats.reads.rates if self.info.can(Capability.PEER_READS) else None,
            token_seconds=stats.prefill_token.seconds,
            decode_seconds=stats.decode_step.seconds,
            prefill_seconds=stats.prefill_seconds,
            decode_share=scheduler.decode_share(),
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
        running = sum(self.scheduler.uncomputed_tokens(sequence) - 1 for sequence in self.scheduler.running)
        return waiting + running + sum(map(_tokens_after_read, self.scheduler.waiting + self.scheduler.receiving))


def _tokens_after_read(sequence: Sequence) -> int:
    """What a sequence that is to read a prefix has left to prefill then. 0 for any other."""
    remote = sequence.remote_prefill
    return 0 if remote is None or remote.tokens is None else len(sequence.tokens) - remote.tokens
