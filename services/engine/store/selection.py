"""Chooses what to store of a sequence, and finds the device's blocks that have it."""

from collections.abc import Iterator
from heapq import merge
from itertools import groupby
from typing import NamedTuple

from transom.services.engine.store.entries import FEWEST_TOKENS, UNIT_TOKENS, Entries, StoreEntry, round_down
from transom.services.kvcache.arena import NO_BLOCK
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.manager import CacheManager

# A reader needs a window's first block whole. So that its blocks may be this large, the rows from there are stored too.
WINDOW_ALIGNMENT_TOKENS = 64


class Candidate(NamedTuple):
    """An entry, and the blocks that have its rows. It names them by their keys, and so keeps none from eviction."""

    group: int
    entry: StoreEntry
    positions: range
    block_keys: list[bytes]

    def blocks_in(self, cache: CacheManager) -> list[int] | None:
        """None if one has left the device."""
        blocks = [cache.tree.block_of(self.group, key) for key in self.block_keys]
        return None if NO_BLOCK in blocks else blocks


class _ResumePoint(NamedTuple):
    length: int
    block_keys: list[bytes]
    listed_tokens: int
    """Of these, groups that keep all tokens are known to the store, or listed for an earlier point."""


def keep_first_units(layout: Layout, lease: Lease) -> None:
    """Where blocks are smaller than units, a prompt's last window can begin inside one, whose entry needs all of it.

    So give a new lease further resume points, whose windows have the blocks before.
    """
    block_size = layout.tokens_per_block
    length = len(lease.keys.tokens) - 1
    for spec in (group.spec for group in layout.groups if group.spec.can_rewind):
        # A context worker resumes one token earlier than a generation worker.
        first_live = spec.first_live_token(max(0, length - 1))
        start = round_down(first_live, UNIT_TOKENS)
        while start < round_down(first_live, block_size):
            last_length = spec.last_live_length(start + block_size - 1)
            assert last_length is not None
            end = max(round_down(min(last_length, length), block_size), start + block_size)
            lease.branch_points += (end,)
            lease.no_scratch_from = min(lease.no_scratch_from, end)
            start = end


def select(cache: CacheManager, lease: Lease, length: int, known_tokens: int) -> Iterator[Candidate]:
    """What it takes to resume after `length` tokens, or at one of the lease's earlier resume points.

    Entries that end within `known_tokens` are left out, as are those whose rows the device lacks by their turn. The
    result no longer needs the lease, and lists one group after another, each in the order of its tokens.
    """
    points = []
    # Groups that keep all tokens have the same whole units for every resume point.
    listed_tokens = known_tokens
    for wanted in _resume_lengths(cache, lease, length):
        if wanted <= known_tokens:
            continue
        hit = cache.planner.match(lease.keys, wanted, {}, lease.indivisible, is_estimate=True)
        if hit.tokens < max(FEWEST_TOKENS, known_tokens + 1):
            continue
        block_keys = lease.keys.block_keys(0, hit.tokens // cache.layout.tokens_per_block)
        if hit.partial_key is not None:
            block_keys.append(hit.partial_key)
        points.append(_ResumePoint(hit.tokens, block_keys, listed_tokens))
        listed_tokens = max(listed_tokens, hit.tokens)
    return _on_device(cache, Entries(lease.keys, cache.layout), points, known_tokens)


def _resume_lengths(cache: CacheManager, lease: Lease, length: int) -> list[int]:
    earlier = [node.resumes_from for node in lease.resume_points if node.resumes_from is not None]
    earlier += [wish.length for wish in lease.wishes]
    if not cache.layout.fixed_groups:
        # Part of a unit is worth entries of its own only at the very end.
        earlier = [round_down(each, UNIT_TOKENS) for each in earlier]
    return [*sorted({each for each in earlier if each < length}), length]


def _on_device(
    cache: CacheManager, entries: Entries, points: list[_ResumePoint], known_tokens: int
) -> Iterator[Candidate]:
    for group in range(len(entries.specs)):
        of_points = [_candidates(entries, group, point) for point in points]
        in_order = merge(*of_points, key=lambda each: (each.entry.start, each.entry.end))
        usable = (each for each in in_order if each.entry.end > known_tokens and each.blocks_in(cache))
        for _, alike in groupby(usable, key=lambda each: each.entry.key):
            *_, of_last_point = alike
            yield of_last_point


def _candidates(entries: Entries, group: int, point: _ResumePoint) -> Iterator[Candidate]:
    block_size = entries.layout.tokens_per_block
    spec = entries.specs[group]
    start = round_down(spec.first_live_token(point.length), max(block_size, WINDOW_ALIGNMENT_TOKENS))
    if spec.keeps_all:
        start = min(point.listed_tokens, point.length - 1)
    for entry in entries.between(group, start, point.length):
        positions = range(entry.start // block_size, (entry.end - 1) // block_size + 1)
        yield Candidate(group, entry, positions, point.block_keys[positions.start : positions.stop])
