"""Loads and unloads an adapter on all workers.

A load has two phases. First every worker reads the files, which no request can notice. Only if all find the same
digest does the name come to stand for it. A worker that is lost meanwhile is left out, and catches up when it is back.
"""

import asyncio
import logging
import time
from typing import NamedTuple

from transom.proto.adapters import BY_REQUEST, MOST_ADAPTERS, AdapterEntry, PreparedAdapter
from transom.proto.generate import Failure
from transom.services.router.adapters.agreement import Agreement
from transom.services.router.adapters.calls import AdapterCalls
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.fleet.members import Fleet, Member, ready

log = logging.getLogger(__name__)


class Load(NamedTuple):
    name: str
    path: str
    may_replace: bool
    origin: int = BY_REQUEST


class Unload(NamedTuple):
    name: str


class Changes:
    """Make one change at a time. Each raises ApiError if it is refused, and has then changed nothing."""

    def __init__(self, fleet: Fleet, agreement: Agreement, calls: AdapterCalls) -> None:
        self._fleet = fleet
        self._agreement = agreement
        self._catalog = agreement.catalog
        self._calls = calls

    async def load(self, load: Load) -> None:
        await self._offer_to_all()  # to learn of another router's latest changes
        if load.name in self._catalog.loaded:
            if not load.may_replace:
                message = f"the adapter {load.name!r} has already been loaded; set load_inplace to replace it"
                raise ApiError(400, message, "lora_name")
        elif len(self._catalog.loaded) >= MOST_ADAPTERS:
            raise LimitError(f"the limit of {MOST_ADAPTERS} adapters is reached; unload one first", "lora_name")

        digest = await self._prepare(load.path)
        changed_at_ms = self._next_time(load.name)
        await self._commit(
            AdapterEntry(name=load.name, digest=digest, path=load.path, origin=load.origin, changed_at_ms=changed_at_ms)
        )
        log.info("loaded the adapter %r from %s, with the digest %s", load.name, load.path, digest.hex())

    async def unload(self, unload: Unload) -> None:
        await self._offer_to_all()
        if unload.name not in self._catalog.loaded:
            raise ApiError(404, f"the adapter {unload.name!r} cannot be found", "lora_name", "model_not_found")
        await self._commit(
            AdapterEntry(name=unload.name, origin=BY_REQUEST, changed_at_ms=self._next_time(unload.name))
        )
        log.info("unloaded the adapter %r", unload.name)

    async def _prepare(self, path: str) -> bytes:
        """Have every worker read the files, and return the digest that they agree on."""
        workers = self._agreement.able_workers()
        if ready(self._fleet.generations) and not any(worker.role == "generation" for worker in workers):
            raise ApiError(400, "no generation worker that is ready can run adapters: their release is too old")
        answers = await asyncio.gather(*(self._calls.prepare(worker, path) for worker in workers))

        digests: dict[Member, bytes] = {}
        for worker, answer in zip(workers, answers, strict=True):
            if isinstance(answer, Failure):
                status = 400 if answer.is_requests_fault else 503
                raise ApiError(status, f"the {worker.name} cannot load the adapter: {answer.reason}", "lora_path")
            if isinstance(answer, PreparedAdapter):
                digests[worker] = answer.digest
        first = next((worker for worker in digests if worker.role == "generation"), None)
        if first is None:
            raise ApiError(503, "no generation worker is ready to load the adapter")
        for worker, digest in digests.items():
            if digest != digests[first]:
                raise ApiError(400, f"the {worker.name} has other files at {path} than the {first.name}", "lora_path")
        return digests[first]

    async def _commit(self, entry: AdapterEntry) -> None:
        await self._offer_to_all(entry)
        self._agreement.take(entry)

    async def _offer_to_all(self, *entries: AdapterEntry) -> None:
        workers = self._agreement.able_workers()
        await asyncio.gather(*(self._calls.offer(worker, *entries) for worker in workers))
        for worker in workers:
            self._agreement.learn_from(worker)

    def _next_time(self, name: str) -> int:
        replaced = self._catalog.get(name)
        return max(time.time_ns() // 1_000_000, replaced.changed_at_ms + 1 if replaced else 0)
