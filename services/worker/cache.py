"""What an operator sees and does of a worker's cache: the metrics of retention, and `POST /reset_prefix_cache`."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from fastapi import Response
from fastapi.responses import JSONResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.proto.reset import RESET_PATH, CacheReset, refusal
from transom.services.engine.engine import Engine
from transom.services.engine.worker import Worker
from transom.services.kvcache.directory import Tier

log = logging.getLogger(__name__)


class RetentionCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        cache = self._engine.cache
        # An idle worker schedules no steps, so nothing else would tell it the time.
        cache.retainer.set_time(time.monotonic())

        claims = GaugeMetricFamily("transom_kv_retained_prefixes", "Prefixes that requests retain.", labels=["tier"])
        used = GaugeMetricFamily("transom_kv_retained_bytes", "The room that those take.", labels=["tier"])
        limit = GaugeMetricFamily("transom_kv_retention_limit_bytes", "The room that they may take.", labels=["tier"])
        for tier, share in cache.retainer.shares.items():
            # The disk's share counts bytes, and the others pages.
            unit_bytes = self._engine.sharding.ranks if tier is Tier.DISK else self._engine.page_bytes
            claims.add_metric([tier.name.lower()], len(share.claims))
            used.add_metric([tier.name.lower()], share.size * unit_bytes)
            limit.add_metric([tier.name.lower()], share.limit * unit_bytes)
        yield from (claims, used, limit)

        ends = CounterMetricFamily(
            "transom_kv_retention_ends", "Times that a prefix's retention ended.", labels=["cause"]
        )
        ends.add_metric(["expired"], cache.retainer.expired_claims)
        ends.add_metric(["no_room"], cache.tiers.dropped_claims)
        yield ends


def add_reset_route(worker: Worker) -> None:
    def reset_replica() -> CacheReset:
        cache = worker.engine.cache
        dropped = {tier.name.lower(): blocks for tier, blocks in cache.reset().items()}
        log.info("the prefix cache was reset: %d blocks were dropped", sum(dropped.values()))
        # The next step has the disk's files deleted.
        worker.loop.notify()
        return CacheReset(dropped_blocks=dropped, blocks_in_use=sum(cache.arena.active_blocks))

    worker.siblings.on_reset = reset_replica

    @worker.app.post(RESET_PATH)
    async def reset_prefix_cache(reset_running_requests: bool = False, reset_external: bool = False) -> Response:
        reason = refusal(reset_running_requests, reset_external)
        if reason is not None:
            return JSONResponse({"error": reason}, 400)
        resets = await worker.siblings.reset_caches()
        done = [each for each in resets if each is not None]
        dropped: Counter[str] = Counter()
        for each in done:
            dropped.update(each.dropped_blocks)
        in_use = sum(each.blocks_in_use for each in done)
        total = CacheReset(success=len(done) == len(resets), dropped_blocks=dict(dropped), blocks_in_use=in_use)
        return JSONResponse(total.model_dump())
