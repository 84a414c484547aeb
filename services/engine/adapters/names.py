"""A worker's catalog of adapters, and the loading and dropping that follow from it."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import Protocol

from transom import TransomError
from transom.proto.adapters import AdapterEntry, AdapterList, Catalog
from transom.services.server.lora_modules import LoraModule

log = logging.getLogger(__name__)

SPARE_SECONDS = 60.0
"""For how long an adapter stays without a name: before a load is settled, or for replies that began with it."""
MOST_SPARES = 8
_MOST_FAULT_CHARACTERS = 1000


class Loader(Protocol):
    """An `AdapterLoader`."""

    async def add(self, source: str, digest: bytes | None = None) -> bytes: ...

    def remove(self, digest: bytes) -> None: ...


class NamedAdapters:
    def __init__(self, loader: Loader, run: str) -> None:
        self.revision = 0
        self._loader = loader
        self._run = run
        self._catalog = Catalog()
        self._faults: dict[str, str] = {}
        self._named_at: dict[bytes, float] = {}
        """For each adapter that is loaded, when it was last read or seen to have a name."""
        self._loading = asyncio.Lock()

    @property
    def count(self) -> int:
        """How many names it can serve."""
        return len(self._catalog.loaded) - len(self._faults)

    def describe(self) -> AdapterList:
        entries = (*self._catalog.loaded.values(), *self._catalog.unloaded.values())
        digests = tuple(self._named_at)
        return AdapterList(run=self._run, revision=self.revision, entries=entries, digests=digests, faults=self._faults)

    async def load_modules(self, modules: Iterable[LoraModule]) -> None:
        """Load those of the worker's own --lora-modules. Raises TransomError."""
        for module in modules:
            with module.named_in_errors():
                digest = await self.read(module.path)
            await self.take(AdapterEntry(name=module.name, digest=digest, path=module.path))

    async def read(self, path: str, digest: bytes | None = None) -> bytes:
        """Load an adapter as a spare, and return its digest. Raises TransomError."""
        async with self._loading:
            digest = await self._loader.add(path, digest)
            self._named_at[digest] = time.monotonic()
            self.revision += 1
            self.drop_spares(time.monotonic())
        return digest

    async def take(self, entry: AdapterEntry) -> None:
        """Take an entry that supersedes this worker's, or try the files of one that it has already once more."""
        if not self._wants(entry):
            return
        fault = await self._read_if_lacking(entry)
        if not self._wants(entry):  # Another router's offer has come meanwhile.
            return
        is_news = self._catalog.take(entry)
        if not is_news and fault == self._faults.get(entry.name):
            return
        self.revision += 1
        self._faults.pop(entry.name, None)
        if fault:
            self._faults[entry.name] = fault
            log.warning("cannot serve the adapter %r: %s", entry.name, fault)
        elif entry.digest:
            log.info("the adapter %r is %s, with the digest %s", entry.name, entry.path, entry.digest.hex())
        else:
            log.info("the adapter %r is unloaded", entry.name)

    def drop_spares(self, now: float) -> None:
        named = {entry.digest for entry in self._catalog.loaded.values()}
        spares = sorted(self._named_at.keys() - named, key=self._named_at.__getitem__, reverse=True)
        for age_rank, digest in enumerate(spares):
            if age_rank >= MOST_SPARES or now - self._named_at[digest] > SPARE_SECONDS:
                del self._named_at[digest]
                self._loader.remove(digest)
                self.revision += 1
        self._named_at.update((digest, now) for digest in self._named_at if digest in named)

    async def keep_dropping_spares(self) -> None:
        while True:
            await asyncio.sleep(1)
            async with self._loading:
                self.drop_spares(time.monotonic())

    def _wants(self, entry: AdapterEntry) -> bool:
        own = self._catalog.get(entry.name)
        return entry == own or (entry.supersedes(own) and self._catalog.has_room_for(entry))

    async def _read_if_lacking(self, entry: AdapterEntry) -> str | None:
        """Return why the entry's adapter cannot be had, if it cannot."""
        if entry.path is None or entry.digest in self._named_at:
            return None
        try:
            await self.read(entry.path, entry.digest)
        except TransomError as error:
            return str(error)[:_MOST_FAULT_CHARACTERS]
        return None
