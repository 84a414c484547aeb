"""One API server: it serves the connections that the coordinator hands it, by its mirror of the fleet."""

import asyncio
import os
import signal
import socket
from functools import partial

import uvloop
from prometheus_client.metrics_core import Metric

from transom.services.router.adapters.changes import Load, Unload
from transom.services.router.admin.orders import Order
from transom.services.router.api.bodies import Json
from transom.services.router.api_servers.messages import BeginDrain, PollSoon, Readiness
from transom.services.router.api_servers.replication import Change, MirroredFleet
from transom.services.router.api_servers.shared_counts import SharedCounts
from transom.services.router.app import create_app, read_limits
from transom.services.router.errors import ApiError
from transom.services.router.fleet.counts import Count
from transom.services.router.fleet.members import Member
from transom.services.router.metrics import RouterMetrics
from transom.services.router.setup import RouterSetup
from transom.services.server.handover import Handover
from transom.services.server.pipe import Pipe
from transom.services.server.serving import Drain, serve

_HEARTBEAT_SECONDS = 0.25


def run_api_server(
    setup: RouterSetup, counts: SharedCounts, index: int, pipe_end: socket.socket, taking: socket.socket
) -> None:
    # The coordinator decides when to stop, also where a signal goes to the whole process group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    handover = Handover(taking, on_closed=partial(counts.connections[index].add, -1))

    async def run() -> None:
        _beat(counts.heartbeats[index])
        await ApiServer(setup, counts, await Pipe.open(pipe_end)).serve(handover)

    uvloop.run(run())


def _beat(heartbeats: Count) -> None:
    heartbeats.add(1)
    asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, _beat, heartbeats)


class ApiServer:
    """To the rest of its process it is the `Health`, the `Keeper` and the `Admin`, which are the coordinator's."""

    def __init__(self, setup: RouterSetup, counts: SharedCounts, pipe: Pipe) -> None:
        self._setup = setup
        self._pipe = pipe
        self._fleet = MirroredFleet(setup.spec.identity(), counts, report=pipe.send)
        self._metrics = RouterMetrics()
        self._drain = Drain(setup.server.drain_timeout)
        self._why_unready: str | None = "it is starting"

    def why_unready(self) -> str | None:
        return self._why_unready

    def poll_soon(self, member: Member) -> None:
        self._pipe.send(PollSoon(member.key))

    async def change(self, change: Load | Unload) -> ApiError | None:
        refusal: ApiError | None = await self._pipe.ask(change)
        return refusal

    async def carry_out(self, order: Order) -> Json | ApiError:
        outcome: Json | ApiError = await self._pipe.ask(order)
        return outcome

    async def serve(self, handover: Handover) -> None:
        setup = self._setup
        async with setup.worker_session() as session:
            client = setup.client(setup.routing(self._fleet), self, session)
            limits = read_limits(setup, self._metrics)
            app = create_app(
                setup, client, self, self, self._drain, self._metrics, limits, gather_metrics=self._pipe.ask
            )
            await serve(app, handover, limits, self._follow_coordinator(), self._drain, tls=setup.tls_files)

    async def _follow_coordinator(self) -> None:
        await self._pipe.listen(self._on_message, answer=self._own_metrics)
        # The coordinator has ended, or has given up on this process and says so itself.
        os._exit(1)

    def _on_message(self, message: Change | Readiness | BeginDrain) -> None:
        match message:
            case Readiness():
                self._why_unready = message.why_unready
            case BeginDrain():
                self._drain.begin()
            case _:
                self._fleet.apply(message)

    async def _own_metrics(self) -> list[Metric]:
        return list(self._metrics.registry.collect())
