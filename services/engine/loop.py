"""The step loop: schedule, run, apply, with each step's forward pass queued behind the step before it.

    host      │ schedule 2 │      │ apply 1 │ schedule 3 │      │ apply 2 │ schedule 4 │
    device    │ forward 1 │sample 1│ forward 2           │sample 2│ forward 3

Forward pass 2 is queued before the host knows the tokens of step 1, and takes them from the device. Sampling 2 is
queued only once step 1 has been applied, so grammars have seen every token before they mask the next. The device is
kept busy as long as the host's work for a step is shorter than a forward pass.

A pipeline has one step in flight for each stage, and none of them takes a token from the device. The loop still samples
and applies only the oldest. It also hears when an earlier stage has finished a step, so that this stage's KV can be
sent at once, and a request that has arrived meanwhile can enter the pipeline.

Workers, the simulator and the tests all run this one loop. They differ only in their `Runtime`: a worker's has a real
clock, model and link, and the simulator's has fake ones. `run` is a plain coroutine that awaits nothing but its
runtime, so it does not need asyncio.
"""

from collections import deque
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
        """Queue the step's moves and its forward pass. In each stage, they follow all of the step before."""

    def launch_sampling(self, step: Step) -> Awaitable[StepResult]:
        """Queue the rest of the oldest step. Its result comes once all stages have finished it.

        Events may be delivered while that is awaited.
        """

    def perform(self, actions: list[LinkAction]) -> None:
        """Hand actions to the link, without waiting for them."""


class Pacer(Protocol):
    """Keeps a replica in step with others that share its experts."""

    def pace(self, step: Step | None, own_steps_in_flight: int) -> Step | None:
        """Given what the engine has scheduled, return what to launch: that, or a filler in place of nothing."""


class StepLoop:
    def __init__(
        self,
        engine: Engine,
        runtime: Runtime,
        step_timeout_seconds: float,
        overlaps: bool = True,
        pacer: Pacer | None = None,
    ) -> None:
        self.engine = engine
        self.step_timeout_seconds = step_timeout_seconds
        self.tick_seconds = engine.config.transfer_timeout_seconds / TICKS_PER_TIMEOUT
        self._runtime = runtime
        self._overlaps = overlaps
        self._pacer = pacer
        self._stages = engine.layout.sharding.degrees.pipeline
        self._in_flight: deque[Step] = deque()
        self._ended_steps = 0
        self._step_started_at: float | None = None

    async def run(self) -> NoReturn:
        runtime = self._runtime
        in_flight = self._in_flight
        while True:
            await runtime.until_woken()
            self._launch_steps(1)
            if not in_flight:
                continue

            step = in_flight[0]
            self._step_started_at = runtime.now()
            pending_result = runtime.launch_sampling(step)
            self.launch_ahead()
            result = await pending_result
            self._step_started_at = None

            in_flight.popleft()
            self._ended_steps += 1
            if not step.is_filler:
                self.engine.apply(step, result, runtime.now())
            self.notify()

    def launch_ahead(self) -> None:
        """Queue as many steps as may follow those in flight. Never call this from within the engine or a role."""
        if self._in_flight:
            self._launch_steps(self._most_in_flight(self._in_flight[0]))

    def _launch_steps(self, most_in_flight: int) -> None:
        while len(self._in_flight) < most_in_flight:
            step = self._launch_next_step()
            if step is None:
                return
            self._in_flight.append(step)

    def _launch_next_step(self) -> Step | None:
        step = self.engine.schedule(self._runtime.now())
        if self._pacer is not None:
            step = self._pacer.pace(step, own_steps_in_flight=sum(not each.is_filler for each in self._in_flight))
        if step is not None:
            self._runtime.launch_forward(step)
        self._runtime.perform(self.engine.take_link_actions())
        return step

    def _most_in_flight(self, oldest: Step) -> int:
        if self._stages > 1:
            return self._stages
        is_short = self.engine.stats.expected_seconds(oldest) <= LONGEST_OVERLAPPED_SECONDS
        return 2 if self._overlaps and is_short and not self.engine.due_sequences else 1

    def on_stage_finished(self, stage: int, number: int) -> None:
        """Call this when a stage before the last has finished a step. Steps are numbered from 0, as launched."""
        # The step's result may have overtaken this news.
        if number < self._ended_steps:
            return
        step = self._in_flight[number - self._ended_steps]
        self.engine.on_stage_finished(step, stage, self._runtime.now())
        self._runtime.perform(self.engine.take_link_actions())
        self.launch_ahead()

    def notify(self) -> None:
        """Call this after changing the engine, as by submitting or cancelling a request."""
        if self.engine.store is not None:
            self.engine.store.search_for_arrivals(self._runtime.now())
        self._runtime.perform(self.engine.take_link_actions())
        self._runtime.wake()

    def on_link_events(self, events: list[LinkEvent]) -> None:
        for event in events:
            self.engine.on_link_event(event, self._runtime.now())
        # A stalled worker keeps its answers back, so that peers see silence and stop waiting.
        if self.is_live:
            self.notify()

    def on_store_news(self) -> None:
        """Call this when a job of the outside store has ended."""
        assert self.engine.store is not None
        self.engine.store.poll(self._runtime.now())
        self._runtime.wake()

    def on_tick(self) -> None:
        """Call this every `tick_seconds`, so that the deadlines of transfers and of disk reads are noticed."""
        has_deadlines = self.engine.open_transfers or self.engine.scheduler.waiting or self.engine.scheduler.receiving
        if has_deadlines and self.is_live:
            self.engine.on_tick(self._runtime.now())
            self.notify()

    @property
    def step_seconds(self) -> float:
        """For how long the oldest step in flight has been the oldest."""
        return 0.0 if self._step_started_at is None else self._runtime.now() - self._step_started_at

    @property
    def longest_wait_seconds(self) -> float:
        return self.engine.scheduler.longest_wait(self._runtime.now())

    @property
    def is_live(self) -> bool:
        return self.step_seconds < self.step_timeout_seconds
