"""A router in front of workers that have data-parallel replicas."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from support.waiting import PATIENCE_SECONDS
from transom.kvcache import Keys
from transom.proto.codec import ProtocolError, decode, encode
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.identity import model_scope
from transom.proto.tokens import token_buffer
from transom.proto.workers import ReplicaAddress, WorkerInfo, WorkerStatus
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.fleet.members import Fleet, count_ready_workers, degradations
from transom.services.router.fleet.members.replicas import replica_url, why_out_of_bounds
from transom.services.router.fleet.routing import Routing
from transom.transceiver.cache_specs import KvSpec

PROMPT = token_buffer(range(2001))
REQUEST = GenerateRequest(prompt=PROMPT.tobytes(), max_tokens=9, sampling=Sampling(seed=0))


def info(role="generation", ports=(), **status):
    return WorkerInfo(
        role=role,
        address=b"",
        max_model_len=9000,
        transfer_all_blocks=False,
        model={},
        transport={},
        tokens_per_block=4,
        status=WorkerStatus(**status),
        other_replicas=tuple(ReplicaAddress(port=port) for port in ports),
    )


def answer(fleet, *members, **status):
    for member in members:
        fleet.on_info(member, info(member.role, ports=() if member.index else (2, 3), **status), 0)


def routing_of(contexts="", generations="a"):
    """Each letter is the host of a worker, which has replicas at the ports 1, 2 and 3."""
    fleet = Fleet({})
    for role, hosts in (("context", contexts), ("generation", generations)):
        fleet.set_members(role, {f"http://{host}:1": f"http://{host}:1" for host in hosts})
    answer(fleet, *fleet.workers)
    answer(fleet, *fleet.members)
    return Routing(fleet, [KvSpec(1, 1)], "cache", 0)


def lose(routing, failover, member, loss=Loss.WHILE_RUNNING):
    routing.fleet.on_failure(member, "gone")
    failover.on_loss(loss, member)
    failover.end()


def test_requests_spread_over_replicas_and_then_go_to_those_that_have_their_prefix():
    routing = routing_of("c", "a")
    placements = [Failover(routing, REQUEST).next_attempt() for _ in range(3)]
    assert [(each.prefiller.url, each.generation.url) for each in placements] == [
        (f"http://c:{port}", f"http://a:{port}") for port in (1, 2, 3)
    ]
    stored = [("stored", "full", key) for key in Keys(PROMPT, 4, model_scope({})).block_keys(0, 500)]
    for member in (routing.fleet.contexts[2], routing.fleet.generations[1]):
        assert routing.needs_events(member)
        member.on_events("", 1, True, stored[:400])
    placement = routing.place(REQUEST, None, None)
    assert (placement.prefiller.url, placement.generation.url) == ("http://c:3", "http://a:2")


def test_the_second_context_worker_of_a_request_is_no_sibling_of_the_first():
    placement = routing_of("cd").place(REQUEST, None, None)
    assert [member.url for member in placement.contexts] == ["http://c:1", "http://d:1"]
    assert not any(context.other_replicas for context in placement.request.contexts)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_stream_that_loses_a_replica_goes_to_no_sibling_that_outlives_it(lost):
    routing = routing_of(generations="ab")
    fleet = routing.fleet
    dying, healthy = (worker.replicas for worker in fleet.workers)
    failover = Failover(routing, REQUEST, preferred=dying[lost])
    lose(routing, failover, failover.next_attempt().generation)
    answer(fleet, *(replica for replica in dying if replica.index != lost))
    assert failover.next_attempt() is None
    assert count_ready_workers(fleet.generations) == 1
    [degradation] = degradations(fleet, 0)
    assert degradation.startswith("the generation worker at http://a:1 is not ready") and degradation.endswith("gone")

    answer(fleet, *healthy)
    assert failover.next_attempt().generation in healthy


def test_replicas_have_one_trial_among_them():
    routing = routing_of(generations="ab")
    dying, healthy = (worker.replicas for worker in routing.fleet.workers)
    failovers = [Failover(routing, REQUEST.model_copy(update={"salt": bytes([n])}), dying[n]) for n in range(2)]
    for failover, placement in [(each, each.next_attempt()) for each in failovers]:
        lose(routing, failover, placement.generation)
    answer(routing.fleet, *healthy[:2])
    assert failovers[0].next_attempt() is None, "the third replica may have died in the same moment"
    answer(routing.fleet, healthy[2])
    assert failovers[0].next_attempt().request.trial_tokens
    assert failovers[1].next_attempt() is None


def test_a_context_worker_that_has_failed_a_request_is_not_tried_again_as_a_sibling():
    routing = routing_of("c")
    failover = Failover(routing, REQUEST)
    lose(routing, failover, failover.next_attempt().prefiller, Loss.CONTEXT)
    answer(routing.fleet, *routing.fleet.members)
    assert failover.next_attempt().contexts == ()


def test_the_loss_of_a_replica_needs_no_trial_if_a_sibling_was_seen_draining():
    routing = routing_of()
    first, second, _ = routing.fleet.generations
    failover = Failover(routing, REQUEST, second)
    failover.next_attempt()
    answer(routing.fleet, first, is_draining=True)
    lose(routing, failover, second)
    assert not failover.suspect.needs_trial()


def test_a_replica_that_was_never_reached_leaves_the_others_in_service():
    fleet = Fleet({})
    fleet.set_members("generation", {"http://a:1": "http://name:1"})
    answer(fleet, *fleet.workers)
    _, second, third = fleet.generations
    answer(fleet, second)
    fleet.on_failure(third, "cannot connect")
    assert [member.problem for member in fleet.generations] == [None, None, "cannot connect"]
    assert degradations(fleet, 0) == [
        "the generation worker at http://name:1 (replica 2, at http://a:3) is not ready: cannot connect"
    ]


def test_replicas_follow_their_worker_as_it_restarts_and_leaves():
    fleet = routing_of(generations="ab").fleet
    first, second, _ = fleet.workers[0].replicas
    fleet.on_failure(second, "gone")
    fleet.on_info(first, info(ports=[7], run="next"), 0)
    assert first.problem is None
    assert [member.url[7:] for member in fleet.members] == ["a:1", "a:7", "b:1", "b:2", "b:3"]
    assert fleet.find(second.key) is None
    fleet.set_members("generation", {first.address: first.url})
    assert [member.url[7:] for member in fleet.members] == ["a:1", "a:7"]
    fleet.on_info(first, info(run="alone"), 0)
    assert fleet.members == [first]


@pytest.mark.parametrize(
    ("worker", "host", "url"),
    [
        ("http://10.0.0.1:8000", "", "http://10.0.0.1:7"),
        ("http://[fd00::1]:8000/", "", "http://[fd00::1]:7"),
        ("http://10.0.0.1", "10.0.0.2", "http://10.0.0.2:7"),
        ("http://10.0.0.1", "fd00::2", "http://[fd00::2]:7"),
        ("http://127.0.0.1", "127.0.0.2", "http://127.0.0.2:7"),
        ("http://10.0.0.1", "127.0.0.1", None),
        ("http://10.0.0.1", "::ffff:127.0.0.1", None),
        ("http://10.0.0.1", "0.0.0.0", None),
        ("http://10.0.0.1", "169.254.0.9", None),
        ("http://10.0.0.1", "2130706433", None),
        ("http://10.0.0.1", "face.cafe", None),
        ("https://worker", "", None),
        ("http://proxy/worker", "", None),
    ],
)
def test_where_a_worker_can_send_the_router(worker, host, url):
    replica = ReplicaAddress(port=7, host=host)
    assert (None if why_out_of_bounds(worker, replica) else replica_url(worker, replica)) == url


@pytest.mark.parametrize("fields", [{"port": 0}, {"port": 7, "host": "a/b"}, {"port": 7, "host": "a@b"}])
def test_a_replica_is_only_a_host_and_a_port(fields):
    listing = info().model_copy(update={"other_replicas": (ReplicaAddress.model_construct(**fields),)})
    with pytest.raises(ProtocolError, match="other_replicas"):
        decode(encode(listing), WorkerInfo)


async def test_polls_find_replicas_but_use_no_other_worker_and_follow_no_redirect():
    async with AsyncExitStack() as stack:

        async def serving(worker_info=None, **response):
            async def respond(request):
                return web.Response(body=worker_info and encode(worker_info), **response)

            return (await stack.enter_async_context(RawTestServer(respond))).port

        sibling = await serving(info(run="ours"))
        stranger = await serving(info(run="theirs"))
        redirecting = await serving(status=307, headers={"Location": f"http://127.0.0.1:{sibling}/info"})
        first = await serving(info(ports=[sibling, stranger, redirecting], run="ours"))

        routing = Routing(Fleet({}), [KvSpec(1, 1)], "round-robin", 0)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        health = HealthChecker(routing, session, {"context": [], "generation": [f"http://127.0.0.1:{first}"]})
        polling = asyncio.create_task(health.run())
        async with asyncio.timeout(PATIENCE_SECONDS):
            while health.why_unready():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        polling.cancel()
        await asyncio.wait([polling])
    problems = [member.problem for member in routing.fleet.members]
    assert problems[:3] == [None, None, "another worker answers at its address"]
    assert problems[3].startswith("its answer is unreadable")
