"""Finds the longest cached prefix of a sequence. It knows blocks only by their keys, so the router uses it too.

To resume after n tokens, each group must have the blocks that token n reads: all of them for full attention, and the
last few for a window. So a hit at n does not imply a hit below n. With a window that spans two blocks:

    position     0   1   2   3   4   5
    full         #   #   #   #   #   .       Full attention allows a hit of up to five blocks.
    windowed     .   .   #   #   .   .       The window allows one of four blocks, but not one of three.

The search therefore starts as far on as full attention allows, and walks back until the windows are whole too.

A group that cannot rewind allows a hit only at the very length of one of its snapshots, which may be inside a block. So
then the search walks back through the key of every length. That costs a hash for each token that it gives up, which is
little beside computing that token. But it would hold up the streams of a router, or of a worker that leaves the prefill
to another. So an *estimate* tries every length for only a short way back, and from there on only the ends of blocks.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from transom.services.kvcache.keys import Keys
from transom.transceiver.cache_specs import CacheSpec

# Hashing in batches is fast, and an early miss still leaves most of a long prompt unhashed.
_BLOCKS_HASHED_AT_ONCE = 64
ESTIMATE_REACH_TOKENS = 2048
"""An estimate that is within this of its limit is exact."""

PartialMatcher = Callable[[Keys, int], Iterable[tuple[int, bytes]]]
"""Proposes blocks that may begin as a sequence's block at some position does, each as (tokens in common, key)."""


class Hit(NamedTuple):
    """A prefix that need not be computed."""

    tokens: int
    partial_key: bytes | None = None
    """If the prefix ends inside a block, the key of a cached block that has those last tokens."""


def longest_hit(
    keys: Keys,
    limit: int,
    specs: Sequence[CacheSpec],
    cached: Sequence[Container[bytes]],
    partial_matches: PartialMatcher,
    is_estimate: bool = False,
) -> Hit:
    """The longest prefix, of `limit` tokens at most, from which the sequence can resume.

    For each group, `specs` has its spec and `cached` has the keys of its blocks. If a group cannot rewind,
    `partial_matches` must propose what `partial_matches_by_key` does.
    """
    block_size = keys.tokens_per_block
    # The hit will have all blocks before this position, and perhaps a part of the block at it.
    position = limit // block_size
    for spec, cached_keys in zip(specs, cached, strict=True):
        if spec.keeps_all:
            position = count_leading_blocks(keys, cached_keys, position)
    if not all(spec.can_rewind for spec in specs):
        most_tokens = min(limit, (position + 1) * block_size - 1)
        if is_estimate:
            first_position = (most_tokens - ESTIMATE_REACH_TOKENS - 1) // block_size
            partial_matches = _whole_blocks_before(first_position, partial_matches)
        return _longest_snapshot(keys, most_tokens, specs, cached, partial_matches)

    while True:
        start = position * block_size
        most_partial_tokens = min(limit - start, block_size - 1)

        # The longest hit at this position needs the fewest earlier blocks. If one of those is missing, it also rules
        # out every hit between there and here.
        missing = _missing_window_block(keys, start + most_partial_tokens, specs, cached)
        if missing is not None:
            position = missing
            continue

        partial_tokens, partial_key = _best_partial_match(partial_matches(keys, position), cached)
        partial_tokens = min(partial_tokens, most_partial_tokens)
        if partial_tokens and _missing_window_block(keys, start + partial_tokens, specs, cached) is None:
            return Hit(start + partial_tokens, partial_key)
        if _missing_window_block(keys, start, specs, cached) is None:
            return Hit(start)
        position -= 1


def count_leading_blocks(keys: Keys, cached_keys: Container[bytes], limit: int) -> int:
    """How many of a sequence's first `limit` blocks are cached, up to the first that is not."""
    for first in range(0, limit, _BLOCKS_HASHED_AT_ONCE):
        batch = keys.block_keys(first, min(limit, first + _BLOCKS_HASHED_AT_ONCE))
        is_cached = list(map(cached_keys.__contains__, batch))
        if False in is_cached:
            return first + is_cached.index(False)
    return limit


def partial_matches_by_key(keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
    """Proposes partial matches where only keys are known: the key of the block, had it ended after each token."""
    start = position * keys.tokens_per_block
    block_end = min(start + keys.tokens_per_block, keys.keyed_tokens)
    for end in range(start + 1, block_end + 1):
        yield end - start, keys.prefix_key(end)


def _whole_blocks_before(first_position: int, partial_matches: PartialMatcher) -> PartialMatcher:
    """Before `first_position` it proposes only each whole block, whose key takes no further hash."""

    def matches(keys: Keys, position: int) -> Iterable[tuple[int, bytes]]:
        if position >= first_position:
            return partial_matches(keys, position)
        return [(keys.tokens_per_block, keys.parent_key(position + 1))]

    return matches


def _longest_snapshot(
    keys: Keys, limit: int, specs: Sequence[CacheSpec], cached: Sequence[Container[bytes]], prefixes: PartialMatcher
) -> Hit:
    """The longest hit where a group cannot rewind. Full attention must have all whole blocks within `limit`."""
    block_size = keys.tokens_per_block
    snapshots = next(cached_keys for spec, cached_keys in zip(specs, cached, strict=True) if not spec.can_rewind)
    for position in reversed(range(-(-limit // block_size))):
        found = [(tokens, key) for tokens, key in prefixes(keys, position) if key in snapshots]
        for tokens, key in reversed(found):
            length = position * block_size + tokens
            if length > limit or _missing_window_block(keys, length, specs, cached) is not None:
                continue
            if tokens == block_size:
                return Hit(length)
            if all(key in cached_keys for cached_keys in cached):
                return Hit(length, key)
    return Hit(0)


def _missing_window_block(
    keys: Keys, tokens: int, specs: Sequence[CacheSpec], cached: Sequence[Container[bytes]]
) -> int | None:
    """The position of a whole block that some window needs for a hit of `tokens`, and that is not cached."""
    whole_blocks = tokens // keys.tokens_per_block
    for spec, cached_keys in zip(specs, cached, strict=True):
        if spec.keeps_all:
            continue
        first = spec.live_blocks(tokens, keys.tokens_per_block).start
        for position in range(first, whole_blocks):
            if keys.parent_key(position + 1) not in cached_keys:
                return position
    return None


def _best_partial_match(
    matches: Iterable[tuple[int, bytes]], cached: Sequence[Container[bytes]]
) -> tuple[int, bytes | None]:
    """The match with the most tokens in common, among those whose block every group has."""
    usable = [(tokens, key) for tokens, key in matches if all(key in cached_keys for cached_keys in cached)]
    return max(usable, default=(0, None))
