"""The device's cached prefixes. What it keeps and evicts are checkpoints, never single blocks.

A checkpoint is a place at which a request could resume. It keeps the full-attention blocks above it, and each
window's blocks at it. A block that no checkpoint or open sequence needs is dropped at once, so none is unreachable.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from transom.services.kvcache.arena import NO_BLOCK, Arena
from transom.services.kvcache.directory import Directory, Tier
from transom.services.kvcache.keys import Keys, shared_tokens
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import BlockTable
from transom.transceiver.windows import live_blocks

_NEIGHBOURS = 4  # on each side, among the blocks that follow one prefix


@dataclass(eq=False, slots=True)
class Node:
    """A block's worth of tokens after its parent's, or fewer in a leaf."""

    key: bytes
    parent: "Node | None"
    parent_key: bytes
    content: bytes
    position: int
    blocks: list[int]
    wanted_by: list[int]
    """For each windowed group, how many checkpoints need this node's block."""
    users: int = 0
    """Its children, the sequences that end here, and its checkpoint."""
    reach: int | None = None
    """If it has a checkpoint: the fewest tokens from which its windows are whole."""
    is_saved: bool = False


class PrefixTree:
    def __init__(self, layout: Layout, arena: Arena, directory: Directory) -> None:
        self.nodes: dict[bytes, Node] = {}
        # Least recently used first. Spare ones, in the middle of prompts, go before all others.
        self.spare: OrderedDict[Node, None] = OrderedDict()
        self.kept: OrderedDict[Node, None] = OrderedDict()
        self._size, self._arena, self._directory = layout.tokens_per_block, arena, directory
        self._windows = [group.window for group in layout.groups]
        self._windowed = [index for index, window in enumerate(self._windows) if window is not None]
        self._full = [index for index, window in enumerate(self._windows) if window is None]
        self._children: dict[bytes, list[tuple[bytes, bytes]]] = {}

    def endings(self, keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
        # In sorted order, the blocks that share the most are neighbours.
        if children := self._children.get(keys.before(position)):
            content = keys.content(position * self._size, (position + 1) * self._size)
            at = bisect_left(children, (content,))
            for other, key in children[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]:
                yield shared_tokens(content, other), key

    def extend(self, parent: Node | None, keys: Keys, end: int, tables: Sequence[BlockTable]) -> Node:
        """The node of the block that ends at `end`. The caller is its user until it calls `leave`."""
        position, key = (end - 1) // self._size, keys.up_to(end)
        if (node := self.nodes.get(key)) is None:
            content, groups = keys.content(position * self._size, end), len(tables)
            node = Node(key, parent, keys.before(position), content, position, [NO_BLOCK] * groups, [0] * groups)
            self.nodes[key] = node
            insort(self._children.setdefault(node.parent_key, []), (content, key))
            if parent is not None:
                parent.users += 1
            for group in self._full:
                self._link(node, group, tables[group].at(position))
        node.users += 1
        return node

    def leave(self, node: Node | None) -> None:
        while node is not None:
            node.users -= 1
            if node.users:
                return
            for group in self._full:
                self._unlink(node, group)
            del self.nodes[node.key]
            siblings = self._children[node.parent_key]
            del siblings[bisect_left(siblings, (node.content, node.key))]
            if not siblings:
                del self._children[node.parent_key]
            node = node.parent

    def keep(self, node: Node, reach: int, tables: Sequence[BlockTable], is_spare: bool = False) -> None:
        """Make or refresh a checkpoint, if the tree and `tables` together have its windows."""
        if is_spare and (node in self.kept or not self._windowed):
            return
        if (node.reach is None or reach < node.reach) and not self._hold_windows(node, reach, tables):
            return
        self.spare.pop(node, None)
        queue = self.spare if is_spare else self.kept
        queue[node], node.is_saved = None, False
        queue.move_to_end(node)

    def evict(self, save: Callable[[Node], bool]) -> None:
        """Drop the checkpoint that is next in line. `save` sees it first, and says if a lower tier took it."""
        is_spare = bool(self.spare)
        node, _ = (self.spare or self.kept).popitem(last=False)
        if not is_spare:
            is_saved, parent = node.is_saved or save(node), node.parent
            # Tails before heads: what is left of the prefix stays, as next in line, if it can still be resumed.
            is_tail = parent is not None and node.users == parent.users == 1
            if parent and is_tail and self._hold_windows(parent, node.position * self._size, ()):
                self.kept[parent], parent.is_saved = None, is_saved
                self.kept.move_to_end(parent, last=False)
        self._drop_windows(node)
        self.leave(node)

    def blocks_of(self, node: Node) -> Iterator[tuple[int, Node]]:
        """The groups and nodes of the blocks that a checkpoint keeps: windows first, and tails before heads."""
        assert node.reach is not None
        for group in self._windowed + self._full:
            for each in self._span(node, group, node.reach):
                yield group, each

    def _span(self, last: Node, group: int, reach: int) -> list[Node]:
        first, nodes = live_blocks(self._windows[group], reach, self._size).start, []
        node: Node | None = last
        while node is not None and node.position >= first:
            nodes.append(node)
            node = node.parent
        return nodes

    def _hold_windows(self, node: Node, reach: int, tables: Sequence[BlockTable]) -> bool:
        spans = [(group, self._span(node, group, reach)) for group in self._windowed]
        missing = [(group, each) for group, span in spans for each in span if not each.wanted_by[group]]
        if missing and not (tables and all(tables[group].has(each.position) for group, each in missing)):
            return False
        for group, each in missing:
            self._link(each, group, tables[group].at(each.position))
        for group, span in spans:
            for each in span:
                each.wanted_by[group] += 1
        if node.reach is None:
            node.users += 1
        else:
            self._drop_windows(node)
        node.reach = reach
        return True

    def _drop_windows(self, node: Node) -> None:
        assert node.reach is not None
        for group in self._windowed:
            for each in self._span(node, group, node.reach):
                each.wanted_by[group] -= 1
                if not each.wanted_by[group]:
                    self._unlink(each, group)
        node.reach = None

    def _link(self, node: Node, group: int, block: int) -> None:
        node.blocks[group] = block
        self._arena.link(block)
        self._directory.add(group, node.key, Tier.DEVICE)

    def _unlink(self, node: Node, group: int) -> None:
        self._arena.unlink(group, node.blocks[group])
        node.blocks[group] = NO_BLOCK
        self._directory.remove(group, node.key, Tier.DEVICE)
