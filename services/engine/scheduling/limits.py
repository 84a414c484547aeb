"""The bounds within which the scheduler works."""

from typing import NamedTuple


class Limits(NamedTuple):
    tokens_per_step: int
    sequences: int
    transfers: int
    """How many sequences may be receiving at once."""
    disk_wait_seconds: float
    has_indivisible_tiles: bool = False
    """The tokens of an image's tile all see each other, so one step computes them all, even beyond its budget."""
    tiles_per_step: int = 8
    """How many tiles one step may put through the vision tower. The oldest prefill may add one."""
    draft_rows: int = 0
    """How many rows of drafts a step may have beside a full batch. A smaller batch leaves them its places too."""
    adapters: int = 1
    """How many LoRA adapters the admitted sequences may have between them."""

    @property
    def decode_rows(self) -> int:
        """The most rows that a step samples from."""
        return self.sequences + self.draft_rows
