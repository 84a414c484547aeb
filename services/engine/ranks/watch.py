"""Gives a worker's processes one life: they become ready, drain and end together.

Each has a watch, a thread with a wire to rank 0's, which passes on to all what any of them says. A wire that closes
means a death. A wire without pulses means a frozen process or a cut cable. Either ends the worker, as an error does.
Pulses do not depend on a rank's work, so a long load or step is no silence; hung_steps.py limits a step.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Literal, NamedTuple, NoReturn

from transom import TransomError
from transom.proto.codec import Message
from transom.services.engine.execution.rank_group import SECONDS_TO_NOTICE_A_DEATH
from transom.services.engine.ranks.calls import CALL_ERRORS, frame, receive
from transom.services.engine.ranks.wires import Processes
from transom.services.server.processes import describe_exit
from transom.services.server.serving import Drain

log = logging.getLogger(__name__)

_PULSES_PER_TIMEOUT = 10
_LONGEST_PULSE_SECONDS = 1.0
# The rest of --step-timeout is for the verdict to spread, and for the processes to end.
_SILENT_PART_OF_TIMEOUT = 0.7
# While a rank loads, a library may keep the interpreter's lock from the watch for a long time.
_LEAST_SILENCE_WHILE_LOADING_SECONDS = 80.0
# A head's children die with it, and their wires may close first.
_SECONDS_FOR_ALL_DEATHS = 0.05
_SECONDS_FOR_LAST_WORDS = 0.1
_SECONDS_FOR_THE_HEAD_TO_END = 3.0


class Pulse(Message):
    pass


class Said(Message):
    process: int
    topic: str
    text: str


class DrainBegun(Message):
    pass


class Verdict(Message):
    """The worker's end. The first one counts."""

    kind: Literal["drained", "error", "loss"]
    reason: str = ""
    silent: tuple[int, ...] = ()


class Family(NamedTuple):
    """What a process knows of those on its machine."""

    head_pid: int
    children: Sequence[BaseProcess] = ()


class Watch:
    """`wires` are by the process at their far end. Its methods may be called from any thread."""

    def __init__(
        self,
        own: int,
        processes: Processes,
        wires: dict[int, socket.socket],
        family: Family,
        timeout_seconds: float,
        drain: Drain,
    ) -> None:
        self._own = own
        self._processes = processes
        self._head = processes.head_of(processes.machine_of(own))
        self._wires = wires
        self._family = family
        self._timeout_seconds = timeout_seconds
        self._drain = drain
        self._loop = asyncio.new_event_loop()
        self._outboxes: dict[int, asyncio.Queue[bytes]] = {peer: asyncio.Queue() for peer in wires}
        self._silent_seconds = dict.fromkeys(wires, 0.0)
        self._dead: list[int] = []
        self._verdict: asyncio.Future[Verdict] = self._loop.create_future()
        self._said: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._more_was_said = threading.Condition()
        drain.on_begin = lambda: self._announce(DrainBegun())
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def say(self, topic: str, text: str = "") -> None:
        self._announce(Said(process=self._own, topic=topic, text=text))

    def hear(self, topic: str, count: int) -> list[str]:
        """Wait until `count` ranks have spoken on a topic, and return what they said, in their order."""
        with self._more_was_said:
            self._more_was_said.wait_for(lambda: len(self._said[topic]) == count)
            return [text for _, text in sorted(self._said[topic].items())]

    def wait_for_all_replicas(self) -> None:
        """Each replica's first rank calls this when it could serve."""
        self.say("ready")
        self.hear("ready", self._processes.degrees.data)

    @property
    def is_ready(self) -> bool:
        return len(self._said["ready"]) == self._processes.degrees.data

    def have_all_drained(self) -> bool:
        """Each replica's first rank polls this once it has no work left of its own."""
        drained = self._said["drained"]
        if self._own not in drained:
            self.say("drained")
        return len(drained) == self._processes.degrees.data

    def end_worker(self, reason: str) -> None:
        self._announce(Verdict(kind="loss", reason=reason))

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        """Do a process's work in this block, which is never left. The worker ends with rank 0's, or with any error."""
        try:
            yield
            if self._own == 0:
                self._announce(Verdict(kind="drained"))
        except TransomError as error:
            place = f"on machine {self._processes.machine_of(self._own)}: " if self._processes.machines > 1 else ""
            self._announce(Verdict(kind="error", reason=f"{place}{error}"))
        except Exception as error:
            # Another rank's end breaks this one's pipes and collectives, whose errors would not name the cause.
            time.sleep(SECONDS_TO_NOTICE_A_DEATH)
            if not self._verdict.done():
                traceback.print_exc()
            self.end_worker(f"{self._processes.name_of(self._own)} has failed with {type(error).__name__}")
        while True:
            signal.pause()

    def _announce(self, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._take, message, self._own)

    def _run(self) -> NoReturn:
        try:
            self._loop.run_until_complete(self._watch())
        except Exception:
            traceback.print_exc()
        os._exit(1)

    async def _watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for peer, wire in self._wires.items():
                wire.setblocking(False)
                tasks.create_task(self._listen(peer))
                tasks.create_task(self._write(peer))
            tasks.create_task(self._pulse())
            await self._end(await self._verdict)

    def _take(self, message: Message, source: int) -> None:
        """Pass a message on to all who have not seen it, and act on it."""
        if self._verdict.done():
            return
        data = frame(message)
        for peer, outbox in self._outboxes.items():
            if peer != source:
                outbox.put_nowait(data)
        match message:
            case Said():
                with self._more_was_said:
                    self._said[message.topic][message.process] = message.text
                    self._more_was_said.notify_all()
            case DrainBegun() if not self._drain.has_begun:
                if self._own == self._head:
                    log.info("draining")
                self._drain.follow()
            case Verdict():
                self._verdict.set_result(message)

    async def _write(self, peer: int) -> None:
        with suppress(OSError):  # `_listen` notices it too, after all that the peer has said.
            while True:
                await self._loop.sock_sendall(self._wires[peer], await self._outboxes[peer].get())

    async def _listen(self, peer: int) -> None:
        with suppress(*CALL_ERRORS):
            while True:
                message: Message = await receive(self._wires[peer], Pulse, Said, DrainBegun, Verdict)
                self._silent_seconds[peer] = 0.0
                if not isinstance(message, Pulse):
                    self._take(message, peer)
        self._dead.append(peer)
        await asyncio.sleep(_SECONDS_FOR_ALL_DEATHS)
        self._take(Verdict(kind="loss", reason=f"{self._processes.name_of(min(self._dead))} has ended"), self._own)

    async def _pulse(self) -> None:
        period_seconds = min(self._timeout_seconds / _PULSES_PER_TIMEOUT, _LONGEST_PULSE_SECONDS)
        pulse = frame(Pulse())
        while True:
            for peer, outbox in self._outboxes.items():
                outbox.put_nowait(pulse)
                # Counting periods, rather than reading the clock, leaves out a pause of the whole worker.
                self._silent_seconds[peer] += period_seconds
            await asyncio.sleep(period_seconds)
            limit = _SILENT_PART_OF_TIMEOUT * self._timeout_seconds
            if not self.is_ready:
                limit = max(limit, _LEAST_SILENCE_WHILE_LOADING_SECONDS)
            if max(self._silent_seconds.values()) >= limit:
                self._take(self._verdict_on_silence(limit), self._own)

    def _verdict_on_silence(self, limit_seconds: float) -> Verdict:
        # Processes that fall silent together have sent their last pulses at different times.
        silent = tuple(sorted(peer for peer, seconds in self._silent_seconds.items() if seconds > limit_seconds / 2))
        name = self._processes.name_of(silent[0])
        return Verdict(kind="loss", reason=f"{name} has been silent for {limit_seconds:.3g} s", silent=silent)

    async def _end(self, verdict: Verdict) -> NoReturn:
        """A head reports and exits, upon which the kernel kills its children. If it is frozen, they do its part."""
        await asyncio.sleep(_SECONDS_FOR_LAST_WORDS)
        if self._own == self._head:
            self._report(verdict)
        else:
            if self._head not in verdict.silent:
                await asyncio.sleep(_SECONDS_FOR_THE_HEAD_TO_END)
            if self._own == self._head + 1 or self._processes.is_sentry(self._own):
                self._report(verdict)
            else:
                await asyncio.sleep(_SECONDS_FOR_LAST_WORDS)
            os.kill(self._family.head_pid, signal.SIGKILL)
        # A step may be waiting for another rank, where nothing can interrupt it.
        os._exit(0 if verdict.kind == "drained" else 1)

    def _report(self, verdict: Verdict) -> None:
        if verdict.kind == "error":
            print(f"Error: {verdict.reason}", file=sys.stderr)
        elif verdict.kind == "loss":
            exits = filter(None, map(describe_exit, self._family.children))
            log.error("%s", "; ".join([f"{verdict.reason}, so this worker exits", *exits]))
