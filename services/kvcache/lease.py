"""What one open sequence has of the cache."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.proto.retention import Ranges, RetentionRange
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.spans import NO_SPANS, IndivisibleSpans
from transom.services.kvcache.tree import Node


class Snapshot(NamedTuple):
    """A copy of a sequence's working blocks, as they were after exactly `length` tokens."""

    length: int
    blocks: dict[int, int]
    """By group."""
    is_rolling: bool


class Wish(NamedTuple):
    """Asks for a claim on a sequence's first `length` tokens."""

    length: int
    terms: RetentionRange | None
    """None if the sequence only passes through an earlier one's claim, which keeps its priority and duration."""


@dataclass(eq=False, slots=True)
class Lease:
    """A sequence's blocks, and how far it has got. The engine reads `tables` and `written`; the rest is the cache's."""

    keys: Keys
    tables: list[BlockTable]
    """One for each group."""
    indivisible: IndivisibleSpans = NO_SPANS
    written: int = 0
    """How many tokens have their KV in the blocks. vLLM calls this `num_computed_tokens`."""
    allocated_tokens: int = 0
    """How far steps may go without `grow`: to the end of the tables' blocks, or to the next snapshot."""
    next_boundary: int = 0
    """The next value of `written` at which `advance` has work to do, such as when a block fills or leaves a window."""
    kept_length: int | None = None
    """The windows at this length stay in the tables when `written` passes it."""

    # For the prefix tree: see publishing.py.
    is_published: bool = True
    """Whether others may reuse what it writes. They may not once the cache has been reset under it."""
    last_node: Node | None = None
    """The node of the last whole block that it has published. The lease has a reference to that node."""
    has_swapped_blocks: bool = False
    """It has traded a block for another sequence's, which a queued copy may have yet to fill. A sender resets this."""
    branch_points: tuple[int, ...] = ()
    """The lengths, each at the end of a block, at which other prompts are likely to branch off from this one."""
    prompt_end: int | None = None
    """The length from which a repeat of the prompt would resume. None once there is a resume point for that."""
    resume_points: list[Node] = field(default_factory=list)
    """The high-priority resume points that it has made or renewed, in that order."""

    # For groups that cannot rewind: see snapshots.py.
    snapshot_lengths: list[int] = field(default_factory=list)
    """The lengths within its prompt at which a snapshot has yet to be taken, in order."""
    rolls_from: int = 0
    """The least length at which the next rolling snapshot may be taken."""
    unpublished_snapshots: list[Snapshot] = field(default_factory=list)
    """Those that are longer than `written`, in order. The lease has a reference to their blocks."""
    unlabelled_snapshot: dict[int, int] | None = None
    """The blocks of a rolling one whose length is not known yet. The lease has a reference to them."""
    rolling_snapshots: list[Node] = field(default_factory=list)
    """Oldest first."""
    is_received: bool = False
    """Whether a peer is sending its first blocks."""

    # For retention: see retention.py.
    retention: Ranges = ()
    wishes: list[Wish] = field(default_factory=list)
    """By length."""
    open_wishes: list[Wish] = field(default_factory=list)
    """Those that it has yet to reach."""
    new_resume_points: dict[int, Node] = field(default_factory=dict)
    """If it has ranges: by length, the high-priority resume points that no other sequence had made."""

    # For scratch: see scratch.py.
    no_scratch_from: int = 0
    """The windows at this length, and at all greater ones, must be in real blocks."""
    scratch_pages: "array[int]" = field(default_factory=lambda: array("i"))
    """The pages that it has borrowed for the step in progress."""

    @property
    def publishable(self) -> int:
        """How many of the written tokens have a key. One that looks ahead may still be waiting for its last token."""
        return min(self.written, self.keys.keyed_tokens)

    @property
    def pages(self) -> int:
        return sum(len(table.pages) for table in self.tables)

    def keep_windows_of(self, length: int | None) -> None:
        """Free no block that is in a window at this length or later. With None, the next `advance` catches up."""
        self.kept_length = length
        self.next_boundary = 0

    def stop_at_snapshot(self, start: int, end: int) -> int:
        """Cut the tokens from `start` up to `end` short, if a snapshot is to be taken between them."""
        return next((length for length in self.snapshot_lengths if start < length < end), end)
