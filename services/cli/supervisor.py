"""Starts, restarts and stops the children of `transom serve`. They end when their parent does, however it ends."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn, Self

from transom import TransomError
from transom.services.cli.flags import ENVIRONMENT_PREFIX
from transom.services.server.sockets import listen

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
POLL_SECONDS = 0.2
MIN_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
# A child that has lasted this long is not in a crash loop.
HEALTHY_AFTER_SECONDS = 60.0
# The prctl option that has the kernel signal a process when its parent dies.
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Child:
    """A `transom ROLE` process, which can be restarted on the same port."""

    def __init__(self, role: str, arguments: list[str], listener: socket.socket, environment: dict[str, str]) -> None:
        self._role = role
        self._arguments = arguments
        self._environment = environment
        self._address = listener.getsockname()[:2]
        self._backoff_seconds = 0.0
        self._restart_at: float | None = None
        self._start(listener)

    def describe_exit(self) -> str | None:
        """Say how the process ended, or return None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"the {self._role} process ({self.process.pid}) {how}"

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
            self._start(listen(*self._address))
        except (TransomError, OSError) as error:
            # The process is still the one that ended, so `keep_alive` schedules another attempt.
            log.warning("%s", error)

    def _start(self, listener: socket.socket) -> None:
        """Start the process and hand the listener over to it, closing this process's copy."""
        self._started_at = time.monotonic()
        descriptor = listener.fileno()
        command = [sys.executable, "-P", "-m", "transom", self._role, *self._arguments, f"--listen-fd={descriptor}"]
        # A child's options are all worked out already, and a variable would beat those that are at their default.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
        prctl = ctypes.CDLL(None).prctl
        with listener:
            self.process = subprocess.Popen(
                command,
                env=inherited | self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        log.info("started the %s process (%d)", self._role, self.process.pid)


class Supervisor:
    """Owns the children, and stops them when its `with` block ends.

    Inside the block, Ctrl-C stops the children and exits. So does SIGTERM, but during `supervise` it lets the router
    drain first.
    """

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._is_draining = False

    def __enter__(self) -> Self:
        for number in _STOP_SIGNALS:
            # Whoever ignores a signal, as nohup does, means it for the children too.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: sys.exit(0))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + STOP_SECONDS
        for child in self._children:
            seconds_left = max(0, deadline - time.monotonic())
            try:
                child.process.wait(seconds_left)
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

    def start(self, role: str, arguments: list[str], listener: socket.socket, environment: dict[str, str]) -> Child:
        child = Child(role, arguments, listener, environment)
        self._children.append(child)
        return child

    def wait_for_startup(self, is_ready: Callable[[], bool]) -> None:
        """Poll until the service is ready. A child that ends before then is an error, and is not restarted."""
        while not is_ready():
            time.sleep(POLL_SECONDS)
            for child in self._children:
                how_it_ended = child.describe_exit()
                if how_it_ended:
                    raise TransomError(f"{how_it_ended} while starting")

    def supervise(self, router: Child) -> NoReturn:
        """Keep the workers alive for as long as the router is."""

        def drain(*_: object) -> None:
            self._is_draining = True
            router.process.terminate()

        signal.signal(signal.SIGTERM, drain)
        workers = [child for child in self._children if child is not router]
        while router.process.poll() is None:
            for worker in workers:
                if not self._is_draining:
                    worker.keep_alive()
            time.sleep(POLL_SECONDS)
        if self._is_draining:
            sys.exit(0)
        raise TransomError(router.describe_exit())
