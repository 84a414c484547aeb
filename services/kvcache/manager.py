"""The cache manager gives sequences their blocks, shares those already computed, and takes them back.

Theory of operation
-------------------
Caches with the same `CacheSpec` form a *group*. A *block* holds a fixed number of tokens for all caches of one
group, and is made of one or more *pages* (layout.py). All groups draw their pages from one pool (arena.py). An open
sequence has a *lease*, with a block table for each group (block_table.py). The life of a lease is:

    open ----> grow ----> take_moves ----> the forward pass ----> advance ----> release
                ^                                                    |
                +------------------- the next step ------------------+

- `open` finds the longest cached prefix (planning.py) and puts its blocks in the tables.
- `grow` allocates blocks for the step's tokens, and evicts if too few pages are free.
- `take_moves` lists the copies that those two have asked for. The engine makes them.
- `advance` says that the step's KV is written. Filled blocks become reusable (publishing.py), and blocks that have
  left their window are released.
- `release` gives up the rest.

A block is *active* while a lease or a transfer has a reference to it, *cached* while only the prefix tree links to
it, and *free* after that. A cached block is of use only together with the others that the next token would read: all
earlier blocks for full attention, and a whole window of them otherwise. A length at which all of those are present is
a *resume point*. The tree keeps and evicts resume points, so it never has a block that nothing could use (tree.py).

An evicted resume point is copied to the lower *tiers*, host memory and then disk, and a hit copies it back (tiers.py).
When pages are short, the windowed blocks that a long prefill step writes and at once leaves behind get no pages of
their own, but pass through *scratch* (scratch.py).

In a group that cannot rewind, a sequence has one *working block*, which every step overwrites. Such a model can resume
only where that block was copied, to a *snapshot* (snapshots.py).

A request can give ranges of its tokens a priority, with which they are evicted sooner or later (retention.py).
"""

from bisect import bisect_right
from typing import Self

from transom.proto.retention import Ranges
from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.block_table import BlockTable, WorkingTable
from transom.services.kvcache.claim_tree import ClaimTree
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.planning import Plan, Planner, Source
from transom.services.kvcache.publishing import Publisher
from transom.services.kvcache.retention import DEFAULT_SHARE, Retainer
from transom.services.kvcache.scratch import Scratch
from transom.services.kvcache.snapshots import SnapshotPublisher
from transom.services.kvcache.tiers import Chore, Entry, LowerTiers, Move


class CacheManager:
    """Decides which pages hold which KV. It deals in integers, and the engine owns the tensors. Not thread-safe."""

    def __init__(
        self,
        layout: Layout,
        page_count: int,
        *,
        reuse: bool = True,
        scratch: bool = False,
        host_pages: int = 0,
        disk_bytes: int = 0,
        speculates: bool = False,
        retention_share: float = DEFAULT_SHARE,
    ) -> None:
        """If it `speculates`, the `start` that `grow` is given within a reply is only an upper bound."""
        self.layout = layout
        self.arena = Arena(layout, page_count)
        self.directory = Directory(len(layout.groups))
        self.tiers = LowerTiers(layout, self.directory, host_pages, disk_bytes, retention_share)
        self.tree = ClaimTree(layout, self.arena, self.directory, self.tiers, retention_share)
        self.retainer = Retainer(self.tree, self.tiers)
        self.planner = Planner(layout, self.arena, self.directory, self.tree, has_lower_tiers=self.tiers.page_count > 0)
        self._snapshots = None
        if reuse and layout.fixed_groups:
            self._snapshots = SnapshotPublisher(layout, self.arena, self.tree, self.tiers, speculates)
        self._publisher = self._snapshots or Publisher(layout.tokens_per_block, self.arena, self.tree)
        self._scratch = Scratch(layout, self.arena)
        self._allows_reuse = reuse
        self._allows_scratch = scratch
        self._leases: set[Lease] = set()
        self._is_closed = False

        # Running totals, for the metrics.
        self.scratch_blocks = 0
        self.reused_blocks = dict.fromkeys(Tier, 0)

    # Opening

    def open(self, keys: Keys) -> Lease | None:
        """Start a sequence on its longest cached prefix, short of its last token. None if there is no room now."""
        if keys.tokens_per_block != self.layout.tokens_per_block or not keys.tokens:
            raise ValueError(f"the keys must be for one token or more, in blocks of {self.layout.tokens_per_block}")
        length = len(keys.tokens)
        plan = self.planner.plan_resume(keys, length - 1, fetched={}, needed_from=length)
        if plan.pages > self.arena.available_pages:
            return None
        return self.start(plan)

    def start(self, plan: Plan, lacks_last_token: bool = False, retention: Ranges = ()) -> Lease:
        """Start a sequence by a plan, which must be fresh and must fit in the available pages.

        If the plan has missing blocks, nothing counts as written until the caller has filled them and calls `advance`.
        `lacks_last_token` says that the prompt has one more token, which a peer is to run.
        """
        if self._is_closed:
            raise ValueError("the cache manager is closed")
        tables = [
            BlockTable(positions.start) if group.spec.can_rewind else WorkingTable()
            for group, positions in zip(self.layout.groups, plan.positions, strict=True)
        ]
        lease = Lease(plan.keys, tables, plan.indivisible, is_published=self._allows_reuse, retention=retention)
        lease.allocated_tokens = self.layout.blocks_for(plan.tokens) * self.layout.tokens_per_block
        lease.no_scratch_from = min(plan.needed_from, len(plan.keys.tokens))
        if self._allows_reuse:
            prompt_length = len(plan.keys.tokens) + lacks_last_token
            asked = self.retainer.begin(lease, plan.tokens, prompt_length)
            self._publisher.choose_resume_points(lease, plan, prompt_length, asked)

        sources = [(group, source) for group, group_sources in enumerate(plan.sources) for source in group_sources]
        self._fill_tables(lease, plan, sources)
        self._leases.add(lease)

        if all(source.key is not None for _, source in sources):
            self._publisher.renew_if_repeated(lease, plan)
            self.advance(lease, plan.tokens)
        return lease

    def _fill_tables(self, lease: Lease, plan: Plan, sources: list[tuple[int, Source]]) -> None:
        """Give a new lease a block for each (group, source): the source's own if it is shared, or else a new one."""
        # Making room for the new blocks must not evict the sources, so hold those on the device and pin the others.
        new_pages = 0
        offloaded = []
        for group, source in sources:
            if not source.is_shared:
                new_pages += self.layout.groups[group].pages_per_block
            if source.block != NO_BLOCK:
                self.arena.add_ref(group, source.block)
            elif source.key is not None:
                offloaded.append(Entry(group, source.key))

        with self.tiers.pinned(offloaded) as host_pages:
            self.tree.evict_until_free(new_pages)
            self.arena.line_up(new_pages)
            for group, source in sources:
                block = source.block if source.is_shared else self.arena.allocate(group)
                lease.tables[group].append(block, self.arena.pages_of[block])
                if source.is_shared:
                    self.reused_blocks[Tier.DEVICE] += 1
                elif source.key is not None:
                    self._copy_into(block, Entry(group, source.key), source.block, host_pages, plan)

        # The lease keeps its references to shared blocks, but not to those that it only copies.
        for group, source in sources:
            if source.block != NO_BLOCK and not source.is_shared:
                self.arena.drop_ref(group, source.block)

    def _copy_into(
        self, block: int, entry: Entry, device_block: int, host_pages: dict[Entry, list[int]], plan: Plan
    ) -> None:
        """Ask for a new block to be filled from the fastest tier that has its KV."""
        pages = self.arena.pages_of[block]
        if device_block != NO_BLOCK:
            move = Move(Tier.DEVICE, self.arena.pages_of[device_block], Tier.DEVICE, pages, entry)
        elif entry in host_pages:
            move = Move(Tier.HOST, host_pages[entry], Tier.DEVICE, pages, entry)
        else:
            move = Move(Tier.DISK, (), Tier.DEVICE, pages, entry, plan.fetched[entry])
        self.tiers.moves.append(move)
        self.tiers.touch(entry)
        self.reused_blocks[move.source] += 1

    # Before a step

    def step_end(self, lease: Lease, start: int, end: int) -> int:
        """How far towards `end` a step from `start` may go: not past a snapshot, nor to the middle of a span."""
        return lease.indivisible.round_down(lease.stop_at_snapshot(start, end))

    def grow(self, lease: Lease, end: int, start: int | None = None) -> int:
        """Make room for the tokens up to `end`, or for as many as fit in one step. Returns the end that was reached.

        `start` is where the step begins, if that is beyond `lease.written` since the one before it is still running.
        `end` must not be inside an indivisible span.
        """
        # Most decode steps stay within their block.
        if end <= lease.allocated_tokens and not lease.scratch_pages:
            return end
        if lease not in self._leases or lease.scratch_pages:
            raise ValueError("the sequence has been released, or has not advanced past its scratch")

        start = lease.written if start is None else start
        if self._snapshots:
            end = lease.stop_at_snapshot(start, end)
        with_scratch = self._should_use_scratch(lease, end)
        pages = self.pages_to_reach(lease, end, with_scratch)
        if pages > self.arena.available_pages:
            end = self._furthest_end_that_fits(lease, end, with_scratch)
            pages = self.pages_to_reach(lease, end, with_scratch)
        if end <= start:
            return end
        self.tree.evict_until_free(pages)
        self.arena.line_up(pages)
        self._allocate(lease, end, with_scratch)

        # A snapshot gets only what the step has left over.
        if self._snapshots:
            self._snapshots.before_step(lease, start)
            if lease.open_wishes:
                self.retainer.settle(lease)
        return end

    def reserve(self, lease: Lease, end: int) -> int:
        """After `grow`, make room for drafts up to `end`, as far as there are available pages.

        It uses no scratch and takes no snapshot. Returns how far the lease has room, which may be beyond `end`.
        """
        if end <= lease.allocated_tokens:
            return lease.allocated_tokens
        if lease not in self._leases:
            raise ValueError("the sequence has been released")
        if self.pages_to_reach(lease, end, with_scratch=False) > self.arena.available_pages:
            end = self._furthest_end_that_fits(lease, end, with_scratch=False)
        pages = self.pages_to_reach(lease, end, with_scratch=False)
        self.tree.evict_until_free(pages)
        self.arena.line_up(pages)
        self._allocate(lease, end, with_scratch=False)
        # The step after a snapshot of the prompt must still come to `grow`.
        lease.allocated_tokens = min([lease.allocated_tokens, *lease.snapshot_lengths])
        return lease.allocated_tokens

    def follow(self, lease: Lease, tokens: int) -> bool:
        """Give a lease that a peer is filling the blocks for a greater length, in place of those that have left it.

        The peer's sequence has grown meanwhile. Returns whether there were enough available pages.
        """
        for group, live in enumerate(self.layout.live_blocks(tokens)):
            self._release_blocks_before(group, lease.tables[group], live.start)
        pages = self.pages_to_reach(lease, tokens, with_scratch=False)
        if pages > self.arena.available_pages:
            return False
        self.tree.evict_until_free(pages)
        self.arena.line_up(pages)
        self._allocate(lease, tokens, with_scratch=False)
        # It will not pass through the lengths that were chosen at its start.
        lease.prompt_end = None
        lease.snapshot_lengths = []
        lease.is_received = False
        return True

    @property
    def allows_reuse(self) -> bool:
        return self._allows_reuse

    @property
    def takes_snapshots(self) -> bool:
        return self._snapshots is not None

    def take_unlabelled_snapshot(self, lease: Lease) -> None:
        """Ask for a rolling snapshot before the next step, of a reply whose length by then is not known yet."""
        assert self._snapshots is not None
        self._snapshots.take_unlabelled(lease)

    def label_snapshot(self, lease: Lease, written: int) -> None:
        """Advance to the length that the unlabelled snapshot has turned out to have, and publish it."""
        assert self._snapshots is not None
        self.advance(lease, written)
        self._snapshots.label(lease)

    def can_grow_outright(self, lease: Lease, end: int) -> bool:
        """Whether `grow` would reach `end` without scratch, so that it need not wait for the lease's next `advance`."""
        if lease.scratch_pages:
            return False
        if self._should_use_scratch(lease, end) and self._scratch.is_of_use(lease, end):
            return False
        return self.pages_to_reach(lease, end, with_scratch=False) <= self.arena.available_pages

    def pages_to_reach(self, lease: Lease, end: int, with_scratch: bool) -> int:
        """How many more pages the lease needs for a step that ends at `end`."""
        blocks = self.layout.blocks_for(end)
        pages = self.layout.pages_in([table.lacks(blocks) for table in lease.tables])
        if with_scratch:
            pages -= self._scratch.pages_saved(lease, end)
        return pages

    def take_moves(self) -> list[Chore]:
        """The copies to make now: after all of a step's `open` and `grow` calls, and before its forward pass."""
        moves = self.tiers.moves
        self.tiers.moves = []
        return moves

    def _should_use_scratch(self, lease: Lease, end: int) -> bool:
        if not self._allows_scratch or end - lease.written <= 1:
            return False
        if not self._allows_reuse:
            return True
        # While pages are free, out-of-window blocks are worth keeping as cache.
        return self.pages_to_reach(lease, end, with_scratch=False) > len(self.arena.free_pages)

    def _furthest_end_that_fits(self, lease: Lease, wanted_end: int, with_scratch: bool) -> int:
        def pages_for(end: int) -> int:
            return self.pages_to_reach(lease, lease.indivisible.round_down(end), with_scratch)

        shorter_ends = range(lease.written + 1, wanted_end)
        fitting_tokens = bisect_right(shorter_ends, self.arena.available_pages, key=pages_for)
        return lease.indivisible.round_down(lease.written + fitting_tokens)

    def _allocate(self, lease: Lease, end: int, with_scratch: bool) -> None:
        """Extend every table to cover `end` tokens, out of pages that are free."""
        blocks = self.layout.blocks_for(end)
        scratch_slots = self._scratch.borrow(lease, end) if with_scratch else [{} for _ in lease.tables]
        for group, table in enumerate(lease.tables):
            slots = scratch_slots[group]
            self.scratch_blocks += len(slots)
            for position in table.lacks(blocks):
                if position in slots:
                    table.append_scratch(slots[position], self.layout.groups[group].pages_per_block)
                else:
                    block = self.arena.allocate(group)
                    table.append(block, self.arena.pages_of[block])

        lease.allocated_tokens = max(lease.allocated_tokens, blocks * self.layout.tokens_per_block)
        if lease.scratch_pages:
            # The next `advance` has to give the scratch back, so it must not take its fast path.
            lease.next_boundary = 0

    # After a step

    def advance(self, lease: Lease, written: int) -> None:
        """Note that the KV of the first `written` tokens is in place: others may reuse it, and the windows move on."""
        # In most decode steps no block fills up or leaves a window.
        if lease.written <= written < lease.next_boundary:
            lease.written = written
            return
        most_written = min(lease.allocated_tokens, len(lease.keys.tokens))
        if lease not in self._leases or not lease.written <= written <= most_written:
            raise ValueError(f"the sequence has been released, or has no room or tokens to advance to {written}")
        live_blocks = self.layout.live_blocks(written)
        if lease.scratch_pages:
            for table, live in zip(lease.tables, live_blocks, strict=True):
                if table.has_scratch_from(live.start):
                    raise ValueError("a step that has scratch must be run to the end that `grow` returned")

        lease.written = written
        # Publishing comes first, so that the tree can keep the blocks that are about to leave their windows.
        if lease.is_published:
            self._publisher.publish(lease)
            if lease.open_wishes:
                self.retainer.settle(lease)
        if lease.kept_length is not None:
            live_blocks = self.layout.live_blocks(min(written, lease.kept_length))
        for group, live in enumerate(live_blocks):
            self._release_blocks_before(group, lease.tables[group], live.start)
        if lease.scratch_pages:
            self._scratch.give_back(lease)

        # The fast path must not skip the check on the allocated tokens, nor a resume point.
        lease.next_boundary = min(self.layout.next_boundary(written), lease.allocated_tokens + 1)
        next_duty = self._publisher.next_duty(lease)
        if next_duty is not None:
            lease.next_boundary = min(lease.next_boundary, next_duty)
        if lease.publishable < written:
            lease.next_boundary = 0

    def _release_blocks_before(self, group: int, table: BlockTable, position: int) -> None:
        if position > table.first:
            for block in table.drop_before(position, self.layout.groups[group].pages_per_block):
                self.arena.drop_ref(group, block)

    # Closing

    def release(self, lease: Lease, scheduled: int | None = None) -> None:
        """End a sequence, and keep what it has written for reuse. Releasing it again does nothing.

        `scheduled` is where its last step ends, even if that is still running. Without it, or if the last tokens of
        that step are not in the keys yet, nobody knows what its working blocks hold, and they are not kept.
        """
        if lease not in self._leases:
            return
        if self._snapshots and scheduled is not None and scheduled > lease.written:
            # A running step cannot be undone. Whoever reuses its work comes after it on the device.
            self.advance(lease, min(scheduled, len(lease.keys.tokens)))
        self._leases.remove(lease)
        if lease.is_published:
            self._publisher.publish(lease)  # A key may have become known since the last `advance`.
            length = self._publisher.finish(lease, is_exact=scheduled == lease.written == lease.publishable)
            self.retainer.finish(lease, length)
        for group, table in enumerate(lease.tables):
            for block in table.drop_all():
                self.arena.drop_ref(group, block)
        self._scratch.give_back(lease)
        # This keeps `grow` and `advance` off their fast paths, so that they raise.
        lease.allocated_tokens = 0
        lease.next_boundary = 0

    def reset(self) -> dict[Tier, int]:
        """Forget all cached KV, and return how many blocks each tier has dropped.

        Open sequences go on with the blocks that they have, but nothing of theirs is reused, now or later.
        """
        dropped = {tier: sum(counts[tier] for counts in self.directory.counts) for tier in Tier}
        for lease in self._leases:
            self._publisher.abandon(lease)
        self.tree.clear()
        self.tiers.clear()
        return dropped

    def close(self) -> None:
        """Release every open sequence. Later, `open`, `grow` and `advance` raise, and `release` does nothing."""
        self._is_closed = True
        for lease in list(self._leases):
            self.release(lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
