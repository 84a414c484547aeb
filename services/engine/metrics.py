"""A worker's Prometheus metrics, read from its role at each scrape."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.engine.role import Role


class WorkerCollector(Collector):
    def __init__(self, role: Role[Any]) -> None:
        self._role = role

    def collect(self) -> Iterator[Metric]:
        yield from self._transfers()
        yield self._blocks()
        scheduler = self._role.scheduler
        waiting = len(scheduler.waiting) + len(scheduler.receiving)
        yield GaugeMetricFamily("transom_requests_running", "Requests in the batch.", len(scheduler.running))
        yield GaugeMetricFamily("transom_requests_waiting", "Requests that wait for room or for KV.", waiting)
        yield CounterMetricFamily(
            "transom_preemptions", "Times that a request lost its blocks to an older one.", scheduler.preemptions
        )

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

    def _blocks(self) -> Metric:
        cache = self._role.cache
        blocks = GaugeMetricFamily(
            "transom_kv_blocks", "KV blocks. All windows share the free room.", labels=["window", "state"]
        )
        for group, active in zip(cache.layout.groups, cache.active_blocks, strict=True):
            blocks.add_metric([group.label, "free"], len(cache.free_pages) // group.pages_per_block)
            blocks.add_metric([group.label, "active"], active)
            # A block that nothing holds is freed at once.
            blocks.add_metric([group.label, "cached"], 0)
        return blocks
