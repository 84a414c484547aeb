"""The first ranks of three replicas in one event loop, over real pipes."""

import asyncio
from contextlib import asynccontextmanager
from itertools import combinations
from multiprocessing import Pipe
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge

from support.waiting import PATIENCE_SECONDS
from transom.services.engine.replicas import siblings
from transom.services.engine.replicas.siblings import Siblings


@asynccontextmanager
async def three_replicas():
    connections = [{}, {}, {}]
    for one, other in combinations(range(3), 2):
        connections[one][other], connections[other][one] = Pipe()
    replicas = []
    for index in range(3):
        registry = CollectorRegistry()
        for name in ("transom_requests_running", "transom_longest_wait_seconds"):
            Gauge(name, "", registry=registry).set(1 + index)
        Counter("transom_device_busy_seconds", "", registry=registry).inc(1 + index)
        replica = SimpleNamespace(siblings=Siblings(index, connections[index], 1, registry))
        assert replica.siblings.agree_on_run(f"run of {index}") == "run of 0"
        replicas.append(replica)
    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as tasks:
        for replica in replicas:
            await replica.siblings.open()
            replica.task = tasks.create_task(replica.siblings.converse(loop=None))
        yield replicas
        for replica in replicas:
            replica.task.cancel()


async def scrape(replica):
    families = await replica.siblings.gather_metrics()
    samples = [sample for family in families for sample in family.samples]
    return {(each.name.removeprefix("transom_"), *each.labels.values()): each.value for each in samples}


async def test_metrics_are_of_the_whole_worker_even_while_a_replica_is_silent(monkeypatch):
    async with three_replicas() as replicas:
        values = await scrape(replicas[0])
        assert values["requests_running",] == 6
        assert values["longest_wait_seconds",] == 3
        assert values["device_busy_seconds_total",] == 2
        assert [values["replica_requests_running", index] for index in "012"] == [1, 2, 3]

        replicas[2].task.cancel()
        monkeypatch.setattr(siblings, "METRICS_WAIT_SECONDS", 0.05)
        assert await scrape(replicas[0]) == values
