"""Finds the longest prefix for which every group has its blocks. It knows blocks only by their keys."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from transom.services.kvcache.keys import Keys
from transom.transceiver.windows import Window, live_blocks

_HASHED_AT_ONCE = 64

Endings = Callable[[Keys, int], Iterable[tuple[int, bytes]]]
"""For a block position: cached blocks that may start as it does, each as (tokens in common, key)."""


class Hit(NamedTuple):
    tokens: int
    partial_key: bytes | None = None
    """The block that the last tokens are in, unless they end one."""


def exact_endings(keys: Keys, position: int) -> Iterator[tuple[int, bytes]]:
    """The keys that the block would have, had a sequence ended in it."""
    start = position * keys.tokens_per_block
    for end in range(start + 1, min(start + keys.tokens_per_block, len(keys.tokens)) + 1):
        yield end - start, keys.up_to(end)


def leading_blocks(keys: Keys, held: Container[bytes], most: int) -> int:
    for first in range(0, most, _HASHED_AT_ONCE):
        found = list(map(held.__contains__, keys.whole(first, min(most, first + _HASHED_AT_ONCE))))
        if False in found:
            return first + found.index(False)
    return most


def longest_hit(
    keys: Keys, limit: int, windows: Sequence[Window], held: Sequence[Container[bytes]], endings: Endings
) -> Hit:
    """`windows` and `held` have an item for each group. A hit at n does not imply one below n."""
    size = keys.tokens_per_block
    position = limit // size
    for window, blocks in zip(windows, held, strict=True):
        if window is None:
            position = leading_blocks(keys, blocks, position)

    def gap(tokens: int) -> int | None:
        """A block before `position` that a hit of `tokens` needs and some window lacks."""
        for window, blocks in zip(windows, held, strict=True):
            if window is not None:
                for at in range(live_blocks(window, tokens, size).start, position):
                    if keys.before(at + 1) not in blocks:
                        return at
        return None

    while True:
        start = position * size
        if (missing := gap(min(limit, start + size - 1))) is not None:
            position = missing
            continue
        usable = (each for each in endings(keys, position) if all(each[1] in blocks for blocks in held))
        count, key = max(usable, default=(0, None))
        if (count := min(count, limit - start, size - 1)) and gap(start + count) is None:
            return Hit(start + count, key)
        if gap(start) is None:
            return Hit(start)
        position -= 1
