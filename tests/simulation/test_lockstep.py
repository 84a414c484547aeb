"""The random fleets, with the workers of each role as replicas that share their experts, on the real step loop."""

from collections import Counter, defaultdict

import pytest

from simulation import faults, world
from simulation.worker import Worker
from transom.services.engine.replicas.lockstep import Lockstep, Turn

SHARDED = faults.FIRST_SHARDED_SEED


class Replica(Worker):
    """As in a real one, no stage can finish a forward pass until that stage of every replica has come to it."""

    def __init__(self, replicas, clock, network, name, role, shape):
        self.replicas = replicas
        self.stages = shape.layout.sharding.degrees.pipeline
        self.passes = []
        """For each that it has launched, whether it was a filler."""
        self.ended_passes = self.queued_fillers = 0
        self.waiting_stages = set()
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

    def _finish_stage(self, stage):
        if self.device.next_step_of(stage).is_forward_pass:
            self.waiting_stages.add(stage)
            if not all(stage in each.waiting_stages for each in self.replicas):
                return
            for each in self.replicas:
                each.waiting_stages.remove(stage)
                each.ended_passes += stage == self.stages - 1
                self.clock.after(0, each.do, Worker._finish_stage, each, stage)
        else:
            super()._finish_stage(stage)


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
        replicas = by_role[role]
        return Replica(replicas, clock, network, name, role, replicas[0].shape if replicas else shape)

    monkeypatch.setattr(world, "Worker", start_replica)
    monkeypatch.setattr(faults, "add_fault", add_passing_fault)
    monkeypatch.setattr(faults, "add_rank_fault", add_passing_fault)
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
            counts["fillers in pipelines"] += sum(map(sum, passes)) * (replicas[0].stages > 1)
            counts["queued fillers"] += sum(each.queued_fillers for each in replicas)
    return counts


@pytest.mark.parametrize(
    "seeds",
    [[5, SHARDED + 1, SHARDED + 2], pytest.param(range(6, 2 * SHARDED, 200), marks=pytest.mark.wide)],
    ids=["few", "many"],
)
def test_replicas_answer_every_request_and_then_all_rest(seeds, monkeypatch):
    counts = simulate(seeds, monkeypatch)
    cases = ("finished", "shared passes", "fillers", "queued fillers", "fillers in pipelines")
    assert all(counts[case] for case in cases), counts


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
