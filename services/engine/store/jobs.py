"""What the engine asks of the store. Every job ends, however the store fares: its driver then sets `has_ended`."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from transom.services.engine.store.entries import Run, StoreEntry


@dataclass(eq=False)
class Lookup:
    """Asks which of some entries the store has."""

    keys: list[bytes]
    present: set[bytes] = field(default_factory=set)
    has_ended: bool = False


@dataclass(eq=False)
class Load:
    """Asks for the entries of some runs, as blocks."""

    runs: list[Run]
    blocks: list[Any] | None = None
    """For each run, the payload of a CopyIn. None if any entry is missing or unsound."""
    has_ended: bool = False


@dataclass(eq=False)
class Save:
    """Asks for a run's entries to be cut out of its blocks, and stored."""

    run: Run
    blocks: Any
    """The copies that a CopyOut has made."""
    retain_seconds: float
    """For how much longer than others they are to be kept."""
    overwrites: bool
    """What the store has under their keys is suspect."""
    has_failed: bool = False
    has_ended: bool = False


Job = Lookup | Load | Save


class Driver(Protocol):
    """The way to the store. None of its methods waits."""

    def start(self, job: Job) -> None:
        """Once the job has ended, `StepLoop.on_store_news` is to be called, though never from within this."""

    def accepts(self, size_bytes: int) -> bool:
        """Whether the store is in a state to take that much more."""

    def extend(self, group: int, entries: list[StoreEntry], retain_seconds: float) -> None:
        """Keep entries for as long as if they had just been saved."""
