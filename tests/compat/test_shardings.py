"""A release knows only tensor parallelism, so it takes no part in a transfer with stages or stripes."""

import msgpack
import pytest

from compat.comparison import assert_kept
from compat.fleets import complete
from compat.scraping import total
from support.checkpoints import random_prompt
from support.waiting import eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import FrameSplitter, GenerateRequest, Sampling, Token
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo


def workers_of(pair, old_servers, new_servers):
    """In each pair the new worker has two ranks, which a release would take for two halves of the heads."""
    if pair == "stages to old":
        return new_servers.worker("staged-context"), old_servers.worker("generation")
    return old_servers.worker("context"), new_servers.worker("striped-generation")


def assert_refused(router, cause):
    def problems():
        return " ".join(worker["problem"] or "" for worker in router.get("/cluster_info").json()["workers"])

    eventually(lambda: "refused" in problems() and cause in problems(), "the router names the cause")


@pytest.mark.parametrize("pair", ["stages to old", "old to stripes"])
@pytest.mark.parametrize(("routers_age", "cause"), [("old", "its sharding is "), ("new", "is too old")])
def test_a_router_does_not_pair_them_with_a_releases_worker(old_servers, new_servers, pair, routers_age, cause):
    servers = {"old": old_servers, "new": new_servers}[routers_age]
    assert_refused(servers.start_router(*workers_of(pair, old_servers, new_servers)), cause)


def test_a_releases_router_does_not_pair_stages_with_stripes(old_servers, new_servers):
    workers = new_servers.worker("staged-context"), new_servers.worker("striped-generation")
    assert_refused(old_servers.start_router(*workers), "its sharding is ")


def test_equal_pipelines_behind_a_releases_router_prefill_locally(old_servers, new_servers):
    """The router finds them alike, but drops the capabilities on its way."""
    generation = new_servers.worker("staged-generation")
    prompt = random_prompt(42, "pipelines")
    reply = complete(old_servers.router(new_servers.worker("staged-context"), generation), prompt)
    assert total(generation, "kv_transfer_bytes_total") == 0 < total(generation, "remote_prefill_failures_total")
    assert_kept(complete(old_servers.own_router(), prompt, cache_salt="all old")["choices"], reply["choices"], "answer")


@pytest.mark.parametrize("pair", ["stages to old", "old to stripes"])
@pytest.mark.parametrize("is_disguised", [False, True])
def test_workers_that_are_told_to_pair_move_no_kv(old_servers, new_servers, pair, is_disguised):
    """Disguised, the context worker's description lets the generation worker ask, so the context worker must refuse."""
    context, generation = workers_of(pair, old_servers, new_servers)
    description, generations = (decode(worker.get("/info").content, WorkerInfo) for worker in (context, generation))
    if is_disguised:
        capabilities = new_servers.worker("staged-context").get("/info").content
        capabilities = tuple(msgpack.unpackb(capabilities)["body"]["capabilities"])
        transport = {name: value for name, value in generations.transport.items() if name != "sharding"}
        description = description.model_copy(update={"transport": transport, "capabilities": capabilities})

    prompt = random_prompt(42, (pair, is_disguised))
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=8,
        sampling=Sampling(seed=0, temperature=0.0),
        remote_prefill=True,
        contexts=(description,),
    )
    names = "kv_transfer_bytes_total", "remote_prefill_failures_total"
    received, failures = (total(generation, name) for name in names)
    frames = FrameSplitter().split(generation.post("/generate", content=encode(request)).raise_for_status().content)
    assert [total(generation, name) for name in names] == [received, failures + 1]
    [expected] = complete(old_servers.own_router(), prompt, cache_salt="all old")["choices"]
    assert [decode(frame, Token).id for frame in frames] == expected["token_ids"]
