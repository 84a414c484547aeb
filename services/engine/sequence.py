"""A sequence, which is the scheduler's unit of work, and the chunks in which it is computed."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.proto.images import Tile
from transom.proto.retention import Ranges
from transom.proto.tokens import Tokens
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.spans import NO_SPANS, IndivisibleSpans
from transom.services.models.adapters.adapter import Adapter

_TRIAL_PRIORITY = -(1 << 63)


class State(Enum):
    WAITING = auto()  # has no blocks
    RECEIVING = auto()  # has blocks that a context worker is filling
    RUNNING = auto()  # has blocks, and takes part in steps
    FINISHED = auto()


class Constraint(Protocol):
    """Limits which tokens a sequence may sample, as a grammar does."""

    def allowed(self, rows: int) -> list[NDArray[np.uint8]]:
        """So many bitmasks: of the tokens that may come next, and of those that may follow each expected draft."""

    def advance(self, token: int) -> str | None:
        """Take note of the sampled token. Returns what went wrong, if anything did."""

    def expect_drafts(self, drafts: list[int]) -> None:
        """Straight after a step's last `advance`: the next step may verify these, or only the first of them."""

    def catch_up(self, tokens: Tokens) -> None:
        """Before the first step: take note of tokens that another worker has sampled."""


class RemotePrefill(NamedTuple):
    """A context worker's offer to prefill a sequence. It is taken or left when the sequence is admitted."""

    is_wanted: Callable[[int, int], bool]
    """Given the number of tokens that the local cache lacks, and the number that a context worker is known to have."""
    blocks: list[range]
    """For each group, the positions of the blocks that the sequence is to have after the transfer."""
    tokens: int | None = None
    """How many the peer gives it. By default that is all but the last, and otherwise it computes the rest."""


@dataclass(eq=False)
class Sequence:
    """Tokens whose KV is to be computed. A role fills in the first group of fields, and the engine the second."""

    keys: Keys
    sampling: Sampling | None = None
    """None on a context worker, which wants only the KV."""
    prompt_length: int = 0
    constraint: Constraint | None = None
    final_length: int = sys.maxsize
    """The length at which its reply is cut off."""
    next_to_score: int | None = None
    """The position of the first prompt token that still needs its log-probability, if any does."""
    needed_from: int | None = None
    """For a sequence whose KV is sent: the receiver wants the blocks that are in a window at this length or later.

    So a prefix hit must not be longer than this, and those blocks must not go into scratch.
    """
    remote_prefill: RemotePrefill | None = None
    requested_priority: int = 0
    trial_length: int = 0
    """Until it has this many tokens, other requests wait for it in a router's quarantine."""
    parent_id: bytes = b""
    waiting_since: float = 0.0
    """When it arrived, or was last preempted in the middle of its reply."""
    tiles: tuple[Tile, ...] = ()
    """Those of its prompt's images, in the order of their tokens."""
    adapter: Adapter | None = None
    retention: Ranges = ()

    state: State = State.WAITING
    arrival: int = 0
    """Its number in the order of arrival, which it keeps when it is preempted."""
    indivisible: IndivisibleSpans = NO_SPANS
    times_passed: int = 0
    """How many were admitted while it was the oldest to wait."""
    uncached_tokens: int | None = None
    """How many it would have to prefill, when the cache was last looked at. None until then."""
    received_tokens: int = 0
    """How many a context worker was known to have computed, at that time."""
    pages_to_start: int = 0
    """The fewest available pages with which it might be admitted."""
    lease: Lease | None = None
    scheduled_tokens: int = 0
    """How many have their KV, or are in a step or a transfer that will give it. With a slot, it stands still."""
    slot: int | None = None
    """Its place in the decode batch."""
    reused_tokens: int | None = None
    """How many tokens came from a prefix cache, here or on a context worker. None until that is known."""
    awaits_disk: bool = False
    first_step_at: float | None = None

    def __post_init__(self) -> None:
        self.tokens = self.keys.tokens
        self.parent: Hashable = self.parent_id or object()
        """The same for all choices of a client's request."""

    @property
    def is_on_trial(self) -> bool:
        return len(self.tokens) < self.trial_length

    @property
    def priority(self) -> int:
        """A lower number is served sooner."""
        return _TRIAL_PRIORITY if self.is_on_trial else self.requested_priority

    @property
    def longest_hit(self) -> int:
        """The most tokens that it can take from any cache."""
        # A cached token gives no logits, so the one before the first to be scored or sampled has to be run.
        longest = (self.next_to_score or len(self.tokens)) - 1
        return longest if self.needed_from is None else min(longest, self.needed_from)

    def count_as_reused(self, tokens: int) -> None:
        """It starts from that many. After a preemption it finds its own blocks, which do not count as reused."""
        if self.reused_tokens is None or tokens < self.reused_tokens:
            self.reused_tokens = tokens

    @property
    def has_begun(self) -> bool:
        """Whether its reply has a token."""
        return self.sampling is not None and len(self.tokens) > self.prompt_length

    @property
    def allocated(self) -> Lease:
        """The blocks of a sequence that is receiving or running."""
        assert self.lease is not None
        return self.lease

    @property
    def uncomputed_tokens(self) -> int:
        """Of a sequence that has no slot."""
        return len(self.tokens) - self.allocated.written

    @property
    def unscheduled_tokens(self) -> int:
        """Of a sequence that has no slot."""
        return len(self.tokens) - self.scheduled_tokens

    @property
    def shortest_chunk(self) -> int:
        """The fewest tokens that a step can run next, of a sequence that has no slot: one, or an indivisible tile."""
        return self.indivisible.round_up(self.scheduled_tokens + 1) - self.scheduled_tokens

    def tiles_in(self, start: int, end: int) -> tuple[Tile, ...]:
        """The tiles that have any of the tokens from `start` up to `end`."""
        return tuple(tile for tile in self.tiles if tile.start < end and start < tile.end)

    def chunk(self, start: int, end: int) -> "Chunk":
        length = len(self.tokens)
        # A token is predicted from the one before it, so a chunk scores up to one past its own end.
        scored = range(max(start + 1, self.next_to_score or length), min(end + 1, length))
        return Chunk(self, start, end, self.allocated, scored, is_sampled=self.sampling is not None and end == length)


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a prompt, to be run in one step."""

    sequence: Sequence
    start: int
    end: int
    lease: Lease
    scored: range
    """The positions of the prompt's tokens whose log-probabilities this chunk gives."""
    is_sampled: bool
    """Whether it ends the prompt, and so gives the next token."""
