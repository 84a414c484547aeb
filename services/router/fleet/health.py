"""Keeps the fleet up to date: who the workers are, how they are, and what they have cached."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, Protocol

import aiohttp

from transom.proto.adapters import ADAPTERS_PATH, AdapterList
from transom.proto.codec import ProtocolError, decode
from transom.proto.generate import Failure
from transom.proto.identity import difference
from transom.proto.workers import RoleName, WorkerInfo
from transom.services.router.fleet.discovery import RESOLVE_SECONDS, Discovery
from transom.services.router.fleet.members import CachePage, Member, why_unavailable
from transom.services.router.fleet.routing import Routing
from transom.services.server.sockets import os_error_text

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
QUICK_POLL_SECONDS = 0.1
STARTUP_SECONDS = 60.0
WORKER_FAULTS = (aiohttp.ClientError, TimeoutError, ProtocolError)
"""The errors that mean that a worker, or the way to it, has failed."""


def describe_fault(error: Exception, session: aiohttp.ClientSession) -> str:
    """Put one of the `WORKER_FAULTS` in words for users."""
    if isinstance(error, TimeoutError):
        return f"it was silent for {session.timeout.sock_read:g} s"
    if isinstance(error, ProtocolError):
        return f"its answer is unreadable: {error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {os_error_text(error.os_error)}"
    return "the connection broke"


class Health(Protocol):
    """What requests need of the `HealthChecker`, which may be in another of the router's processes."""

    def why_unready(self) -> str | None: ...

    def poll_soon(self, member: Member) -> None: ...


class _Poller(NamedTuple):
    """The task that polls one worker, and the event that brings its next poll forward."""

    task: asyncio.Task[None]
    is_due: asyncio.Event


class HealthChecker:
    """Polls every worker that discovery finds, and tells the `Fleet` what it learns."""

    def __init__(self, routing: Routing, session: aiohttp.ClientSession, urls: dict[RoleName, list[str]]) -> None:
        self._routing = routing
        self._fleet = routing.fleet
        self._session = session
        self.discoveries = {role: Discovery(role_urls) for role, role_urls in urls.items()}
        self._pollers: dict[Member, _Poller] = {}
        self._tasks = asyncio.TaskGroup()
        self._started_at = time.monotonic()
        self._has_been_ready = False
        self._logged_model: dict[str, str] | None = None
        self.on_answer: Callable[[Member], None] = lambda _: None
        """Is told of each worker that has answered a poll, as soon as the fleet has been."""
        self._update_members()

    def why_unready(self) -> str | None:
        """Say why the router should get no traffic yet, or any more. None means that it is ready."""
        if self._fleet.longest_request() is None:
            return why_unavailable(self._fleet)
        for member in self._fleet.members:
            if self._is_awaited(member):
                return f"waiting for {member.url}"
        self._has_been_ready = True
        return None

    def poll_soon(self, member: Member) -> None:
        if member in self._pollers:
            self._pollers[member].is_due.set()

    async def run(self) -> None:
        """Follow the workers as they come and go, until cancelled."""
        async with self._tasks:
            while True:
                await asyncio.gather(*(discovery.resolve() for discovery in self.discoveries.values()))
                self.follow_discoveries()
                await asyncio.sleep(RESOLVE_SECONDS)

    def follow_discoveries(self) -> None:
        """Have a member and a poller for each worker that is listed now. Call it only while `run` runs."""
        self._update_members()
        self._update_pollers()

    async def refresh(self, members: Collection[Member]) -> None:
        """Poll these now, and wait a little for those that were alive to answer."""
        answers = self._fleet.answers
        for member in members:
            self.poll_soon(member)
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                while any(member.info and member.last_answer <= answers for member in members):  # noqa: ASYNC110
                    await asyncio.sleep(QUICK_POLL_SECONDS / 10)

    def _update_members(self) -> None:
        for role, discovery in self.discoveries.items():
            self._fleet.set_members(role, discovery.workers())

    def _update_pollers(self) -> None:
        members = {member for member in self._fleet.members if not member.is_out_of_bounds}
        for member in self._pollers.keys() - members:
            self._pollers.pop(member).task.cancel()
            if member.index == 0:
                log.info("%s worker at %s: it has left", member.role, member.address)
        for member in members - self._pollers.keys():
            is_due = asyncio.Event()
            task = self._tasks.create_task(self._keep_polling(member, is_due))
            self._pollers[member] = _Poller(task, is_due)

    def _is_awaited(self, member: Member) -> bool:
        """Tell whether the router's start-up still waits for this worker. Those that join later are not waited for."""
        if member.has_answered or member.is_out_of_bounds or self._has_been_ready:
            return False
        return time.monotonic() - self._started_at < STARTUP_SECONDS

    async def _keep_polling(self, member: Member, is_due: asyncio.Event) -> None:
        """Poll one worker, and log each change in its health. One that is awaited is polled quickly and quietly."""
        logged_problem = member.problem
        while True:
            is_due.clear()
            listing, role = member.listing, member.role
            try:
                await self._poll(member)
            except WORKER_FAULTS as error:
                self._fleet.on_failure(member, describe_fault(error, self._session))
            if member.index:
                member.has_answered = True  # A replica is listed once it has loaded, so start-up waits for one poll.
            elif member.listing != listing:
                self._update_pollers()
                for refused in (replica for replica in member.replicas if replica.is_out_of_bounds):
                    _log_health(refused)

            if member.index == 0 and member.role != role:
                log.info("%s worker at %s: it is now a %s worker", role, member.url, member.role)
                for replica in member.replicas[1:]:
                    self.poll_soon(replica)
            self._log_switch_of_model()
            if not self._is_awaited(member) and member.problem != logged_problem:
                logged_problem = member.problem
                _log_health(member)

            await asyncio.sleep(QUICK_POLL_SECONDS)
            if not self._is_awaited(member):
                with suppress(TimeoutError):
                    await asyncio.wait_for(is_due.wait(), POLL_SECONDS - QUICK_POLL_SECONDS)

    def _log_switch_of_model(self) -> None:
        before, now = self._logged_model, self._fleet.served_model
        self._logged_model = now
        if before and now and before != now:
            log.warning("no usable generation worker has the model served so far; now its %s", difference(before, now))

    async def _poll(self, member: Member) -> None:
        if member.index and member.first.info is None:
            return  # If its worker has died, any program may have this replica's port by now.
        losses = member.losses.total
        async with self._session.get(f"{member.address}/info", allow_redirects=False) as response:
            if response.status != 503:  # with a 503 it may still be loading, and is worth waiting for
                member.has_answered = True
            answer = decode(await response.read(), WorkerInfo, Failure)
        if isinstance(answer, Failure):
            self._fleet.on_failure(member, answer.reason)
            return
        assert isinstance(answer, WorkerInfo)
        listing = member.first.listing
        if member.index and (listing is None or listing.run != answer.status.run):
            self._fleet.on_failure(member, "another worker answers at its address")
            return
        if member.adapters.is_behind(answer.status):
            await self._fetch_adapters(member)  # first, so that a worker is never ready without its adapters
        if member.losses.total != losses:
            return  # It may have answered just before it died.
        self._fleet.on_info(member, answer, time.monotonic())
        self.on_answer(member)
        if self._routing.needs_events(member) and answer.status.next_event != member.next_event:
            await self._fetch_cache_events(member)

    async def _fetch_adapters(self, member: Member) -> None:
        async with self._session.get(member.address + ADAPTERS_PATH, allow_redirects=False) as response:
            self._fleet.on_adapters(member, decode(await response.read(), AdapterList))

    async def _fetch_cache_events(self, member: Member) -> None:
        """Bring the router's copy of the worker's cache keys up to date."""
        query = {"run": member.run, "start": str(member.next_event)}
        async with self._session.get(f"{member.address}/cache_events", params=query, allow_redirects=False) as response:
            try:
                page = await response.json()
                events = [(each["kind"], each["window"], bytes.fromhex(each["key"])) for each in page["events"]]
                self._fleet.on_cache_page(member, CachePage(page["run"], page["next"], page["snapshot"], events))
            except (ValueError, KeyError, TypeError):
                raise ProtocolError("the cache events are malformed") from None


def _log_health(member: Member) -> None:
    # What holds for the whole worker is said once, of its first replica.
    if member.index == 0 or (member.problem and not member.first.problem):
        log.log(logging.WARNING if member.problem else logging.INFO, "%s: %s", member.name, member.problem or "ready")
