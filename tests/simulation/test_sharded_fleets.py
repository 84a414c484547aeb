"""Fleets whose workers have random shardings keep their promises, and the simulation notices when they do not."""

from collections import Counter
from dataclasses import replace

import pytest

from simulation.faults import FIRST_SHARDED_SEED, SEEDS_OF_A_KIND, simulate
from transom.services.context.sender import KvSender
from transom.transceiver.plan import Plan

KINDS = range(FIRST_SHARDED_SEED, 2 * FIRST_SHARDED_SEED, SEEDS_OF_A_KIND)


def seeds(numbers):
    """Those numbers of each kind of world."""
    return [first + number for number in numbers for first in KINDS]


@pytest.mark.parametrize("numbers", [range(2), pytest.param(range(2, 10), marks=pytest.mark.wide)], ids=str)
def test_every_seed_holds(numbers):
    counts = sum(map(simulate, seeds(numbers)), Counter())
    happenings = [f"blocks sent under {kind} parallelism" for kind in ("tensor", "pipeline")]
    happenings += [f"blocks received under {kind} parallelism" for kind in ("tensor", "pipeline", "context")]
    happenings += ["three steps in flight", "ranks that died alone", "failed transfers", "failovers", "preemptions"]
    happenings += ["direct reads", "packed messages", "narrowed reads", "state copies", "host hits", "disk hits"]
    assert all(counts[each] for each in happenings), counts


def send_from_the_neighbouring_rank(real):
    """It has as many heads of the same layers and tokens, at the same offsets, but they are other heads."""

    def spans(self, side, *arguments):
        found = real(self, side, *arguments)
        if not side.is_sender or self.sender.tensor_ranks == 1:
            return found
        return [replace(span, rank=span.rank ^ 1, peer=span.peer or side.peer_addresses[0]) for span in found]

    return spans


def send_the_first_stripe_to_every_context_rank(real):
    def spans(self, side, *arguments):
        found = real(self, side, *arguments)
        if not side.is_sender or self.receiver.context_ranks == 1:
            return found
        return [replace(span, shift_bytes=0) for span in found]

    return spans


def send_for_the_next_stage_too(real):
    def on_chunk_left_stage(self, chunk, stage, now):
        real(self, chunk, stage, now)
        real(self, chunk, stage + 1, now)

    return on_chunk_left_stage


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (Plan, "spans", send_from_the_neighbouring_rank),
        (Plan, "spans", send_the_first_stripe_to_every_context_rank),
        (KvSender, "on_chunk_left_stage", send_for_the_next_stage_too),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match="wrong or unwritten KV"):
        for seed in seeds(range(2)):
            simulate(seed)
