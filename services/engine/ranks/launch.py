"""Forks a machine's processes, and runs each one's part of the worker."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Protocol

from transom import TransomError
from transom.services.engine.execution.rank_group import Follower
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.ranks.agreement import SharedFingerprinter
from transom.services.engine.ranks.hung_steps import LIMIT_OF_A_SINGLE_RANK, StepLimit
from transom.services.engine.ranks.machine import Machine
from transom.services.engine.ranks.seat import Replicas, Seat
from transom.services.engine.ranks.watch import Family, Watch
from transom.services.engine.ranks.wires import Purpose
from transom.services.engine.startup.follower import follow
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.server.processes import fork
from transom.services.server.serving import Drain
from transom.services.server.sockets import listen
from transom.services.server.unavailable import answer_only_probes, unavailable_while_loading

log = logging.getLogger(__name__)

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Server(Protocol):
    def serve(self, have_others_drained: Callable[[], bool] = ...) -> None: ...


LoadWorker = Callable[[Seat], Server]


def run_machine(machine: Machine, load_worker: LoadWorker) -> None:
    """Run until the worker ends. Call it on the main thread, before this process has used a GPU or UCX."""
    head, *others = machine.processes.on(machine.task.options.node_rank)
    if not others:
        _Process(head, machine, load_worker).run_alone()
        return

    # The head decides when to stop, also where a signal goes to the whole process group.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    children = []
    for number in others:
        name = "sentry" if machine.processes.is_sentry(number) else f"rank {number}"
        children.append(fork(name, partial(_Process(number, machine, load_worker).run, Family(os.getpid()))))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _Process(head, machine, load_worker).run(Family(os.getpid(), children))


class _Process:
    def __init__(self, number: int, machine: Machine, load_worker: LoadWorker) -> None:
        self._number = number
        self._machine = machine
        self._load_worker = load_worker
        self._processes = machine.processes
        self._options = machine.task.options
        self._rendezvous = Rendezvous(number, self._options.degrees, machine.store)
        self._drain = Drain(machine.server.drain_timeout)

    def run_alone(self) -> None:
        with unavailable_while_loading(self._machine.listeners[0], self._machine.server.request_read_timeout):
            worker = self._load_worker(self._seat(Fingerprinter(), LIMIT_OF_A_SINGLE_RANK))
        worker.serve()

    def run(self, family: Family) -> None:
        self._close_what_is_for_others()
        wires = self._ends(Purpose.WATCH)
        watch = Watch(self._number, self._processes, wires, family, self._options.step_timeout, self._drain)
        with watch.ending_together():
            is_head = bool(family.children)
            if is_head and self._number > 0:
                self._stand_for_the_machine(watch)
            if not is_head:
                # The head tells how the load goes.
                logging.getLogger("transom").setLevel(max(logging.WARNING, log.getEffectiveLevel()))
            if self._number in self._processes.first_ranks:
                self._lead(watch)
            elif not self._processes.is_sentry(self._number):
                self._follow(watch)

    def _close_what_is_for_others(self) -> None:
        """A wire or a port must close when its own process ends."""
        for number, ends in self._machine.ends.items():
            if number != self._number:
                for end in ends.values():
                    end.close()
        for number, listener in self._machine.listeners.items():
            if number != self._number:
                listener.close()

    def _stand_for_the_machine(self, watch: Watch) -> None:
        """On a machine after the first, the head takes SIGTERM for the whole worker, and answers probes."""

        def on_sigterm(*_: object) -> None:
            if not watch.is_ready:
                os._exit(0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            log.info("draining")
            self._drain.begin()

        signal.signal(signal.SIGTERM, on_sigterm)
        if self._options.headless:
            return
        server = self._machine.server
        try:
            # Only now, so that it is machine 0 that has the port if they share a host.
            listener = listen(server.host, server.port)
        except TransomError as error:
            log.info("%s, so this machine answers no probes", error)
            return
        reason = f"this is machine {self._options.node_rank} of a worker, whose URL is that of machine 0"
        answer_only_probes(listener, server.request_read_timeout, lambda: watch.is_ready, reason)

    def _lead(self, watch: Watch) -> None:
        server = self._machine.server
        fingerprinter = SharedFingerprinter(self._number, self._processes, watch)
        with unavailable_while_loading(self._machine.listeners[self._number], server.request_read_timeout):
            worker = self._load_worker(self._seat(fingerprinter, self._step_limit(watch)))
            watch.wait_for_all_replicas()
        _, *other_urls = self._machine.replica_urls
        if other_urls and self._number == 0:
            log.info("the other replicas serve at %s", ", ".join(other_urls))
        logging.getLogger("transom").setLevel(server.log_level.upper())
        worker.serve(watch.have_all_drained)

    def _follow(self, watch: Watch) -> None:
        [step_pipe] = self._pipes(Purpose.STEPS).values()
        [link_pipe] = self._pipes(Purpose.LINK).values()
        fingerprinter = SharedFingerprinter(self._number, self._processes, watch)
        follow(self._machine.task, self._rendezvous, fingerprinter, step_pipe, link_pipe)

    def _step_limit(self, watch: Watch) -> StepLimit:
        """A rank whose kernel or collective hangs still has a pulse, so only the step's length gives it away."""
        first_ranks = self._processes.first_ranks
        name = "a step" if len(first_ranks) == 1 else f"a step of replica {first_ranks.index(self._number)}"
        return StepLimit(1, watch.end_worker, name)

    def _seat(self, fingerprinter: Fingerprinter, step_limit: StepLimit) -> Seat:
        machine = self._machine
        step_pipes, link_pipes = self._pipes(Purpose.STEPS), self._pipes(Purpose.LINK)
        followers = [
            Follower(step_pipes[rank], link_pipes[rank]) for rank in self._processes.followers_of(self._number)
        ]
        replica_of = self._processes.first_ranks.index
        pipes = {replica_of(rank): pipe for rank, pipe in self._pipes(Purpose.REPLICAS).items()}
        on_first_machine = len(self._processes.first_ranks_on(0))
        replicas = Replicas(replica_of(self._number), machine.replica_urls, on_first_machine, pipes)
        listener = machine.listeners[self._number]
        return Seat(
            machine.task,
            machine.server,
            listener,
            self._drain,
            self._rendezvous,
            followers,
            replicas,
            fingerprinter,
            step_limit,
        )

    def _ends(self, wanted: Purpose) -> dict[int, socket.socket]:
        return {peer: end for (purpose, peer), end in self._machine.ends[self._number].items() if purpose is wanted}

    def _pipes(self, purpose: Purpose) -> dict[int, Connection]:
        """These carry pickles, so only ends that have passed the check in calls.py may become one."""
        pipes = {}
        for peer, end in self._ends(purpose).items():
            end.setblocking(True)
            pipes[peer] = Connection(end.detach())
        return pipes
