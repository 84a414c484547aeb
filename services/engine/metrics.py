"""A worker's Prometheus metrics, read from its engine at each scrape."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.engine.execution.model_runner import ModelRunner
from transom.services.engine.loop import StepLoop
from transom.services.engine.stats import TtftStages
from transom.services.engine.store.totals import LookupOutcome, ReadOutcome
from transom.services.kvcache.directory import Tier
from transom.services.server.http import LATENCY_BUCKETS
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.transports import TRANSPORTS


class WorkerCollector(Collector):
    def __init__(self, loop: StepLoop, link: UcxLink, runner: ModelRunner) -> None:
        self._engine = loop.engine
        self._loop = loop
        self._link = link
        self._disk = runner.block_copier.disk
        self._tile_encoder = runner.tile_encoder
        self._ttft = Histogram(
            "transom_first_token_stage_seconds", "TTFT, by stage.", ["stage"], buckets=LATENCY_BUCKETS, registry=None
        )
        for stage in TtftStages._fields:
            self._ttft.labels(stage)  # so that each has a series before its first observation

    def observe_ttft(self, stages: TtftStages) -> None:
        for stage, seconds in stages._asdict().items():
            if seconds is not None:
                self._ttft.labels(stage).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from self._transfer_volume()
        yield from self._transfer_health()
        yield from self._migration()
        yield from self._peer_reads()
        yield from self._pool()
        yield from self._reuse()
        yield from self._store()
        yield from self._images()
        yield from self._ttft.collect()
        yield from self._scheduling()
        yield from self._speculation()

    def _scheduling(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        waiting = len(scheduler.waiting) + len(scheduler.receiving)
        yield GaugeMetricFamily("transom_step_running_seconds", "The age of the current step.", self._loop.step_seconds)
        yield CounterMetricFamily(
            "transom_device_busy_seconds", "Time that the device spent on steps.", self._engine.stats.device_seconds
        )
        yield GaugeMetricFamily("transom_requests_running", "Requests in the batch.", len(scheduler.running))
        yield GaugeMetricFamily("transom_requests_waiting", "Requests that wait for room or for KV.", waiting)
        yield GaugeMetricFamily(
            "transom_longest_wait_seconds",
            "The longest that any request here has now been waiting for a token.",
            self._loop.longest_wait_seconds,
        )
        yield CounterMetricFamily(
            "transom_preemptions", "Times that a request lost its blocks to another one.", scheduler.preemptions
        )
        yield CounterMetricFamily(
            "transom_prefill_tokens",
            "Tokens computed in prefill, for the first time or again.",
            self._engine.stats.prefilled_tokens,
        )
        yield CounterMetricFamily("transom_generated_tokens", "Tokens sampled.", self._engine.stats.generated_tokens)

    def _speculation(self) -> Iterator[Metric]:
        drafts = CounterMetricFamily("transom_speculative_tokens", "Drafts that steps verified.", labels=["outcome"])
        drafts.add_metric(["accepted"], self._engine.stats.accepted_drafts)
        drafts.add_metric(["rejected"], self._engine.stats.rejected_drafts)
        yield drafts

    def _transfer_volume(self) -> Iterator[Metric]:
        totals = self._engine.stats.transfers
        blocks = CounterMetricFamily("transom_kv_transfer_blocks", "Blocks committed.", labels=["window"])
        size = CounterMetricFamily("transom_kv_transfer_bytes", "Bytes committed.", labels=["window"])
        for index, group in enumerate(self._engine.layout.groups):
            blocks.add_metric([group.label], totals.blocks[index])
            size.add_metric([group.label], totals.bytes[index])
        yield blocks
        yield size

        saved = CounterMetricFamily(
            "transom_kv_transfer_saved_bytes", "Bytes that did not have to travel.", labels=["reason"]
        )
        saved.add_metric(["window"], totals.bytes_outside_windows)
        saved.add_metric(["cached"], totals.bytes_already_cached)
        yield saved
        yield CounterMetricFamily(
            "transom_kv_transfer_seconds", "Time that sent pages were in flight.", totals.sending_seconds
        )

    def _transfer_health(self) -> Iterator[Metric]:
        peers = GaugeMetricFamily(
            "transom_kv_transport_peers", "Peers, by the transport of their pages.", labels=["transport"]
        )
        peers_by_transport = Counter(self._link.transports.values())
        for transport in TRANSPORTS:
            peers.add_metric([transport], peers_by_transport[transport])
        yield peers
        yield GaugeMetricFamily("transom_kv_transfers_open", "Transfers that hold blocks.", self._engine.open_transfers)
        yield CounterMetricFamily(
            "transom_remote_prefill_failures",
            "Times that a context worker was wanted and did not deliver.",
            self._engine.stats.remote_prefill_failures,
        )

    def _migration(self) -> Iterator[Metric]:
        stats = self._engine.stats
        streams = CounterMetricFamily(
            "transom_stream_migrations", "Running streams that moved with their KV.", labels=["direction"]
        )
        streams.add_metric(["in"], stats.migrations_in)
        streams.add_metric(["out"], stats.migrations_out)
        yield streams
        yield CounterMetricFamily("transom_stream_migration_bytes", "KV sent to move streams.", stats.migrated_bytes)

    def _peer_reads(self) -> Iterator[Metric]:
        totals = self._engine.stats.reads
        reads = CounterMetricFamily("transom_kv_peer_reads", "Prefixes that a peer was named for.", labels=["outcome"])
        for outcome, count in totals.outcomes.items():
            reads.add_metric([outcome], count)
        yield reads
        size = CounterMetricFamily("transom_kv_peer_read_bytes", "Bytes of committed reads.", labels=["direction"])
        size.add_metric(["in"], totals.received_bytes)
        size.add_metric(["out"], totals.sent_bytes)
        yield size

    def _pool(self) -> Iterator[Metric]:
        arena = self._engine.cache.arena
        free_pages = len(arena.free_pages)
        blocks = GaugeMetricFamily(
            "transom_kv_blocks", "KV blocks. All windows share the free room.", labels=["window", "state"]
        )
        for index, group in enumerate(self._engine.layout.groups):
            blocks.add_metric([group.label, "free"], free_pages // group.pages_per_block)
            blocks.add_metric([group.label, "active"], arena.active_blocks[index])
            blocks.add_metric([group.label, "cached"], arena.cached_blocks[index])
        yield blocks

        page_bytes = self._engine.page_bytes
        pool = GaugeMetricFamily("transom_kv_pool_bytes", "The size of the KV pool.", labels=["state"])
        pool.add_metric(["free"], free_pages * page_bytes)
        pool.add_metric(["cached"], (arena.available_pages - free_pages) * page_bytes)
        pool.add_metric(["active"], (arena.page_count - arena.available_pages) * page_bytes)
        yield pool
        yield CounterMetricFamily(
            "transom_kv_scratch_blocks",
            "Out-of-window blocks that passed through scratch.",
            self._engine.cache.scratch_blocks,
        )

    def _reuse(self) -> Iterator[Metric]:
        cache = self._engine.cache
        stored = GaugeMetricFamily("transom_kv_tier_blocks", "Blocks that can be reused.", labels=["window", "tier"])
        for group, counts in zip(cache.layout.groups, cache.directory.counts, strict=True):
            for tier, count in counts.items():
                stored.add_metric([group.label, tier.name.lower()], count)
        yield stored

        reused = CounterMetricFamily("transom_kv_reused_blocks", "Blocks that requests found.", labels=["tier"])
        for tier in Tier:
            reused.add_metric([tier.name.lower()], cache.reused_blocks[tier])
        reused.add_metric(["peer"], self._engine.stats.reads.received_blocks)
        store = self._engine.store
        reused.add_metric(["store"], store.totals.reused_blocks if store else 0)
        yield reused
        disk_errors = self._disk.errors if self._disk else 0
        yield CounterMetricFamily("transom_kv_disk_errors", "Blocks that could not be written or read.", disk_errors)

    def _store(self) -> Iterator[Metric]:
        if self._engine.store is None:
            return
        totals = self._engine.store.totals
        lookups = CounterMetricFamily("transom_kv_store_lookups", "Prompts sought in the store.", labels=["outcome"])
        for outcome in get_args(LookupOutcome):
            lookups.add_metric([outcome], totals.lookups[outcome])
        yield lookups
        reads = CounterMetricFamily("transom_kv_store_reads", "Prefixes read from the store.", labels=["outcome"])
        for outcome in get_args(ReadOutcome):
            reads.add_metric([outcome], totals.reads[outcome])
        yield reads
        yield CounterMetricFamily(
            "transom_kv_store_uncopied_entries",
            "Entries that never left the device, as the store was down or behind.",
            totals.dropped_entries,
        )

    def _images(self) -> Iterator[Metric]:
        tiles = CounterMetricFamily("transom_image_tiles", "Tiles of images that steps needed.", labels=["outcome"])
        encoder = self._tile_encoder
        tiles.add_metric(["encoded"], encoder.encoded_tiles if encoder else 0)
        tiles.add_metric(["reused"], encoder.reused_tiles if encoder else 0)
        yield tiles
