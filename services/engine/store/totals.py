"""What the store's tier counts, for the metrics."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

LookupOutcome = Literal["hit", "miss", "late", "skipped"]
ReadOutcome = Literal["complete", "failed", "late"]


@dataclass
class Totals:
    lookups: Counter[LookupOutcome] = field(default_factory=Counter)
    reads: Counter[ReadOutcome] = field(default_factory=Counter)
    reused_blocks: int = 0
    dropped_entries: int = 0
    """Those that never left the device, since the store was behind or they were evicted first."""
