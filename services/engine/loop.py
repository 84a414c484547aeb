"""The step loop: schedule, run, apply, with each step's forward pass queued behind the step before it.

    host      │ schedule 2 │      │ apply 1 │ schedule 3 │      │ apply 2 │ schedule 4 │
    device    │ forward 1 │sample 1│ forward 2           │sample 2│ forward 3

Forward pass 2 is queued before the host knows the tokens of step 1, and takes them from the device. Sampling 2 is
queued only once step 1 has been applied, so grammars have seen every token before they mask the next. The device is
kept busy as long as the host's work for a step is shorter than a forward pass.

Workers, the simulator and the tests all run this one loop. They differ only in their `Runtime`: a worker's has a real
clock, model and link, and the simulator's has fake ones. `run` is a plain coroutine that awaits nothing but its
runtime, so it does not need asyncio.
"""

from collections.abc import Awaitable
from typing import NoReturn, Protocol

from transom.services.engine.engine import Engine
from transom.services.engine.step import Step, StepResult
from transom.transceiver.link import LinkAction, LinkEvent

TICKS_PER_TIMEOUT = 10
# No step is queued behind a longer one. Overlap would save a few percent, and new requests would wait for both steps.
LONGEST_OVERLAPPED_SECONDS = 0.05


class Runtime(Protocol):
    """The world outside the engine. It calls the loop on one thread only, so the engine needs no locks."""

    def now(self) -> float: ...

    def wake(self) -> None:
        """Let the current or the next call of `until_woken` return."""

    async def until_woken(self) -> None: ...

    def launch_forward(self, step: Step) -> None:
        """Queue the step's moves and its forward pass behind all that was queued before."""

    def launch_sampling(self, step: Step) -> Awaitable[StepResult]:
        """Queue the rest of the step that was launched last. Events may be delivered while its result is awaited."""

    def perform(self, actions: list[LinkAction]) -> None:
        """Hand actions to the link, without waiting for them."""


class StepLoop:
    def __init__(self, engine: Engine, runtime: Runtime, step_timeout_seconds: float, overlaps: bool = True) -> None:
        self.engine = engine
        self.step_timeout_seconds = step_timeout_seconds
        self.tick_seconds = engine.config.transfer_timeout_seconds / TICKS_PER_TIMEOUT
        self._runtime = runtime
        self._overlaps = overlaps
        self._step_started_at: float | None = None

    async def run(self) -> NoReturn:
        runtime = self._runtime
        step = None
        while True:
            await runtime.until_woken()
            step = step or self._launch_next_step()
            if step is None:
                continue

            self._step_started_at = runtime.now()
            pending_result = runtime.launch_sampling(step)
            next_step = self._launch_next_step() if self._should_overlap(step) else None
            result = await pending_result
            self._step_started_at = None

            self.engine.apply(step, result, runtime.now())
            self.notify()
            step = next_step

    def _launch_next_step(self) -> Step | None:
        step = self.engine.schedule(self._runtime.now())
        if step is not None:
            self._runtime.launch_forward(step)
        self._runtime.perform(self.engine.take_link_actions())
        return step

    def _should_overlap(self, step: Step) -> bool:
        return self._overlaps and self.engine.stats.expected_seconds(step) <= LONGEST_OVERLAPPED_SECONDS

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
    def longest_wait_seconds(self) -> float:
        return self.engine.scheduler.longest_wait(self._runtime.now())

    @property
    def is_live(self) -> bool:
        return self.step_seconds < self.step_timeout_seconds
