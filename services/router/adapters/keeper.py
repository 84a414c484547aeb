"""Keeps the workers' adapters in step. A router has one keeper, in the process that polls the workers."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import aiohttp

from transom import TransomError
from transom.proto.adapters import BY_REQUEST, BY_ROUTERS_FLAG, BY_WORKERS_FLAG, MOST_OFFERED, AdapterEntry
from transom.proto.capabilities import Capability
from transom.services.router.adapters.agreement import Agreement
from transom.services.router.adapters.calls import AdapterCalls
from transom.services.router.adapters.changes import Changes, Load, Unload
from transom.services.router.errors import ApiError
from transom.services.router.fleet.health import POLL_SECONDS, QUICK_POLL_SECONDS, HealthChecker
from transom.services.router.fleet.members import Fleet, Member
from transom.services.server.lora_modules import LoraModule

log = logging.getLogger(__name__)

REREAD_SECONDS = 10.0
"""How long a worker that could not read an adapter is left alone with that."""


class Keeper(Protocol):
    """What the routes need of the `AdapterKeeper`, which may be in another of the router's processes."""

    def why_unready(self) -> str | None: ...

    async def change(self, change: Load | Unload) -> ApiError | None: ...


class AdapterKeeper:
    """Runs the health checker, and acts on what each poll shows."""

    def __init__(
        self, fleet: Fleet, health: HealthChecker, session: aiohttp.ClientSession, modules: Sequence[LoraModule]
    ) -> None:
        """`modules` are those of the router's own --lora-modules."""
        self._health = health
        health.on_answer = self._on_answer
        self._agreement = Agreement(fleet)
        self._calls = AdapterCalls(fleet, session)
        self._changes = Changes(fleet, self._agreement, self._calls)
        self._modules_left = list(modules)
        self._asked: asyncio.Queue[tuple[Load | Unload, asyncio.Future[ApiError | None]]] = asyncio.Queue()
        self._tasks = asyncio.TaskGroup()
        self._catching_up: set[Member] = set()
        self._reread_at: WeakKeyDictionary[Member, float] = WeakKeyDictionary()

    def why_unready(self) -> str | None:
        loading = f"it is loading the adapter {self._modules_left[0].name!r}" if self._modules_left else None
        return self._health.why_unready() or loading

    async def change(self, change: Load | Unload) -> ApiError | None:
        """Make a change, or return why not. Cancelling this does not leave it half made."""
        outcome: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
        self._asked.put_nowait((change, outcome))
        return await asyncio.shield(outcome)

    async def run(self) -> None:
        """Work until cancelled. Raises TransomError if the workers refuse one of the router's --lora-modules."""
        async with self._tasks:
            self._tasks.create_task(self._health.run())
            self._tasks.create_task(self._make_changes())
            while self._modules_left and self._health.why_unready():  # noqa: ASYNC110
                await asyncio.sleep(QUICK_POLL_SECONDS)
            while self._modules_left:
                await self._load_module(self._modules_left[0])
                del self._modules_left[0]

    def _on_answer(self, member: Member) -> None:
        """A worker has answered a poll: learn what it knows, and tell it what it does not."""
        if member.problem or member.info is None or not member.info.can(Capability.ADAPTERS):
            return
        self._agreement.learn_from(member)
        if member not in self._catching_up and (entries := self._entries_for(member)):
            self._catching_up.add(member)
            self._tasks.create_task(self._catch_up(member, entries))

    async def _make_changes(self) -> None:
        while True:
            change, outcome = await self._asked.get()
            try:
                await (self._changes.load(change) if isinstance(change, Load) else self._changes.unload(change))
            except ApiError as refusal:
                outcome.set_result(refusal)
            else:
                outcome.set_result(None)

    async def _load_module(self, module: LoraModule) -> None:
        known = self._agreement.catalog.get(module.name)
        if known and known.origin == BY_WORKERS_FLAG and known.path == module.path:
            return
        if known and known.origin >= BY_REQUEST:
            log.warning("--lora-modules %s is passed over, since a request has changed that name", module.name)
            return
        load = Load(module.name, module.path, may_replace=True, origin=BY_ROUTERS_FLAG)
        while (refusal := await self.change(load)) and refusal.status == 503:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        if refusal and known:
            # A router that restarts must not stay down over what its fleet is serving.
            log.error("--lora-modules %s stays as the workers have it: %s", module.name, refusal)
        elif refusal:
            raise TransomError(f"--lora-modules {module.name}: {refusal}")

    def _entries_for(self, member: Member) -> list[AdapterEntry]:
        entries = self._agreement.news_for(member)
        if not entries and asyncio.get_running_loop().time() >= self._reread_at.get(member, 0):
            return self._agreement.unread_by(member)
        return entries

    async def _catch_up(self, member: Member, entries: list[AdapterEntry]) -> None:
        for start in range(0, len(entries), MOST_OFFERED):
            if not await self._calls.offer(member, *entries[start : start + MOST_OFFERED]):
                break
        self._reread_at[member] = asyncio.get_running_loop().time() + REREAD_SECONDS
        self._catching_up.remove(member)
