"""Keeps each API server's mirror of the fleet equal to the coordinator's fleet. No I/O, no clock.

The coordinator publishes each change that it makes, and a mirror makes the same changes in the same order. An API
server that loses a worker, or convicts a request, acts on that at once, and reports it. It then comes back to all as a
change like any other. Only the coordinator chooses the model identity and the adapters to serve, since those choices
depend on the order of the changes.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from transom.proto.adapters import AdapterEntry, AdapterList
from transom.proto.workers import RoleName, WorkerInfo
from transom.services.router.fleet.counts import Counts
from transom.services.router.fleet.members import CachePage, Fleet, Member, MemberKey


class Discovered(NamedTuple):
    role: RoleName
    urls: Mapping[str, str]


class Answered(NamedTuple):
    worker: MemberKey
    info: WorkerInfo
    now: float
    foreign_requests: int
    foreign_tokens: int
    losses: int


class Lost(NamedTuple):
    worker: MemberKey
    problem: str


class RemovalBegan(NamedTuple):
    worker: MemberKey


class RemovalFinished(NamedTuple):
    worker: MemberKey


class CacheChanged(NamedTuple):
    worker: MemberKey
    page: CachePage


class AdaptersListed(NamedTuple):
    worker: MemberKey
    listed: AdapterList


class AdaptersServed(NamedTuple):
    adapters: Mapping[str, AdapterEntry]


class ModelSwitched(NamedTuple):
    """It is published just before the change that causes it."""

    model: dict[str, str]


class Convicted(NamedTuple):
    fingerprint: bytes
    now: float


_WorkerChange = Answered | Lost | RemovalBegan | RemovalFinished | CacheChanged | AdaptersListed
Change = _WorkerChange | Discovered | AdaptersServed | ModelSwitched | Convicted


class PublishedFleet(Fleet):
    """The coordinator's fleet."""

    def __init__(self, model_identity: dict[str, str], counts: Counts, publish: Callable[[Change], None]) -> None:
        super().__init__(model_identity, counts)
        self._publish = publish

    def set_members(self, role: RoleName, urls: Mapping[str, str]) -> None:
        super().set_members(role, urls)
        self._publish(Discovered(role, urls))

    def on_info(self, member: Member, info: WorkerInfo, now: float) -> None:
        super().on_info(member, info, now)
        self._publish(
            Answered(
                member.key, info, now, member.foreign_requests, member.foreign_tokens, member.losses_at_last_answer
            )
        )

    def on_failure(self, member: Member, problem: str) -> None:
        super().on_failure(member, problem)
        self._publish(Lost(member.key, problem))

    def begin_removal(self, worker: Member) -> None:
        super().begin_removal(worker)
        self._publish(RemovalBegan(worker.key))

    def finish_removal(self, worker: Member) -> None:
        super().finish_removal(worker)
        self._publish(RemovalFinished(worker.key))

    def on_cache_page(self, member: Member, page: CachePage) -> None:
        super().on_cache_page(member, page)
        self._publish(CacheChanged(member.key, page))

    def on_adapters(self, member: Member, listed: AdapterList) -> None:
        super().on_adapters(member, listed)
        self._publish(AdaptersListed(member.key, listed))

    def serve_adapters(self, adapters: Mapping[str, AdapterEntry]) -> None:
        super().serve_adapters(adapters)
        self._publish(AdaptersServed(adapters))

    def on_conviction(self, fingerprint: bytes, now: float) -> None:
        super().on_conviction(fingerprint, now)
        self._publish(Convicted(fingerprint, now))

    def switch_model(self, model: dict[str, str]) -> None:
        super().switch_model(model)
        self._publish(ModelSwitched(model))


class MirroredFleet(Fleet):
    """An API server's fleet."""

    def __init__(
        self, model_identity: dict[str, str], counts: Counts, report: Callable[[Lost | Convicted], None]
    ) -> None:
        super().__init__(model_identity, counts)
        self._report = report

    def on_failure(self, member: Member, problem: str) -> None:
        super().on_failure(member, problem)
        self._report(Lost(member.key, problem))

    def on_conviction(self, fingerprint: bytes, now: float) -> None:
        super().on_conviction(fingerprint, now)
        self._report(Convicted(fingerprint, now))

    def apply(self, change: Change) -> None:
        if isinstance(change, Discovered):
            self.set_members(change.role, change.urls)
            return
        if isinstance(change, ModelSwitched):
            self.switch_model(change.model)
            return
        if isinstance(change, AdaptersServed):
            self.serve_adapters(change.adapters)
            return
        if isinstance(change, Convicted):
            super().on_conviction(*change)
            return
        member = self.find(change.worker)
        if member is None:
            return
        match change:
            case Answered():
                self.on_info(member, change.info, change.now)
                # These depend on the router's own counts, which have moved on since the worker answered.
                member.foreign_requests = change.foreign_requests
                member.foreign_tokens = change.foreign_tokens
                member.losses_at_last_answer = change.losses
            case Lost():
                super().on_failure(member, change.problem)
            case RemovalBegan():
                self.begin_removal(member)
            case RemovalFinished():
                self.finish_removal(member)
            case CacheChanged():
                self.on_cache_page(member, change.page)
            case AdaptersListed():
                self.on_adapters(member, change.listed)

    def _update_readiness(self) -> None:
        self._judge_members()
