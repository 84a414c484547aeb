"""A worker's ranks as one runner and one link. The first has the scheduler, and the others are its child processes.

Each of those has two pipes to the first: one for steps, and one for the link. Either side exits when they close.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from tempfile import mkdtemp
from typing import NamedTuple

from transom.services.engine.execution.model_runner import ModelRunner
from transom.services.engine.startup.devices import choose_device
from transom.services.engine.startup.loading import Task, load_rank, open_link
from transom.services.engine.step import Sample, Step
from transom.services.kvcache.tiers import Move
from transom.services.models.config import read_spec
from transom.services.models.ranks import Ranks
from transom.transceiver.fanout import Fanout, Output
from transom.transceiver.link import (
    Drained,
    Expecting,
    LinkAction,
    LinkEvent,
    PagesEnded,
)
from transom.transceiver.ucx.link import UcxLink

log = logging.getLogger(__name__)

Deliver = Callable[[list[LinkEvent] | Exception], None]
_SECONDS_TO_NOTICE_A_DEATH = 2.0


class _Follower(NamedTuple):
    process: subprocess.Popen[bytes]
    steps: Connection
    link: Connection


class RankGroup:
    """`run` belongs on the compute thread, and `perform` on the event loop."""

    def __init__(self, task: Task, log_format: str) -> None:
        self.ranks = Ranks()
        if (count := task.options.tensor_parallel_size) > 1:
            # So that a wrong size is reported once, and not by every rank.
            read_spec(task.checkpoint.folder).check_ranks(count)
            choose_device(task.options.device, task.share, Ranks(0, count))
            self.ranks = Ranks(0, count, Path(mkdtemp(prefix="transom-ranks-"), "meeting"))
        self._followers: list[_Follower] = []
        self._inbox: SimpleQueue[list[LinkAction] | list[LinkEvent] | Exception] = SimpleQueue()
        self._writer = ThreadPoolExecutor(1, "ranks")  # a frozen rank must not hold up the first one's link
        for index in range(1, count):
            self._followers.append(follower := _start_follower(log_format))
            follower.steps.send((task, Ranks(index, count, self.ranks.meeting_file)))
            threading.Thread(target=self._listen, args=(index, follower), daemon=True).start()

    def assemble(self, runner: ModelRunner, link: UcxLink) -> tuple[bytes, ...]:
        """Waits for the other ranks to load, and returns the addresses of all."""
        self.runner, self.link = runner, link
        return (link.address, *(follower.steps.recv() for follower in self._followers))

    def run(self, step: Step) -> list[Sample]:
        """When this returns, every rank's KV is in its pool."""
        if not self._followers:
            return self.runner.run(step)
        order = pickle.dumps(Step([], step.batch, [], [move for move in step.moves if isinstance(move, Move)]))
        with self.blaming_dead_ranks():
            for follower in self._followers:
                follower.steps.send_bytes(order)
            samples = self.runner.run(step)
            for follower in self._followers:
                follower.steps.recv()
        return samples

    def start(self, deliver: Deliver) -> None:
        if not self._followers:
            return self.link.start(deliver)
        self.link.start(self._inbox.put)
        threading.Thread(target=self._fan_out, args=(deliver,), daemon=True).start()

    def perform(self, actions: list[LinkAction]) -> None:
        if not self._followers:
            self.link.perform(actions)
        elif actions:
            self._inbox.put(actions)

    @contextmanager
    def blaming_dead_ranks(self) -> Iterator[None]:
        """A rank's death breaks the others' pipes and sums, and that is not the error to report."""
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if self._followers:
                time.sleep(_SECONDS_TO_NOTICE_A_DEATH)
            raise

    def _fan_out(self, deliver: Deliver) -> None:
        fanout = Fanout(self.ranks.count)
        while not isinstance(items := self._inbox.get(), Exception):
            output = Output()
            for item in items:
                fanout.take(item, output)
            self.link.perform(output.for_first)
            if output.for_others:
                data = pickle.dumps(output.for_others)
                for follower in self._followers:
                    self._writer.submit(follower.link.send_bytes, data)
            if output.events:
                deliver(output.events)
        deliver(items)

    def _listen(self, index: int, follower: _Follower) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(follower.link.recv())
        log.error("rank %d has ended with status %d, so this worker exits", index, follower.process.wait())
        self.ranks.disband()
        os._exit(1)  # a step may be waiting for that rank, where nothing can interrupt it


def _start_follower(log_format: str) -> _Follower:
    (steps, their_steps), (link, their_link) = socket.socketpair(), socket.socketpair()
    with their_steps, their_link:
        theirs = [their_steps.fileno(), their_link.fileno()]
        command = [sys.executable, "-P", "-m", "transom", "rank", log_format, *map(str, theirs)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=theirs)
    return _Follower(process, Connection(steps.detach()), Connection(link.detach()))


def follow(steps: Connection, link_pipe: Connection) -> None:
    """The life of a rank other than the first."""
    links: SimpleQueue[UcxLink] = SimpleQueue()
    task, ranks = steps.recv()

    def take_actions() -> None:
        with suppress(EOFError, OSError):
            actions, link = link_pipe.recv(), links.get()
            while True:
                link.perform(actions)
                actions = link_pipe.recv()
        ranks.disband()
        os._exit(0)

    def report(events: list[LinkEvent] | Exception) -> None:
        if isinstance(events, Exception):
            log.error("a rank's link has failed", exc_info=events)
            os._exit(1)
        # A broken connection between two ranks shows as failed pages. Only the first ranks' counts as a lost peer.
        with suppress(OSError):
            link_pipe.send([event for event in events if isinstance(event, PagesEnded | Expecting | Drained)])

    (watcher := threading.Thread(target=take_actions, daemon=True)).start()
    try:
        loaded = load_rank(task, ranks)
        links.put(link := open_link(task, loaded, ranks.index))
        link.start(report)
        steps.send(link.address)
        while True:
            loaded.runner.run(steps.recv())
            steps.send(None)
    except (EOFError, OSError, RuntimeError):
        watcher.join(_SECONDS_TO_NOTICE_A_DEATH)
        raise
