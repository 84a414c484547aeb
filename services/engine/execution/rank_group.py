"""A worker's tensor-parallel ranks, made to look like one model runner and one link.

The first rank is the worker's own process, and has the scheduler. The others are its child processes, the followers.
Each follower has two pipes to the first rank: one for steps, and one for its link. The first rank exits when they
close, and the kernel kills the followers when it does.
"""

import logging
import os
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from transom.services.engine.execution.model_runner import LaunchedForward, LaunchedStep, ModelRunner
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.step import Step, StepResult
from transom.services.kvcache.tiers import Fetch, Move
from transom.transceiver.fanout import Fanout, Output
from transom.transceiver.link import LinkAction, LinkEvent
from transom.transceiver.ucx.link import UcxLink

log = logging.getLogger(__name__)

Deliver = Callable[[list[LinkEvent] | Exception], None]
SECONDS_TO_NOTICE_A_DEATH = 2.0


class Follower(NamedTuple):
    process: subprocess.Popen[bytes]
    step_pipe: Connection
    link_pipe: Connection


class RankGroup:
    """The launches belong on the compute thread, `wait` on one other thread, and `perform` on the event loop."""

    def __init__(self, rendezvous: Rendezvous, followers: list[Follower]) -> None:
        self.rendezvous = rendezvous
        self._followers = followers
        self._inbox: SimpleQueue[list[LinkAction] | list[LinkEvent] | Exception] = SimpleQueue()
        self._pipe_writer = ThreadPoolExecutor(1, "ranks")  # A frozen follower must not hold up the first rank's link.
        for index, follower in enumerate(followers, start=1):
            threading.Thread(target=self._listen, args=(index, follower), daemon=True).start()

    def assemble(self, runner: ModelRunner, link: UcxLink) -> tuple[bytes, ...]:
        """Take the first rank's runner and link, wait for the followers to load, and return every rank's address."""
        self.runner = runner
        self.link = link
        follower_addresses = [follower.step_pipe.recv() for follower in self._followers]
        return (link.address, *follower_addresses)

    def launch_forward(self, step: Step) -> LaunchedForward:
        with self.blaming_dead_ranks():
            if self._followers:
                # Only the first rank samples, and only it reads the disk.
                copies: list[Move | Fetch] = [move for move in step.moves if isinstance(move, Move)]
                followers_step = pickle.dumps(replace(step, moves=copies, chunks=[], setups=[]))
                for follower in self._followers:
                    follower.step_pipe.send_bytes(followers_step)
            return self.runner.launch_forward(step)

    def launch_sampling(self, forward: LaunchedForward) -> LaunchedStep:
        with self.blaming_dead_ranks():
            return self.runner.launch_sampling(forward)

    def wait(self, step: LaunchedStep) -> StepResult:
        """When this returns, every rank has the step's KV in its pool."""
        with self.blaming_dead_ranks():
            result = step.wait()
            for follower in self._followers:
                follower.step_pipe.recv()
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
        """Hold back errors for a moment, so that if a follower has died, its death is what gets reported.

        It breaks the other ranks' pipes and all-reduces, whose errors would not name the cause.
        """
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self._followers:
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

    def _listen(self, index: int, follower: Follower) -> None:
        """Collect a follower's link events. The end of its pipe is the end of the worker."""
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(follower.link_pipe.recv())
        log.error("rank %d has ended with status %d, so this worker exits", index, follower.process.wait())
        os._exit(1)  # A step may be waiting for that rank, where nothing can interrupt it.
