"""A worker's Prometheus metrics, read from its role at each scrape."""

from collections.abc import Iterator

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.engine.loop import StepLoop
from transom.services.engine.offload.disk import DiskStore
from transom.services.engine.role import Stages
from transom.services.kvcache.directory import Tier
from transom.services.server.http import SECONDS_BUCKETS
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.transports import TRANSPORTS


class WorkerCollector(Collector):
    def __init__(self, loop: StepLoop, link: UcxLink, disk: DiskStore | None) -> None:
        self._role, self._loop, self._link, self._disk = loop.role, loop, link, disk
        about = "The time to a request's first token, by stage."
        self._stages = Histogram(
            "transom_first_token_stage_seconds", about, ["stage"], buckets=SECONDS_BUCKETS, registry=None
        )
        for stage in Stages._fields:
            self._stages.labels(stage)

    def on_stages(self, stages: Stages) -> None:
        for stage, seconds in stages._asdict().items():
            if seconds is not None:
                self._stages.labels(stage).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._transfers()
        yield from self._cache()
        yield from self._stages.collect()
        yield GaugeMetricFamily("transom_step_running_seconds", "The age of the current step.", self._loop.step_seconds)
        scheduler = self._role.scheduler
        waiting = len(scheduler.waiting) + len(scheduler.receiving)
        yield GaugeMetricFamily("transom_requests_running", "Requests in the batch.", len(scheduler.running))
        yield GaugeMetricFamily("transom_requests_waiting", "Requests that wait for room or for KV.", waiting)
        yield CounterMetricFamily(
            "transom_preemptions", "Times that a request lost its blocks to an older one.", scheduler.preemptions
        )

        yield CounterMetricFamily("transom_generated_tokens", "Tokens drawn.", self._role.generated_tokens)

    def _transfers(self) -> Iterator[Metric]:
        totals = self._role.totals
        blocks = CounterMetricFamily("transom_kv_transfer_blocks", "Blocks committed.", labels=["window"])
        size = CounterMetricFamily("transom_kv_transfer_bytes", "Bytes committed.", labels=["window"])
        for group, count, moved in zip(self._role.layout.groups, totals.blocks, totals.bytes, strict=True):
            blocks.add_metric([group.label], count)
            size.add_metric([group.label], moved)
        saved = CounterMetricFamily(
            "transom_kv_transfer_saved_bytes", "Bytes that did not have to travel.", labels=["reason"]
        )
        saved.add_metric(["window"], totals.bytes_outside_windows)
        saved.add_metric(["cached"], totals.bytes_already_cached)
        peers = GaugeMetricFamily(
            "transom_kv_transport_peers", "Peers, by the transport of their pages.", labels=["transport"]
        )
        for transport in TRANSPORTS:
            peers.add_metric([transport], list(self._link.transports.values()).count(transport))
        yield from (blocks, size, saved, peers)
        yield CounterMetricFamily(
            "transom_kv_transfer_seconds", "Time that sent pages were in flight.", totals.sending_seconds
        )
        yield GaugeMetricFamily("transom_kv_transfers_open", "Transfers that hold blocks.", len(self._role.transfers))
        yield CounterMetricFamily(
            "transom_remote_prefill_failures",
            "Times that a context worker was wanted and did not deliver.",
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
        pool, free = GaugeMetricFamily("transom_kv_pool_bytes", "The pool.", labels=["state"]), len(arena.free_pages)
        pages = {
            "free": free,
            "cached": arena.available_pages - free,
            "active": arena.page_count - arena.available_pages,
        }
        for state, count in pages.items():
            pool.add_metric([state], count * self._role.page_bytes)
        yield from (blocks, stored, reused, pool)
        yield CounterMetricFamily(
            "transom_kv_scratch_blocks", "Out-of-window blocks that passed through scratch.", cache.scratch_blocks
        )
        yield CounterMetricFamily(
            "transom_kv_disk_errors",
            "Blocks that could not be written or read.",
            self._disk.errors if self._disk else 0,
        )
