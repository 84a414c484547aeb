"""The one description of a parallel layout: which layers, heads and positions each rank holds.

The ranks that share a scheduler and a page table form a replica. It is cut three ways. With 2 stages, 2 context ranks
and 2 tensor ranks, for 10 layers, 4 KV heads and blocks of 32 tokens:

                           tokens 0-15 of each block       tokens 16-31 of each block
                           heads 0, 1     heads 2, 3       heads 0, 1     heads 2, 3
    stage 0, layers 0-4      rank 4         rank 5           rank 6         rank 7
    stage 1, layers 5-9      rank 0         rank 1           rank 2         rank 3

The first rank is in the last stage, so the scheduler and the sampler are where the logits come out. A context rank has
a *stripe* of every block, so a block has the same tokens, key and size on the link in every layout. Data parallelism
adds whole replicas, each with a cache of its own, and a transfer is between two replicas.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from transom.transceiver.cache_specs import CacheSpec

MOST_RANKS = 256

_MOST_TOKENS_PER_BLOCK = 1 << 30
_NUMBER = "[0-9]{1,6}"
_ANNOUNCEMENT = re.compile(
    f"tensor=({_NUMBER}) context=({_NUMBER}) stage_starts=({_NUMBER}(?:,{_NUMBER}){{0,{MOST_RANKS - 1}}})"
)


class Place(NamedTuple):
    """Where a rank is in its replica."""

    stage: int
    context: int
    tensor: int


class Degrees(NamedTuple):
    """Into how many parts each kind of parallelism cuts a worker. Its ranks are numbered replica by replica."""

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def stage_ranks(self) -> int:
        return self.tensor * self.context

    @property
    def replica_ranks(self) -> int:
        return self.stage_ranks * self.pipeline

    @property
    def ranks(self) -> int:
        return self.replica_ranks * self.data

    def place_of(self, rank: int) -> Place:
        stages_after, in_stage = divmod(rank % self.replica_ranks, self.stage_ranks)
        return Place(self.pipeline - 1 - stages_after, *divmod(in_stage, self.tensor))

    def rank_at(self, place: Place) -> int:
        """Counted within the replica."""
        stages_after = self.pipeline - 1 - place.stage
        return stages_after * self.stage_ranks + place.context * self.tensor + place.tensor


class Sharding(NamedTuple):
    """How a replica holds its cache."""

    tensor_ranks: int
    """They split each group's heads. Where there are too few, neighbours have copies."""
    tokens_per_block: int
    context_ranks: int = 1
    """They split each block's tokens, and have copies of what cannot be cut by position."""
    stage_starts: tuple[int, ...] = (0,)
    """The first cache of each stage, counted through the whole model: an index into `ModelSpec.caches`."""

    @classmethod
    def announced(cls, announcement: str, ranks: int, tokens_per_block: int) -> Self:
        """Read what a peer with that many addresses says of itself. Raises ValueError. `fault` checks the rest."""
        if not announcement:
            return cls(ranks, tokens_per_block)
        match = _ANNOUNCEMENT.fullmatch(announcement)
        if match is None:
            raise ValueError("sharding is not of a form that this release knows")
        stage_starts = tuple(map(int, match[3].split(",")))
        sharding = cls(int(match[1]), tokens_per_block, int(match[2]), stage_starts)
        if sharding.ranks != ranks:
            raise ValueError(f"sharding has {sharding.ranks} ranks, but there are addresses of {ranks}")
        return sharding

    @property
    def announcement(self) -> str:
        """What peers are told. It is text, so that it can go among the settings that every release compares."""
        if self.is_plain:
            return ""
        stage_starts = ",".join(map(str, self.stage_starts))
        return f"tensor={self.tensor_ranks} context={self.context_ranks} stage_starts={stage_starts}"

    @property
    def is_plain(self) -> bool:
        """Whether it has neither stages nor stripes, and so is one that every release knows."""
        return self.context_ranks == 1 and self.stage_starts == (0,)

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.tensor_ranks, self.context_ranks, len(self.stage_starts))

    @property
    def ranks(self) -> int:
        return self.degrees.ranks

    def fault(self, heads_of_groups: Iterable[int], all_caches: int) -> str | None:
        """Say why no worker of a model can have this sharding, if none can. A peer's numbers are checked with it."""
        block_size = self.tokens_per_block
        if block_size < 4 or block_size.bit_count() != 1:
            return f"tokens_per_block is {block_size}, which is not a power of two from 4 up"
        if block_size > _MOST_TOKENS_PER_BLOCK:
            return f"tokens_per_block is {block_size}, and the limit is {_MOST_TOKENS_PER_BLOCK}"
        if block_size % self.context_ranks:
            return f"{self.context_ranks} context ranks cannot share blocks of {block_size} tokens"
        bounds = (*self.stage_starts, all_caches)
        if bounds[0] != 0 or any(start >= stop for start, stop in pairwise(bounds)):
            return f"stages do not start at 0 and ascend within the model's {all_caches} caches"
        if self.ranks > MOST_RANKS:
            return f"{self.ranks} ranks are more than the limit of {MOST_RANKS}"
        for heads in heads_of_groups:
            if heads % self.tensor_ranks and self.tensor_ranks % heads:
                return f"{self.tensor_ranks} ranks cannot share {heads} KV heads"
        return None

    def by_stage(self, caches: Sequence[int]) -> list[range]:
        """Which of a group's caches each stage has. They are given as indices among the model's, in order."""
        bounds = [bisect_left(caches, start) for start in self.stage_starts]
        return [range(start, stop) for start, stop in pairwise([*bounds, len(caches)])]

    def caches_of(self, stage: int, all_caches: int) -> range:
        bounds = (*self.stage_starts, all_caches)
        return range(bounds[stage], bounds[stage + 1])

    def heads_per_rank(self, heads: int) -> int:
        return max(1, heads // self.tensor_ranks)

    def heads_of(self, rank: int, heads: int) -> range:
        """A rank's share of a group's heads."""
        first = self.degrees.place_of(rank).tensor * heads // self.tensor_ranks
        return range(first, first + self.heads_per_rank(heads))

    def holders_of(self, head: int, heads: int) -> range:
        """The tensor ranks that have one of a group's heads."""
        first = head * self.tensor_ranks // heads
        return range(first, first + max(1, self.tensor_ranks // heads))

    def stripe_tokens(self, spec: CacheSpec) -> int:
        """How many of each block's tokens one rank has."""
        return self.tokens_per_block // self.context_ranks if spec.is_cut_by_position else self.tokens_per_block

    def stripe_of(self, rank: int, spec: CacheSpec) -> range:
        """Which of each block's tokens a rank has."""
        tokens = self.stripe_tokens(spec)
        first = self.degrees.place_of(rank).context * tokens % self.tokens_per_block
        return range(first, first + tokens)


def are_plain(sender: Sharding, receiver: Sharding) -> bool:
    """Whether a transfer between two shardings is one that every release knows."""
    return sender.is_plain and receiver.is_plain
