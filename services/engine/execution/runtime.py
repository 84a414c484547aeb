"""Runs the step loop in a real worker, on asyncio.

The event loop owns the engine. Launching steps, waiting for them, UCX and the disk each have a thread of their own,
which is why a worker in the middle of a long step still answers HTTP requests and heartbeats.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from transom.services.engine.execution.earlier_stages import StageFinished
from transom.services.engine.execution.model_runner import LaunchedForward
from transom.services.engine.execution.rank_group import RankGroup
from transom.services.engine.loop import StepLoop
from transom.services.engine.step import Step, StepResult
from transom.transceiver.link import LinkAction, LinkEvent

News = list[LinkEvent] | StageFinished | Exception


class WorkerRuntime:
    def __init__(self, ranks: RankGroup, compute_thread: Executor) -> None:
        self._ranks = ranks
        self._compute_thread = compute_thread
        self._waiting_thread = ThreadPoolExecutor(1, "results")
        self._forward: Future[LaunchedForward] | None = None
        """The first rank's forward pass whose sampling has yet to be launched."""
        self._behind_sampling: deque[Step] = deque()
        """The steps that the first rank can begin only after that."""
        self._woken = asyncio.Event()
        self._inbox: asyncio.Queue[News] = asyncio.Queue()

    def now(self) -> float:
        return time.monotonic()

    def wake(self) -> None:
        self._woken.set()

    async def until_woken(self) -> None:
        # After a step this does not yield, so the next step starts before the last one's tokens are written out.
        await self._woken.wait()
        self._woken.clear()

    def launch_forward(self, step: Step) -> None:
        self._ranks.launch_in_earlier_stages(step)
        self._behind_sampling.append(step)
        self._launch_in_last_stage()

    def launch_sampling(self, step: Step) -> Awaitable[StepResult]:
        # Each job takes the result of the one before, and so also passes on its error.
        forward = self._forward
        assert forward is not None
        launched = self._compute_thread.submit(lambda: self._ranks.launch_sampling(forward.result()))
        self._forward = None
        self._launch_in_last_stage()
        return asyncio.wrap_future(self._waiting_thread.submit(lambda: self._ranks.wait(launched.result())))

    def _launch_in_last_stage(self) -> None:
        if self._forward is None and self._behind_sampling:
            self._forward = self._compute_thread.submit(self._ranks.launch_forward, self._behind_sampling.popleft())

    def perform(self, actions: list[LinkAction]) -> None:
        self._ranks.perform(actions)

    async def drive(self, loop: StepLoop) -> None:
        """Run the loop, and feed it events and ticks. It ends only by raising: a failed step or link is fatal."""
        event_loop = asyncio.get_running_loop()

        def post(item: News) -> None:
            event_loop.call_soon_threadsafe(self._inbox.put_nowait, item)

        def on_fetched() -> None:
            """A finished disk read is no event of the link, but a sequence or a peer may be waiting for it."""
            event_loop.call_soon_threadsafe(loop.on_tick)
            post([])

        def tick_after(seconds: float) -> None:
            event_loop.call_later(seconds, loop.on_tick)

        self._ranks.runner.block_copier.on_fetched = on_fetched
        loop.engine.tick_after = tick_after
        self._ranks.start_links(post)
        self._ranks.watch_earlier_stages(post)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(loop.run())
                tasks.create_task(self._deliver_events(loop))
                tasks.create_task(_tick(loop))
        finally:
            self._ranks.link.close()

    async def _deliver_events(self, loop: StepLoop) -> None:
        while True:
            news = await self._inbox.get()
            if isinstance(news, Exception):
                raise news
            if isinstance(news, StageFinished):
                loop.on_stage_finished(news.stage, news.step_number)
            else:
                loop.on_link_events(news)


async def _tick(loop: StepLoop) -> None:
    while True:
        await asyncio.sleep(loop.tick_seconds)
        loop.on_tick()
