"""What the router knows of its workers. No I/O, no clock.

Each of a worker's data-parallel replicas has its own cache and load, and so is a `Member` for routing to choose. But
replicas live and die together: while one is lost none is ready, and quarantine takes them for one worker.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.proto.adapters import BASE, AdapterEntry, AdapterList
from transom.proto.capabilities import Capability
from transom.proto.identity import difference
from transom.proto.workers import ReplicaAddress, RoleName, WorkerInfo, WorkerStatus, pairing_fault
from transom.services.router.fleet.adapters import NO_ADAPTERS, HeldAdapters
from transom.services.router.fleet.convictions import Convictions
from transom.services.router.fleet.counts import Count, Counts, WorkerCounts
from transom.services.router.fleet.replicas import replica_url, why_out_of_bounds

DEGRADED_FOR_SECONDS = 30.0
_NEEDED_FOR_ROLE = {"context": Capability.PREFILL, "generation": Capability.GENERATE}

MemberKey = tuple[RoleName, str, str]
"""A worker's role and address, and the address of one of its replicas."""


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

    role: RoleName
    address: str
    """Where the router connects."""
    url: str
    """What users see. It is the host name that they gave, unless that name has several workers."""
    counts: WorkerCounts
    """The load that this router has put on it, which is always current."""
    info: WorkerInfo | None = None
    problem: str | None = "it has not answered yet"
    """Why it gets no requests. None when it is ready."""
    has_answered: bool = False
    last_answer: int = 0
    """The number of its last answer to a poll, among those of all workers."""
    losses_at_last_answer: int = 0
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
        self.replicas = [self]
        self.first = self

    @property
    def key(self) -> MemberKey:
        return self.role, self.first.address, self.address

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


class Fleet:
    """All workers, and which of them are ready for requests.

    It serves one model identity at a time, so that a greedy prompt has one answer. That stays the same for as long as
    a usable generation worker has it, and then becomes the one that most of the usable ones have.
    """

    def __init__(self, model_identity: dict[str, str], counts: Counts | None = None) -> None:
        """`model_identity` is what the router can tell from the model's config, so it has no dtype or weights."""
        self._model_identity = model_identity
        self.served_model: dict[str, str] | None = None
        """The whole identity, with dtype and weights. None until a generation worker has been usable."""
        self.adapters: Mapping[str, AdapterEntry] = {}
        """Those that are served, by name. A change replaces the whole mapping, so other threads may read it."""
        self.counts = counts or Counts()
        self.contexts: list[Member] = []
        self.generations: list[Member] = []
        self.answers = 0
        """How many polls have been answered."""
        self.convictions = Convictions()
        self.fingerprints_on_trial: set[bytes] = set()

    @property
    def members(self) -> list[Member]:
        return self.contexts + self.generations

    @property
    def workers(self) -> list[Member]:
        """Each worker once, as its first replica."""
        return [member for member in self.members if member.index == 0]

    def of_role(self, role: RoleName) -> list[Member]:
        return self.contexts if role == "context" else self.generations

    def find(self, key: MemberKey) -> Member | None:
        role, _, address = key
        return next((member for member in self.of_role(role) if member.address == address and member.key == key), None)

    def set_members(self, role: RoleName, urls: Mapping[str, str]) -> None:
        """Replace the workers of a role, given their URLs by address. Those that stay keep their state."""
        known = {member.address: member for member in self.of_role(role) if member.index == 0}
        members = []
        for address, url in urls.items():
            member = known.pop(address, None) or Member(role, address, url, self.counts.for_new_worker())
            member.url = url
            members += member.replicas
        self.of_role(role)[:] = members
        for departed in known.values():
            self._retire(departed.replicas)
        self._update_readiness()

    def on_info(self, member: Member, info: WorkerInfo, now: float) -> None:
        """The worker has answered a poll."""
        before = member.info
        status = info.status
        if before is not None and status.remote_prefill_failures > before.status.remote_prefill_failures:
            member.fallback_at = now
        if status.run != member.run:
            member.forget_cache()
        has_new_replicas = member.index == 0 and self._follow_listing(member, info)
        member.info = _for_requests(info)
        member.adapters_in_slots = status.adapters_in_slots
        member.has_answered = True
        self.answers += 1
        member.last_answer = self.answers
        member.losses_at_last_answer = member.losses.total
        if status.is_draining:
            member.first.drained_run = status.run
        member.foreign_requests = max(0, status.requests - member.requests)
        member.foreign_tokens = max(0, status.queued_tokens - member.queued_tokens)
        is_as_before = before and (before.status.run, before.status.is_draining) == (status.run, status.is_draining)
        if has_new_replicas or not is_as_before:
            self._update_readiness()

    def on_failure(self, member: Member, problem: str) -> None:
        """The member could not be reached. Its worker gets no requests until it answers again."""
        was_known = member.info is not None
        member.info = None
        member.problem = problem
        if was_known or len(member.replicas) > 1:
            self._update_readiness()

    def on_cache_page(self, member: Member, page: CachePage) -> None:
        member.on_events(*page)

    def on_adapters(self, member: Member, listed: AdapterList) -> None:
        """The answers to polls and to offers can overtake each other."""
        if listed.run != member.adapters.run or listed.revision > member.adapters.revision:
            member.adapters = HeldAdapters(listed)

    def serve_adapters(self, adapters: Mapping[str, AdapterEntry]) -> None:
        self.adapters = adapters

    def on_conviction(self, fingerprint: bytes, now: float) -> None:
        self.convictions.add(fingerprint, now)

    def switch_model(self, model: dict[str, str]) -> None:
        """From now on, only generation workers with this identity are ready."""
        self.served_model = model
        self._judge_members()

    def longest_request(self) -> int | None:
        """The highest `max_model_len` of a ready generation worker, or None if none is ready."""
        return max((info.max_model_len for _, info in ready(self.generations)), default=None)

    def lacks_vision_tower(self) -> bool:
        """Whether every generation worker is known to take no images. One that is down might take them."""
        infos = [member.info for member in self.generations]
        return bool(infos) and all(info is not None and not info.can(Capability.IMAGES) for info in infos)

    def why_unavailable(self, adapter: bytes = BASE) -> str:
        generations = [member for member, _ in ready(self.generations)]
        if generations and not any(member.can_run(adapter) for member in generations):
            return self._why_none_can_run(adapter, generations)
        problems = "; ".join(
            f"{member.url}: {member.problem or 'it does not suit the request'}"
            for member in self.generations
            if member.index == 0
        )
        return f"no generation worker is ready ({problems})"

    def degradations(self, now: float) -> list[str]:
        """What is wrong with a fleet that may still be serving, in sentences for its operator."""
        found = []
        for worker in self.workers:
            members = [worker] if worker.problem else worker.replicas
            found += [f"the {each.name} is not ready: {each.problem}" for each in members if each.problem]
        if self.contexts and not ready(self.contexts):
            found.append("no context worker is ready, so generation workers prefill")
        falling_back = [
            member.first
            for member, _ in ready(self.generations)
            if member.fallback_at is not None and now - member.fallback_at < DEGRADED_FOR_SECONDS
        ]
        for worker in dict.fromkeys(falling_back):
            found.append(f"remote prefills for {worker.url} have failed in the last {DEGRADED_FOR_SECONDS:g} s")
        if self.adapters:
            lacks = {member.first: lack for member, _ in ready(self.members) if (lack := self._describe_lack(member))}
            found += [f"the {worker.name} {lack}" for worker, lack in lacks.items()]
        return found

    def _describe_lack(self, member: Member) -> str | None:
        assert member.info is not None
        if not member.info.can(Capability.ADAPTERS):
            return "is of a release that cannot run adapters"
        return member.adapters.describe_lack(self.adapters)

    def _why_none_can_run(self, adapter: bytes, generations: list[Member]) -> str:
        entry = next((entry for entry in self.adapters.values() if entry.digest == adapter), None)
        if entry is None:
            return "the adapter that the request began with has been replaced or unloaded, and no ready worker has it"
        causes = (f"{each.url}: {each.adapters.why_lacking(entry) or 'it has not loaded it'}" for each in generations)
        return f"no ready generation worker has the adapter {entry.name!r} ({'; '.join(causes)})"

    def _follow_listing(self, first: Member, info: WorkerInfo) -> bool:
        """Have a member for each replica that a worker lists, and return whether they are new, as after a restart."""
        listing = Listing(info.status.run, info.other_replicas) if info.other_replicas else None
        members = self.of_role(first.role)
        if listing == first.listing or first not in members:
            return False
        replicas = [first]
        for index, address in enumerate(info.other_replicas, start=1):
            url = replica_url(first.address, address)
            replica = Member(first.role, url, url, self.counts.for_new_worker(), index=index)
            replica.replicas = replicas
            replica.first = first
            fault = why_out_of_bounds(first.address, address)
            if fault:
                replica.is_out_of_bounds = True
                replica.problem = f"refused: {fault}"
            replicas.append(replica)

        start = members.index(first)
        members[start : start + len(first.replicas)] = replicas
        self._retire(first.replicas[1:])
        first.replicas = replicas
        first.listing = listing
        return True

    def _retire(self, members: list[Member]) -> None:
        for member in members:
            self.counts.retire(member.counts)

    def _update_readiness(self) -> None:
        models = [info.model for _, info in self._usable_generations()]
        if models and self.served_model not in models:
            self.switch_model(max(models, key=models.count))
        else:
            self._judge_members()

    def _usable_generations(self) -> list[tuple[Member, WorkerInfo]]:
        """The workers that would be ready if theirs were the identity that is served."""
        return [
            (member, info)
            for member in self.generations
            if member.index == 0 and not _lost_replica(member)
            if (info := member.info) and not info.status.is_draining and not self._own_fault("generation", info)
        ]

    def _judge_members(self) -> None:
        # Generation workers first: a context worker is compared with those that are ready.
        for member in self.generations + self.contexts:
            if member.info is None:
                continue
            lost = _lost_replica(member)
            if member.info.status.is_draining:
                member.problem = "it is draining"
            elif lost:
                member.problem = f"its replica {lost.index} is lost: {lost.problem}"
            else:
                mismatch = self._mismatch(member.role, member.info)
                member.problem = f"refused: its {mismatch}" if mismatch else None

    def _mismatch(self, role: RoleName, info: WorkerInfo) -> str | None:
        """Why a worker cannot serve in this fleet in that role, if it cannot."""
        fault = self._own_fault(role, info)
        if fault:
            return fault
        return self._served_model_fault(info) if role == "generation" else self._pairing_fault(info)

    def _own_fault(self, role: RoleName, info: WorkerInfo) -> str | None:
        """Why a worker cannot serve in that role, whatever the other workers are."""
        needed = _NEEDED_FOR_ROLE[role]
        if not info.can(needed):
            return f"role is {info.role}, not {role}" if info.role != role else f"capabilities do not include {needed}"
        from_config = {name: value for name, value in info.model.items() if name not in ("dtype", "weights")}
        return difference(self._model_identity, from_config)

    def _served_model_fault(self, generation: WorkerInfo) -> str | None:
        fault = difference(self.served_model or {}, generation.model)
        if fault is None:
            return None
        serving = (member.url for member, info in self._usable_generations() if info.model == self.served_model)
        return f"{fault}, which {next(serving, 'this router')} serves"

    def _pairing_fault(self, context: WorkerInfo) -> str | None:
        """A context worker is of use as long as one generation worker can pair with it."""
        fault = None
        for _, generation in ready(self.generations):
            fault = pairing_fault(generation, context)
            if fault is None:
                break
        return fault


def _for_requests(info: WorkerInfo) -> WorkerInfo:
    """A context worker's info travels with every request, which has no use for its replicas or its adapters."""
    if info.status.adapter_revision:
        status = info.status.model_copy(update={"adapter_revision": 0, "adapters_in_slots": ()})
        info = info.model_copy(update={"status": status})
    return info.model_copy(update={"other_replicas": ()}) if info.other_replicas else info


def _lost_replica(member: Member) -> Member | None:
    """A replica of the same worker that has stopped answering. The others may outlive it, but not for long."""
    return next((replica for replica in member.reached_replicas if replica.info is None), None)


def ready(members: list[Member]) -> list[tuple[Member, WorkerInfo]]:
    return [(member, member.info) for member in members if member.info is not None and member.problem is None]


def count_ready_workers(members: list[Member]) -> int:
    return sum(member.index == 0 for member, _ in ready(members))
