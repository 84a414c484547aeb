"""The ranks of a replica, made to look like one model runner and one link.

The first rank has the scheduler, and the others are its followers. Each follower has two pipes to the first rank: one
for steps, and one for its link. If a rank dies or freezes, ranks/watch.py ends them all.
"""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from transom.services.engine.execution.earlier_stages import EarlierStage, StageFinished
from transom.services.engine.execution.model_runner import LaunchedForward, LaunchedStep, ModelRunner
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.step import Step, StepResult
from transom.services.kvcache.tiers import Chore, Fetch
from transom.transceiver.fanout import Fanout, Output
from transom.transceiver.link import LinkAction, LinkEvent
from transom.transceiver.sharding import Degrees
from transom.transceiver.ucx.link import UcxLink

Deliver = Callable[[list[LinkEvent] | Exception], None]
SECONDS_TO_NOTICE_A_DEATH = 2.0


class Follower(NamedTuple):
    step_pipe: Connection
    link_pipe: Connection


class RankGroup:
    """Its methods belong on three threads.

    The compute thread calls `launch_forward` and `launch_sampling`, which run the last stage, and one other thread
    calls `wait`. The event loop calls `launch_in_earlier_stages` and `perform`, which never block.
    """

    def __init__(self, rendezvous: Rendezvous, followers: list[Follower]) -> None:
        self.rendezvous = rendezvous
        self._followers = followers
        *earlier_pipes, self._last_stage_pipes = _step_pipes_by_stage(rendezvous.degrees, followers)
        self._earlier_stages = [EarlierStage(stage, pipes) for stage, pipes in enumerate(earlier_pipes)]
        self._inbox: SimpleQueue[list[LinkAction] | list[LinkEvent] | Exception] = SimpleQueue()
        self._pipe_writer = ThreadPoolExecutor(1, "ranks")  # A frozen follower must not hold up the first rank's link.
        for follower in followers:
            threading.Thread(target=self._listen, args=(follower,), daemon=True).start()

    def assemble(self, runner: ModelRunner, link: UcxLink) -> tuple[bytes, ...]:
        """Take the first rank's runner and link, wait for the followers to load, and return every rank's address."""
        self.runner = runner
        self.link = link
        follower_addresses = [follower.step_pipe.recv() for follower in self._followers]
        return (link.address, *follower_addresses)

    def watch_earlier_stages(self, report: Callable[[StageFinished], None]) -> None:
        """From now on `report` hears of each step that a stage before the last has finished."""
        for stage in self._earlier_stages:
            stage.watch(report)

    def launch_in_earlier_stages(self, step: Step) -> None:
        if self._earlier_stages:
            followers_step = _pickled_for_followers(step)
            for stage in self._earlier_stages:
                stage.launch(followers_step)

    def launch_forward(self, step: Step) -> LaunchedForward:
        with self.blaming_dead_ranks():
            if self._last_stage_pipes:
                followers_step = _pickled_for_followers(step)
                for pipe in self._last_stage_pipes:
                    pipe.send_bytes(followers_step)
            return self.runner.launch_forward(step)

    def launch_sampling(self, forward: LaunchedForward) -> LaunchedStep:
        with self.blaming_dead_ranks():
            return self.runner.launch_sampling(forward)

    def wait(self, step: LaunchedStep) -> StepResult:
        """When this returns, every rank has the step's KV in its pool."""
        with self.blaming_dead_ranks():
            result = step.wait()
            for pipe in self._last_stage_pipes:
                pipe.recv()
        for stage in self._earlier_stages:
            stage.wait()
        return result

    def start_links(self, deliver: Deliver) -> None:
        """From now on `deliver` gets the events of all ranks' links, as if they were one."""
        if self._followers:
            self.link.start(self._inbox.put)
            threading.Thread(target=self._fan_out, args=(deliver,), daemon=True).start()
        else:
            self.link.start(deliver)

    def perform(self, actions: list[LinkAction]) -> None:
        if not self._followers:
            self.link.perform(actions)
        elif actions:
            self._inbox.put(actions)

    @contextmanager
    def blaming_dead_ranks(self) -> Iterator[None]:
        """Hold back errors for a moment, so that if a rank has died, its death is what gets reported.

        It breaks the other ranks' pipes and all-reduces, whose errors would not name the cause.
        """
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self.rendezvous.degrees.ranks > 1:
                time.sleep(SECONDS_TO_NOTICE_A_DEATH)
            raise

    def _fan_out(self, deliver: Deliver) -> None:
        """Pass the engine's actions to the ranks' links, and their events back, until a link fails."""
        fanout = Fanout(1 + len(self._followers))
        while True:
            items = self._inbox.get()
            if isinstance(items, Exception):
                deliver(items)
                return
            output = Output()
            for item in items:
                fanout.take(item, output)
            self.link.perform(output.for_first)
            if output.for_others:
                data = pickle.dumps(output.for_others)
                for follower in self._followers:
                    self._pipe_writer.submit(follower.link_pipe.send_bytes, data)
            if output.events:
                deliver(output.events)

    def _listen(self, follower: Follower) -> None:
        """Collect a follower's link events."""
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(follower.link_pipe.recv())


def _step_pipes_by_stage(degrees: Degrees, followers: list[Follower]) -> list[list[Connection]]:
    pipes: list[list[Connection]] = [[] for _ in range(degrees.pipeline)]
    for rank, follower in enumerate(followers, start=1):
        pipes[degrees.place_of(rank).stage].append(follower.step_pipe)
    return pipes


def _pickled_for_followers(step: Step) -> bytes:
    """Only the first rank samples, and only it reads the disk."""
    copies: list[Chore] = [move for move in step.moves if not isinstance(move, Fetch)]
    return pickle.dumps(replace(step, moves=copies, chunks=[], setups=[]))
