"""Routers and workers come to agree on adapters, over real HTTP. The workers have no model, and files are texts."""

import asyncio
import time
from contextlib import AsyncExitStack, nullcontext
from hashlib import sha256
from unittest.mock import AsyncMock, Mock

import aiohttp
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from fastapi import FastAPI

from support.waiting import PATIENCE_SECONDS
from transom import TransomError
from transom.proto import adapters as wire
from transom.proto.adapters import BY_REQUEST, AdapterEntry, AdapterList, Catalog
from transom.proto.codec import encode
from transom.proto.generate import Failure, GenerateRequest, Sampling, Token
from transom.proto.identity import model_scope
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.engine.adapters.names import MOST_SPARES, SPARE_SECONDS, NamedAdapters
from transom.services.engine.adapters.routes import add_adapter_routes
from transom.services.kvcache.keys import prompt_keys
from transom.services.router import metrics
from transom.services.router.adapters import calls, changes, keeper
from transom.services.router.adapters.changes import Load, Unload
from transom.services.router.errors import ApiError
from transom.services.router.fleet import client, health
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Fleet, degradations
from transom.services.router.fleet.quarantine import fingerprint
from transom.services.router.fleet.routing import Routing
from transom.services.server.lora_modules import LoraModule
from transom.transceiver.cache_specs import KvSpec

CAPABILITIES = {"context": ("prefill", "paged-transfer"), "generation": ("generate", "paged-transfer")}


def digest(text):
    return sha256(text.encode()).digest()


def info(role, is_old=False, **status):
    capabilities = () if is_old else (*CAPABILITIES[role], "adapters")
    fields = {"address": b"", "max_model_len": 9000, "transfer_all_blocks": False, "model": {}, "transport": {}}
    return WorkerInfo(role=role, capabilities=capabilities, tokens_per_block=4, status=WorkerStatus(**status), **fields)


def request(adapter, length=9):
    prompt = token_buffer(range(length)).tobytes()
    return GenerateRequest(prompt=prompt, max_tokens=1, sampling=Sampling(seed=0), adapter=adapter)


class Disk:
    """A worker's loader. `files` has the content of each path."""

    def __init__(self, files):
        self.files = files
        self.loaded = set()
        self.may_read = asyncio.Event()
        self.may_read.set()

    async def add(self, path, expected=None):
        await self.may_read.wait()
        if path not in self.files:
            raise TransomError(f"{path} is missing")
        if expected not in (None, digest(self.files[path])):
            raise TransomError(f"{path} has changed")
        self.loaded.add(digest(self.files[path]))
        return digest(self.files[path])

    def remove(self, removed):
        self.loaded.remove(removed)


class Worker:
    def __init__(self, role, files):
        self.role, self.files = role, files
        self.is_down = False
        self.polls = self.offers = self.starts = 0

    async def restart(self, **modules):
        self.starts += 1
        self.disk = Disk(self.files)
        adapters = NamedAdapters(self.disk, str(self.starts))
        await adapters.load_modules([LoraModule(name=name, path=path) for name, path in modules.items()])
        self.adapters, self.app = adapters, FastAPI()
        add_adapter_routes(self.app, adapters)

    @property
    def served(self):
        listed = self.adapters.describe()
        return {entry.name: entry.digest for entry in listed.entries if entry.digest in listed.digests}

    async def answer(self, asked):
        if self.is_down:
            return web.Response(status=502)
        if asked.path == "/info":
            self.polls += 1
            status = {"run": str(self.starts), "adapter_revision": self.adapters.revision}
            return web.Response(body=encode(info(self.role, **status)))
        self.offers += asked.method == "POST"
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://worker") as app:
            response = await app.request(asked.method, asked.path, content=await asked.read())
        return web.Response(body=response.content, status=response.status_code)


class Rig:
    """A context worker and two generation workers that see the same files, and any number of routers."""

    def __init__(self, stack):
        self.stack = stack
        self.files = {"/one": "one", "/two": "two"}
        self.workers = [Worker(role, self.files) for role in ("context", "generation", "generation")]
        self.urls = {"context": [], "generation": []}

    async def start(self):
        for worker in self.workers:
            await worker.restart()
            server = await self.stack.enter_async_context(RawTestServer(worker.answer))
            self.urls[worker.role].append(f"http://127.0.0.1:{server.port}")

    async def router(self, **modules):
        session = await self.stack.enter_async_context(aiohttp.ClientSession())
        fleet = Fleet({})
        checker = health.HealthChecker(Routing(fleet, [KvSpec(1, 1)], "round-robin", 0), session, self.urls)
        router = keeper.AdapterKeeper(fleet, checker, session, [LoraModule(name=n, path=p) for n, p in modules.items()])
        router.fleet, router.task = fleet, asyncio.create_task(router.run())
        self.stack.push_async_callback(stop, router)
        await until(lambda: router.task.done() or not (router.why_unready() or any(m.problem for m in fleet.members)))
        return router

    async def until_all_serve(self, *routers, **contents):
        expected = {name: digest(text) for name, text in contents.items()}
        await until(lambda: all(each.served == expected for each in self.workers))
        await until(lambda: all(served_by(router) == expected for router in routers))

    async def pass_polls(self):
        before = self.workers[1].polls
        await until(lambda: self.workers[1].polls > before + 6)


def served_by(router):
    return {name: entry.digest for name, entry in router.fleet.adapters.items()}


async def stop(router):
    router.task.cancel()
    await asyncio.wait([router.task])


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@pytest.fixture
async def rig(monkeypatch):
    for module in (health, keeper, calls):
        monkeypatch.setattr(module, "QUICK_POLL_SECONDS", 0.005)
    monkeypatch.setattr(health, "POLL_SECONDS", 0.01)
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig


async def test_a_load_is_on_every_worker_when_it_returns_and_so_is_an_unload(rig):
    router = await rig.router()
    assert await router.change(Load("a", "/one", may_replace=False)) is None
    assert [each.served for each in rig.workers] == [served_by(router)] * 3 == [{"a": digest("one")}] * 3
    assert all(member.can_run(digest("one")) for member in router.fleet.members)
    assert "already been loaded" in str(await router.change(Load("a", "/two", may_replace=False)))

    assert await router.change(Unload("a")) is None
    assert [each.served for each in rig.workers] == [served_by(router)] * 3 == [{}] * 3
    assert (await router.change(Unload("a"))).status == 404


@pytest.mark.parametrize(("files", "cause"), [({}, "/two is missing"), ({"/two": "stale"}, "has other files at /two")])
async def test_one_workers_refusal_changes_nothing(rig, files, cause):
    router = await rig.router(a="/one")
    rig.workers[0].disk.files = files
    refusal = await router.change(Load("a", "/two", may_replace=True))
    assert refusal.status == 400
    assert cause in str(refusal)
    assert f"context worker at {rig.urls['context'][0]}" in str(refusal)
    await rig.pass_polls()
    await rig.until_all_serve(router, a="one")


async def test_a_worker_that_is_lost_during_a_load_is_passed_over_and_catches_up(rig):
    router = await rig.router()
    slow = rig.workers[2]
    slow.disk.may_read.clear()
    loading = asyncio.create_task(router.change(Load("a", "/one", may_replace=False)))
    await rig.pass_polls()
    assert not loading.done()
    assert served_by(router) == {}
    slow.is_down = True
    assert await loading is None
    assert slow.served == {}
    slow.is_down = False
    slow.disk.may_read.set()
    await rig.until_all_serve(router, a="one")


async def test_a_live_worker_that_never_finishes_reading_fails_the_load(rig, monkeypatch):
    router = await rig.router()
    monkeypatch.setattr(calls, "READ_SECONDS", 0.2)
    rig.workers[0].disk.may_read.clear()
    refusal = await router.change(Load("a", "/one", may_replace=False))
    rig.workers[0].disk.may_read.set()
    assert (refusal.status, served_by(router)) == (503, {})
    assert "has not finished within" in str(refusal)


async def test_no_restart_undoes_a_request(rig):
    flags = {"a": "/one", "b": "/one"}
    router = await rig.router(**flags)
    assert await router.change(Load("a", "/two", may_replace=True)) is None
    assert await router.change(Unload("b")) is None
    await stop(router)
    router = await rig.router(**flags)
    assert served_by(router) == {"a": digest("two")}
    for worker in rig.workers:
        await worker.restart(**flags)
    await rig.until_all_serve(router, a="two")


async def test_two_routers_settle_and_fall_silent(rig):
    first, second = await rig.router(a="/one"), await rig.router(a="/two")
    await rig.until_all_serve(first, second, a="two")
    await asyncio.gather(first.change(Load("b", "/one", True)), second.change(Load("b", "/two", True)))
    assert await second.change(Unload("a")) is None
    await until(lambda: served_by(first) == served_by(second) == rig.workers[0].served)
    await rig.pass_polls()
    offers = [each.offers for each in rig.workers]
    await rig.pass_polls()
    assert [each.offers for each in rig.workers] == offers
    assert [each.served for each in rig.workers] == [served_by(first)] * 3
    assert served_by(first).keys() == {"b"}


async def test_a_late_worker_takes_no_files_that_have_changed_until_they_are_back(rig, monkeypatch):
    monkeypatch.setattr(keeper, "REREAD_SECONDS", 0.02)
    router = await rig.router(a="/one")
    rig.files["/one"] = "overwritten"
    await rig.workers[2].restart()
    [degradation] = await until_degraded(router)
    assert degradation.endswith(f"{rig.urls['generation'][1]} lacks the adapter 'a': /one has changed")
    assert [member.can_run(digest("one")) for member in router.fleet.generations] == [True, False]
    rig.files["/one"] = "one"
    await rig.until_all_serve(router, a="one")
    await until(lambda: not degradations(router.fleet, 0))


async def until_degraded(router):
    await until(lambda: degradations(router.fleet, 0))
    return degradations(router.fleet, 0)


async def test_a_workers_flag_spreads_and_stays_while_a_generation_worker_has_its_files(rig):
    await rig.workers[1].restart(a="/one")
    router = await rig.router()
    await rig.until_all_serve(router, a="one")
    await rig.workers[1].restart(a="/two")
    [degradation] = await until_degraded(router)
    assert "from /two, has other files" in degradation
    assert served_by(router) == {"a": digest("one")}
    rig.workers[2].is_down = True
    await until(lambda: served_by(router) == {"a": digest("two")})


async def test_a_bad_flag_stops_a_router_unless_the_fleet_serves_that_name(rig):
    failed = await rig.router(a="/none")
    assert failed.task.exception().exceptions[0].args[0].startswith("--lora-modules a: the context worker")
    await rig.router(a="/one")
    assert served_by(await rig.router(a="/none")) == {"a": digest("one")}


async def test_the_number_of_names_is_bounded(rig, monkeypatch):
    monkeypatch.setattr(changes, "MOST_ADAPTERS", 1)
    router = await rig.router(a="/one")
    assert (await router.change(Load("b", "/two", may_replace=False))).code == "limit_exceeded"
    assert await router.change(Load("a", "/two", may_replace=True)) is None


def test_a_catalog_forgets_the_oldest_unloaded_names(monkeypatch):
    monkeypatch.setattr(wire, "MOST_UNLOADED", 2)
    catalog = Catalog()
    for name, changed_at_ms in (("b", 2), ("a", 1), ("c", 3)):
        catalog.take(AdapterEntry(name=name, origin=BY_REQUEST, changed_at_ms=changed_at_ms))
    assert catalog.unloaded.keys() == {"b", "c"}


async def test_a_worker_keeps_few_adapters_without_a_name_and_not_for_long():
    disk = Disk({f"/{number}": str(number) for number in range(MOST_SPARES + 2)})
    adapters = NamedAdapters(disk, "run")
    await adapters.load_modules([LoraModule(name="a", path="/0")])
    for path in disk.files:
        await adapters.read(path)
    assert disk.loaded == {digest(text) for text in disk.files.values() if text != "1"}
    adapters.drop_spares(time.monotonic() + SPARE_SECONDS + 1)
    assert disk.loaded == {digest("0")} == set(adapters.describe().digests)


def routing_of(contexts, generations):
    """Each worker is given as the adapters that it has and those in its slots, or as None if it is old."""
    fleet = Fleet({})
    for role, workers in (("context", contexts), ("generation", generations)):
        fleet.set_members(role, {f"{role[0]}{i}": f"{role[0]}{i}" for i in range(len(workers))})
    for member, worker in zip(fleet.members, contexts + generations, strict=True):
        if worker is None:
            fleet.on_info(member, info(member.role, is_old=True), 0)
            continue
        held, in_slots = (tuple(map(digest, each)) for each in worker)
        fleet.on_adapters(member, AdapterList(revision=1, digests=held))
        fleet.on_info(member, info(member.role, adapter_revision=1, adapters_in_slots=in_slots), 0)
    return Routing(fleet, [KvSpec(1, 1)], "cache", 0)


def test_only_workers_that_have_the_digest_are_asked():
    workers = [None, ("b", "b"), ("ab", "b")]
    routing = routing_of(workers, workers)
    placement = routing.place(request(digest("a")), None, None)
    assert [each.url for each in (placement.generation, *placement.contexts)] == ["g2", "c2"]
    assert routing.place(request(digest("c")), None, None) is None
    assert not routing_of(workers[:2], workers).place(request(digest("a")), None, None).request.remote_prefill


def test_a_request_for_the_base_has_no_byte_of_the_fleets_adapters():
    placement = routing_of([("a", "a")], [("a", "a")]).place(request(b""), None, None)
    assert placement.request.contexts == (info("context"),)
    assert b"adapter_" not in encode(placement.request)
    assert b"\xa7adapter" not in encode(placement.request)


def test_a_hot_adapter_starts_where_it_is_in_a_slot_and_then_spreads():
    routing = routing_of([], [("a", ""), ("a", "a")])
    picks = [Failover(routing, request(digest("a"))).next_attempt().generation.url for _ in range(3)]
    assert picks == ["g1", "g1", "g0"]


def test_routing_finds_only_the_adapters_own_kv():
    routing = routing_of([], [("ab", "ab")] * 3)
    adapters = [b"", digest("a"), digest("b")]
    for member, adapter in zip(routing.fleet.generations, adapters, strict=True):
        keys = prompt_keys(request(adapter, 99).prompt_so_far(), model_scope({}), 4).block_keys(0, 24)
        member.on_events("", 1, False, [("stored", "full", key) for key in keys])
    picks = [routing.place(request(adapter, 99), None, None) for adapter in reversed(adapters)]
    assert [(each.generation.url, each.prefill_tokens) for each in picks] == [("g2", 3), ("g1", 3), ("g0", 3)]
    assert len({fingerprint(request(adapter)) for adapter in adapters}) == 3


@pytest.mark.parametrize("refusals", [2, 99])
async def test_a_request_that_a_worker_refuses_for_its_adapter_is_tried_again_for_a_while(monkeypatch, refusals):
    outputs = [Failure(reason="no such digest", lacks_adapter=True)] * refusals + [
        Token(id=1, logprob=0, finish="stop")
    ]

    async def run(_, attempt):
        attempt.on_output(outputs.pop(0))

    monkeypatch.setattr(client.Connections, "run", run)
    monkeypatch.setattr(client, "QUICK_POLL_SECONDS", 0)
    routing, polls, reader = routing_of([], [("a", "a")]), Mock(), Mock(until_caught_up=AsyncMock())
    with pytest.raises(ApiError, match="no such digest") if refusals == 99 else nullcontext():
        await client.FleetClient(routing, polls, None, 1).generate(
            request(digest("a")), None, Mock(request_id=""), reader
        )
    assert reader.on_token.call_count == (refusals == 2)
    assert polls.poll_soon.call_count == min(refusals, client.MOST_ADAPTER_REFUSALS)
    assert routing.fleet.generations[0].load == 0


def test_the_labels_of_requests_are_bounded():
    counted = metrics.RouterMetrics()
    for number in range(metrics.MOST_ADAPTER_LABELS + 5):
        counted.on_adapter_request(str(number))
    counted.on_adapter_request("0")
    counts = [
        counted.registry.get_sample_value("transom_adapter_requests_total", {"adapter": n}) for n in ("0", "(others)")
    ]
    assert counts == [2, 5]
