"""Random fleets with indexer keys, entries and buffers keep their promises, and planted bugs show there."""

from collections import Counter

import pytest

from simulation.faults import SEEDS_OF_A_KIND, simulate
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.manager import CacheManager
from transom.transceiver import plan
from transom.transceiver.plan import Plan

EXACT_SEEDS = range(4 * SEEDS_OF_A_KIND, 4 * SEEDS_OF_A_KIND + 30)
MIXED_SEEDS = range(5 * SEEDS_OF_A_KIND, 5 * SEEDS_OF_A_KIND + 12)


@pytest.mark.parametrize(
    "seeds",
    [EXACT_SEEDS[:7], *(pytest.param(seeds, marks=pytest.mark.wide) for seeds in (EXACT_SEEDS[7:], MIXED_SEEDS))],
    ids=str,
)
def test_every_seed_holds(seeds):
    counts = sum(map(simulate, seeds), Counter())
    happenings = ["blocks sent", "direct reads", "packed messages", "failed transfers", "preemptions"]
    happenings += ["scratch blocks", "device hits", "host hits", "disk hits"]
    happenings += ["narrowed reads"] * (seeds == MIXED_SEEDS)
    assert all(counts[each] for each in happenings), counts


def on_the_link(label, change):
    """Both ends agree on the wrong stretches of a group, so the transfer succeeds."""

    def bug(real):
        def stretches_in(spec, *arguments):
            stretches = real(spec, *arguments)
            return change(stretches) if spec.label == label else stretches

        return stretches_in

    return plan, "stretches_in", bug, label


def all_but_the_first(stretches):
    return stretches._replace(first_tokens=stretches.first_tokens[1:])


def at_their_first_token(stretches):
    return stretches._replace(first_tokens=stretches.first_tokens - 2)


def a_row_short(stretches):
    return stretches._replace(last_rows=1)


def land_every_entry_in_the_first_row(real):
    def spans(self, side, group, stretches, pages, stage):
        found = real(self, side, group, stretches, pages, stage)
        geometry = self.geometries[group]
        if geometry.spec.label == "compressed-3" and not side.is_sender:
            for span in found:
                span.offsets[:] -= span.offsets % geometry.page_bytes
        return found

    return spans


def never_restored(label):
    """The tiers list the group's blocks, but do not copy them back."""

    def bug(real):
        def take_moves(self):
            def is_lost(move):
                is_copy_back = getattr(move, "target", None) is Tier.DEVICE and move.source is not Tier.DEVICE
                return is_copy_back and self.layout.groups[move.entry.group].label == label

            return [move for move in real(self) if not is_lost(move)]

        return take_moves

    return CacheManager, "take_moves", bug, label


BUGS = {
    "the link drops indexer keys": on_the_link("indexer", all_but_the_first),
    "the link drops entries": on_the_link("compressed-12", all_but_the_first),
    "the link drops a buffer's block": on_the_link("buffer-16", all_but_the_first),
    "the link cuts the last stretch too short": on_the_link("indexer-2", a_row_short),
    "the link looks for entries at their first token": on_the_link("compressed-3", at_their_first_token),
    "the link misplaces entries": (Plan, "spans", land_every_entry_in_the_first_row, "compressed-3"),
    "a tier drops indexer keys": never_restored("indexer"),
    "a tier drops entries": never_restored("compressed-3"),
    "a tier drops a buffer": never_restored("indexer-buffer-2"),
}


@pytest.mark.wide
@pytest.mark.parametrize(("owner", "name", "bug", "label"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, label):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    with pytest.raises(AssertionError, match=f"wrong or unwritten KV was read in the group '{label}'"):
        # Any order would do. The later seeds use their tiers more.
        for seed in [*EXACT_SEEDS[12:], *EXACT_SEEDS[:12]]:
            simulate(seed)
