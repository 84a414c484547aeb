"""What a flood leaves of a retained prefix, in each tier and each kind of cache, with every read of KV checked."""

from array import array
from itertools import count

import pytest

from support.audit import audit
from support.memory_model import MemoryModel
from transom.kvcache import CacheManager, Keys, Layout, Tier
from transom.proto.retention import RetentionRange, retention_at
from transom.services.kvcache import claims
from transom.services.kvcache.keys import LookaheadKeys
from transom.services.kvcache.spans import IndivisibleSpans
from transom.services.kvcache.tiers import DISK_HEADER_BYTES, Fetch
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

BLOCK = 4
FULL = KvSpec(1, 4)
KINDS = {
    "full": [FULL],
    "windowed": [KvSpec(1, 4, 6), FULL],
    "only windows": [KvSpec(1, 4, 6)],
    "chunked": [KvSpec(1, 4, 12, is_chunked=True), FULL],
    "recurrent": [StateSpec(1, 1, 2, 4, 3), FULL],
    "compressed": [KvSpec(1, 4, 5), EntrySpec(4, 3), BufferSpec(4, 3, overlaps=True)],
}
SYSTEM = [1] * 22
KEPT = 20
kinds = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", ["full", "windowed", "recurrent"])


def span(start=0, end=22, priority=90, seconds=60.0):
    return RetentionRange(start=start, end=end, priority=priority, seconds=seconds)


class Rig:
    """Its sizes count in the pages of the system prompt's resume point."""

    def __init__(self, kind, device=6, host=0, disk=0, keys=Keys, **options):
        self.layout = layout = Layout.for_sharding(KINDS[kind], Sharding(1, BLOCK), 1)
        unit = layout.pages_in(layout.live_blocks(KEPT))
        disk_bytes = disk * unit * (layout.page_bytes + DISK_HEADER_BYTES)
        self.cache = CacheManager(layout, device * unit, host_pages=host * unit, disk_bytes=disk_bytes, **options)
        self.memory = MemoryModel(layout)
        self.keys = keys
        self._fresh = count(100)

    def fresh(self, length):
        return [next(self._fresh)] * length

    def open(self, prompt, *ranges, scope=b""):
        keys, planner = self.keys(array("i", prompt), BLOCK, scope), self.cache.planner
        fetch = Fetch(planner.plan_resume(keys, len(prompt) - 1, None, len(prompt)).on_disk)
        self.memory.make([*self.cache.take_moves(), fetch])
        plan = planner.plan_resume(keys, len(prompt) - 1, fetch.payloads, len(prompt))
        return self.cache.start(plan, retention=ranges)

    def finish(self, lease, reply=()):
        for token in [None, *reply]:
            if token is not None:
                lease.keys.append(token)
            while lease.written < len(lease.keys.tokens):
                end = self.cache.grow(lease, len(lease.keys.tokens))
                assert end > lease.written, "a running sequence is starved"
                self.memory.make(self.cache.take_moves())
                self.memory.run(lease, lease.written, end)
                self.cache.advance(lease, end)
        self.cache.release(lease, lease.written)

    def serve(self, prompt, *ranges, reply=(), scope=b""):
        """Returns how many tokens were cached."""
        lease = self.open(prompt, *ranges, scope=scope)
        cached = lease.written
        self.finish(lease, reply)
        return cached

    def ask(self, *ranges, system=SYSTEM, scope=b""):
        return self.serve(system + self.fresh(14), *ranges, scope=scope)

    def flood(self, requests=24):
        for _ in range(requests):
            self.serve(self.fresh(14))
        audit(self.cache, [])

    def has(self, prompt):
        """How many of a prompt's tokens the tiers have. Unlike a request, this changes nothing."""
        return self.cache.planner.match(Keys(array("i", prompt), BLOCK), len(prompt) - 1, None).tokens

    def claims(self):
        return {tier: len(share.claims) for tier, share in self.cache.retainer.shares.items() if share.claims}


@kinds
@pytest.mark.parametrize("scratch", [False, True])
def test_a_system_prompt_outlives_a_flood_only_while_it_is_retained(kind, scratch):
    rig = Rig(kind, scratch=scratch)
    rig.ask()
    rig.flood()
    assert rig.ask(span()) == 0
    rig.flood()
    assert rig.ask() == KEPT
    rig.cache.retainer.set_time(60)
    assert not rig.claims() and rig.ask() >= KEPT, "it is ordinary cache once it has expired"
    rig.flood()
    assert rig.ask() == 0


@main_kinds
@pytest.mark.parametrize(
    "sizes, tier", [({"host": 2}, Tier.HOST), ({"disk": 2}, Tier.DISK), ({"host": 1, "disk": 2}, Tier.DISK)]
)
def test_a_lower_tier_keeps_what_the_devices_share_has_no_room_for(kind, sizes, tier):
    rig = Rig(kind, device=3, **sizes)
    rig.ask(span(priority=50))
    rig.ask(span(priority=90, seconds=999), system=[2] * 22)
    rig.flood()
    assert rig.claims() == {Tier.DEVICE: 1, tier: 1}
    assert rig.ask() == KEPT and rig.cache.reused_blocks[tier]
    rig.cache.retainer.set_time(60)
    rig.flood()
    assert rig.ask() == 0


@main_kinds
def test_claims_move_down_through_the_tiers_by_priority_and_then_by_age(kind):
    rig = Rig(kind, device=3, host=2, disk=2)
    systems = {name: rig.fresh(22) for name in ("old", "best", "worst", "new", "newest")}
    for name, system in systems.items():
        rig.ask(span(priority={"best": 100, "worst": 40}.get(name, 70)), system=system)
    rig.flood()
    assert rig.claims() == dict.fromkeys([Tier.DEVICE, Tier.HOST, Tier.DISK], 1)
    assert rig.cache.tiers.dropped_claims == 2
    hits = {name: rig.has(system) for name, system in systems.items()}
    assert hits == {"old": 0, "best": KEPT, "worst": 0, "new": KEPT, "newest": KEPT}


@main_kinds
def test_those_who_retain_everything_leave_the_rest_of_the_pool_to_others(kind):
    rig = Rig(kind, device=8, retention_share=0.25)
    for _ in range(10):
        rig.ask(span(priority=100), system=rig.fresh(22))
        assert 0 < rig.cache.tree.retained.size <= rig.cache.arena.page_count / 4
    prompts = [rig.fresh(9), rig.fresh(9)]
    assert [rig.serve(prompt) for prompt in prompts * 2] == [0, 0, 8, 8]


def test_a_claim_that_does_not_fit_displaces_no_other():
    rig = Rig("full", device=6)
    rig.ask(span(priority=100), system=rig.fresh(22))
    rig.ask(span(priority=40))
    for length in (48, 64):
        rig.ask(span(end=length, priority=90), system=rig.fresh(length))
    rig.flood()
    assert rig.claims() == {Tier.DEVICE: 2} and rig.ask() == KEPT


def test_claims_are_bounded_in_number_too(monkeypatch):
    monkeypatch.setattr(claims, "MOST_CLAIMS", 2)
    rig = Rig("full")
    rig.ask(*(span(start, start + 4) for start in range(0, 20, 4)))
    assert rig.claims() == {Tier.DEVICE: 2}


@pytest.mark.parametrize("host", [0, 2])
def test_a_running_request_takes_retained_pages_if_it_needs_them(host):
    rig = Rig("full", host=host)
    rig.ask(span())
    rig.serve(rig.fresh(rig.cache.arena.page_count * BLOCK))
    rig.flood()
    assert rig.ask() == (KEPT if host else 0)


def test_a_snapshot_that_nobody_needs_yet_takes_no_retained_pages():
    rig = Rig("recurrent", device=3)
    rig.ask(span())
    free_pages = rig.cache.arena.page_count - rig.cache.tree.retained.size
    rig.serve(rig.fresh(rig.layout.longest_sequence(free_pages, 999)))
    assert rig.ask() == KEPT


@main_kinds
def test_any_hit_renews_a_duration_which_counts_from_the_end_of_its_request(kind):
    rig = Rig(kind)
    rig.ask(span())
    rig.cache.retainer.set_time(50)
    lease = rig.open(SYSTEM + rig.fresh(3))
    rig.cache.retainer.set_time(100)
    rig.finish(lease)
    rig.cache.retainer.set_time(159)
    assert rig.claims()
    rig.cache.retainer.set_time(160)
    assert not rig.claims() and rig.cache.retainer.expired_claims == 1


def test_a_later_request_can_shorten_a_duration_and_so_let_go():
    rig = Rig("windowed")
    rig.ask(span())
    rig.ask(span(seconds=0))
    rig.cache.retainer.set_time(0)
    assert not rig.claims()


@main_kinds
def test_a_claim_serves_only_its_own_scope(kind):
    rig = Rig(kind)
    rig.ask(span(), scope=b"one")
    rig.cache.retainer.set_time(59)
    assert rig.ask(scope=b"another") == 0
    rig.flood()
    assert rig.ask(scope=b"another") == 0
    rig.cache.retainer.set_time(60)
    assert not rig.claims(), "another scope's requests have not renewed it"


@main_kinds
def test_a_retained_reply_serves_the_next_turn(kind):
    rig = Rig(kind)
    prompt, reply = rig.fresh(9), rig.fresh(10)
    rig.serve(prompt, span(9, None), reply=reply)
    rig.flood()
    assert rig.serve(prompt + reply + rig.fresh(3)) == 19


@main_kinds
def test_a_whole_prompt_that_is_retained_serves_its_repeat(kind):
    rig = Rig(kind)
    prompt = rig.fresh(24)
    rig.serve(prompt, span(end=24))
    rig.flood()
    assert rig.serve(prompt) == 20


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_a_claim_without_its_windows_is_completed_by_the_next_request_to_compute_them(kind):
    rig = Rig(kind)
    keys = Keys(array("i", SYSTEM + rig.fresh(14)), BLOCK)
    plan = rig.cache.planner.plan_receive(keys, rig.layout.live_blocks(35))
    lease = rig.cache.start(plan, retention=(span(),))
    for group, positions in enumerate(plan.positions):
        rig.memory.write(lease, group, range(positions.start * BLOCK, 35))
    rig.cache.advance(lease, 35)
    rig.finish(lease)
    rig.flood()
    assert rig.cache.planner.plan_receive(keys, rig.layout.live_blocks(35)).missing[-1] == [5, 6, 7, 8]
    assert rig.ask() == 0
    rig.flood()
    assert rig.ask() == KEPT


def test_a_claim_ends_where_no_token_after_its_range_matters():
    rig = Rig("full", keys=LookaheadKeys)
    assert [wish.length for wish in rig.open(rig.fresh(30), span(end=20), span(20, 25)).wishes] == [16, 24]

    keys = Keys(array("i", rig.fresh(30)), BLOCK)
    plan = rig.cache.planner.plan_resume(keys, 29, {}, 30, IndivisibleSpans([range(10, 21)]))
    assert [wish.length for wish in rig.cache.start(plan, retention=(span(),)).wishes] == [8]


@main_kinds
@pytest.mark.parametrize("priority, survives", [(34, True), (35, False)])
def test_a_low_priority_is_evicted_before_older_prompts(kind, priority, survives):
    rig = Rig(kind, device=8)
    older = rig.fresh(13)
    rig.serve(older)
    for _ in range(20):
        rig.serve(rig.fresh(13), span(end=13, priority=priority))
    assert rig.serve(older) == (12 if survives else 0)


@main_kinds
def test_a_low_priority_is_not_offloaded_and_spares_what_comes_before_it(kind):
    rig = Rig(kind, host=60)
    prompt = SYSTEM + rig.fresh(14)
    rig.serve(prompt, span(22, 36, priority=0))
    rig.flood()
    assert rig.serve(prompt) == KEPT


def test_the_lowest_priority_goes_first_and_an_expired_one_is_ordinary():
    rig = Rig("full")
    prompts = {priority: rig.fresh(9) for priority in (20, 0, 10)}
    for priority, prompt in prompts.items():
        rig.serve(prompt, span(end=9, priority=priority, seconds=99 if priority else 1))
    rig.cache.retainer.set_time(1)
    order = []
    while rig.cache.tree.nodes:
        rig.cache.tree.evict_one()
        cached = {each for each in prompts if rig.has(prompts[each])}
        order += prompts.keys() - cached - set(order)
    assert order == [10, 20, 0]


@main_kinds
def test_a_low_priority_does_not_lower_what_others_have_cached(kind):
    rig = Rig(kind, device=8)
    prompt = rig.fresh(13)
    rig.serve(prompt)
    for each in [prompt, *(rig.fresh(13) for _ in range(20))]:
        rig.serve(each, span(end=13, priority=0))
    assert rig.serve(prompt) == 12


def test_a_range_decides_for_the_kv_that_it_needs_and_that_needs_it():
    ranges = (span(4, 8, 10), span(8, 12, 60), span(12, 16, 90), span(20, 24, 5))
    assert [retention_at(ranges, length).priority for length in (2, 16, 17, 21, 99)] == [90, 90, 10, 5, 5]
    assert retention_at(ranges[:1], 4) is None


@kinds
def test_a_reset_drops_every_tier_and_what_running_sequences_have(kind):
    rig = Rig(kind, device=6, host=2, disk=3)
    for system in [*(rig.fresh(22) for _ in range(4)), SYSTEM]:
        rig.ask(span(), system=system)
    rig.flood()
    prompt = SYSTEM + rig.fresh(3)
    running = rig.open(prompt, span())
    assert running.written == KEPT

    dropped = rig.cache.reset()
    assert all(dropped[tier] for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK))
    audit(rig.cache, [running])
    rig.finish(running, reply=rig.fresh(9))
    assert not (rig.cache.directory.snapshot() or rig.claims() or rig.memory.files)
    assert len(rig.cache.arena.free_pages) == rig.cache.arena.page_count
    assert [rig.serve(prompt), rig.serve(prompt)] == [0, 24]


def test_many_claims_expire_over_several_steps_and_a_reset_drops_all(monkeypatch):
    monkeypatch.setattr(claims, "EXPIRING_BLOCKS", 6)
    share = claims.Share(limit=100, block_sizes=[1])
    for number in range(7):
        share.admit(claims.Claim([b"a", b"b", bytes([number])], [0], None, 90, seconds=1, expires_at=1))
    assert [len(share.remove_expired(now)) for now in (0, 1, 1)] == [0, 2, 2]
    assert len(share.remove_all()) == 3 and share.size == 0
