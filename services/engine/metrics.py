"""A worker's Prometheus metrics, read from its role at each scrape."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.engine.disk import DiskStore
from transom.services.engine.role import Role
from transom.services.kvcache.directory import Tier


class WorkerCollector(Collector):
    def __init__(self, role: Role[Any], disk: DiskStore | None) -> None:
        self._role, self._disk = role, disk

    def collect(self) -> Iterator[Metric]:
        yield from self._transfers()
        yield from self._cache()
        scheduler = self._role.scheduler
        waiting = len(scheduler.waiting) + len(scheduler.receiving)
        yield GaugeMetricFamily("transom_requests_running", "Requests in the batch.", len(scheduler.running))
        yield GaugeMetricFamily("transom_requests_waiting", "Requests that wait for room or for KV.", waiting)
        yield CounterMetricFamily(
            "transom_preemptions", "Times that a request lost its blocks to an older one.", scheduler.preemptions
        )

        yield CounterMetricFamily("transom_generated_tokens", "Tokens drawn.", self._role.generated_tokens)

    def _transfers(self) -> Iterator[Metric]:
        totals, page_bytes = self._role.totals, self._role.layout.page_bytes
        blocks = CounterMetricFamily("transom_kv_transfer_blocks", "Blocks committed.", labels=["window"])
        size = CounterMetricFamily("transom_kv_transfer_bytes", "Bytes committed.", labels=["window"])
        for group, count in zip(self._role.layout.groups, totals.blocks, strict=True):
            blocks.add_metric([group.label], count)
            size.add_metric([group.label], count * group.pages_per_block * page_bytes)
        saved = CounterMetricFamily(
            "transom_kv_transfer_saved_bytes", "Bytes that did not have to travel.", labels=["reason"]
        )
        saved.add_metric(["window"], totals.pages_outside_windows * page_bytes)
        saved.add_metric(["cached"], totals.pages_already_cached * page_bytes)
        yield from (blocks, size, saved)
        yield CounterMetricFamily(
            "transom_remote_prefill_failures",
            "Requests meant for a context worker that were prefilled here.",
            self._role.remote_prefill_failures,
        )

    def _cache(self) -> Iterator[Metric]:
        cache, arena = self._role.cache, self._role.cache.arena
        blocks = GaugeMetricFamily(
            "transom_kv_blocks", "KV blocks. All windows share the free room.", labels=["window", "state"]
        )
        stored = GaugeMetricFamily("transom_kv_tier_blocks", "Blocks that can be reused.", labels=["window", "tier"])
        for index, group in enumerate(cache.layout.groups):
            blocks.add_metric([group.label, "free"], len(arena.free_pages) // group.pages_per_block)
            blocks.add_metric([group.label, "active"], arena.active_blocks[index])
            blocks.add_metric([group.label, "cached"], arena.cached_blocks[index])
            for tier, count in cache.directory.counts[index].items():
                stored.add_metric([group.label, tier.name.lower()], count)
        reused = CounterMetricFamily("transom_kv_reused_blocks", "Blocks that requests found.", labels=["tier"])
        for tier in Tier:
            reused.add_metric([tier.name.lower()], cache.reused_blocks[tier])
        yield from (blocks, stored, reused)
        yield CounterMetricFamily(
            "transom_kv_scratch_blocks", "Out-of-window blocks that passed through scratch.", cache.scratch_blocks
        )
        yield CounterMetricFamily(
            "transom_kv_disk_errors",
            "Blocks that could not be written or read.",
            self._disk.errors if self._disk else 0,
        )
