"""The balancer, on workers that report the load that a test gives them."""

import random
from itertools import pairwise

import pytest

from transom.proto.workers import ReplicaAddress, WorkerInfo, WorkerStatus
from transom.services.router.admin.balancing.balancer import COOL_DOWN_SECONDS, REVERSAL_SECONDS, Balancer
from transom.services.router.fleet.members import Fleet

FIXED = ("prefill", "generate", "paged-transfer")
CHANGING = (*FIXED, "role-change")


class Workers:
    """Each role shares its demand out evenly, as far as it has room."""

    def __init__(self, contexts, generations, routers=1, full_step_seconds=None):
        roles = ["context"] * contexts + ["generation"] * generations
        self.roles = {f"http://127.0.0.{number + 1}:1": role for number, role in enumerate(roles)}
        self.names = list(self.roles)
        self.statuses = {name: {"run": name, "role_changes": 0, "prefill_seconds": 0.0} for name in self.names}
        self.fields = {name: {"capabilities": CHANGING} for name in self.names}
        self.silent = set()
        self.fleets = [Fleet({}) for _ in range(routers)]
        for fleet, order in zip(self.fleets, (1, -1), strict=False):
            for role in ("context", "generation"):
                fleet.set_members(role, {name: name for name in self.names[::order] if self.roles[name] == role})
        self.balancers = [Balancer(fleet, full_step_seconds) for fleet in self.fleets]
        self.now = 0
        self.changed_at = []

    @property
    def split(self):
        return tuple(list(self.roles.values()).count(role) for role in ("context", "generation"))

    def run(self, seconds, prefill, decode):
        for _ in range(seconds):
            self.now += 1
            contexts, generations = self.split
            for name, role in self.roles.items():
                if role == "context":
                    self.statuses[name]["prefill_seconds"] += min(1, prefill / contexts)
                self.statuses[name]["decode_share"] = min(1.0, decode / generations) if role == "generation" else 0.0
            self._poll()
            for decision in [balancer.on_tick(self.now) for balancer in self.balancers]:
                if decision:
                    self.change(decision.worker.address, decision.role)
        return self.split

    def change(self, name, role):
        if self.roles[name] != role:
            self.roles[name] = role
            self.statuses[name]["role_changes"] += 1
            self.changed_at.append(self.now)

    def _poll(self):
        common = {"address": b"", "max_model_len": 9, "transfer_all_blocks": False, "model": {}, "transport": {}}
        for fleet in self.fleets:
            for member in fleet.members:
                name = member.first.address
                status = WorkerStatus(**self.statuses[name])
                if name not in self.silent:
                    info = WorkerInfo(role=self.roles[name], status=status, **common | self.fields[name])
                    fleet.on_info(member, info, self.now)


@pytest.mark.parametrize("routers", [1, 2])
@pytest.mark.parametrize(
    ("start", "prefill", "decode", "end"),
    [
        ((2, 2), 0.0, 0.0, (2, 2)),
        ((2, 2), 1.4, 0.1, (2, 2)),
        ((1, 3), 2.4, 0.3, (3, 1)),
        ((3, 1), 0.4, 2.4, (1, 3)),
        ((2, 2), 9.0, 9.0, (2, 2)),
        ((2, 2), 9.0, 0.0, (3, 1)),
        ((2, 2), 0.0, 9.0, (1, 3)),
        ((0, 4), 0.1, 3.0, (0, 4)),
        ((0, 4), 0.1, 1.0, (1, 3)),
        ((4, 0), 3.9, 0.0, (3, 1)),
        ((2, 14), 3.0, 6.0, (4, 12)),
    ],
)
def test_it_goes_straight_to_a_split_and_stays_there(start, prefill, decode, end, routers):
    workers = Workers(*start, routers)
    assert workers.run(150, prefill, decode) == end
    times = workers.changed_at
    assert len(times) == abs(start[0] - end[0])
    assert all(later - earlier >= COOL_DOWN_SECONDS for earlier, later in pairwise(times))


def test_a_short_burst_changes_nothing():
    workers = Workers(2, 2)
    for _ in range(5):
        workers.run(20, 0.5, 0.3)
        workers.run(4, 9.0, 0.3)
    assert not workers.changed_at


def test_a_noisy_load_on_the_border_of_two_splits_does_not_flap():
    rng = random.Random(0)
    for prefill, decode in [(1.5, 0.6), (1.4, 0.7), (1.6, 0.8), (0.7, 1.5)]:
        workers = Workers(2, 2)
        for _ in range(600):
            workers.run(1, prefill * rng.uniform(0.4, 1.6), decode * rng.uniform(0.7, 1.3))
        assert len(workers.changed_at) <= 1


def test_a_change_by_anyone_is_not_reversed_soon():
    workers = Workers(1, 3)
    workers.run(20, 0.3, 2.0)
    workers.change(workers.names[1], "context")
    assert workers.run(int(REVERSAL_SECONDS), 0.3, 2.0) == (2, 2)
    assert workers.run(5, 0.3, 2.0) == (1, 3)


@pytest.mark.parametrize("trouble", ["does not answer", "is leaving", "does not report its load"])
def test_it_does_nothing_while_it_lacks_the_load_of_a_worker(trouble):
    workers = Workers(2, 2)
    workers.run(10, 1.5, 0.1)
    name = workers.names[0]
    workers.silent = {name} if trouble == "does not answer" else set()
    workers.statuses[name]["is_draining"] = trouble == "is leaving"
    workers.fields[name]["capabilities"] = () if trouble == "does not report its load" else CHANGING
    assert workers.run(30, 9.0, 0.1) == (2, 2)
    assert name in workers.balancers[0].why_held and trouble in workers.balancers[0].why_held

    workers.silent, workers.statuses[name]["is_draining"], workers.fields[name]["capabilities"] = (), False, CHANGING
    assert workers.run(10, 9.0, 0.1) == (3, 1)


def test_it_passes_over_a_worker_that_cannot_change_or_could_not_pair():
    workers = Workers(1, 4)
    _, fixed, odd, *_ = workers.names
    workers.fields[fixed]["capabilities"] = FIXED
    workers.fields[odd]["transport"] = {"framing": "other"}
    assert workers.run(60, 9.0, 0.0) == (3, 2)
    assert workers.roles[fixed] == workers.roles[odd] == "generation"


def test_a_worker_counts_for_all_of_its_replicas():
    workers = Workers(1, 2)
    first, second = workers.names[1:]
    workers.fields[first]["other_replicas"] = tuple(ReplicaAddress(port=port) for port in (2, 3))
    # Each of the four replicas is a quarter full, which is too much for one alone.
    assert workers.run(60, 9.0, 0.5) == (2, 1)
    assert (workers.roles[first], workers.roles[second]) == ("generation", "context")


@pytest.mark.parametrize(("full_step_seconds", "end"), [(None, (2, 2)), (0.1, (1, 3))])
def test_slow_steps_count_as_full_if_there_is_a_target(full_step_seconds, end):
    workers = Workers(2, 2, full_step_seconds=full_step_seconds)
    for status in workers.statuses.values():
        status["decode_seconds"] = 0.09
    assert workers.run(30, 0.5, 0.2) == end
