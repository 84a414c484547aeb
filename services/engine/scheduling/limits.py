"""The bounds within which the scheduler works."""

from typing import NamedTuple


class Limits(NamedTuple):
    tokens_per_step: int
    sequences: int
    transfers: int
    """How many sequences may be receiving at once."""
    disk_wait_seconds: float
