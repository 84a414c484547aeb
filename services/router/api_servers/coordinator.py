"""The first process of a router that has several. It polls the workers for all, and deals out the connections."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.process import BaseProcess

import uvloop
from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import Metric

from transom import TransomError
from transom.services.router.adapters.changes import Load, Unload
from transom.services.router.adapters.keeper import AdapterKeeper
from transom.services.router.admin.administrator import Administrator
from transom.services.router.admin.orders import Order
from transom.services.router.admin.upkeep import keep_fleet
from transom.services.router.api_servers.api_server import run_api_server
from transom.services.router.api_servers.messages import BeginDrain, PollSoon, Readiness
from transom.services.router.api_servers.replication import Change, Convicted, Lost, PublishedFleet
from transom.services.router.api_servers.shared_counts import CountTable, SharedCounts
from transom.services.router.app import add_gauges
from transom.services.router.fleet.counts import Count
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.metrics import RouterMetrics
from transom.services.router.setup import RouterSetup
from transom.services.server.handover import hand_over, handover_pair
from transom.services.server.metric_sums import sum_metrics
from transom.services.server.pipe import Pipe
from transom.services.server.processes import describe_exit, fork
from transom.services.server.serving import Drain

log = logging.getLogger(__name__)

# A scrape waits this long for an API server, and then makes do with its last metrics.
METRICS_WAIT_SECONDS = 3.0
# How long after the drain's timeout an API server may take to exit.
EXIT_SECONDS = 5.0
# An API server that misses this many polls in a row gets no more connections, and after the second number is killed.
# Polls are counted, rather than time, so that a freeze of the whole router counts against none of them.
SILENT_POLLS = 40
FROZEN_POLLS = 1200
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Child:
    """An API server, as the coordinator sees it."""

    process: BaseProcess
    pipe_end: socket.socket
    giving: socket.socket
    connections: Count
    heartbeats: Count
    last_metrics: list[Metric] = field(default_factory=list)
    last_heartbeat: int = 0
    missed_polls: int = 0

    def check_pulse(self) -> None:
        heartbeat = self.heartbeats.total
        self.missed_polls = self.missed_polls + 1 if heartbeat == self.last_heartbeat else 0
        self.last_heartbeat = heartbeat
        if self.missed_polls == FROZEN_POLLS:
            log.error("the api-server process (%s) is frozen", self.process.pid)
            self.process.kill()


def serve_with_api_servers(setup: RouterSetup, listener: socket.socket) -> None:
    count = setup.options.api_server_count
    table = CountTable(count)
    counts = SharedCounts(table, process=count)
    # A collection in a child would copy every page that has one of these objects.
    gc.freeze()
    children: list[_Child] = []

    def run_child(index: int, pipe_end: socket.socket, taking: socket.socket, not_its: list[socket.socket]) -> None:
        for each in not_its:
            each.close()
        run_api_server(setup, SharedCounts(table, process=index), index, pipe_end, taking)

    own_sockets = [listener]
    try:
        for index in range(count):
            our_end, its_end = socket.socketpair()
            giving, taking = handover_pair()
            own_sockets += [our_end, giving]
            with its_end, taking:
                process = fork("api-server", partial(run_child, index, its_end, taking, own_sockets))
            children.append(_Child(process, our_end, giving, counts.connections[index], counts.heartbeats[index]))
            log.info("started the api-server process (%d)", process.pid)
        uvloop.run(Coordinator(setup, counts, children).run(listener))
    finally:
        for child in children:
            child.process.kill()


class Coordinator:
    def __init__(self, setup: RouterSetup, counts: SharedCounts, children: list[_Child]) -> None:
        self._setup = setup
        self._children = children
        self._pipes: dict[_Child, Pipe] = {}
        self._fleet = PublishedFleet(setup.spec.identity(), counts, self._publish)
        self._health: HealthChecker
        self._keeper: AdapterKeeper
        self._admin: Administrator
        self._drain = Drain(setup.server.drain_timeout)
        # Only the metrics of the whole router and this process's own use of the machine are ever above 0.
        self._metrics = RouterMetrics()
        add_gauges(self._metrics, self._fleet)
        ProcessCollector(registry=self._metrics.registry)

    async def run(self, listener: socket.socket) -> None:
        """Serve until the drain is over. It begins with SIGTERM, or with the death of an API server."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_sigterm)
        for child in self._children:
            self._pipes[child] = await Pipe.open(child.pipe_end)
        async with self._setup.worker_session() as session, asyncio.TaskGroup() as tasks:
            self._health = HealthChecker(self._setup.routing(self._fleet), session, self._setup.worker_urls)
            self._keeper = AdapterKeeper(self._fleet, self._health, session, self._setup.server.lora_modules)
            drain_timeout = self._setup.server.drain_timeout
            self._admin = Administrator(self._fleet, self._health, session, self._metrics, drain_timeout)
            polling = tasks.create_task(keep_fleet(self._keeper, self._admin, self._setup.options))
            listening = [
                tasks.create_task(pipe.listen(self._on_message, answer=self._answer)) for pipe in self._pipes.values()
            ]
            dealing = tasks.create_task(self._deal_connections(listener))

            death = await self._watch_until_notice_is_given()
            dealing.cancel()
            await asyncio.wait([dealing])
            listener.close()
            await self._let_children_finish()
            for task in (polling, *listening):
                task.cancel()
        if death:
            raise TransomError(death)

    # The life cycle

    def _on_sigterm(self) -> None:
        # A second one ends the router at once.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
        self._begin_drain()

    def _begin_drain(self) -> None:
        if not self._drain.has_begun:
            log.info("draining")
            self._drain.begin()
            self._broadcast(BeginDrain())

    async def _watch_until_notice_is_given(self) -> str | None:
        """Return how an API server died, if one did."""
        death = None
        while not self._drain.has_given_notice:
            await asyncio.sleep(_POLL_SECONDS)
            for child in self._children:
                child.check_pulse()
            exits = [describe_exit(child.process) for child in self._children]
            if death is None and any(exits):
                death = next(filter(None, exits))
                log.error("%s, so the router stops", death)
                self._begin_drain()
        return death

    async def _let_children_finish(self) -> None:
        for child in self._children:
            child.giving.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._setup.server.drain_timeout + EXIT_SECONDS):
                while any(child.process.is_alive() for child in self._children):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    # Connections

    async def _deal_connections(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        turns = list(self._children)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(_POLL_SECONDS)
                continue
            with connection:
                while not _give_to_least_busy(connection, turns):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    # The fleet

    def _publish(self, change: Change) -> None:
        self._broadcast(change)
        # Later, since the health checker is in the middle of a change.
        asyncio.get_running_loop().call_soon(self._publish_readiness)

    def _publish_readiness(self) -> None:
        self._broadcast(Readiness(self._keeper.why_unready()))

    def _broadcast(self, message: Change | Readiness | BeginDrain) -> None:
        for pipe in self._pipes.values():
            pipe.send(message)

    def _on_message(self, message: Lost | PollSoon | Convicted) -> None:
        if isinstance(message, Convicted):
            self._fleet.on_conviction(*message)
            return
        member = self._fleet.find(message.worker)
        if member is None:
            return
        if isinstance(message, Lost):
            self._fleet.on_failure(member, message.problem)
        else:
            self._health.poll_soon(member)

    async def _answer(self, change: Load | Unload | Order | None = None) -> object:
        """A change is published before it is answered, so every API server knows of it before its client does."""
        if change is None:
            return await self._gather_metrics()
        if isinstance(change, Load | Unload):
            return await self._keeper.change(change)
        return await self._admin.carry_out(change)

    # Metrics

    async def _gather_metrics(self) -> list[Metric]:
        living = [child for child in self._children if child.process.is_alive()]
        await asyncio.gather(*map(self._refresh_metrics, living))
        of_children = [family for child in self._children for family in child.last_metrics]
        return sum_metrics([*self._metrics.registry.collect(), *of_children])

    async def _refresh_metrics(self, child: _Child) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(METRICS_WAIT_SECONDS):
                child.last_metrics = await self._pipes[child].ask()


def _give_to_least_busy(connection: socket.socket, turns: list[_Child]) -> bool:
    """Hand a connection to the child that has the fewest. Among equals, the first in `turns` gets it, and goes last."""
    for child in sorted(turns, key=lambda child: child.connections.total):
        if child.missed_polls < SILENT_POLLS and hand_over(connection, child.giving):
            child.connections.add(1)
            turns.remove(child)
            turns.append(child)
            return True
    return False
