"""Snapshots: how a model is resumed if one of its groups cannot rewind, as a recurrent layer's state cannot.

Every step overwrites a sequence's *working block* in such a group. So the only resume points are the lengths at which
that block was copied, and a copy is too large to make at every block's end. With blocks of B tokens, these are made:

    |-------- system prompt --------|------- question -------|------------ reply ------------|
                                    1                 2     3                   4      4     5

1. At the last end of a block that the prompt shares with an earlier one, and wherever retention.py asks for one.
2. B tokens before the prompt's end, since a chat's next turn often rewrites the last few tokens.
3. One token short of the prompt's end, where a repeat of the prompt resumes.
4. At the reply's last few ends of blocks, since a next turn may lack the stop token or what followed a stop string.
   These roll along as the reply grows, and are provisional until it ends: the lower tiers do not get them.
   Once a request has started from the reply's very end, they have low priority.
5. At the very end, or at a preemption. The working block itself becomes this one, so it costs no copy.

A step ends at each of the first three, and the copy is a Move before the step after it:

    device    | forward, up to n         | copy | forward, from n          |
    host        | grow: ask for the copy | advance(n): publish it |

Whoever finds a snapshot only copies it, by a later Move. Since the device works in order, that sees the finished copy.
A snapshot takes only pages that are free, or cached and not retained, and is skipped if there are none.

A worker that speculates asks for a rolling snapshot before it knows the length, and *labels* it with that afterwards.
"""

import sys
from collections.abc import Sequence

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.claim_tree import ClaimTree
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import Lease, Snapshot
from transom.services.kvcache.planning import Plan
from transom.services.kvcache.publishing import Publisher
from transom.services.kvcache.tiers import Entry, LowerTiers, Move
from transom.services.kvcache.tree import Node

# Rolling snapshots reach back at least this far, since a reply runs on while a router finds its stop string.
ROLLING_TOKENS = 16
# The rolling snapshots of all sequences may take this share of the available pages, and so never flush the cache.
ROLLING_SHARE = 1 / 2


class SnapshotPublisher(Publisher):
    """Publishes a sequence's blocks as any publisher does, but makes resume points only where it has a snapshot."""

    def __init__(self, layout: Layout, arena: Arena, tree: ClaimTree, tiers: LowerTiers, speculates: bool) -> None:
        super().__init__(layout.tokens_per_block, arena, tree)
        self._tiers = tiers
        self._speculates = speculates
        self._groups = [index for index, group in enumerate(layout.groups) if not group.spec.can_rewind]
        self._snapshot_pages = layout.fixed_pages
        self._most_rolling = 1 + layout.blocks_for(ROLLING_TOKENS)
        self._unpublished_rolling = 0

    # At the start

    def choose_resume_points(self, lease: Lease, plan: Plan, prompt_length: int, asked: Sequence[int]) -> None:
        lengths = (self._branch_point(lease, plan.tokens), prompt_length - self._block_size, prompt_length - 1)
        wanted = {lease.indivisible.round_down(length) for length in (*lengths, *asked) if length > 0} - {0}
        # Where it starts is among these if wanted, since that state may have come from a peer or a lower tier.
        lease.snapshot_lengths = sorted(length for length in wanted if length >= plan.tokens)
        for length in sorted(wanted | {plan.tokens}):
            if 0 < length <= plan.tokens:
                self._try_renew(lease, length)
        start_node = self._tree.nodes.get(lease.keys.prefix_key(plan.tokens))
        if start_node is not None:
            self._tree.demote_fallbacks(start_node)

        lease.rolls_from = prompt_length
        lease.is_received = any(plan.missing)
        # The first step must not skip `before_step`.
        lease.allocated_tokens = plan.tokens

    def renew_if_repeated(self, lease: Lease, plan: Plan) -> None:
        """`choose_resume_points` has seen to that."""

    def _branch_point(self, lease: Lease, start: int) -> int:
        """Where the prompt leaves what the tree has. 0 if it starts less than a block before that."""
        known_prefix = self._known_prefix(lease)
        matches = self._tree.partial_matches(lease.keys, known_prefix // self._block_size)
        shared_tokens = known_prefix + max((tokens for tokens, _ in matches), default=0)
        return known_prefix if shared_tokens - start >= self._block_size else 0

    # Before a step

    def before_step(self, lease: Lease, start: int) -> None:
        """Copy the working blocks if that is wanted. They will hold `start` tokens when the copy is made."""
        # The step after the next snapshot must come here too, so it must not find its blocks allocated.
        lease.allocated_tokens = lease.stop_at_snapshot(start, lease.allocated_tokens)
        if start in lease.snapshot_lengths:
            lease.snapshot_lengths.remove(start)
            if not self._try_renew(lease, start) and self._make_room():
                self._copy(lease, start, is_rolling=False)
        elif start >= lease.rolls_from and start % self._block_size == 0 and not self._speculates:
            lease.rolls_from = start + 1
            self._roll(lease, start)

    def _roll(self, lease: Lease, length: int) -> None:
        if not self._try_renew(lease, length, is_rolling=True) and self._make_room_to_roll(lease):
            self._copy(lease, length, is_rolling=True)

    def take_unlabelled(self, lease: Lease) -> None:
        assert lease.unlabelled_snapshot is None
        if lease.is_published and self._make_room_to_roll(lease):
            lease.unlabelled_snapshot = self._copy_working_blocks(lease, key=b"")
            self._unpublished_rolling += 1

    def label(self, lease: Lease) -> None:
        """The unlabelled snapshot, if there was room for one, has the lease's written tokens."""
        if lease.unlabelled_snapshot is not None:
            lease.unpublished_snapshots.append(Snapshot(lease.written, lease.unlabelled_snapshot, is_rolling=True))
            lease.unlabelled_snapshot = None
            self._publish_snapshots(lease)

    def _make_room_to_roll(self, lease: Lease) -> bool:
        rolling = lease.rolling_snapshots
        while rolling and (len(rolling) >= self._most_rolling or not self._has_room_to_roll()):
            self._tree.drop_if_provisional(rolling.pop(0))
        return self._has_room_to_roll() and self._make_room()

    def _make_room(self) -> bool:
        pages = self._snapshot_pages
        return pages <= self._arena.available_pages and self._tree.try_evict_unretained(pages)

    def _has_room_to_roll(self) -> bool:
        rolling_pages = (len(self._tree.provisional) + self._unpublished_rolling + 1) * self._snapshot_pages
        return rolling_pages <= self._arena.available_pages * ROLLING_SHARE

    def _try_renew(self, lease: Lease, length: int, is_rolling: bool = False) -> bool:
        """Renew the snapshot of the lease's first `length` tokens, if the device has one."""
        if length > lease.keys.keyed_tokens:
            return False
        node = self._tree.nodes.get(lease.keys.prefix_key(length))
        if node is None or node.blocks[self._groups[0]] == NO_BLOCK:
            return False
        # Renewing makes a snapshot permanent, and two equal replies must not do that to each other's rolling ones.
        if is_rolling and node in self._tree.provisional:
            return False
        self._add_high_priority(lease, node, length, lease.tables)
        lease.resume_points.append(node)
        return True

    def _copy_working_blocks(self, lease: Lease, key: bytes) -> dict[int, int]:
        """Returns the copies by group. A copy within the device needs no key, so one that is not known may be empty."""
        self._arena.line_up(self._snapshot_pages)
        blocks = {}
        for group in self._groups:
            blocks[group] = self._arena.allocate(group)
            working_pages = self._arena.pages_of[lease.tables[group].blocks[0]]
            target_pages = self._arena.pages_of[blocks[group]]
            self._tiers.moves.append(Move(Tier.DEVICE, working_pages, Tier.DEVICE, target_pages, Entry(group, key)))
        return blocks

    def _copy(self, lease: Lease, length: int, is_rolling: bool) -> None:
        key = lease.keys.prefix_key(length) if length <= lease.keys.keyed_tokens else b""
        blocks = self._copy_working_blocks(lease, key)
        lease.unpublished_snapshots.append(Snapshot(length, blocks, is_rolling))
        self._unpublished_rolling += is_rolling
        if length == lease.written:
            self._publish_snapshots(lease)
        else:
            # The step that ends here is still running, and the other groups' blocks are not written until it ends.
            lease.next_boundary = min(lease.next_boundary, length)

    # After a step

    def publish(self, lease: Lease) -> None:
        super().publish(lease)
        self._publish_snapshots(lease)
        if lease.is_received:
            self._tree.mark_received(lease.last_node)
            lease.is_received = False

    def next_duty(self, lease: Lease) -> int | None:
        return min((snapshot.length for snapshot in lease.unpublished_snapshots), default=None)

    def _publish_snapshots(self, lease: Lease) -> None:
        unpublished = lease.unpublished_snapshots
        while unpublished and unpublished[0].length <= lease.publishable:
            snapshot = unpublished.pop(0)
            self._add_resume_point(lease, snapshot)
            self._drop_refs(snapshot)

    def _add_resume_point(self, lease: Lease, snapshot: Snapshot) -> Node:
        position = (snapshot.length - 1) // self._block_size
        tables = list(lease.tables)
        for group, block in snapshot.blocks.items():
            tables[group] = BlockTable(position)
            tables[group].append(block, self._arena.pages_of[block])

        parent = self._tree.nodes[lease.keys.parent_key(position)] if position else None
        node = self._tree.acquire(parent, lease.keys, snapshot.length, tables)
        is_provisional = snapshot.is_rolling and (node.resumes_from is None or node in self._tree.provisional)
        self._add_high_priority(lease, node, snapshot.length, tables)
        if is_provisional:
            self._tree.provisional.add(node)
        self._tree.release(node)
        (lease.rolling_snapshots if snapshot.is_rolling else lease.resume_points).append(node)
        return node

    def _drop_refs(self, snapshot: Snapshot) -> None:
        self._unpublished_rolling -= snapshot.is_rolling
        for group, block in snapshot.blocks.items():
            self._arena.drop_ref(group, block)

    # At the end

    def finish(self, lease: Lease, is_exact: bool) -> int:
        self._drop_unpublished(lease)
        if lease.written and is_exact:
            working_blocks = {group: lease.tables[group].blocks[0] for group in self._groups}
            end = self._add_resume_point(lease, Snapshot(lease.written, working_blocks, is_rolling=False))
            end.fallbacks = tuple(node for node in lease.rolling_snapshots if node is not end)

        rolling = lease.rolling_snapshots[::-1]
        self._tree.provisional.difference_update(rolling)
        lease.resume_points += rolling
        self._renew_path(lease)
        return max((node.resumes_from or 0 for node in lease.resume_points), default=0)

    def abandon(self, lease: Lease) -> None:
        super().abandon(lease)
        self._drop_unpublished(lease)
        lease.snapshot_lengths = []
        lease.rolling_snapshots = []
        lease.rolls_from = sys.maxsize

    def _drop_unpublished(self, lease: Lease) -> None:
        for snapshot in lease.unpublished_snapshots:
            self._drop_refs(snapshot)
        if lease.unlabelled_snapshot is not None:
            self._drop_refs(Snapshot(0, lease.unlabelled_snapshot, is_rolling=True))
        lease.unpublished_snapshots = []
        lease.unlabelled_snapshot = None

    def _on_block_published(self, lease: Lease, node: Node, end: int) -> None:
        """The end of a block is no resume point by itself."""
