"""Polls of a worker, over real HTTP."""

import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from support.waiting import PATIENCE_SECONDS
from transom.proto.codec import encode
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.transceiver.cache_specs import KvSpec

INFO = WorkerInfo(role="generation", address=b"", max_model_len=99, transfer_all_blocks=False, model={}, transport={})
REQUEST = GenerateRequest(prompt=token_buffer([1]).tobytes(), max_tokens=1, sampling=Sampling(seed=0))


async def test_an_answer_that_a_workers_loss_overtakes_does_not_bring_it_back():
    routing = Routing(Fleet({}), [KvSpec(1, 1)], "round-robin", 0)
    problems_at_polls = asyncio.Queue()

    async def answer(request):
        [worker] = routing.fleet.generations
        problems_at_polls.put_nowait(worker.problem)
        if worker.problem is None:
            failover = Failover(routing, REQUEST)
            failover.next_attempt()
            routing.fleet.on_failure(worker, "gone")
            failover.on_loss(Loss.WHILE_RUNNING, worker)
        return web.Response(body=encode(INFO))

    async with RawTestServer(answer) as server, aiohttp.ClientSession() as session:
        urls = {"context": [], "generation": [f"http://127.0.0.1:{server.port}"]}
        polling = asyncio.create_task(HealthChecker(routing, session, urls).run())
        problems = [await asyncio.wait_for(problems_at_polls.get(), PATIENCE_SECONDS) for _ in range(4)]
        polling.cancel()
        await asyncio.wait([polling])
    assert problems[1:] == [None, "gone", None]
