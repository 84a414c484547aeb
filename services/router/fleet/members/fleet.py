"""All workers, and which of them are ready for requests."""

from collections.abc import Callable, Mapping

from transom.proto.adapters import AdapterEntry, AdapterList
from transom.proto.capabilities import Capability
from transom.proto.identity import difference
from transom.proto.workers import RoleName, WorkerInfo, pairing_fault
from transom.services.router.fleet.convictions import Convictions
from transom.services.router.fleet.counts import Counts
from transom.services.router.fleet.members.adapters import HeldAdapters
from transom.services.router.fleet.members.member import CachePage, Listing, Member, MemberKey, ready
from transom.services.router.fleet.members.replicas import replica_url, why_out_of_bounds

_NEEDED_FOR_ROLE = {"context": Capability.PREFILL, "generation": Capability.GENERATE}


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
        self._listed: dict[RoleName, dict[str, Member]] = {"context": {}, "generation": {}}
        """Each worker by the role under which it is listed, and by its address."""
        self.answers = 0
        """How many polls have been answered."""
        self.convictions = Convictions()
        self.fingerprints_on_trial: set[bytes] = set()
        self.on_leaving: Callable[[Member], None] = lambda _: None
        """Is told of each replica of a worker that an operator removes, so that its streams move."""
        self.on_removed: Callable[[Member], None] = lambda _: None
        """Is told of each such replica when its time is up, so that the streams that it still has start anew."""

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
        listed_role, worker_address, address = key
        worker = self._listed[listed_role].get(worker_address)
        return worker and next((replica for replica in worker.replicas if replica.address == address), None)

    def set_members(self, role: RoleName, urls: Mapping[str, str]) -> None:
        """Replace the workers that are listed under a role, given their URLs by address.

        Those that stay keep their state. One that is being removed stays until `finish_removal`.
        """
        known = self._listed[role]
        listed = self._listed[role] = {}
        for address, url in urls.items():
            worker = known.pop(address, None) or Member(role, address, url, self.counts.for_new_worker())
            worker.url = url
            listed[address] = worker
        for address, unlisted in known.items():
            if unlisted.is_leaving:
                listed[address] = unlisted
            else:
                self._retire(unlisted.replicas)
        self._sort_by_role()
        self._update_readiness()

    def begin_removal(self, worker: Member) -> None:
        """Give a worker no more requests, and have its streams move."""
        worker.is_being_removed = True
        self._update_readiness()
        for replica in worker.replicas:
            self.on_leaving(replica)

    def finish_removal(self, worker: Member) -> None:
        del self._listed[worker.listed_role][worker.address]
        self._retire(worker.replicas)
        self._sort_by_role()
        for replica in worker.replicas:
            self.on_removed(replica)

    def on_info(self, member: Member, info: WorkerInfo, now: float) -> None:
        """The worker has answered a poll."""
        before = member.info
        status = info.status
        if before is not None and status.remote_prefill_failures > before.status.remote_prefill_failures:
            member.fallback_at = now
        if status.run != member.run:
            member.forget_cache()
        has_new_replicas = member.index == 0 and self._follow_listing(member, info)
        has_new_role = member.index == 0 and self._follow_role(member, info)
        member.info = _for_requests(info)
        member.answered_at = now
        member.adapters_in_slots = status.adapters_in_slots
        member.has_answered = True
        self.answers += 1
        member.answers += 1
        member.last_answer = self.answers
        member.losses_at_last_answer = member.losses.total
        member.moved_bytes_at_last_answer = member.counts.moved_bytes.total
        if status.is_draining:
            member.first.drained_run = status.run
        member.foreign_requests = max(0, status.requests - member.requests)
        member.foreign_tokens = max(0, status.queued_tokens - member.queued_tokens)
        if has_new_replicas or has_new_role:
            self._sort_by_role()
        if has_new_replicas or has_new_role or before is None or _standing(before) != _standing(info):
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

    def usable_generations(self) -> list[tuple[Member, WorkerInfo]]:
        """The workers that would be ready if theirs were the identity that is served."""
        return [
            (member, info)
            for member in self.generations
            if member.index == 0 and not member.lost_replica and not member.is_leaving
            if (info := member.info) and not info.status.is_draining and not self._own_fault("generation", info)
        ]

    def longest_request(self) -> int | None:
        """The highest `max_model_len` of a ready generation worker, or None if none is ready."""
        return max((info.max_model_len for _, info in ready(self.generations)), default=None)

    def lacks_vision_tower(self) -> bool:
        """Whether every generation worker is known to take no images. One that is down might take them."""
        infos = [member.info for member in self.generations]
        return bool(infos) and all(info is not None and not info.can(Capability.IMAGES) for info in infos)

    def _follow_listing(self, first: Member, info: WorkerInfo) -> bool:
        """Have a member for each replica that a worker lists, and return whether they are new, as after a restart."""
        listing = Listing(info.status.run, info.other_replicas) if info.other_replicas else None
        if listing == first.listing or self.find(first.key) is not first:
            return False
        replicas = [first]
        for index, address in enumerate(info.other_replicas, start=1):
            url = replica_url(first.address, address)
            replica = Member(first.listed_role, url, url, self.counts.for_new_worker(), index=index)
            replica.replicas = replicas
            replica.first = first
            fault = why_out_of_bounds(first.address, address)
            if fault:
                replica.is_out_of_bounds = True
                replica.problem = f"refused: {fault}"
            replicas.append(replica)

        self._retire(first.replicas[1:])
        first.replicas = replicas
        first.listing = listing
        return True

    def _follow_role(self, worker: Member, info: WorkerInfo) -> bool:
        """Take the word of a worker whose role has changed, by whoever's doing. Return whether that is news."""
        worker.has_changed_role |= info.status.role_changes > 0
        # A worker that is listed under both roles has a member for each.
        is_listed_twice = all(worker.address in listed for listed in self._listed.values())
        is_believed = worker.has_changed_role and info.can(Capability.ROLE_CHANGE) and not is_listed_twice
        role_before = worker.role
        worker.role = info.role if is_believed else worker.listed_role
        return worker.role != role_before

    def _sort_by_role(self) -> None:
        self.contexts.clear()
        self.generations.clear()
        for listed in self._listed.values():
            for worker in listed.values():
                for replica in worker.replicas:
                    replica.role = worker.role
                self.of_role(worker.role).extend(worker.replicas)

    def _retire(self, members: list[Member]) -> None:
        for member in members:
            self.counts.retire(member.counts)

    def _update_readiness(self) -> None:
        models = [info.model for _, info in self.usable_generations()]
        if models and self.served_model not in models:
            self.switch_model(max(models, key=models.count))
        else:
            self._judge_members()

    def _judge_members(self) -> None:
        # Generation workers first: a context worker is compared with those that are ready.
        for member in self.generations + self.contexts:
            if member.info is None:
                continue
            lost = member.lost_replica
            if member.info.status.is_draining:
                member.problem = "it is draining"
            elif member.is_leaving:
                member.problem = "it is being removed"
            elif member.index and member.first.has_changed_role and member.info.role != member.role:
                member.problem = "it is changing its role"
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
        # One that can change its role lists the capabilities of both.
        if info.role != role and (info.can(Capability.ROLE_CHANGE) or not info.can(needed)):
            return f"role is {info.role}, not {role}"
        if not info.can(needed):
            return f"capabilities do not include {needed}"
        from_config = {name: value for name, value in info.model.items() if name not in ("dtype", "weights")}
        return difference(self._model_identity, from_config)

    def _served_model_fault(self, generation: WorkerInfo) -> str | None:
        fault = difference(self.served_model or {}, generation.model)
        if fault is None:
            return None
        serving = (member.url for member, info in self.usable_generations() if info.model == self.served_model)
        return f"{fault}, which {next(serving, 'this router')} serves"

    def _pairing_fault(self, context: WorkerInfo) -> str | None:
        """A context worker is of use as long as one generation worker can pair with it."""
        fault = None
        for _, generation in ready(self.generations):
            fault = pairing_fault(generation, context)
            if fault is None:
                break
        return fault


def _standing(info: WorkerInfo) -> tuple[str, bool, RoleName]:
    """All in an answer that can change whether its worker is ready."""
    return info.status.run, info.status.is_draining, info.role


def _for_requests(info: WorkerInfo) -> WorkerInfo:
    """A context worker's info travels with every request, which has no use for its replicas or its adapters."""
    if info.status.adapter_revision:
        status = info.status.model_copy(update={"adapter_revision": 0, "adapters_in_slots": ()})
        info = info.model_copy(update={"status": status})
    return info.model_copy(update={"other_replicas": ()}) if info.other_replicas else info
