"""LoRA adapters. On the wire, and in block keys, an adapter is the digest of its files. Names are for clients.

Routers and workers each keep a `Catalog` of what the names stand for. A router merges its workers' catalogs into its
own, and offers each worker the entries that supersede its own. So a change reaches all, and lasts while any one of
them lives. A request carries a digest, and so gets the right adapter, or none, however far the catalogs have got.
"""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from transom.proto.codec import MAX_REQUEST_VALUES, Message

ADAPTERS_PATH = "/adapters"
PREPARE_PATH = "/adapters/prepare"

DIGEST_BYTES = 32
BASE = b""
"""Stands for the model without an adapter."""
MOST_ADAPTERS = 1024
MOST_UNLOADED = 1024
MOST_OFFERED = 16
MOST_NAME_CHARACTERS = 256
MOST_PATH_CHARACTERS = 1024


def _check_name(name: str) -> str:
    if not name or len(name) > MOST_NAME_CHARACTERS:
        raise ValueError(f"an adapter's name must have from 1 to {MOST_NAME_CHARACTERS} characters")
    if not name.isprintable() or name != name.strip():
        raise ValueError("an adapter's name must be printable, and have no space at either end")
    return name


def _check_path(path: str) -> str:
    if not path or len(path) > MOST_PATH_CHARACTERS or not path.isprintable():
        raise ValueError(f"an adapter's path must have from 1 to {MOST_PATH_CHARACTERS} printable characters")
    return path


AdapterName = Annotated[str, AfterValidator(_check_name)]
AdapterPath = Annotated[str, AfterValidator(_check_path)]
DigestOrBase = Annotated[bytes, Field(max_length=DIGEST_BYTES)]
Digest = Annotated[bytes, Field(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]

BY_WORKERS_FLAG = 0
BY_ROUTERS_FLAG = 1
BY_REQUEST = 2


class AdapterEntry(Message):
    """What a name stands for."""

    name: AdapterName
    digest: Digest | None = None
    """None says that the name was unloaded, which a process that still has it must learn."""
    path: AdapterPath | None = None
    """Where a worker that lacks the digest can read it."""
    origin: int = Field(default=BY_WORKERS_FLAG, ge=0, lt=1 << 8)
    changed_at_ms: int = Field(default=0, ge=0, lt=1 << 62)
    """Unix time, or just after that of the entry which it replaced, if clocks disagree."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.digest is None) != (self.path is None):
            raise ValueError("a digest and a path need each other")
        return self

    def supersedes(self, other: "AdapterEntry | None") -> bool:
        """Every process judges alike, so none undoes another's change. No worker's flag supersedes another's."""
        if other is None:
            return True
        return self.origin != BY_WORKERS_FLAG and self._precedence > other._precedence

    @property
    def _precedence(self) -> tuple[int, int, bytes]:
        return self.origin, self.changed_at_ms, self.digest or b""


class AdapterList(Message):
    """A worker's answer at `/adapters`."""

    run: str = ""
    revision: NonNegativeInt = 0
    """It rises with every change within a run, and is also in the worker's status."""
    entries: tuple[AdapterEntry, ...] = Field(default=(), max_length=MOST_ADAPTERS + MOST_UNLOADED)
    digests: tuple[Digest, ...] = ()
    """All that it can run, including those that have no name yet, or no more."""
    faults: dict[str, str] = Field(default_factory=dict)
    """By name, why it lacks the digest of an entry."""


class OfferAdapters(Message):
    """`POST /adapters`: the worker is to take each entry that supersedes its own, and to read what it lacks."""

    max_values = MAX_REQUEST_VALUES

    entries: tuple[AdapterEntry, ...] = Field(max_length=MOST_OFFERED)


class PrepareAdapter(Message):
    """`POST /adapters/prepare`: the worker is to read an adapter, and to keep it for a while without a name."""

    max_values = MAX_REQUEST_VALUES

    path: AdapterPath


class PreparedAdapter(Message):
    digest: Digest


class Catalog:
    """The entry of each name, as one process knows it. Of the unloaded names it remembers the latest."""

    def __init__(self) -> None:
        self.loaded: dict[str, AdapterEntry] = {}
        self.unloaded: dict[str, AdapterEntry] = {}

    def get(self, name: str) -> AdapterEntry | None:
        return self.loaded.get(name) or self.unloaded.get(name)

    def has_room_for(self, entry: AdapterEntry) -> bool:
        return entry.digest is None or entry.name in self.loaded or len(self.loaded) < MOST_ADAPTERS

    def take(self, entry: AdapterEntry) -> bool:
        """Put in an entry if it supersedes the one of its name, and return whether it did."""
        if not (entry.supersedes(self.get(entry.name)) and self.has_room_for(entry)):
            return False
        if entry.digest is not None:
            self.unloaded.pop(entry.name, None)
            self.loaded[entry.name] = entry
            return True
        self.loaded.pop(entry.name, None)
        self.unloaded[entry.name] = entry
        if len(self.unloaded) > MOST_UNLOADED:
            oldest = min(self.unloaded.values(), key=lambda each: each.changed_at_ms)
            del self.unloaded[oldest.name]
        return True
