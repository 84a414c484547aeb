"""A worker process: it loads the model, opens the link, and serves an engine over HTTP."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import uvloop
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry

from transom.proto.channel import CHANNEL_PATH
from transom.proto.codec import MAX_MESSAGE_BYTES, MEDIA_TYPE, encode
from transom.proto.generate import Failure
from transom.proto.workers import ReplicaAddress, WorkerInfo, WorkerStatus, transport_settings
from transom.services.engine.adapters.loader import AdapterLoader
from transom.services.engine.adapters.metrics import AdapterCollector
from transom.services.engine.adapters.names import NamedAdapters
from transom.services.engine.adapters.routes import add_adapter_routes
from transom.services.engine.engine import Engine, EngineConfig
from transom.services.engine.execution.rank_group import RankGroup
from transom.services.engine.execution.runtime import WorkerRuntime
from transom.services.engine.loop import StepLoop
from transom.services.engine.metrics import WorkerCollector
from transom.services.engine.ranks.seat import Replicas, Seat
from transom.services.engine.replicas.siblings import Siblings
from transom.services.engine.startup.loading import LoadedModel, load_model, open_link
from transom.services.engine.startup.task import Task
from transom.services.engine.store.driver import StoreDriver
from transom.services.server import http, sockets
from transom.services.server.auth import Auth
from transom.services.server.reading.guard import RequestGuard
from transom.services.server.reading.limits import ReadLimits
from transom.services.server.serving import serve

log = logging.getLogger(__name__)

_STALLED = "a step has stalled"
# A UCX tag has 40 bits for the id, which leaves room to count up from any start.
_FIRST_TRANSFER_ID_BITS = 39


def failure_response(status: int, reason: str) -> Response:
    return Response(encode(Failure(reason=reason)), status, media_type=MEDIA_TYPE)


def engine_config(
    task: Task, model: LoadedModel, rank_addresses: tuple[bytes, ...], link_settings: dict[str, str], run: str = ""
) -> EngineConfig:
    info = WorkerInfo(
        role=task.role,
        address=rank_addresses[0],
        max_model_len=model.capacity.max_model_len,
        transfer_all_blocks=task.options.transfer_all_blocks,
        model=model.identity,
        transport=transport_settings(
            link_settings, task.options.kv_cache_dtype, model.capacity.layout.sharding.announcement
        ),
        tokens_per_block=task.options.tokens_per_block,
        other_ranks=rank_addresses[1:],
        status=WorkerStatus(run=run),
        transfer_dtype=task.options.transfer_dtype,
        drafter=model.drafter,
        why_role_is_fixed=model.task.why_role_is_fixed,
    )
    narrow_row_bytes = tuple(
        {dtype: each.row_bytes for dtype, each in group.narrow_formats.items()}
        for group in model.capacity.layout.groups
    )
    return EngineConfig(
        info, model.spec.vocab_size, task.options.transfer_timeout, narrow_row_bytes, model.images, model.speculation
    )


def _other_replicas(replicas: Replicas) -> tuple[ReplicaAddress, ...]:
    """Those that a replica lists for routers."""
    if replicas.index != 0:
        return ()
    addresses = []
    for index, url in enumerate(map(urlsplit, replicas.urls)):
        assert url.hostname and url.port
        addresses.append(ReplicaAddress(port=url.port, host="" if index < replicas.on_first_machine else url.hostname))
    return tuple(addresses[1:])


class Worker:
    """A loaded worker. Add roles to its `engine`, and their routes to its `app`, and then call `serve`."""

    def __init__(self, seat: Seat) -> None:
        task, server, options = seat.task, seat.server, seat.task.options
        self._listener = seat.listener
        self._cluster_token = server.cluster_token
        self._limits = ReadLimits(
            server.request_read_timeout, MAX_MESSAGE_BYTES, lambda _, status, reason: failure_response(status, reason)
        )
        self._step_limit = seat.step_limit
        self.drain = seat.drain
        self.on_drain: Callable[[], None] = lambda: None
        """It is called on the event loop, soon after the drain has begun."""
        self.checkpoint = task.checkpoint
        self.replicas = seat.replicas
        registry = self.registry = CollectorRegistry()
        self.siblings = Siblings(seat.replicas.index, seat.replicas.pipes, options.degrees.pipeline, registry)
        run = self.siblings.agree_on_run(secrets.token_hex(8))

        rank_group = RankGroup(seat.rendezvous, seat.followers)
        compute_thread = ThreadPoolExecutor(1, "compute")
        # Loaded on the thread that runs the steps, since thread counts and the current GPU belong to a thread.
        model = compute_thread.submit(load_model, task, seat.rendezvous, seat.fingerprinter).result()
        self._link = open_link(task, model, 0)
        rank_addresses = rank_group.assemble(model.runner, self._link)

        config = engine_config(task, model, rank_addresses, self._link.settings, run)
        # Pages carry no proof of their sender but their tag, so that must not be guessable.
        self.engine = Engine(model.scheduler, config, first_transfer_id=secrets.randbits(_FIRST_TRANSFER_ID_BITS))
        self._store = None if model.store_client is None else StoreDriver(model.store_client, self.engine.layout)
        if self._store is not None:
            self.engine.use_store(self._store)
            registry.register(self._store.client.metrics)
        self._adapters = NamedAdapters(AdapterLoader(task, model), run)
        asyncio.run(self._adapters.load_modules(server.lora_modules))
        self._runtime = WorkerRuntime(rank_group, compute_thread)
        pacer = self.siblings if options.enable_expert_parallel and options.degrees.data > 1 else None
        self.loop = StepLoop(self.engine, self._runtime, options.step_timeout, not options.no_async_scheduling, pacer)
        registry.register(AdapterCollector(self._adapters, self.engine.adapters))
        self.app = self._create_app(registry, WorkerCollector(self.loop, self._link, model.runner))

    def serve(self, have_others_drained: Callable[[], bool] = lambda: True) -> None:
        """A replica that has drained goes on until all have, since they may need its experts."""

        def has_work() -> bool:
            is_writing = self.engine.store is not None and self.engine.store.writer.is_busy
            return self.engine.open_transfers > 0 or is_writing or not have_others_drained()

        refusal = failure_response(401, "refused: it needs the same --cluster-token as the router")
        keys = [self._cluster_token] if self._cluster_token else []
        guard = RequestGuard(self.app, self._limits, duplex_paths=(CHANNEL_PATH,))
        app = Auth(guard, keys, refusal)
        if self.replicas.index == 0:
            log.info("ready at %s", sockets.url_of(self._listener))

        async def run() -> None:
            await self.siblings.open()
            await serve(app, self._listener, self._limits, self._work(), self.drain, has_work)

        uvloop.run(run())
        if self._store is not None:
            self._store.client.close()

    async def _work(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.siblings.converse(self.loop))
            tasks.create_task(self._step_limit.enforce(self.loop))
            tasks.create_task(self._adapters.keep_dropping_spares())
            tasks.create_task(self._notice_drain())
            if self._store is not None:
                tasks.create_task(self._store.keep_telling(self.loop.on_store_news))
            await self._runtime.drive(self.loop)

    async def _notice_drain(self) -> None:
        await self.drain.until_begun()
        self.on_drain()
        self.loop.notify()

    def _create_app(self, registry: CollectorRegistry, collector: WorkerCollector) -> FastAPI:
        registry.register(collector)
        self.engine.stats.on_first_token = collector.observe_ttft
        app = FastAPI(openapi_url=None)
        gather_metrics = self.siblings.gather_metrics if self.replicas.pipes else None
        http.add_probes(app, registry, lambda: self.loop.is_live, self._why_unready, gather_metrics)
        app.get("/info")(self._info)
        app.get("/cache_events")(self._cache_events)
        add_adapter_routes(app, self._adapters)
        return app

    def _why_unready(self) -> str | None:
        if self.drain.has_begun:
            return "it is draining"
        return None if self.loop.is_live else _STALLED

    async def _info(self) -> Response:
        if not self.loop.is_live:
            return failure_response(503, _STALLED)
        transports = tuple(sorted(set(self._link.transports.values())))
        info = self.engine.describe(self.drain.has_begun, transports)
        in_slots = tuple(self.engine.adapters.in_slots)
        status = info.status.model_copy(
            update={"adapter_revision": self._adapters.revision, "adapters_in_slots": in_slots}
        )
        info = info.model_copy(update={"status": status, "other_replicas": _other_replicas(self.replicas)})
        return Response(encode(info), media_type=MEDIA_TYPE)

    async def _cache_events(self, run: str = "", start: int = 0) -> Response:
        """The cache's events from number `start` on, or a snapshot for a reader that cannot follow on from there."""
        directory = self.engine.cache.directory
        own_run = self.engine.info.status.run
        # The numbers start again when the worker does.
        events = directory.events_from(start) if run == own_run else None
        is_snapshot = events is None
        if events is None:
            events = directory.snapshot()

        labels = [group.label for group in self.engine.layout.groups]
        listed = [
            {"kind": kind, "window": labels[group], "key": key.hex(), "tier": tier.name.lower()}
            for kind, group, key, tier in events
        ]
        return JSONResponse({"run": own_run, "next": directory.next_event, "snapshot": is_snapshot, "events": listed})
