"""Drives a role: schedule, run, apply.

The role is touched only on the event loop, so it needs no locks. The forward pass and UCX each have
a thread, which is why a worker in the middle of a long step still answers HTTP and heartbeats.
"""

import asyncio
import logging
import os
import time
from concurrent.futures import Executor
from typing import Any

from transom.services.engine.execution.rank_group import RankGroup
from transom.services.engine.role import Role
from transom.transceiver.link import LinkEvent

log = logging.getLogger(__name__)

TICKS_PER_TIMEOUT = 10
STEP_TIMEOUTS_BEFORE_EXIT = 3


class StepLoop:
    def __init__(self, role: Role[Any], team: RankGroup, compute_thread: Executor, step_timeout: float) -> None:
        self.role = role
        self._step_timeout = step_timeout
        self._team, self._compute_thread = team, compute_thread
        self._changed = asyncio.Event()
        self._step_started_at: float | None = None

    @property
    def step_seconds(self) -> float:
        """For how long the current step has been running."""
        return 0.0 if self._step_started_at is None else time.monotonic() - self._step_started_at

    @property
    def is_live(self) -> bool:
        return self.step_seconds < self._step_timeout

    def notify(self) -> None:
        """Call this after changing the role."""
        self._team.perform(self.role.take_actions())
        self._changed.set()

    async def run(self) -> None:
        """Returns only by raising: a worker whose step or link has failed must not go on."""
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[LinkEvent] | Exception] = asyncio.Queue()

        def post(item: list[LinkEvent] | Exception) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, item)

        self._team.runner.block_copier.on_fetched = lambda: post([])
        self._team.start(post)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._run_steps())
                tasks.create_task(self._take_events(inbox))
                tasks.create_task(self._tick())
                tasks.create_task(self._exit_if_stuck())
        finally:
            self._team.link.close()

    async def _run_steps(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._changed.clear()
            step = self.role.next_step(time.monotonic())
            self._team.perform(self.role.take_actions())
            if step is None:
                await self._changed.wait()
                continue
            self._step_started_at = time.monotonic()
            samples = await loop.run_in_executor(self._compute_thread, self._team.run, step)
            self.role.costs.on_step(step, time.monotonic() - self._step_started_at)
            self._step_started_at = None
            self.role.on_step(step, samples, time.monotonic())

    async def _take_events(self, inbox: asyncio.Queue[list[LinkEvent] | Exception]) -> None:
        while not isinstance(events := await inbox.get(), Exception):
            for event in events:
                self.role.on_event(event, time.monotonic())
            # A stalled worker keeps its answers back, so that peers see silence and stop waiting.
            if self.is_live:
                self.notify()
        raise events

    async def _exit_if_stuck(self) -> None:
        """So that it is restarted. Counting ticks leaves out the time for which the whole process was frozen."""
        ticks = 0
        while ticks <= (STEP_TIMEOUTS_BEFORE_EXIT - 1) * TICKS_PER_TIMEOUT:
            await asyncio.sleep(self._step_timeout / TICKS_PER_TIMEOUT)
            ticks = 0 if self.is_live else ticks + 1
        log.error("a step has lasted %d times --step-timeout, so this worker exits", STEP_TIMEOUTS_BEFORE_EXIT)
        os._exit(1)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self.role.config.transfer_timeout_seconds / TICKS_PER_TIMEOUT)
            if (self.role.transfers or self.role.scheduler.waiting) and self.is_live:
                self.role.on_tick(time.monotonic())
                self.notify()
