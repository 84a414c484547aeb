"""Gives sequences their blocks, shares those already computed, and takes them back as they leave their windows."""

from array import array
from bisect import bisect_right
from typing import Self

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import BlockTable, Lease
from transom.services.kvcache.matching import leading_blocks
from transom.services.kvcache.planning import Plan, Planner, Source
from transom.services.kvcache.tiers import Entry, Fetch, LowerTiers, Move
from transom.services.kvcache.tree import Node, PrefixTree
from transom.transceiver.windows import live_blocks


class CacheManager:
    """Integers only: the engine owns the tensors, and makes the copies that `take_moves` lists. Not thread-safe."""

    def __init__(
        self,
        layout: Layout,
        page_count: int,
        *,
        reuse: bool = True,
        scratch: bool = False,
        host_pages: int = 0,
        disk_bytes: int = 0,
    ) -> None:
        self.layout = layout
        self.arena = Arena(layout, page_count)
        self.directory = Directory(len(layout.groups))
        self.tree = PrefixTree(layout, self.arena, self.directory)
        self.tiers = LowerTiers(layout, self.directory, host_pages, disk_bytes)
        self.planner = Planner(layout, self.arena, self.directory, self.tree, self.tiers.page_count > 0)
        self.scratch_blocks = 0
        self.reused_blocks = dict.fromkeys(Tier, 0)
        self._reuse, self._scratch = reuse, scratch
        self._leases: set[Lease] = set()
        self._is_closed = False

    def open(self, keys: Keys) -> Lease | None:
        """Start a sequence on its longest cached prefix, short of its last token. None if there is no room now."""
        if keys.tokens_per_block != self.layout.tokens_per_block or not keys.tokens:
            raise ValueError(f"the keys must be for one token or more, in blocks of {self.layout.tokens_per_block}")
        plan = self.planner.resuming(keys, len(keys.tokens) - 1, {}, len(keys.tokens))
        return self.start(plan) if plan.pages <= self.arena.available_pages else None

    def start(self, plan: Plan) -> Lease:
        """Carry out a fresh plan that fits. If it lacks blocks, nothing counts as written until `advance`."""
        if self._is_closed:
            raise ValueError("the cache manager is closed")
        lease = Lease(plan.keys, [BlockTable(some.start) for some in plan.positions])
        self._mark(lease, plan)
        sources = [(group, source) for group, some in enumerate(plan.sources) for source in some]
        for group, source in sources:
            if source.block != NO_BLOCK:
                self.arena.hold(group, source.block)
        below = [Entry(group, source.key) for group, source in sources if source.key and source.block == NO_BLOCK]
        with self.tiers.pinning(below) as on_host:
            self._free(sum(self.layout.groups[group].pages_per_block for group, each in sources if not each.is_shared))
            for group, source in sources:
                self._append(lease.tables[group], source.block if source.is_shared else self.arena.allocate(group))
                if source.key is not None:
                    self._fill(Entry(group, source.key), source, lease.tables[group].blocks[-1], on_host, plan)
        for group, source in sources:
            if source.block != NO_BLOCK and not source.is_shared:
                self.arena.release(group, source.block)
        lease.room = self.layout.blocks_for(plan.tokens) * self.layout.tokens_per_block
        self._leases.add(lease)
        if all(source.key for _, source in sources):
            self._refresh_repeated(lease, plan)
            self.advance(lease, plan.tokens)
        return lease

    def grow(self, lease: Lease, end: int) -> int:
        """Make room for the tokens up to `end`, or for as many as fit. Returns the end that was reached."""
        if end <= lease.room and not lease.scratch_pages:
            return end
        if lease not in self._leases or lease.scratch_pages:
            raise ValueError("the sequence has been released, or has not advanced past its scratch")
        available, has_scratch = self.arena.available_pages, self._scratch and end - lease.written > 1
        # While pages are free, out-of-window blocks are worth keeping as cache.
        if has_scratch and self._reuse and self.pages_to_reach(lease, end, False) <= len(self.arena.free_pages):
            has_scratch = False
        if (pages := self.pages_to_reach(lease, end, has_scratch)) > available:
            ends = range(lease.written + 1, end)
            end = lease.written + bisect_right(
                ends, available, key=lambda n: self.pages_to_reach(lease, n, has_scratch)
            )
            pages = self.pages_to_reach(lease, end, has_scratch)
        self._free(pages)
        passing = self._passing(lease, end) if has_scratch else [[] for _ in lease.tables]
        lease.scratch_pages = self.arena.take_pages(self.layout.scratch_pages(max(map(len, passing))))
        blocks = self.layout.blocks_for(end)
        for group, table in enumerate(lease.tables):
            slots = dict(zip(passing[group], self.layout.scratch_slots(lease.scratch_pages), strict=False))
            self.scratch_blocks += len(slots)
            for position in range(table.end, blocks):
                if position in slots:
                    table.blocks.append(slots[position])
                    table.pages.extend([slots[position]] * self.layout.groups[group].pages_per_block)
                else:
                    self._append(table, self.arena.allocate(group))
        lease.room = max(lease.room, blocks * self.layout.tokens_per_block)
        if lease.scratch_pages:
            lease.quiet_until = 0
        return end

    def advance(self, lease: Lease, written: int) -> None:
        """The KV of the first `written` tokens is in place: others may reuse it, and the windows move on."""
        if lease.written <= written < lease.quiet_until:
            lease.written = written
            return
        if lease not in self._leases or not lease.written <= written <= min(lease.room, len(lease.keys.tokens)):
            raise ValueError(f"the sequence has been released, or has no room or tokens to advance to {written}")
        live = self.layout.live_blocks(written)
        if lease.scratch_pages and any(
            min(t.blocks[at.start - t.first :], default=0) < 0 for t, at in zip(lease.tables, live, strict=True)
        ):
            raise ValueError("a step that has scratch must be run to the end that `grow` returned")
        lease.written = written
        if self._reuse:
            self._publish(lease)
        for group, blocks in enumerate(live):
            self._drop_before(group, lease.tables[group], blocks.start)
        if lease.scratch_pages:
            self._return_scratch(lease)
        lease.quiet_until = min(self.layout.next_change(written), lease.room + 1, lease.prompt_end or lease.room + 1)

    def release(self, lease: Lease) -> None:
        """End a sequence, and keep what it has written for reuse. Releasing it again does nothing."""
        if lease not in self._leases:
            return
        self._leases.remove(lease)
        if self._reuse and lease.written:
            self._keep_end(lease, lease.written)
            node = lease.tail
            while node is not None:
                if node in self.tree.spare:
                    self.tree.spare.move_to_end(node)
                node = node.parent
            for node in reversed(lease.checkpoints):
                if node in self.tree.kept:
                    self.tree.kept.move_to_end(node)
            self.tree.leave(lease.tail)
        for group, table in enumerate(lease.tables):
            self._drop_before(group, table, table.end)
        self._return_scratch(lease)
        lease.room = lease.quiet_until = 0

    def take_moves(self) -> list[Move | Fetch]:
        """The copies to make now: after all of a step's `open` and `grow` calls, and before its forward pass."""
        moves, self.tiers.moves = self.tiers.moves, []
        return moves

    def close(self) -> None:
        """Release every open sequence. Later, `open`, `grow` and `advance` raise, and `release` does nothing."""
        self._is_closed = True
        for lease in list(self._leases):
            self.release(lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def pages_to_reach(self, lease: Lease, end: int, has_scratch: bool) -> int:
        blocks = self.layout.blocks_for(end)
        pages = self.layout.pages_in([range(table.end, blocks) for table in lease.tables])
        if not has_scratch:
            return pages
        passing = self._passing(lease, end)
        return pages - self.layout.pages_in(passing) + self.layout.scratch_pages(max(map(len, passing)))

    def _passing(self, lease: Lease, end: int) -> list[list[int]]:
        """For each group, the new blocks that nothing needs once the step that ends at `end` has run."""
        size, passing = self.layout.tokens_per_block, []
        for group, table in zip(self.layout.groups, lease.tables, strict=True):
            marked = [live_blocks(group.window, mark, size) for mark in lease.marks]
            gone = range(table.end, live_blocks(group.window, min(end, lease.real_from), size).start)
            passing.append([position for position in gone if not any(position in window for window in marked)])
        return passing

    def _mark(self, lease: Lease, plan: Plan) -> None:
        size, last = self.layout.tokens_per_block, len(plan.keys.tokens) - 1
        lease.real_from = min(plan.needed_from, last + 1)
        if self._reuse:
            branch = leading_blocks(plan.keys, self.tree.nodes, last // size) * size
            # A chat's next turn often rewrites the last few tokens of this one's prompt.
            near_the_end = (last // size - 1) * size
            lease.marks, lease.prompt_end = tuple(mark for mark in (branch, near_the_end) if mark > 0), last or None
            lease.real_from = min(lease.real_from, max(0, near_the_end))

    def _refresh_repeated(self, lease: Lease, plan: Plan) -> None:
        """A repeated prompt renews the checkpoint that it resumes from, rather than keep a copy of its last block."""
        if plan.tokens == lease.prompt_end and plan.tokens % self.layout.tokens_per_block:
            node = self.tree.nodes.get(plan.sources[0][-1].key or b"")
            if node is not None and node.reach is not None and NO_BLOCK not in node.blocks:
                self.tree.keep(node, plan.tokens, lease.tables)
                lease.checkpoints.append(node)
                lease.prompt_end = None

    def _fill(self, entry: Entry, source: Source, block: int, on_host: dict[Entry, list[int]], plan: Plan) -> None:
        tier = Tier.DEVICE if source.block != NO_BLOCK else Tier.HOST if entry in on_host else Tier.DISK
        self.reused_blocks[tier] += 1
        if not source.is_shared:
            pages = self.arena.pages_of[source.block] if tier is Tier.DEVICE else on_host.get(entry, ())
            payload = plan.fetched[entry] if tier is Tier.DISK else None
            self.tiers.moves.append(Move(tier, pages, Tier.DEVICE, self.arena.pages_of[block], entry, payload))
            self.tiers.touch(entry)

    def _append(self, table: BlockTable, block: int) -> None:
        table.blocks.append(block)
        table.pages += self.arena.pages_of[block]

    def _free(self, pages: int) -> None:
        while len(self.arena.free_pages) < pages:
            self.tree.evict(self._save)

    def _save(self, node: Node) -> bool:
        if not self.tiers.page_count:
            return True
        spans = [range(blocks.start, node.position + 1) for blocks in self.layout.live_blocks(node.reach or 0)]
        if self.layout.pages_in(spans) > self.tiers.page_count:
            return False
        blocks = self.tree.blocks_of(node)
        self.tiers.save([(Entry(group, each.key), self.arena.pages_of[each.blocks[group]]) for group, each in blocks])
        return True

    def _publish(self, lease: Lease) -> None:
        size, tree = self.layout.tokens_per_block, self.tree
        for end in range((lease.tail.position + 2 if lease.tail else 1) * size, lease.written + 1, size):
            parent, node = lease.tail, tree.extend(lease.tail, lease.keys, end, lease.tables)
            lease.tail = node
            tree.leave(parent)
            self._share_duplicates(lease, node)
            tree.keep(node, end, lease.tables, is_spare=end not in lease.marks)
            if end in lease.marks:
                lease.checkpoints.append(node)
        if lease.prompt_end is not None and lease.written >= lease.prompt_end:
            lease.checkpoints.append(self._keep_end(lease, lease.prompt_end))
            lease.prompt_end = None

    def _keep_end(self, lease: Lease, reach: int) -> Node:
        """A checkpoint at the last written token, which may be in the middle of a block."""
        if lease.tail is not None and not lease.written % self.layout.tokens_per_block:
            self.tree.keep(lease.tail, reach, lease.tables)
            return lease.tail
        node = self.tree.extend(lease.tail, lease.keys, lease.written, lease.tables)
        self.tree.keep(node, reach, lease.tables)
        self.tree.leave(node)
        return node

    def _share_duplicates(self, lease: Lease, node: Node) -> None:
        """Where another sequence computed the same block first, use that one."""
        for group, (table, block) in enumerate(zip(lease.tables, node.blocks, strict=True)):
            if block != NO_BLOCK and table.has(node.position) and (own := table.at(node.position)) != block:
                self.arena.hold(group, block)
                self.arena.release(group, own)
                index, pages = node.position - table.first, self.arena.pages_of[block]
                table.blocks[index] = block
                table.pages[index * len(pages) : (index + 1) * len(pages)] = pages

    def _drop_before(self, group: int, table: BlockTable, position: int) -> None:
        if (count := position - table.first) > 0:
            for block in table.blocks[:count]:
                if block >= 0:
                    self.arena.release(group, block)
            del table.blocks[:count]
            del table.pages[: count * self.layout.groups[group].pages_per_block]
            table.first = position

    def _return_scratch(self, lease: Lease) -> None:
        self.arena.give_pages(lease.scratch_pages)
        lease.scratch_pages = array("i")
