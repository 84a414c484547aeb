"""What the step loop needs of a worker's logic. A role has no I/O: it takes events and the time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from transom.proto.identity import model_scope
from transom.proto.transfer import RequestInfo
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.engine.costs import Costs
from transom.services.engine.scheduler import Scheduler
from transom.services.engine.step import Sample, Step, build_step
from transom.services.engine.totals import TransferTotals
from transom.transceiver.link import LinkAction, LinkEvent, Part, PeerLost, Route
from transom.transceiver.slices import Sharding, Slice, plan_slices

Job = TypeVar("Job")


@dataclass(frozen=True)
class RoleConfig:
    info: WorkerInfo
    vocab_size: int
    kv_heads: int
    """Of all ranks."""
    transfer_timeout_seconds: float
    first_transfer_id: int = 1


class Stages(NamedTuple):
    """The seconds that a request took to its first token. `transfer` is the part that prefill did not hide."""

    queue: float
    prefill: float
    transfer: float | None


class Role(ABC, Generic[Job]):
    """Methods append what the link should do to `actions`, for the caller to take."""

    def __init__(self, scheduler: Scheduler, config: RoleConfig) -> None:
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.layout = scheduler.cache.layout
        self.config = config
        self.scope = model_scope(config.info.model)
        self.sharding = self.sharding_of(config.info)
        self.page_bytes = self.layout.page_bytes * self.sharding.ranks
        """On all ranks together."""
        self.totals = TransferTotals(self.layout)
        self.remote_prefill_failures = 0
        self.costs = Costs()
        self.generated_tokens = 0
        self.on_stages: Callable[[Stages], None] = lambda stages: None
        self.transfers: dict[Route, Job] = {}
        self.actions: list[LinkAction] = []

    def describe(self, is_draining: bool = False, transports: tuple[str, ...] = ()) -> WorkerInfo:
        scheduler, info, arena = self.scheduler, self.config.info, self.cache.arena
        queued = sum(len(each.tokens) for each in scheduler.waiting if each.remote is None)
        status = WorkerStatus(
            run=info.status.run,
            next_event=self.cache.directory.next_event,
            is_draining=is_draining,
            requests=len(scheduler.waiting) + len(scheduler.receiving) + len(scheduler.running),
            queued_tokens=queued + sum(len(each.tokens) - each.held.written - 1 for each in scheduler.running),
            remote_prefill_failures=self.remote_prefill_failures,
            token_seconds=self.costs.prefill.seconds,
            decode_seconds=self.costs.decode.seconds,
            transfer_seconds=self.costs.transfer.seconds,
            pool_bytes=arena.page_count * self.page_bytes,
            active_bytes=(arena.page_count - arena.available_pages) * self.page_bytes,
            cached_bytes=(arena.available_pages - len(arena.free_pages)) * self.page_bytes,
            transferred_bytes=sum(self.totals.bytes),
            window_saved_bytes=self.totals.bytes_outside_windows,
            sending_seconds=self.totals.sending_seconds,
            transports=transports,
        )
        return info.model_copy(update={"status": status})

    def take_actions(self) -> list[LinkAction]:
        actions, self.actions = self.actions, []
        return actions

    def next_step(self, now: float) -> Step | None:
        """Call this only while no step is running."""
        self.admit(now)
        chunks = self.scheduler.schedule()
        for sequence, _, _ in chunks:
            if sequence.first_step_at is None:
                sequence.first_step_at = now
        return build_step(chunks, self.cache)

    def sharding_of(self, worker: WorkerInfo | RequestInfo) -> Sharding:
        return Sharding(self.config.kv_heads, 1 + len(worker.other_ranks), worker.tokens_per_block)

    def slices(self, sender: Sharding, receiver: Sharding, wanted: Sequence[Sequence[int]], length: int) -> list[Slice]:
        return plan_slices(sender, receiver, wanted, [group.pages_per_block for group in self.layout.groups], length)

    def part(self, piece: Slice, block: int, rank: int, peer: bytes) -> Part:
        """This side's end of a slice. `peer` is the address of the other end."""
        page = self.cache.arena.pages_of[block][piece.column]
        return Part(page, self.sharding.cut(rank, piece), rank, peer if piece.sender or piece.receiver else b"")

    def transfers_concerned(self, event: LinkEvent) -> list[Job]:
        if isinstance(event, PeerLost):
            return [job for route, job in self.transfers.items() if route.peer == event.peer]
        return [self.transfers[event.route]] if event.route in self.transfers else []

    @abstractmethod
    def admit(self, now: float) -> None: ...

    @abstractmethod
    def on_step(self, step: Step, samples: list[Sample], now: float) -> None: ...

    @abstractmethod
    def on_event(self, event: LinkEvent, now: float) -> None: ...

    @abstractmethod
    def on_tick(self, now: float) -> None: ...
