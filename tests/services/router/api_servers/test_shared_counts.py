"""The counts that API servers share, and the lock under which they decide by them."""

import fcntl
import multiprocessing
import signal
from contextlib import contextmanager

import pytest

from support.waiting import PATIENCE_SECONDS
from transom import TransomError
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.workers import WorkerInfo
from transom.services.router.api.queue import join_queue
from transom.services.router.api_servers import shared_counts
from transom.services.router.api_servers.shared_counts import CountTable, SharedCounts
from transom.services.router.errors import ApiError
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.services.server.processes import fork
from transom.transceiver.cache_specs import KvSpec

MODEL = {"model_type": "any"}


def race(counts, rival):
    """Have `rival` run while `counts` waits for the lock, and again as soon as it has released it."""

    @contextmanager
    def exclusive():
        rival()
        yield
        rival()

    counts.exclusive = exclusive


def test_the_lock_keeps_other_processes_out_until_its_holder_dies():
    table = CountTable(api_servers=1)
    is_held = multiprocessing.Event()

    def hold():
        with SharedCounts(table, 0).exclusive():
            is_held.set()
            signal.pause()

    holder = fork("holder", hold)
    try:
        assert is_held.wait(PATIENCE_SECONDS)
        with pytest.raises(BlockingIOError):
            fcntl.lockf(table.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        holder.kill()
        holder.join()
    fcntl.lockf(table.file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_last_place_in_the_queue_goes_to_one_of_two_rivals():
    table = CountTable(api_servers=2)
    ours, theirs = SharedCounts(table, 0), SharedCounts(table, 1)
    places = []
    race(ours, lambda: places.append(join_queue(theirs, limit=1)))
    with pytest.raises(ApiError, match="the queue is full"):
        join_queue(ours, limit=1)
    assert ours.queued_requests.total == 1
    # As for a response that was never sent.
    places.clear()
    assert ours.queued_requests.total == 0


@pytest.mark.parametrize("policy", ["cache", "least-load", "round-robin"])
def test_requests_that_are_placed_at_once_see_each_other(policy):
    table = CountTable(api_servers=2)
    info = WorkerInfo(
        role="generation", address=b"", max_model_len=9, transfer_all_blocks=False, model=MODEL, transport={}
    )
    ours, theirs = (Fleet(MODEL, SharedCounts(table, process)) for process in range(2))
    for fleet in (ours, theirs):
        fleet.set_members("generation", {name: name for name in "abc"})
        for member in fleet.members:
            fleet.on_info(member, info, now=0)
    loads_seen = []

    def place(fleet):
        loads_seen.append([member.load for member in fleet.members])
        request = GenerateRequest(prompt=bytes(8), max_tokens=1, sampling=Sampling(seed=0))
        Failover(Routing(fleet, [KvSpec(1, 1)], policy, 0), request).next_attempt()

    race(ours.counts, lambda: place(theirs))
    place(ours)
    assert loads_seen[-1] == [1, 1, 0]
    assert [member.load for member in ours.members] == [1, 1, 1]


def test_the_rows_of_workers_that_left_are_used_again_and_too_many_are_refused(monkeypatch):
    monkeypatch.setattr(shared_counts, "MAX_WORKERS", 3)
    table = CountTable(api_servers=1)
    fleets = [Fleet(MODEL, SharedCounts(table, process)) for process in range(2)]
    for number in range(10):
        for fleet in fleets:
            fleet.set_members("generation", {"stays": "stays", f"pod{number}": "pod"})
        newcomer = fleets[0].generations[1]
        newcomer.counts.requests.add(1)
        assert [member.requests for member in fleets[1].generations] == [0, 1]
        newcomer.counts.requests.add(-1)
    with pytest.raises(TransomError, match="at most 3 workers"):
        fleets[0].set_members("context", {"a": "a", "b": "b"})
