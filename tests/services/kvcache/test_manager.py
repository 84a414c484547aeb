"""The cache manager under any order of operations, audited after each."""

from array import array

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.audit import audit, path_of
from support.memory_model import MemoryModel
from transom.kvcache import CacheManager, Keys, Layout, Tier
from transom.proto.retention import RetentionRange
from transom.services.kvcache.tiers import DISK_HEADER_BYTES, Fetch
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

LAYERS = [[None], [6], [1, None], [10, 10, None], [10, 10, None, None], [3, 3, 9, None], [4, 8]]
BLOCK = 4
FULL, STATE = KvSpec(1, 4), StateSpec(1, 1, 2, 4, 3)
SPARSE = [KvSpec(1, 16, is_latent=True), EntrySpec(16, is_indexer=True)]
LAYOUTS = [Layout(windows, 1, 1, 1, BLOCK) for windows in LAYERS] + [
    Layout.for_sharding(caches, Sharding(1, BLOCK), 1)
    for caches in (
        [KvSpec(1, 4, 6, is_chunked=True), FULL],
        [KvSpec(1, 4, 8, is_chunked=True), KvSpec(1, 4, 5), FULL],
        [KvSpec(1, 2, 5)] * 3 + [KvSpec(1, 3, 9), None, KvSpec(2, 3)],
        [STATE, FULL],
        [STATE, None, STATE, FULL],
        [STATE],
        [STATE, KvSpec(1, 4, 6), FULL],
        SPARSE,
        [KvSpec(1, 4, 5), EntrySpec(4, 3), BufferSpec(4, 3, overlaps=True), EntrySpec(4, 8), BufferSpec(4, 8)],
    )
]
picks = st.integers(0, 99)


@st.composite
def retentions(draw):
    starts = sorted(draw(st.sets(st.integers(0, 40), max_size=3)))
    priorities, seconds = st.sampled_from([0, 10, 60, 60, 90]), st.sampled_from([0.0, 2.0, 99.0])
    return tuple(
        RetentionRange(start=start, end=end, priority=draw(priorities), seconds=draw(seconds))
        for start, end in zip(starts, [*starts[1:], None], strict=False)
    )


class Cache(RuleBasedStateMachine):
    @initialize(
        layout=st.sampled_from(LAYOUTS),
        pages=st.integers(12, 60),
        scratch=st.booleans(),
        reuse=st.sampled_from([True, True, True, False]),
        host=st.sampled_from([0, 7, 40]),
        disk=st.sampled_from([0, 2000, 20_000]),
        share=st.sampled_from([0, 0.2, 0.5, 0.9]),
    )
    def create(self, layout, pages, scratch, reuse, host, disk, share):
        self.layout = layout
        self.cache = CacheManager(
            self.layout, pages, reuse=reuse, scratch=scratch, host_pages=host, disk_bytes=disk, retention_share=share
        )
        self.memory = MemoryModel(self.layout)
        self.running = []
        self.receiving = []
        self.history = [array("i")]
        self.mirror = {}  # what a reader of the events believes
        self.next_event = 0

    def keys_like(self, pick, shared, extra, scope=b""):
        """Keys for the first `shared` tokens of an earlier sequence, followed by `extra`."""
        self.history.append(self.history[-1 - pick % len(self.history)][:shared] + array("i", extra))
        return Keys(self.history[-1], BLOCK, scope)

    def start(self, plan, retention=()):
        arena = self.cache.arena
        before = arena.available_pages
        if plan.pages > before:
            return None
        lease = self.cache.start(plan, retention=retention)
        assert before - arena.available_pages == plan.pages - plan.borrowed_pages
        self.memory.make(self.cache.take_moves())
        return lease

    def open(self, keys, retention=()):
        limit = len(keys.tokens) - 1
        fetch = Fetch(self.cache.planner.plan_resume(keys, limit, None, limit).on_disk)
        self.memory.make([fetch])
        plan = self.cache.planner.plan_resume(keys, limit, fetch.payloads, limit + 1)
        lease = self.start(plan, retention)
        if lease is not None:
            self.memory.run(lease, lease.written, lease.written)
            self.running.append(lease)
        return lease

    @rule(
        pick=picks,
        shared=st.integers(0, 50),
        extra=st.lists(st.integers(0, 2), min_size=1, max_size=30),
        salted=st.booleans(),
        retention=retentions(),
    )
    def add(self, pick, shared, extra, salted, retention):
        self.open(self.keys_like(pick, shared, extra, b"tenant" * (salted and pick > 50)), retention)

    @rule(pick=picks, shared=st.integers(0, 50), length=st.integers(1, 40), retention=retentions())
    def serve_whole(self, pick, shared, length, retention):
        lease = self.open(self.keys_like(pick, shared, [pick] * length), retention)
        if lease is not None:
            self.step(lease, 99)
            self.cancel(len(self.running) - 1)

    @precondition(lambda self: self.running)
    @rule(pick=picks)
    def fork(self, pick):
        parent = self.running[pick % len(self.running)]
        self.open(Keys(parent.keys.tokens[: parent.written] + array("i", [pick]), BLOCK))

    def step(self, lease, size):
        arena = self.cache.arena
        start = lease.written
        before = arena.available_pages
        end = self.cache.grow(lease, min(len(lease.keys.tokens), start + size))
        taken = before - arena.available_pages
        assert taken <= self.layout.prefill_pages(end, max(1, end - start), bool(lease.scratch_pages))
        assert (
            end > start
            or start == len(lease.keys.tokens)
            or self.cache.pages_to_reach(lease, start + 1, False) > before
        )
        self.memory.make(self.cache.take_moves())
        self.memory.run(lease, start, end)
        self.cache.advance(lease, end)

    @precondition(lambda self: self.running)
    @rule(pick=picks, size=st.integers(1, 40))
    def chunk(self, pick, size):
        self.step(self.running[pick % len(self.running)], size)

    @precondition(lambda self: self.running)
    @rule(pick=picks, count=st.integers(1, 9))
    def decode(self, pick, count):
        lease = self.running[pick % len(self.running)]
        for _ in range(count):
            if lease.written == len(lease.keys.tokens):
                lease.keys.append(pick % 2)
            self.step(lease, 1)

    @precondition(lambda self: self.running)
    @rule(pick=picks, growth=st.integers(0, 30))
    def cancel(self, pick, growth=0):
        lease = self.running.pop(pick % len(self.running))
        self.cache.grow(lease, min(len(lease.keys.tokens), lease.written + growth))
        self.cache.release(lease, None if growth % 2 else lease.written)

    @rule(pick=picks, shared=st.integers(0, 50), length=st.integers(2, 20), retention=retentions())
    def reserve(self, pick, shared, length, retention):
        keys = self.keys_like(pick, shared, [pick] * length)
        plan = self.cache.planner.plan_receive(keys, self.layout.live_blocks(len(keys.tokens) - 1))
        lease = self.start(plan, retention)
        if lease is not None:
            self.receiving.append((lease, plan))

    @precondition(lambda self: self.receiving)
    @rule(is_committed=st.booleans())
    def receive(self, is_committed):
        lease, plan = self.receiving.pop(0)
        if not is_committed:
            self.cache.release(lease)
            return
        for group, positions in enumerate(plan.missing):
            for at in positions:
                self.memory.write(lease, group, range(at * BLOCK, min((at + 1) * BLOCK, plan.tokens)))
        self.cache.advance(lease, plan.tokens)
        self.running.append(lease)

    @precondition(lambda self: self.cache.tree.high_priority or self.cache.tree.retained.claims)
    @rule()
    def evict_and_offload(self):
        self.cache.tree.evict_one()

    @rule(pick=picks)
    def wait_or_reset(self, pick):
        if pick < 80:
            self.cache.retainer.set_time(self.cache.retainer.now + 1)
            return
        self.cache.reset()
        assert not self.cache.directory.snapshot() and not self.cache.retainer.has_claims

    @invariant()
    def the_books_balance(self):
        audit(self.cache, self.running + [lease for lease, _ in self.receiving])

    @invariant()
    def all_that_can_be_reused_was_written(self):
        self.memory.make(self.cache.take_moves())
        for node in self.cache.tree.nodes.values():
            path = path_of(node)
            tokens = b"".join(each.content for each in path)
            for group, block in enumerate(node.blocks):
                length = len(tokens) // 4
                first = node.position * BLOCK if self.layout.groups[group].spec.can_rewind else length - 1
                for column, page in enumerate(self.cache.arena.pages_of.get(block, ())):
                    for at in self.memory.with_rows(group, range(first, length)):
                        prefix = hash((path[0].parent_key, tokens[: 4 * at + 4], at))
                        assert self.memory.device[page].get(self.memory.offset(group, at)) == (prefix, group, column)
        assert set(self.memory.files) == set(self.cache.tiers.disk)

    @invariant()
    def events_add_up_to_the_snapshot(self):
        for kind, group, key, tier in self.cache.directory.events_from(self.next_event):
            assert ((group, key) in self.mirror) == (kind != "stored")
            assert (self.mirror.pop((group, key), None) is Tier(tier)) == (kind == "removed")
            if kind != "removed":
                self.mirror[group, key] = tier
        self.next_event = self.cache.directory.next_event
        assert self.mirror == {(event.group, event.key): event.tier for event in self.cache.directory.snapshot()}

    def teardown(self):
        if hasattr(self, "cache"):
            self.cache.close()
            audit(self.cache, [])
            assert self.cache.arena.available_pages == self.cache.arena.page_count


@pytest.mark.parametrize("examples", [70, pytest.param(300, marks=pytest.mark.wide)])
def test_any_order_of_operations_keeps_the_cache_sound(examples):
    run_state_machine_as_test(Cache, settings=settings(max_examples=examples, stateful_step_count=40))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_tier_gives_up_a_prefix_from_its_end_in_all_groups_together(tier):
    layout = Layout.for_sharding(SPARSE, Sharding(1, BLOCK), 1)
    pages = layout.peak_pages(10 * BLOCK)
    sizes = {"host": {"host_pages": pages}, "disk": {"disk_bytes": pages * (layout.page_bytes + DISK_HEADER_BYTES)}}
    cache = CacheManager(layout, pages, **sizes[tier])

    long, short = (Keys(array("i", [blocks] * blocks * BLOCK), BLOCK) for blocks in (10, 3))
    for keys in (long, short):
        lease = cache.open(keys)
        cache.advance(lease, cache.grow(lease, len(keys.tokens)))
        cache.release(lease)
        while cache.tree.nodes:
            cache.tree.evict_one()
    assert cache.planner.match(long, 10 * BLOCK, fetched=None).tokens == 7 * BLOCK
