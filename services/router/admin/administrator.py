"""Carries out operators' orders. A router has one administrator, in the process that polls the workers."""

import asyncio

import aiohttp

from transom.proto.capabilities import Capability
from transom.proto.workers import RoleName
from transom.services.router.admin.calls import WorkerCalls
from transom.services.router.admin.orders import Add, ChangeRole, Order, Remove
from transom.services.router.admin.roster import Roster
from transom.services.router.api.bodies import Json
from transom.services.router.errors import ApiError
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.fleet.members import Fleet, Member
from transom.services.router.metrics import FleetChange, RouterMetrics
from transom.services.router.status import describe_worker

MOST_ORDERS = 256
# A poll that was under way, or a replica that is slow to follow, may still show the role before a change.
POLLS_FOR_NEW_ROLE = 5


class Administrator:
    def __init__(
        self,
        fleet: Fleet,
        health: HealthChecker,
        session: aiohttp.ClientSession,
        metrics: RouterMetrics,
        drain_timeout: float,
    ) -> None:
        self.fleet = fleet
        self.metrics = metrics
        self._health = health
        self._calls = WorkerCalls(session)
        self._roster = Roster(fleet, health, self._calls)
        self._drain_timeout = drain_timeout
        self._orders: set[asyncio.Task[Json | ApiError]] = set()
        self._taking_workers = asyncio.Lock()
        """Two orders must not each take one of the last two generation workers."""

    async def carry_out(self, order: Order) -> Json | ApiError:
        """Return the reply, or the refusal. Cancelling this does not leave the order half done."""
        if len(self._orders) >= MOST_ORDERS:
            return ApiError(429, f"{MOST_ORDERS} changes to the fleet are under way", code="queue_full")
        task = asyncio.create_task(self._outcome_of(order))
        self._orders.add(task)
        task.add_done_callback(self._orders.remove)
        return await asyncio.shield(task)

    def cancel_orders(self) -> None:
        for task in self._orders:
            task.cancel()

    async def rebalance(self, worker: Member, role: RoleName) -> None:
        """Change a role for the balancer. Raises ApiError."""
        async with self._taking_workers:
            await self._change_roles([worker], role, "role_by_balancer")

    async def _outcome_of(self, order: Order) -> Json | ApiError:
        try:
            match order:
                case Add(url, role):
                    workers = await self._roster.add(url, role)
                    self._count("added", len(workers))
                case Remove(url):
                    return {"removed": await self._remove(url)}
                case ChangeRole(url, role):
                    async with self._taking_workers:
                        workers = await self._roster.find(url)
                        await self._change_roles(workers, role, "role_by_request")
                case _:
                    results = await asyncio.gather(*map(self._reset_cache, self.fleet.workers))
                    return {"success": all(result["success"] for result in results), "workers": results}
        except ApiError as refusal:
            return refusal
        return {"workers": [describe_worker(worker) for worker in workers]}

    async def _remove(self, url: str) -> list[str]:
        if self._roster.forget_if_empty(url):
            return []
        async with self._taking_workers:
            await self._look_again()
            workers = await self._roster.find(url)
            self._roster.begin_removal(url, workers)
        await asyncio.gather(*(self._roster.finish_removal(worker, self._drain_timeout) for worker in workers))
        self._count("removed", len(workers))
        return [worker.url for worker in workers]

    async def _change_roles(self, workers: list[Member], role: RoleName, change: FleetChange) -> None:
        await self._look_again()
        changing = [worker for worker in workers if worker.info is None or worker.info.role != role]
        for worker in changing:
            if reason := _why_role_stays(worker):
                raise _unchanged(worker, reason)
        if role == "context":
            self._roster.keep_a_generation_worker(without=changing)
        for worker in changing:
            if reason := await self._calls.change_role(worker.address, role):
                raise _unchanged(worker, reason)
            self._count(change)
            await self._until_seen_as(worker, role)

    async def _until_seen_as(self, worker: Member, role: RoleName) -> None:
        for _ in range(POLLS_FOR_NEW_ROLE):
            await self._health.refresh(worker.replicas)
            if all(replica.info is None or replica.info.role == role for replica in worker.replicas):
                return

    async def _look_again(self) -> None:
        """Another router may have changed a role since the last poll."""
        await self._health.refresh(self.fleet.workers)

    async def _reset_cache(self, worker: Member) -> Json:
        result: Json = {"url": worker.url, "role": worker.role, "success": False}
        if worker.info is not None and not worker.info.can(Capability.CACHE_RESET):
            return result | {"problem": "it is of a release that cannot reset its cache"}
        answer = await self._calls.reset_cache(worker.address)
        if isinstance(answer, str):
            return result | {"problem": answer}
        self._count("cache_reset")
        await self._health.refresh(worker.replicas)
        problem = None if answer.success else "one of its replicas has not answered in time"
        return result | answer.model_dump() | {"problem": problem}

    def _count(self, change: FleetChange, workers: int = 1) -> None:
        self.metrics.fleet_changes.labels(change).inc(workers)


def _why_role_stays(worker: Member) -> str | None:
    if worker.info is None:
        return worker.problem
    if not worker.info.can(Capability.ROLE_CHANGE):
        return worker.info.why_role_is_fixed or "it is of a release that has one role for life"
    return None


def _unchanged(worker: Member, reason: str) -> ApiError:
    return ApiError(409, f"the {worker.name} cannot change its role: {reason}", "url", "role_not_changed")
