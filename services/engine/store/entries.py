"""What the store holds of a sequence, and under which keys. docs/store.md has the format, which users rely on.

Tokens are cut into *units* of a fixed size, whatever a worker's blocks are. An entry has one group's rows for one unit,
or for as much of it as lies before a resume point. Its key is that of the prefix which it ends, and the group's label.
For a resume point at 53 tokens, with a window of 20:

    token          0       16      32      48   53
    full           [-------][------][------][---]
    window of 20                    [------][---]
    state                                       *

A unit in which no row ends has no entry.
"""

from collections.abc import Iterator
from typing import NamedTuple

from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout

UNIT_TOKENS = 16
FORMAT_VERSION = 1
"""Of the keys and the payloads. It is in every key, so releases with different formats can share a store."""
FEWEST_TOKENS = 2 * UNIT_TOKENS
"""Computing fewer costs less than asking the store."""
ENTRIES_AT_ONCE = 512
"""Listing entries holds up the event loop, so a long sequence's are listed this many at a time, between two jobs."""


class StoreEntry(NamedTuple):
    """One group's rows that end within the tokens from `start` up to `end`, or its state after `end` tokens."""

    key: bytes
    start: int
    end: int


class Run(NamedTuple):
    """Neighbouring blocks of one group, and the entries that have their rows. Either may reach beyond the other."""

    group: int
    positions: range
    entries: list[StoreEntry]


class Entries:
    """Lists the entries of one sequence."""

    def __init__(self, keys: Keys, layout: Layout) -> None:
        self.layout = layout
        self.specs = [group.spec for group in layout.groups]
        self._keys = keys.in_blocks_of(UNIT_TOKENS)
        self._key_ends = [bytes([FORMAT_VERSION]) + spec.label.encode() for spec in self.specs]
        self.keyed_tokens = keys.keyed_tokens

    def last(self, end: int) -> StoreEntry | None:
        """One entry without which nothing resumes at `end`. It is of the group that has the fewest."""
        for group, spec in enumerate(self.specs):
            if spec.first_live_token(end) < end:
                for entry in self.between(group, end - 1, end):
                    return entry
        return None

    def between(self, group: int, start: int, end: int) -> Iterator[StoreEntry]:
        """A group's entries from the one that has token `start`, for a resume point at `end`."""
        if start >= end:
            return
        spec = self.specs[group]
        if not spec.can_rewind:
            yield self._entry(group, end - 1, end)
            return
        for unit_start in range(round_down(start, UNIT_TOKENS), end, UNIT_TOKENS):
            unit_end = min(unit_start + UNIT_TOKENS, end)
            if unit_start // spec.tokens_per_row < unit_end // spec.tokens_per_row:
                yield self._entry(group, unit_start, unit_end)

    def _entry(self, group: int, start: int, end: int) -> StoreEntry:
        return StoreEntry(self._keys.prefix_key(end) + self._key_ends[group], start, end)


def block_bytes(layout: Layout, group: int) -> int:
    """The size of a block's pages on all ranks together."""
    return layout.sharding.ranks * layout.groups[group].pages_per_block * layout.page_bytes


def round_down(tokens: int, multiple: int) -> int:
    return tokens - tokens % multiple


def round_up(tokens: int, multiple: int) -> int:
    return tokens + -tokens % multiple
