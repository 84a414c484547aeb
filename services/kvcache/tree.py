"""The prefixes that are cached on the device. What the tree keeps and evicts are resume points, never single blocks.

A node stands for one block's worth of tokens after its parent's. A resume point is a node from which a request could
carry on. It keeps the full-attention block of every node back to the root, but windowed blocks only for the nodes
in its window. With two resume points, marked *, and a window that spans two blocks:

    A ------ B ------ C ---+-- D ------ E*        F: the node has a full-attention block
    F        F        F W  |   F W      F W       W: the node has a windowed block
                           |
                           +-- X*
                               F W

Evicting single blocks would leave useless ones behind: without D's windowed block, nothing could use any block of D
or E. So eviction drops a whole resume point, and with it every block that no other resume point or open sequence
needs. Resume points wait in two queues, each least recently used first:

- Low priority: the block ends in the middle of a sequence. They are useful only if some prompt happens to branch off
  there, and all of them go before any other. A model without windows has none: it can resume at any node anyway.
- High priority: where publishing.py expects a request to resume. These are offloaded to the lower tiers when evicted.

A snapshot of a recurrent state is kept as a window of one block would be. claim_tree.py adds retention.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.tiers import Entry, LowerTiers

# How many siblings on each side of a block, in sorted order, are tried as partial matches for it.
_NEIGHBOURS = 4


@dataclass(eq=False, slots=True)
class Node:
    """A block's worth of tokens after its parent's. A leaf may have fewer."""

    key: bytes
    parent: "Node | None"
    parent_key: bytes
    """For a node without a parent, this is the root of the key chain."""
    content: bytes
    position: int
    blocks: list[int]
    """For each group, the block that has the KV of these tokens, or NO_BLOCK."""
    window_ref_counts: list[int]
    """For each windowed group, how many resume points and claims have this node in their window."""
    ref_count: int = 0
    """One for each child, one for each open sequence or claim that ends here, and one if it is a resume point."""
    resumes_from: int | None = None
    """If it is a resume point: the shortest length that it serves, which decides where its windows begin."""
    is_offloaded: bool = False
    """Whether the lower tiers were given this resume point's blocks when the one after it was evicted."""
    fallbacks: "tuple[Node, ...]" = ()
    """Resume points shortly before it, which are there only in case the next turn cannot start from this one."""


class PrefixTree:
    """Keeps blocks cached for as long as a resume point or an open sequence needs them, and no longer."""

    def __init__(self, layout: Layout, arena: Arena, directory: Directory, tiers: LowerTiers) -> None:
        self.nodes: dict[bytes, Node] = {}
        self.low_priority: OrderedDict[Node, None] = OrderedDict()
        self.high_priority: OrderedDict[Node, None] = OrderedDict()
        self.provisional: set[Node] = set()
        """The high-priority resume points that their sequence may soon replace, and that are not worth offloading."""
        self.received_keys: set[bytes] = set()
        """Those of the nodes whose tokens a peer is known to have computed too."""
        # By parent key, the (content, key) of each child, sorted.
        self._children: dict[bytes, list[tuple[bytes, bytes]]] = {}

        self._layout = layout
        self._arena = arena
        self._directory = directory
        self._tiers = tiers
        self._block_size = layout.tokens_per_block
        self._specs = [group.spec for group in layout.groups]
        self._windowed_groups = [group for group, spec in enumerate(self._specs) if not spec.keeps_all]
        self._full_groups = [group for group, spec in enumerate(self._specs) if spec.keeps_all]

    # Looking up

    def block_of(self, group: int, key: bytes) -> int:
        """The device's block for a key, or NO_BLOCK."""
        node = self.nodes.get(key)
        return NO_BLOCK if node is None else node.blocks[group]

    def partial_matches(self, keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
        """The nodes that begin most like a sequence's block at `position`, each as (tokens in common, key)."""
        siblings = self._children.get(keys.parent_key(position))
        if not siblings:
            return
        content = keys.content(position * self._block_size, (position + 1) * self._block_size)
        # In sorted order, the blocks that share the most are neighbours.
        index = bisect_left(siblings, (content,))
        for other_content, key in siblings[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]:
            yield keys.shared_rows(content, other_content), key

    # Nodes

    def acquire(self, parent: Node | None, keys: Keys, end: int, tables: Sequence[BlockTable]) -> Node:
        """Find or make the node for a sequence's first `end` tokens, and give the caller a reference to it.

        A new node takes its full-attention blocks from `tables`. It gets windowed ones only for a resume point.
        """
        key = keys.prefix_key(end)
        node = self.nodes.get(key)
        if node is None:
            position = (end - 1) // self._block_size
            content = keys.content(position * self._block_size, end)
            groups = len(tables)
            node = Node(key, parent, keys.parent_key(position), content, position, [NO_BLOCK] * groups, [0] * groups)
            self._insert(node, tables)
        node.ref_count += 1
        return node

    def release(self, node: Node | None) -> None:
        """Drop a reference to a node. A node without references is removed, which in turn releases its parent."""
        while node is not None:
            node.ref_count -= 1
            if node.ref_count:
                return
            self._remove(node)
            node = node.parent

    def mark_received(self, last: Node | None) -> None:
        """Note that a peer has computed the tokens of the nodes from `last` back to the root."""
        node = last
        while node is not None and node.key not in self.received_keys:
            self.received_keys.add(node.key)
            node = node.parent

    def _insert(self, node: Node, tables: Sequence[BlockTable]) -> None:
        self.nodes[node.key] = node
        siblings = self._children.setdefault(node.parent_key, [])
        insort(siblings, (node.content, node.key))
        if node.parent is not None:
            node.parent.ref_count += 1
        for group in self._full_groups:
            self._link_block(node, group, tables[group].at(node.position))

    def _remove(self, node: Node) -> None:
        for group in self._full_groups:
            self._unlink_block(node, group)
        del self.nodes[node.key]
        self.received_keys.discard(node.key)
        siblings = self._children[node.parent_key]
        del siblings[bisect_left(siblings, (node.content, node.key))]
        if not siblings:
            del self._children[node.parent_key]

    def _link_block(self, node: Node, group: int, block: int) -> None:
        node.blocks[group] = block
        self._arena.link(block)
        self._directory.add(group, node.key, Tier.DEVICE)

    def _unlink_block(self, node: Node, group: int) -> None:
        self._arena.unlink(group, node.blocks[group])
        node.blocks[group] = NO_BLOCK
        self._directory.remove(group, node.key, Tier.DEVICE)

    # Resume points

    def add_resume_point(
        self, node: Node, resumes_from: int, tables: Sequence[BlockTable], is_low_priority: bool = False
    ) -> None:
        """Make a node a resume point for lengths of `resumes_from` and more, or renew it as the most recently used.

        Nothing happens unless the tree and `tables` together have its windows. This never lowers its priority.
        """
        if is_low_priority and (node in self.high_priority or not self._windowed_groups):
            return
        if node.resumes_from is None or resumes_from < node.resumes_from:
            has_windows = self._try_keep_windows(node, resumes_from, tables)
            if not has_windows:
                return
        node.is_offloaded = False
        self.provisional.discard(node)
        self.low_priority.pop(node, None)
        queue = self.low_priority if is_low_priority else self.high_priority
        queue[node] = None
        queue.move_to_end(node)

    def drop_if_provisional(self, node: Node) -> None:
        """Give up a resume point that has been replaced, unless it has been evicted or has found another use."""
        if node in self.provisional:
            self._drop_resume_point(node)

    def _drop_resume_point(self, node: Node) -> None:
        self.provisional.discard(node)
        self.low_priority.pop(node, None)
        self.high_priority.pop(node, None)
        self._release_windows(node)
        self.release(node)

    def demote_fallbacks(self, node: Node) -> None:
        """A request has started from the node, so its fallbacks can be the first to go."""
        for fallback in node.fallbacks:
            if fallback in self.high_priority and fallback not in self.provisional:
                del self.high_priority[fallback]
                self.low_priority[fallback] = None
        node.fallbacks = ()

    def touch_low_priority(self, last: Node | None) -> None:
        """Renew the low-priority resume points from `last` back to the root, so that tails go before heads."""
        node = last
        while node is not None:
            if node in self.low_priority:
                self.low_priority.move_to_end(node)
            node = node.parent

    def touch_high_priority(self, nodes: Iterable[Node]) -> None:
        """Renew, in the order given, those of `nodes` that are still high-priority resume points."""
        for node in nodes:
            if node in self.high_priority:
                self.high_priority.move_to_end(node)

    def _try_keep_windows(self, node: Node, resumes_from: int, tables: Sequence[BlockTable] | None) -> bool:
        """Take references to the windowed blocks that a resume point needs. If one is nowhere, change nothing."""
        needed = self._needed_blocks(node, resumes_from, self._windowed_groups)
        missing = [(group, member) for group, member in needed if member.window_ref_counts[group] == 0]
        if missing:
            if tables is None or not all(tables[group].has(member.position) for group, member in missing):
                return False
            for group, member in missing:
                self._link_block(member, group, tables[group].at(member.position))
        for group, member in needed:
            member.window_ref_counts[group] += 1

        if node.resumes_from is None:
            node.ref_count += 1
        else:
            # It was a resume point already. Its old windows go only now, since they overlap the new ones.
            self._release_windows(node)
        node.resumes_from = resumes_from
        return True

    def _release_windows(self, node: Node) -> None:
        assert node.resumes_from is not None
        self._drop_window_refs(node, node.resumes_from)
        node.resumes_from = None

    def _drop_window_refs(self, last: Node, resumes_from: int) -> None:
        for group, member in self._needed_blocks(last, resumes_from, self._windowed_groups):
            member.window_ref_counts[group] -= 1
            if member.window_ref_counts[group] == 0:
                self._unlink_block(member, group)

    def _needed_blocks(self, last: Node, resumes_from: int, groups: list[int]) -> list[tuple[int, Node]]:
        """The blocks that a resume point at `last` needs of some groups, as (group, node), tails before heads."""
        needed = []
        for group in groups:
            first = self._specs[group].live_blocks(resumes_from, self._block_size).start
            node: Node | None = last
            while node is not None and node.position >= first:
                needed.append((group, node))
                node = node.parent
        return needed

    # Eviction

    def evict_until_free(self, pages: int) -> None:
        """Evict until the arena has that many free pages. They must be available."""
        while len(self._arena.free_pages) < pages:
            self.evict_one()

    def evict_one(self) -> None:
        """Drop the resume point that is next in line. That frees no page if others need all of its blocks."""
        if self.low_priority:
            node, _ = self.low_priority.popitem(last=False)
        else:
            node, _ = self.high_priority.popitem(last=False)
            if node in self.provisional:
                self.provisional.remove(node)
            elif not node.is_offloaded:
                node.is_offloaded = self._try_offload(node)
            self._fall_back_to_parent(node)
        self._release_windows(node)
        self.release(node)

    def _fall_back_to_parent(self, node: Node) -> None:
        """Keep the rest of a prefix whose tail is being evicted, as next in line, if it can still be resumed."""
        parent = node.parent
        if parent is None:
            return
        would_go_too = node.ref_count == 1 and parent.ref_count == 1
        parent_end = node.position * self._block_size
        if would_go_too and self._try_keep_windows(parent, parent_end, tables=None):
            parent.is_offloaded = node.is_offloaded
            self.high_priority[parent] = None
            self.high_priority.move_to_end(parent, last=False)

    def _try_offload(self, node: Node) -> bool:
        """Give the lower tiers all blocks of a resume point, unless that is more than they can hold."""
        assert node.resumes_from is not None
        if not self._tiers.page_count:
            return False
        positions = [range(live.start, node.position + 1) for live in self._layout.live_blocks(node.resumes_from)]
        if self._layout.pages_in(positions) > self._tiers.page_count:
            return False
        # The tiers evict in this order too: windows first, and then the tails of all other groups before their heads.
        windowed = self._needed_blocks(node, node.resumes_from, self._windowed_groups)
        full = self._needed_blocks(node, node.resumes_from, self._full_groups)
        needed = windowed + sorted(full, key=lambda each: -each[1].position)
        pages_of = self._arena.pages_of
        self._tiers.offload([(Entry(group, member.key), pages_of[member.blocks[group]]) for group, member in needed])
        return True
