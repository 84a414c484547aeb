"""One replica's conversations with the first ranks of the others."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Literal

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, Metric

from transom.proto.reset import CacheReset
from transom.proto.workers import RoleName
from transom.services.engine.loop import StepLoop
from transom.services.engine.replicas.lockstep import Lockstep
from transom.services.engine.replicas.metrics import combine_metrics
from transom.services.engine.step import Step
from transom.services.server.pipe import Pipe

# A scrape waits this long for a replica, and then makes do with its last metrics.
METRICS_WAIT_SECONDS = 3.0
# A replica that is slower than this changes role too, as soon as it reads its pipe.
ROLE_WAIT_SECONDS = 1.0
# The same goes for resetting its cache.
RESET_WAIT_SECONDS = 3.0


class Siblings:
    """It is the step loop's `Pacer`. A pipe that breaks is left alone, since a dead rank ends the whole worker."""

    def __init__(
        self, index: int, connections: Mapping[int, Connection], stages: int, registry: CollectorRegistry
    ) -> None:
        """`connections` has one to each other replica, by its number. `registry` has this replica's metrics."""
        self._index = index
        self._connections = connections
        self._registry = registry
        self._lockstep = Lockstep(stages)
        self._pipes: dict[int, Pipe] = {}
        self._last_metrics: dict[int, list[Metric]] = {}
        self.on_role: Callable[[RoleName], None] = lambda role: None
        """Makes this replica take a role."""
        self.on_reset: Callable[[], CacheReset | None] = lambda: None
        """Resets this replica's cache."""

    def agree_on_run(self, run: str) -> str:
        """Return the first replica's name for this start of the worker. Call it once, before `open`."""
        if self._index != 0:
            return str(self._connections[0].recv())
        for connection in self._connections.values():
            connection.send(run)
        return run

    async def open(self) -> None:
        """Call this before the step loop runs."""
        for index, connection in self._connections.items():
            self._pipes[index] = await Pipe.open(socket.socket(fileno=os.dup(connection.fileno())))

    async def converse(self, loop: StepLoop) -> None:
        async with asyncio.TaskGroup() as tasks:
            for pipe in self._pipes.values():
                tasks.create_task(pipe.listen(partial(self._on_announcement, loop), answer=self._answer))

    def pace(self, step: Step | None, own_steps_in_flight: int) -> Step | None:
        turn = self._lockstep.on_scheduled(step, own_steps_in_flight)
        if turn.announcement is not None:
            for pipe in self._pipes.values():
                pipe.send(turn.announcement)
        return turn.step

    async def gather_metrics(self) -> list[Metric]:
        """Those of the whole worker, whichever replica is asked."""
        await asyncio.gather(*map(self._refresh_metrics, self._pipes))
        self._last_metrics[self._index] = await self._own_metrics()
        return combine_metrics([self._last_metrics.get(index, []) for index in range(1 + len(self._connections))])

    async def change_role(self, role: RoleName) -> None:
        """Make all replicas take a role. Only the first may call it."""
        self.on_role(role)
        with suppress(TimeoutError):
            async with asyncio.timeout(ROLE_WAIT_SECONDS):
                await asyncio.gather(*(pipe.ask(role) for pipe in self._pipes.values()))

    async def reset_caches(self) -> list[CacheReset | None]:
        """What each replica has dropped, or None if it did not answer in time."""

        async def ask(pipe: Pipe) -> CacheReset | None:
            with suppress(TimeoutError):
                reset: CacheReset = await asyncio.wait_for(pipe.ask("reset"), RESET_WAIT_SECONDS)
                return reset
            return None

        return [self.on_reset(), *await asyncio.gather(*map(ask, self._pipes.values()))]

    async def _answer(self, wish: RoleName | Literal["reset"] | None = None) -> list[Metric] | CacheReset | None:
        """Another replica asks for this one's metrics, for a reset of its cache, or for it to take a role."""
        if wish is None:
            return await self._own_metrics()
        if wish == "reset":
            return self.on_reset()
        self.on_role(wish)
        return None

    def _on_announcement(self, loop: StepLoop, passes: int) -> None:
        if self._lockstep.on_announcement(passes):
            loop.launch_ahead()
            loop.notify()

    async def _own_metrics(self) -> list[Metric]:
        fillers = CounterMetricFamily(
            "transom_filler_steps", "Steps that only served other replicas' tokens.", self._lockstep.fillers
        )
        return [*self._registry.collect(), fillers]

    async def _refresh_metrics(self, index: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(METRICS_WAIT_SECONDS):
                self._last_metrics[index] = await self._pipes[index].ask()
