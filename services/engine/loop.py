"""The step loop: schedule, run, apply.

Workers, the simulator and the tests all run this one loop. They differ only in their `Runtime`: a worker's has a real
clock, model and link, and the simulator's has fake ones. `run` is a plain coroutine that awaits nothing but its
runtime, so it does not need asyncio.
"""

from typing import NoReturn, Protocol

from transom.services.engine.engine import Engine
from transom.services.engine.step import Sample, Step
from transom.transceiver.link import LinkAction, LinkEvent

TICKS_PER_TIMEOUT = 10


class Runtime(Protocol):
    """The world outside the engine. It calls the loop on one thread only, so the engine needs no locks."""

    def now(self) -> float: ...

    def wake(self) -> None:
        """Let the current or the next call of `until_woken` return."""

    async def until_woken(self) -> None: ...

    async def run_step(self, step: Step) -> list[Sample]:
        """Make the step's moves and run its forward pass. Events may be delivered meanwhile."""

    def perform(self, actions: list[LinkAction]) -> None:
        """Hand actions to the link, without waiting for them."""


class StepLoop:
    def __init__(self, engine: Engine, runtime: Runtime, step_timeout_seconds: float) -> None:
        self.engine = engine
        self.step_timeout_seconds = step_timeout_seconds
        self.tick_seconds = engine.config.transfer_timeout_seconds / TICKS_PER_TIMEOUT
        self._runtime = runtime
        self._step_started_at: float | None = None

    async def run(self) -> NoReturn:
        runtime = self._runtime
        while True:
            await runtime.until_woken()
            step = self.engine.schedule(runtime.now())
            runtime.perform(self.engine.take_link_actions())
            if step is None:
                continue

            self._step_started_at = runtime.now()
            samples = await runtime.run_step(step)
            self.engine.stats.time_step(step, self.step_seconds)
            self._step_started_at = None

            self.engine.apply(step, samples, runtime.now())
            self.notify()

    def notify(self) -> None:
        """Call this after changing the engine, as by submitting or cancelling a request."""
        self._runtime.perform(self.engine.take_link_actions())
        self._runtime.wake()

    def on_link_events(self, events: list[LinkEvent]) -> None:
        for event in events:
            self.engine.on_link_event(event, self._runtime.now())
        # A stalled worker keeps its answers back, so that peers see silence and stop waiting.
        if self.is_live:
            self.notify()

    def on_tick(self) -> None:
        """Call this every `tick_seconds`, so that the deadlines of transfers and of disk reads are noticed."""
        has_deadlines = self.engine.open_transfers or self.engine.scheduler.waiting
        if has_deadlines and self.is_live:
            self.engine.on_tick(self._runtime.now())
            self.notify()

    @property
    def step_seconds(self) -> float:
        """For how long the current step has been running."""
        return 0.0 if self._step_started_at is None else self._runtime.now() - self._step_started_at

    @property
    def is_live(self) -> bool:
        return self.step_seconds < self.step_timeout_seconds
