"""Random fleets with recurrent and chunked models and with images keep their promises, and planted bugs show there."""

from collections import Counter

import pytest

from simulation.faults import SEEDS_OF_A_KIND, simulate
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.planning import Planner
from transom.services.kvcache.snapshots import SnapshotPublisher
from transom.services.kvcache.spans import IndivisibleSpans
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.plan import Plan

EXACT_SEEDS = range(2 * SEEDS_OF_A_KIND, 2 * SEEDS_OF_A_KIND + 70)
MIXED_SEEDS = range(3 * SEEDS_OF_A_KIND, 3 * SEEDS_OF_A_KIND + 20)
WRONG_STATE = "wrong or unwritten KV was read in the group 'state'"


@pytest.mark.parametrize(
    "seeds",
    [EXACT_SEEDS[:12], *(pytest.param(seeds, marks=pytest.mark.wide) for seeds in (EXACT_SEEDS[12:], MIXED_SEEDS))],
    ids=str,
)
def test_every_seed_holds(seeds):
    counts = sum(map(simulate, seeds), Counter())
    happenings = ["state copies", "whole tiles", "steps over budget", "discarded tokens", "preemptions"]
    happenings += ["failed transfers", "failovers", "scratch blocks", "host hits", "disk hits"]
    assert all(counts[each] for each in happenings), counts


def forget_the_step_that_runs_on_after_a_stop(real):
    def release(self, lease, scheduled=None):
        real(self, lease, None if scheduled is None else lease.written)

    return release


def keep_the_state_of_a_failed_transfer(real):
    def release(self, lease, scheduled=None):
        real(self, lease, len(lease.keys.tokens) - 1 if lease.is_received else scheduled)

    return release


def publish_a_snapshot_without_copying_it(real):
    def copy(self, lease, length, is_rolling):
        real(self, lease, length, is_rolling)
        self._tiers.moves.pop()

    return copy


def apply_the_last_token_to_a_state_that_holds_it(real):
    def copy(self, lease, length, is_rolling):
        real(self, lease, length if is_rolling or length == 1 else length - 1, is_rolling)

    return copy


def advance_a_shared_snapshot_in_place(real):
    def add_costs(self, plan, group, sources):
        if not self._specs[group].can_rewind:
            sources[:] = [source._replace(is_shared=source.block >= 0) for source in sources]
        real(self, plan, group, sources)

    return add_costs


def send_the_state_after_the_first_chunk(real):
    def stretches_before(self, group, token):
        return real(self, group, token) if self.geometries[group].spec.can_rewind else len(self.stretches[group])

    return stretches_before


def send_no_block_of_a_chunk_but_its_last(real):
    def live_blocks(self, cached_tokens, tokens_per_block):
        blocks = real(self, cached_tokens, tokens_per_block)
        return blocks[-1:] if self.is_chunked and blocks else blocks

    return live_blocks


def end_inside_a_tile(real):
    return lambda self, length: length


@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (CacheManager, "release", forget_the_step_that_runs_on_after_a_stop, WRONG_STATE),
        (CacheManager, "release", keep_the_state_of_a_failed_transfer, "wrong or unwritten KV"),
        (SnapshotPublisher, "_copy", publish_a_snapshot_without_copying_it, WRONG_STATE),
        (SnapshotPublisher, "_copy", apply_the_last_token_to_a_state_that_holds_it, WRONG_STATE),
        (Planner, "_add_costs", advance_a_shared_snapshot_in_place, WRONG_STATE),
        (Plan, "stretches_before", send_the_state_after_the_first_chunk, WRONG_STATE),
        (KvSpec, "live_blocks", send_no_block_of_a_chunk_but_its_last, "has no block"),
        (IndivisibleSpans, "round_down", end_inside_a_tile, "a tile was cut"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.wide
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, symptom):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in EXACT_SEEDS:
            simulate(seed)
