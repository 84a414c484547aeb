"""Finds, adds and removes workers, by the URLs that an operator gives."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

from transom.proto.workers import RoleName, WorkerInfo
from transom.services.router.admin.calls import WorkerCalls
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.fleet.discovery import look_up
from transom.services.router.fleet.health import POLL_SECONDS, QUICK_POLL_SECONDS, HealthChecker
from transom.services.router.fleet.members import Fleet, Member

log = logging.getLogger(__name__)

MOST_WORKERS = 1024


class Roster:
    """Its methods raise ApiError."""

    def __init__(self, fleet: Fleet, health: HealthChecker, calls: WorkerCalls) -> None:
        self._fleet = fleet
        self._health = health
        self._calls = calls

    async def find(self, url: str) -> list[Member]:
        """The workers that a URL stands for. It may be a name that the router was not given."""
        members = self._members_at([url, *self._listed_addresses(url)]) or self._members_at(await look_up(url))
        if not members:
            raise ApiError(404, f"the router has no worker at {url}", "url", "worker_not_found")
        for member in members:
            if member.index:
                raise ApiError(400, f"{url} is a replica of the worker at {member.first.url}; give that URL", "url")
            _refuse_if_leaving(member)
        return members

    def forget_if_empty(self, url: str) -> bool:
        """Forget a listed name whose workers have all been removed one by one. Return whether it was one."""
        addresses = self._listed_addresses(url)
        if not addresses or self._members_at(addresses):
            return False
        for discovery in self._health.discoveries.values():
            discovery.remove(url)
        return True

    async def add(self, url: str, role: RoleName | None) -> list[Member]:
        """Return the new workers. With `role` they need not be up yet, as with a flag."""
        addresses = await look_up(url) or [url]
        new = self._new_among(url, addresses)
        answers = await asyncio.gather(*map(self._calls.info, new))
        infos = {address: each for address, each in zip(new, answers, strict=True) if isinstance(each, WorkerInfo)}
        if role is None and not infos:
            raise ApiError(400, f"role is needed, since no worker answers at {url}: {answers[0]}", "role")
        role = role or next(iter(infos.values())).role
        for address, info in infos.items():
            self._check_newcomer(address, info, role)

        new = self._new_among(url, addresses)  # Another order may have come first.
        discovery = self._health.discoveries[role]
        elsewhere = set(addresses).difference(new, discovery.workers())
        discovery.add(url, addresses)
        discovery.leave_out(elsewhere)
        self._health.follow_discoveries()
        workers = self._members_at(new)
        for worker in workers:
            worker.has_answered = True  # The router's readiness waits only for those that it started with.
            log.info("%s: it is added", worker.name)
        await _until_polled([worker for worker in workers if worker.address in infos])
        return workers

    def begin_removal(self, url: str, workers: list[Member]) -> None:
        self.keep_a_generation_worker(without=workers)
        for worker in workers:
            self._fleet.begin_removal(worker)
        for discovery in self._health.discoveries.values():
            discovery.remove(url)
            discovery.leave_out([worker.address for worker in workers])
        self._health.follow_discoveries()

    async def finish_removal(self, worker: Member, drain_timeout: float) -> None:
        """Wait until this router has no request on the worker, or its time is up."""
        # API servers go on placing requests until the news reaches them.
        await asyncio.sleep(QUICK_POLL_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_timeout):
                while any(replica.requests for replica in worker.replicas):  # noqa: ASYNC110
                    await asyncio.sleep(QUICK_POLL_SECONDS)
        self._fleet.finish_removal(worker)
        self._health.follow_discoveries()

    def keep_a_generation_worker(self, without: Collection[Member]) -> None:
        usable = [worker for worker, _ in self._fleet.usable_generations()]
        if usable and all(worker in without for worker in usable):
            message = f"the {usable[-1].name} is the last one that can serve; add another first"
            raise ApiError(409, message, "url", "last_generation_worker")

    def _listed_addresses(self, url: str) -> list[str]:
        return [address for each in self._health.discoveries.values() for address in each.addresses_of(url)]

    def _members_at(self, urls: Collection[str]) -> list[Member]:
        return [member for member in self._fleet.members if member.address in urls or member.url in urls]

    def _new_among(self, url: str, addresses: list[str]) -> list[str]:
        """Those of a URL's addresses that are not in the fleet, if there are any and it has room for them."""
        known = self._members_at([url, *addresses])
        for member in known:
            _refuse_if_leaving(member)
        taken = {member.address for member in known}
        new = [address for address in addresses if address not in taken]
        if not new or any(member.url == url for member in known):
            raise _duplicate(url, known[0])
        listed_urls = sum(map(len, self._health.discoveries.values()))
        if max(listed_urls, len(self._fleet.workers)) + len(new) > MOST_WORKERS:
            raise LimitError(f"a router takes no more than {MOST_WORKERS} workers or URLs", "url")
        return new

    def _check_newcomer(self, address: str, info: WorkerInfo, role: RoleName) -> None:
        for worker in self._fleet.workers:
            if info.status.run and worker.info and worker.status.run == info.status.run:
                raise _duplicate(address, worker)
        if info.role != role and not info.status.role_changes:
            message = f"the worker at {address} is a {info.role} worker; add it as that, and then change its role"
            raise ApiError(409, message, "role", "wrong_role")


def _duplicate(url: str, member: Member) -> ApiError:
    return ApiError(409, f"the router already has {url}, as the {member.name}", "url", "worker_exists")


def _refuse_if_leaving(member: Member) -> None:
    if member.is_leaving:
        raise ApiError(409, f"the {member.first.name} is being removed", "url", "worker_leaving")


async def _until_polled(workers: list[Member]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_SECONDS):
            while not all(replica.last_answer for worker in workers for replica in worker.replicas):  # noqa: ASYNC110
                await asyncio.sleep(QUICK_POLL_SECONDS / 10)
