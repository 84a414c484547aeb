"""The random fleets, with the workers of each role as replicas that share their experts, on the real step loop."""

from collections import Counter, defaultdict

import pytest

from simulation import faults, world
from simulation.worker import Worker
from support.suspension import suspend
from transom.services.engine.replicas.lockstep import Lockstep, Turn


class Replica(Worker):
    """Like a real one, it cannot end a forward pass until all replicas have launched it."""

    def __init__(self, replicas, clock, network, name, role, shape):
        self.replicas = replicas
        self.stages = shape.layout.sharding.degrees.pipeline
        self.passes = []
        """For each that it has launched, whether it was a filler."""
        self.ended_passes = self.queued_fillers = 0
        self.lockstep = Lockstep(self.stages)
        replicas.append(self)
        super().__init__(clock, network, name, role, shape, pacer=self)

    def pace(self, step, own_steps_in_flight):
        step, announcement = self.lockstep.on_scheduled(step, own_steps_in_flight)
        for other in self.replicas:
            if announcement and other is not self:
                self.clock.after(self.clock.latency(), other.do, other.hear, announcement)
        return step

    def hear(self, passes):
        if self.lockstep.on_announcement(passes):
            self.loop.launch_ahead()
            self.loop.notify()

    def launch_forward(self, step):
        super().launch_forward(step)
        if step.is_filler:
            is_generating = self.engine.info.role == "generation" and self.engine.scheduler.running
            may_lack_blocks = self.engine.open_transfers > 0
            assert self.stages > 1 or may_lack_blocks or not is_generating, "a replica with work ran a filler"
            self.queued_fillers += self.ended_passes < len(self.passes)
        if step.is_forward_pass:
            self.passes.append(step.is_filler)
            for other in self.replicas:
                self.clock.after(0, other.do, lambda: None)

    async def launch_sampling(self, step):
        while step.is_forward_pass and any(len(each.passes) <= self.ended_passes for each in self.replicas):
            await suspend()
        result = await super().launch_sampling(step)
        self.ended_passes += step.is_forward_pass
        return result


def add_passing_fault(world):
    """No replica dies alone, but any may be slow, or wait long for a transfer."""
    clock = world.clock
    member = clock.random.choice(world.fleet.members)
    worker = world.workers[member]
    if clock.random.random() < 0.5:
        world.network.cut.add(worker.address)
        clock.after(2.5, world.network.cut.discard, worker.address)
    elif not worker.is_frozen:
        world.freeze(member, 0.3)


def simulate(seeds, monkeypatch):
    by_role = defaultdict(list)

    def start_replica(clock, network, name, role, shape):
        return Replica(by_role[role], clock, network, name, role, shape)

    monkeypatch.setattr(world, "Worker", start_replica)
    monkeypatch.setattr(faults, "add_fault", add_passing_fault)
    counts = Counter()
    for seed in seeds:
        by_role.clear()
        counts += faults.simulate(seed)
        for replicas in by_role.values():
            assert len({each.ended_passes for each in replicas}) == 1, f"seed {seed}"
            passes = list(zip(*(each.passes for each in replicas), strict=True))
            assert not any(map(all, passes)), f"with seed {seed}, a pass was all fillers"
            counts["shared passes"] += sum(each.count(False) > 1 for each in passes)
            counts["fillers"] += sum(map(sum, passes))
            counts["queued fillers"] += sum(each.queued_fillers for each in replicas)
    return counts


@pytest.mark.parametrize("seeds", [range(3, 6), pytest.param(range(6, 1200, 60), marks=pytest.mark.wide)], ids=str)
def test_replicas_answer_every_request_and_then_all_rest(seeds, monkeypatch):
    counts = simulate(seeds, monkeypatch)
    assert all(counts[each] for each in ("finished", "shared passes", "fillers", "queued fillers")), counts


@pytest.mark.wide
@pytest.mark.parametrize(
    ("bug", "symptom"),
    [
        (lambda fill: lambda self, _: Turn(None), "a request ended as"),
        (lambda fill: lambda self, _: fill(self, 0), "a replica with work ran a filler"),
    ],
    ids=["no fillers", "eager fillers"],
)
def test_a_planted_bug_is_caught(bug, symptom, monkeypatch):
    monkeypatch.setattr(Lockstep, "_fill", bug(Lockstep._fill))
    with pytest.raises(AssertionError, match=symptom):
        simulate(range(20), monkeypatch)
