"""Recounts a cache manager's books from first principles."""

from collections import Counter

from transom.services.kvcache.directory import Tier, fastest
from transom.services.kvcache.tiers import DISK_HEADER_BYTES


def audit(cache, leases, transfer_refs=()):
    """Assert that the cache is consistent. `transfer_refs` are the (group, block) pairs that transfers refer to."""
    _audit_arena(cache, leases, transfer_refs)
    _audit_tree(cache, leases)
    _audit_tiers(cache)
    _audit_claims(cache)


def path_of(node):
    """The nodes from the root to `node`."""
    return [] if node is None else [*path_of(node.parent), node]


def _tree_blocks(tree):
    """A (group, node) for each block that the tree links to."""
    return {(group, node) for node in tree.nodes.values() for group, block in enumerate(node.blocks) if block >= 0}


def _audit_arena(cache, leases, transfer_refs):
    arena = cache.arena
    references = Counter(transfer_refs)
    for lease in leases:
        for group, table in enumerate(lease.tables):
            references.update((group, block) for block in table.blocks if block >= 0)
        for snapshot in lease.unpublished_snapshots:
            references.update(snapshot.blocks.items())
        references.update((lease.unlabelled_snapshot or {}).items())
    links = Counter((group, node.blocks[group]) for group, node in _tree_blocks(cache.tree))
    blocks = references | links

    block_pages = [page for _, block in blocks for page in arena.pages_of[block]]
    scratch_pages = [page for lease in leases for page in lease.scratch_pages]
    all_pages = block_pages + scratch_pages + arena.free_pages
    assert sorted(all_pages) == list(range(arena.page_count)), "each page is in one place"
    assert len(arena.pages_of) == len(blocks)
    for group, block in blocks:
        assert arena.ref_counts[block] == references[group, block], "a block has as many holders as its ref count says"
        assert arena.tree_links[block] == links[group, block]

    active = Counter(group for group, _ in references)
    cached = Counter(group for group, _ in links.keys() - references.keys())
    groups = range(len(cache.layout.groups))
    assert arena.active_blocks == [active[group] for group in groups]
    assert arena.cached_blocks == [cached[group] for group in groups]


def _audit_tree(cache, leases):
    tree = cache.tree
    resume_points = [*tree.low_priority, *tree.high_priority]
    last_nodes = [lease.last_node for lease in leases]

    claims = [*tree.retained.claims.values(), *tree.expendable.claims.values()]
    last_nodes += [tree.nodes[claim.key] for claim in claims]
    windows = [(node, node.resumes_from) for node in resume_points]
    windows += [(tree.nodes[claim.key], claim.resumes_from) for claim in claims if claim.resumes_from is not None]

    needed = set()
    for group, spec in enumerate(group.spec for group in cache.layout.groups):
        if spec.keeps_all:
            needed.update((group, node) for last_node in last_nodes for node in path_of(last_node))
        for last_node, length in windows:
            first = spec.live_blocks(length, cache.layout.tokens_per_block).start
            needed.update((group, node) for node in path_of(last_node)[first:])
    assert _tree_blocks(tree) == needed, "the tree has just the blocks that some request could resume from"
    assert set(tree.nodes.values()) == {node for end in resume_points + last_nodes for node in path_of(end)}
    assert tree.provisional <= tree.high_priority.keys() and tree.received_keys <= tree.nodes.keys()


def _audit_tiers(cache):
    tiers = cache.tiers
    tier_masks = Counter({(group, node.key): int(Tier.DEVICE) for group, node in _tree_blocks(cache.tree)})
    tier_masks.update(dict.fromkeys(tiers.host, Tier.HOST))
    tier_masks.update(dict.fromkeys(tiers.disk, Tier.DISK))
    listed = {(event.group, event.key): event.tier for event in cache.directory.snapshot()}
    assert listed == {(group, key): fastest(mask) for (group, key), mask in tier_masks.items()}

    host_pages = [page for pages in tiers.host.values() for page in pages] + tiers.free_host_pages
    assert sorted(host_pages) == list(range(len(host_pages)))
    assert tiers.free_disk_bytes >= 0


def _audit_claims(cache):
    shares = cache.retainer.shares
    keys = [key for share in shares.values() for key in share.claims]
    assert len(keys) == len(set(keys)), "a claim is in one tier's share"
    for tier, share in shares.items():
        holders = Counter(block for claim in share.claims.values() for block in claim.blocks())
        pages = sum(cache.layout.groups[group].pages_per_block for group, _ in holders)
        size = pages * cache.layout.page_bytes + len(holders) * DISK_HEADER_BYTES if tier is Tier.DISK else pages
        assert share.holders == holders
        assert share.size == size <= share.limit, "claims keep to their share"
    assert all(cache.tree.block_of(*block) >= 0 for block in shares[Tier.DEVICE].holders)
