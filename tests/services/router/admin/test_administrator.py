"""Orders to a router, whose workers have no model but answer over real HTTP. A name's addresses are the test's."""

import asyncio
import socket
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from support.servers import free_port
from support.waiting import PATIENCE_SECONDS
from transom.proto.codec import encode
from transom.proto.generate import Failure
from transom.proto.reset import CacheReset
from transom.proto.workers import ReplicaAddress, WorkerInfo, WorkerStatus
from transom.services.router.admin import roster
from transom.services.router.admin.administrator import Administrator
from transom.services.router.admin.orders import Add, ChangeRole, Remove, ResetCaches
from transom.services.router.fleet import health
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.services.router.metrics import RouterMetrics
from transom.transceiver.cache_specs import KvSpec

CAPABILITIES = ("prefill", "generate", "paged-transfer", "role-change", "cache-reset")


class Worker:
    def __init__(self, role, **fields):
        self.role, self.fields = role, {"capabilities": CAPABILITIES} | fields
        self.first = self
        self.role_changes = 0
        self.refusal = None
        self.posts = []

    async def answer(self, request):
        if request.path == "/info":
            return web.Response(body=encode(self.first.describe(is_first=self.first is self)))
        self.posts.append(request.path)
        if self.refusal:
            return web.Response(body=encode(Failure(reason=self.refusal)), status=503)
        if request.path == "/role":
            self.role = (await request.json())["role"]
            self.role_changes += 1
            return web.json_response({"role": self.role})
        return web.json_response(CacheReset(dropped_blocks={"device": 3}, blocks_in_use=1).model_dump())

    def describe(self, is_first):
        status = WorkerStatus(run=self.url, role_changes=self.role_changes)
        fields = {"address": b"", "max_model_len": 9, "transfer_all_blocks": False, "model": {}, "transport": {}}
        fields |= self.fields if is_first else self.fields | {"other_replicas": ()}
        return WorkerInfo(role=self.role, status=status, **fields)


class Rig:
    def __init__(self, stack):
        self.stack = stack
        self.names = {}
        self.lookups = 0

    async def getaddrinfo(self, host, port, **_):
        self.lookups += 1
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in self.names[host]]

    async def pass_lookups(self):
        before = self.lookups
        await until(lambda: self.lookups > before + 3)

    async def worker(self, role, host="127.0.0.1", port=None, **fields):
        worker = Worker(role, **fields)
        worker.server = await self.stack.enter_async_context(RawTestServer(worker.answer, host=host, port=port))
        worker.url = f"http://{host}:{worker.server.port}"
        return worker

    async def pool(self, role, count):
        """Workers behind one name, and the URL with that name."""
        port = free_port()
        self.names["pool.test"] = [f"127.0.0.{number + 1}" for number in range(count)]
        return f"http://pool.test:{port}", [await self.worker(role, host, port) for host in self.names["pool.test"]]

    async def router(self, *workers, drain_timeout=PATIENCE_SECONDS, **urls):
        listed = {role: [each.url for each in workers if each.role == role] for role in ("context", "generation")}
        session = await self.stack.enter_async_context(aiohttp.ClientSession())
        fleet = Fleet({})
        checker = health.HealthChecker(Routing(fleet, [KvSpec(1, 1)], "round-robin", 0), session, listed | urls)
        polling = asyncio.create_task(checker.run())
        self.stack.push_async_callback(asyncio.wait, [polling])
        self.stack.callback(polling.cancel)
        await asyncio.sleep(0)
        await until(lambda: all(member.info for member in fleet.members))
        return Administrator(fleet, checker, session, RouterMetrics(), drain_timeout)


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def ready_urls(router, role):
    return [member.url for member in router.fleet.of_role(role) if member.problem is None]


async def refusal_of(router, order):
    refusal = await router.carry_out(order)
    return refusal.status, refusal.code


@pytest.fixture
async def rig(monkeypatch):
    for module in (health, roster):
        monkeypatch.setattr(module, "QUICK_POLL_SECONDS", 0.005)
    monkeypatch.setattr(health, "RESOLVE_SECONDS", 0.01)
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", rig.getaddrinfo)
        yield rig


async def test_an_added_worker_is_ready_when_the_order_returns_and_can_be_added_only_once(rig):
    router = await rig.router()
    worker, context = await rig.worker("generation"), await rig.worker("context")
    [added] = (await router.carry_out(Add(worker.url, None)))["workers"]
    assert (added["url"], added["role"], added["ready"]) == (worker.url, "generation", True)

    rig.names["alias.test"] = ["127.0.0.1"]
    for url in (worker.url, worker.url.replace("127.0.0.1", "alias.test")):
        assert await refusal_of(router, Add(url, "context")) == (409, "worker_exists")
    assert await refusal_of(router, Add(context.url, "generation")) == (409, "wrong_role")
    twice = await asyncio.gather(*(router.carry_out(Add(context.url, "context")) for _ in range(2)))
    assert sorted(isinstance(outcome, dict) for outcome in twice) == [False, True]
    assert router.metrics.registry.get_sample_value("transom_fleet_changes_total", {"change": "added"}) == 2


async def test_a_worker_that_is_not_up_needs_its_role_and_there_is_a_limit(rig, monkeypatch):
    monkeypatch.setattr(roster, "MOST_WORKERS", 1)
    router, port = await rig.router(), free_port()
    url = f"http://127.0.0.1:{port}"
    assert "role is needed" in str(await router.carry_out(Add(url, None)))
    assert not (await router.carry_out(Add(url, "generation")))["workers"][0]["ready"]
    await rig.worker("generation", port=port)
    other = await rig.worker("generation")
    assert await refusal_of(router, Add(other.url, None)) == (400, "limit_exceeded")
    await until(lambda: ready_urls(router, "generation") == [url])


async def test_a_removal_waits_for_the_workers_requests_even_if_its_caller_does_not(rig):
    leaving, staying = await rig.worker("generation"), await rig.worker("generation")
    router = await rig.router(leaving, staying)
    member, told = router.fleet.generations[0], []
    router.fleet.on_leaving = lambda each: told.append(("leaving", each))
    router.fleet.on_removed = lambda each: told.append(("removed", each))
    member.counts.requests.add(1)
    order = asyncio.create_task(router.carry_out(Remove(leaving.url)))
    await until(lambda: told)
    order.cancel()
    assert await refusal_of(router, Remove(staying.url)) == (409, "last_generation_worker")
    for again in (Remove(leaving.url), Add(leaving.url, None), ChangeRole(leaving.url, "context")):
        assert await refusal_of(router, again) == (409, "worker_leaving")
    assert member in router.fleet.members and member.problem == "it is being removed"

    member.counts.requests.add(-1)
    await until(lambda: member not in router.fleet.members)
    assert told == [("leaving", member), ("removed", member)] and not leaving.posts
    assert await refusal_of(router, Remove(leaving.url)) == (404, "worker_not_found")


async def test_a_removal_ends_at_the_drain_timeout(rig):
    context = await rig.worker("context")
    router = await rig.router(context, drain_timeout=0.01)
    router.fleet.contexts[0].counts.requests.add(1)
    assert await router.carry_out(Remove(context.url)) == {"removed": [context.url]}


async def test_a_removed_address_of_a_name_stays_out_until_it_is_added_or_the_name_has_lost_it(rig):
    name, workers = await rig.pool("generation", 3)
    urls = [worker.url for worker in workers]
    router = await rig.router(generation=[name])
    for url in urls[1:]:
        await router.carry_out(Remove(url))
    await rig.pass_lookups()
    assert [member.url for member in router.fleet.members] == urls[:1]

    await router.carry_out(Add(urls[1], None))
    last_address = rig.names["pool.test"].pop()
    await rig.pass_lookups()
    rig.names["pool.test"].append(last_address)
    await until(lambda: ready_urls(router, "generation") == urls)


async def test_an_order_for_a_name_is_for_all_its_workers(rig):
    name, workers = await rig.pool("context", 2)
    urls = [worker.url for worker in workers]
    router = await rig.router(await rig.worker("generation"))
    await router.carry_out(Add(name, None))
    assert ready_urls(router, "context") == urls
    await router.carry_out(ChangeRole(name, "generation"))
    assert ready_urls(router, "generation")[:2] == urls

    assert await router.carry_out(Remove(name)) == {"removed": urls}
    rig.names["pool.test"].append("127.0.0.3")
    await asyncio.sleep(5 * health.RESOLVE_SECONDS)
    assert len(router.fleet.members) == 1


async def test_a_name_can_be_removed_after_its_workers(rig):
    name, workers = await rig.pool("context", 2)
    router = await rig.router(context=[name])
    for worker in workers:
        await router.carry_out(Remove(worker.url))
    assert await router.carry_out(Remove(name)) == {"removed": []}
    assert await refusal_of(router, Remove(name)) == (404, "worker_not_found")


async def test_a_role_changes_for_all_replicas_and_other_routers_follow(rig):
    second = await rig.worker("generation")
    worker = second.first = await rig.worker("generation", other_replicas=(ReplicaAddress(port=second.server.port),))
    other = await rig.worker("generation")
    router, other_router = await rig.router(worker, other), await rig.router(worker, other)
    assert "is a replica of" in str(await router.carry_out(ChangeRole(second.url, "context")))

    for _ in range(2):
        [changed] = (await router.carry_out(ChangeRole(worker.url, "context")))["workers"]
        assert (changed["role"], changed["role_changes"]) == ("context", 1)
        assert ready_urls(router, "context") == [worker.url, second.url]
    assert (worker.posts, second.posts) == (["/role"], [])
    assert await refusal_of(other_router, ChangeRole(other.url, "context")) == (409, "last_generation_worker")


async def test_two_orders_cannot_each_take_one_of_the_last_two_generation_workers(rig):
    one, other = await rig.worker("generation"), await rig.worker("generation")
    router = await rig.router(one, other)
    _, refusal = await asyncio.gather(*map(router.carry_out, [ChangeRole(one.url, "context"), Remove(other.url)]))
    assert refusal.code == "last_generation_worker" and ready_urls(router, "generation") == [other.url]


async def test_each_worker_that_cannot_change_or_reset_is_named_with_the_cause(rig):
    fixed = await rig.worker("context", capabilities=CAPABILITIES[::2], why_role_is_fixed="it has --fixed-role")
    old = await rig.worker("context", capabilities=())
    refusing, dead = await rig.worker("context"), await rig.worker("context")
    refusing.refusal = "it is draining"
    router = await rig.router(fixed, old, refusing, dead)
    await dead.server.close()
    causes = {fixed: "--fixed-role", old: "of a release", refusing: "it is draining", dead: "connect"}
    for worker, cause in causes.items():
        refusal = await router.carry_out(ChangeRole(worker.url, "generation"))
        assert refusal.status == 409 and worker.url in str(refusal) and cause in str(refusal)

    reset = await router.carry_out(ResetCaches())
    done, *failed = reset["workers"]
    assert (done["success"], done["dropped_blocks"], reset["success"]) == (True, {"device": 3}, False)
    for result, worker in zip(failed, [old, refusing, dead], strict=True):
        assert (result["url"], result["success"]) == (worker.url, False) and causes[worker] in result["problem"]
    assert not old.posts
