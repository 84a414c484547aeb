"""Starts, restarts and stops the children of `transom serve`. They end when their parent does, however it ends."""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import NoReturn, Self

from transom import TransomError
from transom.services.cli.sigterm import ServiceStop, sigterm_blocked
from transom.services.server.processes import describe_exit, fork
from transom.services.server.sockets import listen

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
POLL_SECONDS = 0.2
# A wrapper such as make passes on the SIGTERM that its whole group got. Two that come this close count as one.
REPEAT_SECONDS = 0.1
MIN_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
# A child that has lasted this long is not in a crash loop.
HEALTHY_AFTER_SECONDS = 60.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Run = Callable[[socket.socket], None]
"""A child's main function, which is given the socket to serve on."""


class Child:
    """The process of a router or a worker, which can be restarted on the same port."""

    def __init__(self, role: str, run: Run, listener: socket.socket) -> None:
        self.listener = listener
        """Open in this process only until the child has it, so that the port closes when the child ends."""
        self.process: BaseProcess | None = None
        self._role = role
        self._run = run
        self._address = listener.getsockname()[:2]
        self._started_at = 0.0
        self._backoff_seconds = 0.0
        self._restart_at: float | None = None

    def start(self) -> None:
        self._started_at = time.monotonic()
        with self.listener, sigterm_blocked():
            self.process = fork(self._role, lambda: self._run(self.listener))
        log.info("started the %s process (%d)", self._role, self.process.pid)

    def describe_exit(self) -> str | None:
        return describe_exit(self.process) if self.process else None

    @property
    def has_exited_cleanly(self) -> bool:
        return self.process is not None and self.process.exitcode == 0

    def send_signal(self, number: int) -> None:
        if self.process and self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def wait_or_kill(self, seconds: float) -> None:
        if self.process:
            self.process.join(seconds)
            self.process.kill()
            self.process.join()

    def keep_alive(self) -> None:
        """Restart the process if it has ended: at once, and with exponential backoff if it keeps ending."""
        if self._restart_at is None:
            how_it_ended = self.describe_exit()
            if how_it_ended:
                self._schedule_restart(how_it_ended)
        elif time.monotonic() >= self._restart_at:
            self._restart()

    def _schedule_restart(self, how_it_ended: str) -> None:
        if time.monotonic() - self._started_at > HEALTHY_AFTER_SECONDS:
            self._backoff_seconds = 0.0
        log.warning("%s; restarting it in %g s", how_it_ended, self._backoff_seconds)
        self._restart_at = time.monotonic() + self._backoff_seconds
        doubled = max(2 * self._backoff_seconds, MIN_BACKOFF_SECONDS)
        self._backoff_seconds = min(doubled, MAX_BACKOFF_SECONDS)

    def _restart(self) -> None:
        self._restart_at = None
        try:
            self.listener = listen(*self._address)
            self.start()
        except (TransomError, OSError) as error:
            # The process is still the one that ended, so `keep_alive` schedules another attempt.
            log.warning("%s", error)


class Supervisor:
    """Owns the children, and stops them when its `with` block ends.

    Inside the block, Ctrl-C stops the children and exits. So does SIGTERM, until `drain_on_sigterm`.
    """

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._stop = ServiceStop()

    def __enter__(self) -> Self:
        for number in _STOP_SIGNALS:
            # Whoever ignores a signal, as nohup does, means it for the children too.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, _exit)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.send_signal(signal.SIGINT)
        deadline = time.monotonic() + STOP_SECONDS
        for child in self._children:
            seconds_left = max(0, deadline - time.monotonic())
            child.wait_or_kill(seconds_left)

    def add(self, role: str, run: Run, listener: socket.socket) -> Child:
        """Take charge of a child, but do not start it yet."""

        def run_with_own_port_only(own: socket.socket) -> None:
            self._stop.screen_sigterm(role)
            for child in self._children:
                if child.listener is not own:
                    child.listener.close()
            run(own)

        child = Child(role, run_with_own_port_only, listener)
        self._children.append(child)
        return child

    def start_the_rest(self) -> None:
        for child in self._children:
            if child.process is None:
                child.start()

    def drain_on_sigterm(self, router: Child) -> None:
        """From now on SIGTERM drains the router, while the workers stay as they are. A second one still exits."""

        def drain(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._stop.begin()
            time.sleep(REPEAT_SECONDS)
            signal.signal(signal.SIGTERM, _exit)
            router.send_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, drain)

    def wait_for_startup(self, is_ready: Callable[[], bool]) -> bool:
        """Poll until the service is ready, or return False if it is told to stop first.

        A child that ends before then is an error, and is not restarted.
        """
        while True:
            exits = [child.describe_exit() for child in self._children]
            if self._stop.has_begun:
                return False
            if any(exits):
                raise TransomError(f"{next(filter(None, exits))} while starting")
            if is_ready():
                return True
            time.sleep(POLL_SECONDS)

    def supervise(self, router: Child) -> None:
        """Keep the workers alive for as long as the router is. One that drains needs them for failovers too."""
        workers = [child for child in self._children if child is not router]
        while router.describe_exit() is None:
            for worker in workers:
                worker.keep_alive()
            time.sleep(POLL_SECONDS)
        if not router.has_exited_cleanly:
            raise TransomError(router.describe_exit())


def _exit(*_: object) -> NoReturn:
    sys.exit(0)
