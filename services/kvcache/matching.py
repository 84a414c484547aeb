"""Finds the longest cached prefix of a sequence. It knows blocks only by their keys, so the router uses it too.

To resume after n tokens, each group must have the blocks that token n reads: all of them for full attention, and the
last few for a window. So a hit at n does not imply a hit below n. With a window that spans two blocks:

    position     0   1   2   3   4   5
    full         #   #   #   #   #   .       Full attention allows a hit of up to five blocks.
    windowed     .   .   #   #   .   .       The window allows one of four blocks, but not one of three.

The search therefore starts as far on as full attention allows, and walks back until the windows are whole too.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from transom.services.kvcache.keys import Keys
from transom.transceiver.windows import Window, live_blocks

# Hashing in batches is fast, and an early miss still leaves most of a long prompt unhashed.
_BLOCKS_HASHED_AT_ONCE = 64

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
    windows: Sequence[Window],
    cached: Sequence[Container[bytes]],
    partial_matches: PartialMatcher,
) -> Hit:
    """The longest prefix, of `limit` tokens at most, from which the sequence can resume.

    For each group, `windows` has its window and `cached` has the keys of its blocks.
    """
    block_size = keys.tokens_per_block
    # The hit will have all blocks before this position, and perhaps a part of the block at it.
    position = limit // block_size
    for window, cached_keys in zip(windows, cached, strict=True):
        if window is None:
            position = count_leading_blocks(keys, cached_keys, position)

    while True:
        start = position * block_size
        most_partial_tokens = min(limit - start, block_size - 1)

        # The longest hit at this position needs the fewest earlier blocks. If one of those is missing, it also rules
        # out every hit between there and here.
        missing = _missing_window_block(keys, start + most_partial_tokens, windows, cached)
        if missing is not None:
            position = missing
            continue

        partial_tokens, partial_key = _best_partial_match(partial_matches(keys, position), cached)
        partial_tokens = min(partial_tokens, most_partial_tokens)
        if partial_tokens and _missing_window_block(keys, start + partial_tokens, windows, cached) is None:
            return Hit(start + partial_tokens, partial_key)
        if _missing_window_block(keys, start, windows, cached) is None:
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
    block_end = min(start + keys.tokens_per_block, len(keys.tokens))
    for end in range(start + 1, block_end + 1):
        yield end - start, keys.prefix_key(end)


def _missing_window_block(
    keys: Keys, tokens: int, windows: Sequence[Window], cached: Sequence[Container[bytes]]
) -> int | None:
    """The position of a whole block that some window needs for a hit of `tokens`, and that is not cached."""
    whole_blocks = tokens // keys.tokens_per_block
    for window, cached_keys in zip(windows, cached, strict=True):
        if window is None:
            continue
        first = live_blocks(window, tokens, keys.tokens_per_block).start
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
