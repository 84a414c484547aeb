"""Finds the longest prefix of a sequence from which the store can resume it, in a few questions.

1. How far do the entries of a group that keeps all tokens reach? For a new prompt, that is the only question.
2. At which lengths up to there does a window or a snapshot end?
3. Are all other entries there for the longest of those? If not, the next is tried.

A search is a generator. It yields the keys that it asks about, and is sent those of them that are present. Between
two questions it lists only so many entries, so it also asks about none, to let the event loop go on.
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from transom.services.engine.store.entries import (
    ENTRIES_AT_ONCE,
    FEWEST_TOKENS,
    UNIT_TOKENS,
    Entries,
    StoreEntry,
    round_down,
    round_up,
)
from transom.services.kvcache.spans import IndivisibleSpans

# Most prompts leave what is stored early, so the rest of a long one is hashed only if this much of it is there.
_FIRST_LOOK_TOKENS = 1024
# A snapshot can be at any length, and each length costs a key. Further back, only the ends of units are tried.
_SNAPSHOT_SCAN_TOKENS = 256
_MOST_CANDIDATES = 4

Result = TypeVar("Result")
Questions = Generator[list[bytes], set[bytes], Result]


class Found(NamedTuple):
    tokens: int
    """How many need not be computed."""
    end: int
    """Where the last entries end. That can be a few tokens further, if every group can rewind."""


class Search:
    def __init__(self, entries: Entries, cached_tokens: int, limit: int, indivisible: IndivisibleSpans) -> None:
        """It looks for a prefix that is well beyond `cached_tokens`, and no longer than `limit`."""
        self._entries = entries
        self._cached_tokens = cached_tokens
        self._limit = limit
        self._indivisible = indivisible
        self._can_rewind = not entries.layout.fixed_groups
        self._is_present: dict[bytes, bool] = {}

    def run(self) -> Questions[Found | None]:
        furthest = yield from self._furthest_end()
        ends = self._possible_ends(furthest)
        tries = 0
        while last_entries := {end: self._entries.last(end) for end in islice(ends, ENTRIES_AT_ONCE)}:
            yield from self._absent(filter(None, last_entries.values()))
            for end, last in last_entries.items():
                if end > furthest or (last and not self._is_present[last.key]):
                    continue
                found = Found(min(end, self._limit), end)
                absent = yield from self._absent(self._needed(found))
                if not absent:
                    return found
                tries += 1
                if tries == _MOST_CANDIDATES:
                    return None
                # Any shorter prefix that goes beyond the start of such an entry needs it too.
                furthest = min((entry.start for entry in absent if entry.end < end), default=furthest)
        return None

    def _furthest_end(self) -> Questions[int]:
        entries = self._entries
        bound = min(round_up(self._limit, UNIT_TOKENS) if self._can_rewind else self._limit, entries.keyed_tokens)
        keeping_all = [group for group, spec in enumerate(entries.specs) if spec.keeps_all]
        if not keeping_all:
            return bound
        group = min(keeping_all, key=lambda each: entries.specs[each].tokens_per_row)
        start = self._cached_tokens
        for stop in [*range(start + _FIRST_LOOK_TOKENS, bound, ENTRIES_AT_ONCE * UNIT_TOKENS), bound]:
            stop = round_down(stop, UNIT_TOKENS)
            absent = yield from self._absent(entries.between(group, start, stop))
            if absent:
                return absent[0].end - 1
            start = max(start, stop)
        return bound

    def _possible_ends(self, furthest: int) -> Iterator[int]:
        """The longest comes first."""
        shortest = self._cached_tokens + FEWEST_TOKENS
        scan_tokens = UNIT_TOKENS if self._can_rewind else _SNAPSHOT_SCAN_TOKENS
        scanned_from = max(shortest, furthest + 1 - scan_tokens)
        ends = [
            *range(round_up(shortest, UNIT_TOKENS), min(scanned_from, furthest), UNIT_TOKENS),
            *range(scanned_from, furthest + 1),
        ]
        return (end for end in reversed(ends) if self._cuts_no_span(min(end, self._limit)))

    def _cuts_no_span(self, tokens: int) -> bool:
        return self._indivisible.round_down(tokens) == tokens

    def _needed(self, found: Found) -> Iterator[StoreEntry]:
        """A block is shared, offloaded and sent whole, so a window's first one needs its rows before the window too."""
        layout = self._entries.layout
        for group, live in enumerate(layout.live_blocks(found.tokens)):
            if live:
                keeps_all = self._entries.specs[group].keeps_all
                start = self._cached_tokens if keeps_all else live.start * layout.tokens_per_block
                yield from self._entries.between(group, start, found.end)

    def _absent(self, entries: Iterable[StoreEntry]) -> Questions[list[StoreEntry]]:
        """Those of some entries that the store lacks. No key is asked about twice."""
        absent: list[StoreEntry] = []
        entries = iter(entries)
        while listed := list(islice(entries, ENTRIES_AT_ONCE)):
            unknown = [entry.key for entry in listed if entry.key not in self._is_present]
            if unknown or len(listed) == ENTRIES_AT_ONCE:
                present = yield unknown
                self._is_present |= {key: key in present for key in unknown}
            absent += (entry for entry in listed if not self._is_present[entry.key])
        return absent
