"""Seeded runs of a coordinator's fleet and its mirrors, over pipes that deliver late."""

import random
from collections import deque
from itertools import pairwise

import pytest

from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.proto.workers import ReplicaAddress, WorkerInfo, WorkerStatus
from transom.services.router.api_servers.replication import MirroredFleet, PublishedFleet
from transom.services.router.api_servers.shared_counts import CountTable, SharedCounts
from transom.services.router.fleet.failover import Failover, Loss
from transom.services.router.fleet.members import CachePage
from transom.services.router.fleet.routing import Routing
from transom.transceiver.cache_specs import KvSpec

MODEL = {"model_type": "any"}
REQUEST = GenerateRequest(prompt=token_buffer(range(50)).tobytes(), max_tokens=1, sampling=Sampling(seed=0))
API_SERVERS = 3


class Router:
    """Each method whose name begins with `random_` is something that can happen next."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        table = CountTable(API_SERVERS)
        self.reports = deque()
        self.inboxes = [deque() for _ in range(API_SERVERS)]
        self.fleet = PublishedFleet(MODEL, SharedCounts(table, API_SERVERS), self._publish)
        self.mirrors = [
            MirroredFleet(MODEL, SharedCounts(table, index), self.reports.append) for index in range(API_SERVERS)
        ]
        self.running = []
        self.random_discovery()

    def _publish(self, change):
        for inbox in self.inboxes:
            inbox.append(change)

    def random_discovery(self):
        for role in ("context", "generation"):
            addresses = [f"http://{role}{number}" for number in self.rng.sample(range(4), 3)]
            self.fleet.set_members(role, {address: address for address in addresses})

    def random_answer(self):
        member = self.rng.choice(self.fleet.members)
        status = WorkerStatus(
            run=self.rng.choice("aaab"), requests=self.rng.randrange(4), is_draining=self.rng.random() < 0.1
        )
        info = WorkerInfo(
            role=member.role,
            address=b"",
            max_model_len=99,
            transfer_all_blocks=False,
            model=MODEL | {"weights": status.run},
            transport={},
            status=status,
            other_replicas=self._replicas_of(member, status.run),
        )
        self.fleet.on_info(member, info, now=0)
        event = (self.rng.choice(["stored", "removed"]), "full", bytes([self.rng.randrange(4)]))
        self.fleet.on_cache_page(member, CachePage(status.run, 1, self.rng.random() < 0.1, [event]))

    def _replicas_of(self, member, run):
        """Half of the workers have three replicas, whose ports differ from run to run."""
        has_replicas = member.index == 0 and member.address[-1] in "01"
        return tuple(ReplicaAddress(port=ord(run) + offset) for offset in (0, 100) if has_replicas)

    def random_loss(self):
        fleet = self.rng.choice([self.fleet, *self.mirrors])
        if fleet.members:
            fleet.on_failure(self.rng.choice(fleet.members), f"problem {self.rng.random()}")

    def random_request(self):
        failover = Failover(Routing(self.rng.choice(self.mirrors), [KvSpec(1, 1)], "cache", 0), REQUEST)
        placement = failover.next_attempt()
        if placement:
            self.running.append((failover, placement))

    def random_end(self):
        if self.running:
            failover, _ = self.running.pop(self.rng.randrange(len(self.running)))
            failover.end()

    def random_delivery(self):
        index = self.rng.randrange(API_SERVERS)
        for _ in range(min(len(self.inboxes[index]), self.rng.randrange(20))):
            self.mirrors[index].apply(self.inboxes[index].popleft())
        if self.reports:
            report = self.reports.popleft()
            member = self.fleet.find(report.worker)
            if member:
                self.fleet.on_failure(member, report.problem)


def state(fleet):
    return fleet.served_model, [
        (each.key, each.info, each.problem, each.load, each.backlog, set(each.blocks.get("full", ())))
        for each in fleet.members
    ]


def test_a_mirror_that_loses_the_serving_worker_waits_for_the_coordinator_to_choose_another_model():
    router = Router(0)
    mirror = router.mirrors[0]

    def readiness():
        while router.inboxes[0]:
            mirror.apply(router.inboxes[0].popleft())
        return [member.problem is None for member in mirror.generations]

    for member, weights in zip(router.fleet.generations, "abb", strict=True):
        model = MODEL | {"weights": weights}
        info = WorkerInfo(
            role="generation", address=b"", max_model_len=99, transfer_all_blocks=False, model=model, transport={}
        )
        router.fleet.on_info(member, info, now=0)
    assert readiness() == [True, False, False]
    mirror.on_failure(mirror.generations[0], "gone")
    assert readiness() == [False, False, False]
    router.fleet.on_failure(router.fleet.generations[0], "gone")
    assert readiness() == [False, True, True]


@pytest.mark.parametrize(("role", "loss"), [("context", Loss.CONTEXT), ("generation", Loss.WHILE_RUNNING)])
def test_no_trial_goes_to_a_worker_whose_loss_is_still_in_the_pipes(role, loss):
    router = Router(0)
    for each in ("context", "generation"):
        router.fleet.set_members(each, {f"{each}{n}": "url" for n in range(2 if each == role else 1)})

    def answer(member):
        info = WorkerInfo(
            role=member.role, address=b"", max_model_len=99, transfer_all_blocks=False, model=MODEL, transport={}
        )
        router.fleet.on_info(member, info, now=0)
        for mirror, inbox in zip(router.mirrors, router.inboxes, strict=True):
            while inbox:
                mirror.apply(inbox.popleft())

    def worker_of(placement):
        return placement.contexts[0] if role == "context" else placement.generation

    def lose(mirror, failover, worker):
        mirror.on_failure(worker, "gone")
        failover.on_loss(loss, worker)

    # Two API servers each have a request on the only worker of its role that has answered yet.
    first, second = router.fleet.of_role(role)
    others = [member for member in router.fleet.members if member.role != role]
    for member in [first, *others]:
        answer(member)
    guilty, innocent = failovers = [
        Failover(Routing(each, [KvSpec(1, 1)], "cache", 0), REQUEST) for each in router.mirrors[:2]
    ]
    workers = [worker_of(failover.next_attempt()) for failover in failovers]
    for each in zip(router.mirrors, failovers, workers, strict=False):
        lose(*each)
    for member in [second, *others]:
        answer(member)

    on_trial = worker_of(guilty.next_attempt())
    assert on_trial.key == second.key
    lose(router.mirrors[0], guilty, on_trial)
    assert innocent.next_attempt() is None
    # Only its connection had failed.
    answer(second)
    assert worker_of(innocent.next_attempt()).key == second.key


@pytest.mark.parametrize("seed", range(20))
def test_mirrors_agree_once_the_pipes_are_empty_and_no_load_leaks(seed):
    router = Router(seed)
    events = [router.random_answer, router.random_request, router.random_delivery] * 4
    events += [router.random_discovery, router.random_loss, router.random_end]
    placed = 0
    for _ in range(10):
        for _ in range(40):
            router.rng.choice(events)()
        while router.reports or any(router.inboxes):
            router.random_delivery()
        assert all(a == b for a, b in pairwise(map(state, [router.fleet, *router.mirrors])))
        placed += len(router.running)
    assert placed
    while router.running:
        router.random_end()
    assert not any(member.requests or member.queued_tokens for member in router.fleet.members)
