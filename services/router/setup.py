"""What each of a router's processes is built from."""

from dataclasses import dataclass
from pathlib import Path

import aiohttp

from transom.proto.workers import RoleName
from transom.services.models.spec import ModelSpec
from transom.services.router.fleet.client import FleetClient
from transom.services.router.fleet.health import Health
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.services.router.options import RouterOptions
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.server.options import ServerOptions


@dataclass(frozen=True)
class RouterSetup:
    spec: ModelSpec
    model: ServedModel
    worker_urls: dict[RoleName, list[str]]
    server: ServerOptions
    options: RouterOptions

    @property
    def tls_files(self) -> tuple[Path | None, Path | None]:
        return self.options.ssl_certfile, self.options.ssl_keyfile

    def routing(self, fleet: Fleet) -> Routing:
        options = self.options
        return Routing(fleet, self.spec.caches, options.routing, options.max_local_prefill_length, options.peer_reads)

    def client(self, routing: Routing, health: Health, session: aiohttp.ClientSession) -> FleetClient:
        options = self.options
        return FleetClient(routing, health, session, options.worker_timeout, migrates=not options.no_migration)

    def worker_session(self) -> aiohttp.ClientSession:
        """Open the HTTP session for all that a process asks of workers. It has no limit on connections."""
        headers = {}
        if self.server.cluster_token:
            headers["Authorization"] = f"Bearer {self.server.cluster_token.get_secret_value()}"
        seconds = self.options.worker_timeout
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds),
            headers=headers,
        )
