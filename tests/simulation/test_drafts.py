"""The random fleets with drafters and adapters, and bugs that the simulation must notice there."""

from collections import Counter

import pytest

from simulation.faults import FIRST_DRAFTING_SEED, SEEDS_OF_A_KIND, simulate
from transom.services.context.sender import KvSender
from transom.services.engine.scheduling.adapter_slots import AdapterSlots
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.speculation.speculator import Speculator
from transom.services.generation.receiver import KvReceiver
from transom.services.kvcache import keys
from transom.services.kvcache.keys import Keys, LookaheadKeys
from transom.services.kvcache.manager import CacheManager

KINDS = range(FIRST_DRAFTING_SEED, 2 * FIRST_DRAFTING_SEED, SEEDS_OF_A_KIND)
WINDOWS, _, STATES, *_ = KINDS


def counts_of(seeds, monkeypatch):
    # A refusal would be hidden by the local prefill that follows it.
    monkeypatch.setattr(KvSender, "_refuse", lambda self, route, request, reason: pytest.fail(reason))
    return sum(map(simulate, seeds), Counter())


def test_a_few_seeds_hold(monkeypatch):
    counts = counts_of([WINDOWS + 1, STATES, STATES + 1], monkeypatch)
    happenings = [
        "accepted drafts",
        "rejected drafts",
        "corrected positions",
        "draft blocks moved",
        "adapters paged in",
    ]
    assert all(counts[each] for each in happenings), counts


@pytest.mark.wide
def test_every_kind_of_fleet_holds(monkeypatch):
    counts = counts_of([first + offset for first in KINDS for offset in range(2, 5)], monkeypatch)
    happenings = [
        "stops among drafts",
        "reads of zeroed draft rows",
        "preemptions",
        "failovers",
        "cancelled",
        "failed transfers",
    ]
    happenings += ["state copies", "whole tiles", "narrowed reads", "host hits", "disk hits", "scratch blocks"]
    happenings += ["blocks sent under pipeline parallelism", "blocks received under pipeline parallelism"]
    assert all(counts[each] for each in happenings), counts


def keep_a_state_that_went_on_through_drafts(real):
    def release(self, lease, scheduled=None):
        real(self, lease, scheduled and min(scheduled, len(lease.keys.tokens)))

    return release


def move_windows_past_drafts_in_flight(real):
    def reserve(self, slot, end):
        real(self, slot, end)
        lease = self.decoding.leases[slot]
        for group, live in enumerate(self.cache.layout.live_blocks(int(self.decoding.scheduled[slot]) - 1)):
            if self.cache.layout.groups[group].spec.can_rewind:
                self.cache._release_blocks_before(group, lease.tables[group], live.start)

    return reserve


def count_rejected_drafts_as_scheduled(real):
    def take_stock(self, slots, verified, kept, newest_tokens):
        real(self, slots, kept - 1, kept, newest_tokens)

    return take_stock


def draft_without_blocks(real):
    def reserve(self, slots, ends):
        return real(self, slots, ends) + 1

    return reserve


def leave_the_following_token_out_of_keys(real):
    def content(self, start, end):
        return Keys.content(self, start, end) + bytes(4)

    return content


def leave_old_kv_in_draft_blocks(real):
    return lambda self, sequence, missing: None


def leave_the_adapter_out_of_keys(real):
    return lambda scope, adapter: scope


def forget_to_page_an_adapter_in(real):
    return lambda self: tuple(each for each in real(self) if self.page_ins < 3)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("owner", "method", "bug", "first_seed", "symptom"),
    [
        (CacheManager, "release", keep_a_state_that_went_on_through_drafts, STATES, "KV was read in the group 'state'"),
        (Scheduler, "reserve", move_windows_past_drafts_in_flight, WINDOWS, "has no block"),
        (Speculator, "_take_stock", count_rejected_drafts_as_scheduled, WINDOWS, "a request ended as"),
        (Speculator, "_reserve", draft_without_blocks, WINDOWS, "has no block"),
        (LookaheadKeys, "content", leave_the_following_token_out_of_keys, WINDOWS, "KV was read in the group 'draft"),
        (KvReceiver, "_zero_draft_blocks", leave_old_kv_in_draft_blocks, WINDOWS, "KV was read in the group 'draft"),
        (keys, "adapted", leave_the_adapter_out_of_keys, WINDOWS, "wrong or unwritten KV"),
        (AdapterSlots, "take_page_ins", forget_to_page_an_adapter_in, WINDOWS, "a wrong adapter"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, first_seed, symptom):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(first_seed, first_seed + SEEDS_OF_A_KIND):
            simulate(seed)
