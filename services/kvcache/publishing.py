"""Puts what a sequence has written into the prefix tree, and chooses its resume points.

Every whole block ends in a resume point of low priority. High priority goes to the places at which a later request
is likely to resume:

    |-------- system prompt --------|------- question -------|------ reply ------|
                                    1                  2     3                   4

1. Where the prompt leaves what the tree already has. Prompts that have branched there once will do so again.
2. A block or two before the prompt's end, since a chat's next turn often rewrites the last few tokens of this one's.
3. One token short of the prompt's end, where a repeat of the prompt resumes.
4. The last written token, where a chat's next turn or a preempted sequence resumes.

The first two are the lease's `branch_points`, as are the lengths that retention.py asks for, and lie at the ends of
blocks. The others may be inside a block.
A model with a group that cannot rewind has resume points of another kind: see snapshots.py.
"""

from collections.abc import Sequence

from transom.proto.retention import retention_at
from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.claim_tree import ClaimTree
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.matching import count_leading_blocks
from transom.services.kvcache.planning import Plan
from transom.services.kvcache.tree import Node


class Publisher:
    """Follows each lease from its start to its release, and makes its KV reusable as it is written."""

    def __init__(self, tokens_per_block: int, arena: Arena, tree: ClaimTree) -> None:
        self._block_size = tokens_per_block
        self._arena = arena
        self._tree = tree

    def choose_resume_points(self, lease: Lease, plan: Plan, prompt_length: int, asked: Sequence[int]) -> None:
        """Decide where a new lease's prompt is to have high-priority resume points, beside the lengths `asked` for."""
        # The last token is always run, for its logits.
        reusable_tokens = len(lease.keys.tokens) - 1
        whole_blocks = reusable_tokens // self._block_size
        known_prefix = self._known_prefix(lease)
        near_the_end = max(0, whole_blocks - 1) * self._block_size

        lease.branch_points = tuple(length for length in (known_prefix, near_the_end, *asked) if length > 0)
        if reusable_tokens:
            lease.prompt_end = reusable_tokens
        lease.no_scratch_from = min(lease.no_scratch_from, near_the_end)

    def renew_if_repeated(self, lease: Lease, plan: Plan) -> None:
        """Let a repeated prompt renew the resume point that it starts from, rather than cache a copy of its block."""
        starts_inside_block = plan.tokens % self._block_size != 0
        if plan.tokens != lease.prompt_end or not starts_inside_block:
            return
        partial_key = plan.sources[0][-1].key
        assert partial_key is not None
        node = self._tree.nodes.get(partial_key)
        if node is None or node.resumes_from is None or NO_BLOCK in node.blocks:
            return
        self._add_high_priority(lease, node, plan.tokens, lease.tables)
        lease.resume_points.append(node)
        lease.prompt_end = None

    def next_duty(self, lease: Lease) -> int | None:
        """The next length at which `publish` has more to do than to add a block, if there is one."""
        return lease.prompt_end

    def publish(self, lease: Lease) -> None:
        """Add to the tree the blocks that have been filled since the last call, and the prompt's end once written."""
        published_blocks = 0 if lease.last_node is None else lease.last_node.position + 1
        for position in range(published_blocks, lease.publishable // self._block_size):
            self._publish_block(lease, end=(position + 1) * self._block_size)

        if lease.prompt_end is not None and lease.publishable >= lease.prompt_end:
            node = self._publish_last_token(lease, resumes_from=lease.prompt_end)
            lease.resume_points.append(node)
            lease.prompt_end = None

    def finish(self, lease: Lease, is_exact: bool) -> int:
        """Leave a resume point at the end of a lease that is being released, and renew those that it has passed.

        `is_exact` says that no step goes beyond the lease's written tokens. Returns its last resume point's length.
        """
        if lease.publishable:
            self._publish_last_token(lease, resumes_from=lease.publishable)
            self._renew_path(lease)
        return lease.publishable

    def abandon(self, lease: Lease) -> None:
        """Let go of an open lease's nodes, and publish nothing more of it."""
        self._tree.release(lease.last_node)
        lease.is_published = False
        lease.last_node = None
        lease.prompt_end = None
        lease.branch_points = ()
        lease.resume_points = []
        lease.open_wishes = []

    def _known_prefix(self, lease: Lease) -> int:
        """How many of the prompt's tokens, short of its last, the tree has in whole blocks."""
        whole_blocks = (len(lease.keys.tokens) - 1) // self._block_size
        return count_leading_blocks(lease.keys, self._tree.nodes, whole_blocks) * self._block_size

    def _renew_path(self, lease: Lease) -> None:
        """Renew the resume points that a lease has passed, and let go of its nodes."""
        # What is renewed last is evicted last, so both go from the tail to the head.
        self._tree.touch_low_priority(lease.last_node)
        self._tree.touch_high_priority(reversed(lease.resume_points))
        self._tree.release(lease.last_node)

    def _publish_block(self, lease: Lease, end: int) -> None:
        parent = lease.last_node
        node = self._tree.acquire(parent, lease.keys, end, lease.tables)
        lease.last_node = node
        self._tree.release(parent)
        self._deduplicate(lease, node)
        self._on_block_published(lease, node, end)

    def _on_block_published(self, lease: Lease, node: Node, end: int) -> None:
        if end in lease.branch_points:
            self._add_high_priority(lease, node, end, lease.tables)
            lease.resume_points.append(node)
            return
        terms = retention_at(lease.retention, end) if lease.retention else None
        if terms is None or not terms.is_expendable:
            self._tree.add_resume_point(node, end, lease.tables, is_low_priority=True)

    def _add_high_priority(self, lease: Lease, node: Node, length: int, tables: Sequence[BlockTable]) -> None:
        # A request may lower the priority of what it adds, but not of what others have left.
        if lease.retention and node not in self._tree.high_priority:
            lease.new_resume_points[length] = node
        self._tree.add_resume_point(node, length, tables)

    def _publish_last_token(self, lease: Lease, resumes_from: int) -> Node:
        """Make a high-priority resume point of the block that has the last written token, whole or not."""
        if lease.last_node is not None and lease.publishable % self._block_size == 0:
            self._add_high_priority(lease, lease.last_node, resumes_from, lease.tables)
            return lease.last_node
        partial = self._tree.acquire(lease.last_node, lease.keys, lease.publishable, lease.tables)
        self._add_high_priority(lease, partial, resumes_from, lease.tables)
        # A partial block gets no children, so only its resume point keeps the node.
        self._tree.release(partial)
        return partial

    def _deduplicate(self, lease: Lease, node: Node) -> None:
        """Where another sequence computed the same block first, use that one and release the lease's own."""
        for group, table in enumerate(lease.tables):
            shared_block = node.blocks[group]
            if shared_block == NO_BLOCK or not table.has(node.position):
                continue
            own_block = table.at(node.position)
            if own_block != shared_block:
                self._arena.add_ref(group, shared_block)
                self._arena.drop_ref(group, own_block)
                table.replace(node.position, shared_block, self._arena.pages_of[shared_block])
                lease.has_swapped_blocks = True
