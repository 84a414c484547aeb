"""Keeps the fleet up to date: who the workers are, how they are, and what they have cached."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from transom.proto.codec import ProtocolError, decode
from transom.proto.generate import Failure
from transom.proto.workers import RoleName, WorkerInfo
from transom.services.router.fleet.discovery import RESOLVE_SECONDS, Names
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.routing import Routing
from transom.services.server.http import os_cause

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
QUICK_POLL_SECONDS = 0.1
STARTUP_SECONDS = 60.0
WORKER_FAULTS = (aiohttp.ClientError, TimeoutError, asyncio.IncompleteReadError, ProtocolError)


class _Watch(NamedTuple):
    task: asyncio.Task[None]
    is_due: asyncio.Event


class Watcher:
    def __init__(self, routing: Routing, session: aiohttp.ClientSession, urls: dict[RoleName, list[str]]) -> None:
        self._routing, self._fleet, self._session = routing, routing.fleet, session
        self._names = {role: Names(some) for role, some in urls.items()}
        self._watches: dict[Member, _Watch] = {}
        self._started_at = time.monotonic()
        for role, names in self._names.items():
            self._fleet.set_members(role, names.workers())

    def unready(self) -> str | None:
        """Why the router should get no traffic yet, or any more."""
        if self._fleet.longest_request() is None:
            return self._fleet.why_unavailable()
        if (awaited := next(filter(self._is_starting, self._fleet.members), None)) is not None:
            return f"waiting for {awaited.url}"
        self._started_at = -STARTUP_SECONDS  # workers that join later are not waited for
        return None

    def look_soon(self, member: Member) -> None:
        if member in self._watches:
            self._watches[member].is_due.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.gather(*(names.resolve() for names in self._names.values()))
                for role, names in self._names.items():
                    self._fleet.set_members(role, names.workers())
                for member in self._watches.keys() - self._fleet.members:
                    self._watches.pop(member).task.cancel()
                    log.info("%s worker at %s: it has left", member.role, member.address)
                for member in set(self._fleet.members) - self._watches.keys():
                    is_due = asyncio.Event()
                    self._watches[member] = _Watch(tasks.create_task(self._watch(member, is_due)), is_due)
                await asyncio.sleep(RESOLVE_SECONDS)

    def describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"it was silent for {self._session.timeout.sock_read:g} s"
        if isinstance(error, ProtocolError):
            return f"its answer is unreadable: {error}"
        if isinstance(error, aiohttp.ClientConnectorError):
            return f"cannot connect: {os_cause(error.os_error)}"
        return "the connection broke"

    def _is_starting(self, member: Member) -> bool:
        return not member.has_answered and time.monotonic() - self._started_at < STARTUP_SECONDS

    async def _watch(self, member: Member, is_due: asyncio.Event) -> None:
        reported = member.problem
        while True:
            is_due.clear()
            try:
                await self._poll(member)
            except WORKER_FAULTS as error:
                self._fleet.on_failure(member, self.describe(error))
            if not self._is_starting(member) and member.problem != reported:
                reported, level = member.problem, logging.WARNING if member.problem else logging.INFO
                log.log(level, "%s worker at %s: %s", member.role, member.url, member.problem or "ready")
            await asyncio.sleep(QUICK_POLL_SECONDS)
            if not self._is_starting(member):
                with suppress(TimeoutError):
                    await asyncio.wait_for(is_due.wait(), POLL_SECONDS - QUICK_POLL_SECONDS)

    async def _poll(self, member: Member) -> None:
        async with self._session.get(f"{member.address}/info") as response:
            member.has_answered |= response.status != 503  # it may be loading
            answer = decode(await response.read(), WorkerInfo, Failure)
        if not isinstance(answer, WorkerInfo):
            assert isinstance(answer, Failure)
            return self._fleet.on_failure(member, answer.reason)
        self._fleet.on_info(member, answer, time.monotonic())
        if self._routing.needs_events(member) and answer.status.next_event != member.next_event:
            query = {"run": member.run, "start": str(member.next_event)}
            async with self._session.get(f"{member.address}/cache_events", params=query) as response:
                try:
                    page = await response.json()
                    events = [(each["kind"], each["window"], bytes.fromhex(each["key"])) for each in page["events"]]
                    member.on_events(page["run"], page["next"], page["snapshot"], events)
                except (ValueError, KeyError, TypeError):
                    raise ProtocolError("the cache events are malformed") from None
