"""Puts a worker together from a model, a link and a role, and serves it."""

import logging
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

import uvloop
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry

from transom import TransomError
from transom.proto.codec import MAX_MESSAGE_BYTES, MEDIA_TYPE, encode
from transom.proto.generate import Failure
from transom.proto.workers import RoleName, WorkerInfo, WorkerStatus
from transom.services.engine.execution.rank_group import RankGroup
from transom.services.engine.loop import StepLoop
from transom.services.engine.metrics import WorkerCollector
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.role import Role, RoleConfig
from transom.services.engine.scheduler import Scheduler
from transom.services.engine.startup.loading import LoadedModel, Task, load_model, open_link
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.server import http
from transom.services.server.auth import Auth
from transom.services.server.options import ServerOptions
from transom.services.server.serving import Drain, serve

log = logging.getLogger(__name__)

SomeRole = TypeVar("SomeRole", bound=Role[Any])


def failure_response(status: int, reason: str) -> Response:
    return Response(encode(Failure(reason=reason)), status, media_type=MEDIA_TYPE)


def role_config(
    task: Task, model: LoadedModel, addresses: tuple[bytes, ...], link_settings: dict[str, str]
) -> RoleConfig:
    info = WorkerInfo(
        role=task.role,
        address=addresses[0],
        max_model_len=model.capacity.max_model_len,
        transfer_all_blocks=task.options.transfer_all_blocks,
        model=model.identity,
        transport=link_settings,
        tokens_per_block=task.options.tokens_per_block,
        other_ranks=addresses[1:],
        status=WorkerStatus(run=secrets.token_hex(8)),
    )
    return RoleConfig(info, model.spec.vocab_size, model.spec.kv_heads, task.options.transfer_timeout)


class Worker(Generic[SomeRole]):
    """A loaded worker. A role's own routes can be added to `app` before `serve`."""

    def __init__(
        self,
        name: RoleName,
        make_role: Callable[[Scheduler, RoleConfig], SomeRole],
        model_name: str,
        server: ServerOptions,
        options: WorkerOptions,
        share: Share,
        listener: socket.socket,
    ) -> None:
        if not (http.is_loopback(listener) or server.cluster_token or options.insecure):
            raise TransomError(
                f"with --host {server.host} anyone on the network could use this worker and read its cache; "
                "give --cluster-token, or --insecure if the network is trusted"
            )
        self._listener, self._token, self._drain = listener, server.cluster_token, Drain(server.drain_timeout)
        self.checkpoint = checkpoint = find_checkpoint(model_name, server.revision)
        secret = self._token.get_secret_value().encode() if self._token else b""
        task = Task(name, checkpoint, options, server.max_model_len, share, http.is_loopback(listener), secret)
        team = RankGroup(task, server.log_format)
        # Loaded on the thread that runs the steps, since thread counts and the current GPU belong to a thread.
        compute_thread = ThreadPoolExecutor(1, "compute")
        with team.blaming_dead_ranks():
            model = compute_thread.submit(load_model, task, team.ranks).result()
            link = open_link(task, model, 0)
            config = role_config(task, model, team.assemble(model.runner, link), link.settings)
        # Pages carry no proof of their sender but their tag, so that must not be guessable.
        self.role = make_role(model.scheduler, replace(config, first_transfer_id=secrets.randbits(39)))
        self.loop = StepLoop(self.role, team, compute_thread, options.step_timeout)
        self.app = FastAPI(openapi_url=None)
        registry = CollectorRegistry()
        registry.register(collector := WorkerCollector(self.loop, link, model.runner.block_copier.disk))
        self.role.on_stages, self._link = collector.on_stages, link
        http.add_probes(self.app, registry, lambda: self.loop.is_live, self._unready)
        self.app.get("/info")(self._info)
        self.app.get("/cache_events")(self._cache_events)
        self._run_id = config.info.status.run

    def serve(self) -> None:
        too_large = failure_response(413, f"the message is over {MAX_MESSAGE_BYTES} bytes")
        refusal = failure_response(401, "refused: it needs the same --cluster-token as the router")
        app = Auth(http.RequestGuard(self.app, MAX_MESSAGE_BYTES, too_large), filter(None, [self._token]), refusal)
        log.info("ready at %s", http.url_of(self._listener))
        uvloop.run(serve(app, self._listener, self.loop.run(), self._drain, lambda: bool(self.role.transfers)))

    def _unready(self) -> str | None:
        return "it is draining" if self._drain.has_begun else None if self.loop.is_live else "a step has stalled"

    async def _info(self) -> Response:
        if not self.loop.is_live:
            return failure_response(503, "a step has stalled")
        transports = tuple(sorted(set(self._link.transports.values())))
        return Response(encode(self.role.describe(self._drain.has_begun, transports)), media_type=MEDIA_TYPE)

    async def _cache_events(self, run: str = "", start: int = 0) -> Response:
        """Numbers mean something only within one run of the worker."""
        directory, labels = self.role.cache.directory, [group.label for group in self.role.layout.groups]
        events = directory.events_from(start) if run == self._run_id else None
        listed = [
            {"kind": kind, "window": labels[group], "key": key.hex(), "tier": tier.name.lower()}
            for kind, group, key, tier in (directory.snapshot() if events is None else events)
        ]
        return JSONResponse(
            {"run": self._run_id, "next": directory.next_event, "snapshot": events is None, "events": listed}
        )
