"""One worker or replica, as the router knows it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.proto.workers import ReplicaAddress, RoleName, WorkerInfo, WorkerStatus
from transom.services.router.fleet.counts import Count, WorkerCounts
from transom.services.router.fleet.members.adapters import NO_ADAPTERS, HeldAdapters

MemberKey = tuple[RoleName, str, str]
"""The role under which a worker is listed, its address, and the address of one of its replicas."""


class CachePage(NamedTuple):
    """One answer to `GET /cache_events`. Each event is a kind, a window and a block's key."""

    run: str
    next_event: int
    is_snapshot: bool
    events: list[tuple[str, str, bytes]]


class Listing(NamedTuple):
    """The replicas after the first, in one run of a worker."""

    run: str
    addresses: tuple[ReplicaAddress, ...]


@dataclass(eq=False)
class Member:
    """One worker or replica, as of its last answer and of the requests that this router has sent it since."""

    listed_role: RoleName
    """The one under which the router was given its worker."""
    address: str
    """Where the router connects."""
    url: str
    """What users see. It is the host name that they gave, unless that name has several workers."""
    counts: WorkerCounts
    """The load that this router has put on it, which is always current."""
    role: RoleName = field(init=False)
    """The one that it has now."""
    info: WorkerInfo | None = None
    problem: str | None = "it has not answered yet"
    """Why it gets no requests. None when it is ready."""
    has_answered: bool = False
    answers: int = 0
    """How many polls it has answered."""
    last_answer: int = 0
    """The number of its last answer to a poll, among those of all workers."""
    answered_at: float = 0.0
    losses_at_last_answer: int = 0
    moved_bytes_at_last_answer: int = 0
    fallback_at: float | None = None
    """When it last reported that a remote prefill had failed."""

    index: int = 0
    """Its number among its worker's replicas."""
    replicas: list["Member"] = field(init=False, repr=False)
    """All of them, with itself."""
    first: "Member" = field(init=False, repr=False)
    """The replica that has the worker's own address, and stands for the whole worker."""
    is_out_of_bounds: bool = False
    """It is a replica at an address to which the router does not connect."""

    # Only the first replica has these, for the whole worker.
    listing: Listing | None = None
    last_failed_transfer: int = -1
    """How many polls had been answered when a transfer from it was last reported lost."""
    drained_run: str | None = None
    """The last of its runs that was seen draining."""
    is_being_removed: bool = False
    has_changed_role: bool = False
    """In any of its runs. Until then, another role than the listed one is a mistake in the list."""

    # The load that other routers have put on it.
    foreign_requests: int = 0
    foreign_tokens: int = 0

    blocks: defaultdict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    """By window, the keys in its cache, as of event `next_event` of its run `run`."""
    run: str = ""
    next_event: int = 0

    adapters: HeldAdapters = NO_ADAPTERS
    adapters_in_slots: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        self.role = self.listed_role
        self.replicas = [self]
        self.first = self

    @property
    def key(self) -> MemberKey:
        return self.listed_role, self.first.address, self.address

    @property
    def name(self) -> str:
        """What messages call it."""
        worker = f"{self.role} worker at {self.first.url}"
        return f"{worker} (replica {self.index}, at {self.url})" if self.index else worker

    @property
    def trials(self) -> Count:
        return self.first.counts.trials

    @property
    def losses(self) -> Count:
        return self.first.counts.losses

    @property
    def is_leaving(self) -> bool:
        """An operator has removed its worker, which stays until its requests have moved or ended."""
        return self.first.is_being_removed

    @property
    def lost_replica(self) -> "Member | None":
        """A replica of the same worker that has stopped answering. The others may outlive it, but not for long."""
        return next((replica for replica in self.reached_replicas if replica.info is None), None)

    @property
    def reached_replicas(self) -> list["Member"]:
        """Those that have ever answered. Any other may just be behind a firewall, and says nothing of its worker."""
        return [replica for replica in self.replicas if replica.last_answer]

    @property
    def requests(self) -> int:
        return self.counts.requests.total

    @property
    def queued_tokens(self) -> int:
        return self.counts.queued_tokens.total

    @property
    def has_trial(self) -> bool:
        return self.first.counts.trials.total > 0

    @property
    def is_lost_since_last_answer(self) -> bool:
        """Another of the router's processes may know this before `problem` says so here."""
        return self.losses.total != self.losses_at_last_answer

    @property
    def load(self) -> int:
        return self.requests + self.foreign_requests

    @property
    def backlog(self) -> int:
        """The tokens that it has yet to prefill."""
        return self.queued_tokens + self.foreign_tokens

    @property
    def status(self) -> WorkerStatus:
        assert self.info is not None
        return self.info.status

    def can_run(self, adapter: bytes) -> bool:
        """A worker of an earlier release lists no adapters. It would skip the digest, and answer with the base."""
        return not adapter or (adapter in self.adapters.digests and self.adapters.run == self.status.run)

    def on_events(self, run: str, next_event: int, is_snapshot: bool, events: Iterable[tuple[str, str, bytes]]) -> None:
        """Follow the worker's cache events, each of which is a kind, a window and a block's key."""
        if is_snapshot:
            self.blocks.clear()
        for kind, window, key in events:
            if kind == "removed":
                self.blocks[window].discard(key)
            else:
                self.blocks[window].add(key)
        self.run = run
        self.next_event = next_event

    def forget_cache(self) -> None:
        self.on_events(run="", next_event=0, is_snapshot=True, events=())


def ready(members: list[Member]) -> list[tuple[Member, WorkerInfo]]:
    return [(member, member.info) for member in members if member.info is not None and member.problem is None]


def count_ready_workers(members: list[Member]) -> int:
    return sum(member.index == 0 for member, _ in ready(members))
