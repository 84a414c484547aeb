"""The simulated fleet keeps its promises, and the simulation notices when it does not."""

from collections import Counter, deque

import pytest

from simulation.chats import recomputed_tokens
from simulation.faults import SEEDS_OF_A_KIND, simulate
from transom.services.engine.engine import Engine
from transom.services.generation.receiver import KvReceiver
from transom.services.router.fleet.failover import Failover
from transom.transceiver.incoming import IncomingTransfer, Phase
from transom.transceiver.link import StopExpecting
from transom.transceiver.ucx.pages import PageExchange

SEEDS = range(SEEDS_OF_A_KIND)
MIXED_SEEDS = range(SEEDS_OF_A_KIND, SEEDS_OF_A_KIND + 60)


@pytest.mark.parametrize("seeds", [SEEDS[:50], pytest.param(SEEDS[50:], marks=pytest.mark.wide)], ids=str)
def test_every_seed_holds(seeds):
    counts = sum(map(simulate, seeds), Counter())
    happenings = ["finished", "cancelled", "failovers", "failed transfers", "blocks sent", "packed messages"]
    happenings += ["direct reads", "pauses", "preemptions", "overlapped steps", "discarded tokens"]
    happenings += ["scratch blocks", "device hits", "host hits", "disk hits", "trials"]
    assert all(counts[each] for each in happenings), counts


@pytest.mark.parametrize("seeds", [MIXED_SEEDS[:10], pytest.param(MIXED_SEEDS[10:], marks=pytest.mark.wide)], ids=str)
def test_every_seed_holds_among_workers_with_different_types_of_kv(seeds):
    counts = sum(map(simulate, seeds), Counter())
    assert all(counts[each] for each in ("narrowed reads", "failed transfers", "preemptions", "failovers")), counts


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)


def test_routing_by_cache_or_reading_from_peers_recomputes_less_than_taking_turns():
    by_cache, in_turn = (recomputed_tokens(each, workers=8, chats_per_worker=1)[0] for each in ("cache", "round-robin"))
    assert by_cache < in_turn / 2
    with_reads, _ = recomputed_tokens("round-robin", workers=8, chats_per_worker=1, peer_reads="auto")
    assert with_reads < in_turn / 10


def trust_pages_without_a_commit(real):
    def on_event(self, event, now):
        actions = real(self, event, now)
        if self._phase is Phase.OPEN and not self._missing:
            self._phase = Phase.DRAINING
            actions.append(StopExpecting(self.route))
        return actions

    return on_event


def free_blocks_that_pages_may_still_land_in(real):
    def settle(self, reception, now):
        if reception.transfer.error is not None:
            while reception.held_blocks:
                self._engine.cache.arena.drop_ref(*reception.held_blocks.pop())
        real(self, reception, now)

    return settle


def ask_for_pages_while_a_step_still_uses_their_blocks(real):
    def lift_fences(self, now):
        if not self.cache.tiers.moves:
            self._fences = deque(fence._replace(steps=0) for fence in self._fences)
        real(self, now)

    return lift_fences


def release_a_staging_buffer_before_it_is_sent(real):
    def pack(self, route, message, on_end, buffer, release):
        release()
        real(self, route, message, on_end, buffer, lambda: None)

    return pack


def repeat_a_token_after_a_failover(real):
    def on_loss(self, *arguments):
        del self._generated[-1:]
        return real(self, *arguments)

    return on_loss


def keep_the_blocks_of_a_failed_transfer(real):
    def settle(self, reception, now):
        if reception.transfer.closed and reception.transfer.error:
            reception.held_blocks.pop()
        real(self, reception, now)

    return settle


@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (IncomingTransfer, "on_event", trust_pages_without_a_commit, "wrong or unwritten KV"),
        (KvReceiver, "_settle", free_blocks_that_pages_may_still_land_in, "wrong or unwritten KV"),
        (Engine, "_lift_fences", ask_for_pages_while_a_step_still_uses_their_blocks, "wrong or unwritten KV"),
        (PageExchange, "_pack", release_a_staging_buffer_before_it_is_sent, "wrong or unwritten KV"),
        (Failover, "on_loss", repeat_a_token_after_a_failover, "lost or repeated"),
        (
            KvReceiver,
            "_settle",
            keep_the_blocks_of_a_failed_transfer,
            "each page is in one place|has as many holders",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, symptom):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        # Any order would do. The rarest of these bugs first show soon after seed 50.
        for seed in [*SEEDS[50:], *SEEDS[:50]]:
            simulate(seed)
