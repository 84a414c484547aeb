"""Loads adapters into a running worker. Files are read on a thread of its own, so that streams go on meanwhile."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from transom import TransomError
from transom.services.engine.startup.loading import LoadedModel
from transom.services.engine.startup.task import Task
from transom.services.models.adapters.adapter import Adapter
from transom.services.models.adapters.base_copies import differing_base_copy
from transom.services.models.adapters.reader import read_adapter, refusal


class AdapterLoader:
    """Only a replica's first rank has one. The others get an adapter's weights with the step that pages it in."""

    def __init__(self, task: Task, model: LoadedModel) -> None:
        self._task = task
        self._spec = model.spec
        self._device_slots = model.runner.adapters
        self._needs_rehearsal = model.runner.pool.is_cpu
        self._slots = model.scheduler.adapters
        self._thread = ThreadPoolExecutor(1, "adapters")

    async def add(self, source: str, digest: bytes | None = None) -> bytes:
        """Load an adapter and return its digest, or raise TransomError. If a `digest` is given, it must be that one."""
        if digest is not None and digest in self._slots:
            return digest
        try:
            adapter = await asyncio.wrap_future(self._thread.submit(self.read, source))
        except TransomError:
            raise
        except Exception as error:  # A router would take a 500 for a lost worker, and go on without it.
            raise refusal(source, f"{type(error).__name__}: {error}") from error
        if digest not in (None, adapter.digest):
            raise refusal(source, "its files differ from those that were first loaded")
        self._slots.add(adapter)
        return adapter.digest

    def remove(self, digest: bytes) -> None:
        """Sequences that have it run to their end."""
        self._slots.remove(digest)

    def read(self, source: str) -> Adapter:
        if self._device_slots is None:
            raise refusal(source, "a worker on a GPU must be started with --enable-lora or --lora-modules")
        checkpoint = self._task.checkpoint
        adapter = read_adapter(source, checkpoint, self._spec, self._device_slots.max_rank)
        differing = differing_base_copy(adapter, checkpoint, self._spec)
        if differing is not None:
            raise refusal(source, f"it has its own weights for {differing}, and replacing the model's is not supported")
        if self._needs_rehearsal:
            self._device_slots.rehearse(adapter)
            self._needs_rehearsal = False
        return replace(adapter, base_copies={})
