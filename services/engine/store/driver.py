"""Carries out the engine's jobs with the store's client. A thread of its own converts between pages and entries."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from transom.services.engine.store.entries import StoreEntry
from transom.services.engine.store.jobs import Job, Load, Lookup, Save
from transom.services.engine.store.transcoding import Transcoder
from transom.services.kvcache.layout import Layout
from transom.services.kvstore.client import StoreClient

log = logging.getLogger(__name__)


class StoreDriver:
    def __init__(self, client: StoreClient, layout: Layout) -> None:
        self.client = client
        self._report: Callable[[], object] = lambda: None
        self._transcoders = [Transcoder(layout, group) for group in range(len(layout.groups))]
        self._thread = ThreadPoolExecutor(1, "kv-store")

    async def keep_telling(self, on_news: Callable[[], None]) -> None:
        """Call `on_news` on this event loop whenever a job has ended."""
        event_loop = asyncio.get_running_loop()
        has_news = asyncio.Event()
        self._report = partial(event_loop.call_soon_threadsafe, has_news.set)
        try:
            while True:
                await has_news.wait()
                has_news.clear()
                on_news()
        finally:
            self._report = lambda: None

    def start(self, job: Job) -> None:
        match job:
            case Lookup():
                self.client.exists(job.keys).add_done_callback(partial(self._on_answer, job))
            case Load():
                sizes = {
                    entry.key: self._transcoders[run.group].entry_bytes(entry)
                    for run in job.runs
                    for entry in run.entries
                }
                self.client.read(sizes).add_done_callback(partial(self._on_read, job, len(sizes)))
            case Save():
                self._convert(job, partial(self._save, job))

    def accepts(self, size_bytes: int) -> bool:
        return self.client.accepts(size_bytes)

    def extend(self, group: int, entries: list[StoreEntry], retain_seconds: float) -> None:
        transcoder = self._transcoders[group]
        self.client.extend({entry.key: transcoder.entry_bytes(entry) for entry in entries}, retain_seconds)

    def _on_answer(self, job: Lookup, answer: Future[set[bytes]]) -> None:
        job.present = answer.result()
        self._end(job)

    def _on_read(self, job: Load, entries: int, answer: Future[dict[bytes, memoryview]]) -> None:
        payloads = answer.result()
        if len(payloads) < entries:
            self._end(job)
        else:
            self._convert(job, partial(self._load, job, payloads))

    def _load(self, job: Load, payloads: dict[bytes, memoryview]) -> None:
        job.blocks = [self._transcoders[run.group].to_blocks(run, payloads) for run in job.runs]
        self._end(job)

    def _save(self, job: Save) -> None:
        payloads = self._transcoders[job.run.group].to_entries(job.run, job.blocks.numpy())
        job.blocks = None
        unended = set(payloads)

        def on_end(key: bytes, is_stored: bool) -> None:
            if not is_stored:
                job.has_failed = True
            unended.remove(key)
            if not unended:
                self._end(job)

        for key, payload in payloads.items():
            if not self.client.write(key, payload, job.retain_seconds, partial(on_end, key), job.overwrites):
                on_end(key, False)

    def _convert(self, job: Load | Save, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception:
                # As for lack of memory. The engine must still get back what it has set aside for the job.
                log.exception("KV could not be converted for the store")
                self._end(job)

        self._thread.submit(run)

    def _end(self, job: Job) -> None:
        job.has_ended = True
        self._report()
