"""Recounts a cache manager's books from first principles."""

from collections import Counter

from transom.services.kvcache.directory import Tier, fastest
from transom.transceiver.windows import live_blocks


def path_of(node):
    return [] if node is None else [*path_of(node.parent), node]


def audit(cache, leases, other_holds=()):
    """`other_holds` are the (group, block) pairs that transfers hold."""
    arena, tree, groups = cache.arena, cache.tree, cache.layout.groups
    held = Counter(other_holds)
    held.update(
        (g, block) for lease in leases for g, table in enumerate(lease.tables) for block in table.blocks if block >= 0
    )
    linked = Counter((g, block) for node in tree.nodes.values() for g, block in enumerate(node.blocks) if block >= 0)

    in_use = [page for _, block in held | linked for page in arena.pages_of[block]]
    scratch = [page for lease in leases for page in lease.scratch_pages]
    assert sorted(in_use + scratch + arena.free_pages) == list(range(arena.page_count)), "each page is in one place"
    assert len(arena.pages_of) == len(held | linked)
    for group, block in held | linked:
        assert arena.holders[block] == held[group, block], "a block has as many holders as it counts"
        assert arena.links[block] == linked[group, block]
    assert arena.active_blocks == [sum(g == index for g, _ in held) for index in range(len(groups))]
    assert arena.cached_blocks == [
        sum(g == index for g, _ in linked.keys() - held.keys()) for index in range(len(groups))
    ]

    needed = {
        (g, node)
        for lease in leases
        for node in path_of(lease.tail)
        for g, group in enumerate(groups)
        if not group.window
    }
    for checkpoint in [*tree.spare, *tree.kept]:
        for g, group in enumerate(groups):
            first = live_blocks(group.window, checkpoint.reach, cache.layout.tokens_per_block).start
            needed |= {(g, node) for node in path_of(checkpoint)[first:]}
    present = {(g, node) for node in tree.nodes.values() for g, block in enumerate(node.blocks) if block >= 0}
    assert present == needed, "the tree has just the blocks that some request could resume from"
    ends = [*tree.spare, *tree.kept, *(lease.tail for lease in leases)]
    assert set(tree.nodes.values()) == {node for end in ends for node in path_of(end)}

    tiers = Counter({(g, node.key): int(Tier.DEVICE) for g, node in present})
    tiers.update(dict.fromkeys(cache.tiers.host, Tier.HOST))
    tiers.update(dict.fromkeys(cache.tiers.disk, Tier.DISK))
    assert {(g, key): fastest(bits) for (g, key), bits in tiers.items()} == {
        (event.group, event.key): event.tier for event in cache.directory.snapshot()
    }
    host_pages = [page for pages in cache.tiers.host.values() for page in pages] + cache.tiers.free_host_pages
    assert sorted(host_pages) == list(range(len(host_pages))) and cache.tiers.free_disk_bytes >= 0
