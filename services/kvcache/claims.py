"""A claim gives a cached prefix a priority for a while. Each tier has a share of its room for them (retention.py)."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

MOST_CLAIMS = 2048
"""In one share. Claims that overlap take little of its room, so that alone would not bound them."""
EXPIRING_BLOCKS = 16_384
"""About how many are let go at once. The claims of a long chat's turns expire together, and would hold up a step."""


@dataclass(eq=False, slots=True)
class Claim:
    keys: list[bytes]
    """Those of the prefix's blocks, in order."""
    first_positions: list[int]
    """For each group, the first of those blocks that is claimed."""
    resumes_from: int | None
    """The length whose windows it has. None if it has only the groups that keep all tokens."""
    priority: int
    seconds: float
    expires_at: float

    @property
    def key(self) -> bytes:
        return self.keys[-1]

    def blocks(self) -> list[tuple[int, bytes]]:
        """The group and key of each, tails before heads."""
        return [
            (group, self.keys[position])
            for position in reversed(range(min(self.first_positions), len(self.keys)))
            for group, first in enumerate(self.first_positions)
            if position >= first
        ]


class Share:
    """The claims that one tier honours. Together their blocks take at most `limit`, in the units of `block_sizes`."""

    def __init__(self, limit: float, block_sizes: Sequence[int]) -> None:
        self.limit = limit
        self.size = 0
        """A block counts once, however many claims have it."""
        self.claims: dict[bytes, Claim] = {}
        self.holders: Counter[tuple[int, bytes]] = Counter()
        """How many claims have each block."""
        self.on_change: Callable[[bytes, Claim | None], None] = lambda key, claim: None
        """Told of a claim that has come or been renewed, and with None of one that has gone."""
        self._block_sizes = block_sizes
        self._by_priority: dict[int, OrderedDict[Claim, None]] = {}
        self._next_expiry = inf

    def admit(self, claim: Claim) -> list[Claim] | None:
        """Take a claim, and return those that it displaces. If it does not fit, change nothing and return None."""
        sizes = zip(self._block_sizes, claim.first_positions, strict=True)
        if sum(size * (len(claim.keys) - first) for size, first in sizes) > self.limit:
            return None
        self._add(claim)
        displaced: list[Claim] = []
        while self.size > self.limit or len(self.claims) > MOST_CLAIMS:
            loser = self.first_to_go()
            self._remove(loser)
            if loser is claim:
                # Those were all the claims of their priorities, so this restores their order too.
                for each in displaced:
                    self._add(each)
                return None
            displaced.append(loser)
        for each in displaced:
            self.on_change(each.key, None)
        self.on_change(claim.key, claim)
        return displaced

    def renew(self, claim: Claim, priority: int, seconds: float, now: float) -> None:
        self._dequeue(claim)
        claim.priority = priority
        claim.seconds = seconds
        claim.expires_at = now + seconds
        self._enqueue(claim)
        self.on_change(claim.key, claim)

    def remove(self, claim: Claim) -> None:
        self._remove(claim)
        self.on_change(claim.key, None)

    def first_to_go(self) -> Claim:
        """The least recently used of those with the lowest priority."""
        return next(iter(self._by_priority[min(self._by_priority)]))

    def remove_expired(self, now: float) -> list[Claim]:
        """If there are many, the next calls remove the rest."""
        if now < self._next_expiry:
            return []
        expired = []
        blocks = 0
        for claim in list(self.claims.values()):
            if claim.expires_at <= now and blocks < EXPIRING_BLOCKS:
                self.remove(claim)
                expired.append(claim)
                blocks += sum(len(claim.keys) - first for first in claim.first_positions)
        self._next_expiry = min((claim.expires_at for claim in self.claims.values()), default=inf)
        return expired

    def remove_all(self) -> list[Claim]:
        removed = list(self.claims.values())
        for claim in removed:
            self.remove(claim)
        return removed

    def _add(self, claim: Claim) -> None:
        self.claims[claim.key] = claim
        self._enqueue(claim)
        for block in claim.blocks():
            if block not in self.holders:
                self.size += self._block_sizes[block[0]]
            self.holders[block] += 1

    def _remove(self, claim: Claim) -> None:
        del self.claims[claim.key]
        self._dequeue(claim)
        for block in claim.blocks():
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                self.size -= self._block_sizes[block[0]]

    def _enqueue(self, claim: Claim) -> None:
        self._by_priority.setdefault(claim.priority, OrderedDict())[claim] = None
        self._next_expiry = min(self._next_expiry, claim.expires_at)

    def _dequeue(self, claim: Claim) -> None:
        queue = self._by_priority[claim.priority]
        del queue[claim]
        if not queue:
            del self._by_priority[claim.priority]
