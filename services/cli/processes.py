"""Child processes that end when their parent does, however it ends."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import NoReturn, Self

from transom import TransomError
from transom.services.cli.flags import ENVIRONMENT_PREFIX
from transom.services.server.http import listen

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
POLL_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 30.0
HEALTHY_AFTER_SECONDS = 60.0
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Child:
    role: str
    arguments: list[str]
    environment: dict[str, str]
    process: subprocess.Popen[bytes] = field(init=False)
    pause_seconds: float = 0.0
    restart_at: float | None = None

    def start(self, listener: socket.socket) -> None:
        """Run `transom ROLE`, and hand the listener over to it."""
        self._address, self._started_at, prctl = listener.getsockname()[:2], time.monotonic(), ctypes.CDLL(None).prctl
        # A child's options are all worked out already, and a variable would beat those that are at their default.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
        with listener:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "transom", self.role, *self.arguments, f"--listen-fd={listener.fileno()}"],
                env=inherited | self.environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        log.info("started the %s process (%d)", self.role, self.process.pid)

    def ending(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"the {self.role} process ({self.process.pid}) {how}"

    def keep_alive(self) -> None:
        """Restart it on its port, at once, and after ever longer pauses if it keeps ending."""
        if self.restart_at is None and (ending := self.ending()):
            if time.monotonic() - self._started_at > HEALTHY_AFTER_SECONDS:
                self.pause_seconds = 0.0
            log.warning("%s; restarting it in %g s", ending, self.pause_seconds)
            self.restart_at = time.monotonic() + self.pause_seconds
            self.pause_seconds = min(LONGEST_PAUSE_SECONDS, 2 * self.pause_seconds or 0.5)
        elif self.restart_at is not None and time.monotonic() >= self.restart_at:
            self.restart_at = None
            try:
                self.start(listen(*self._address))
            except (TransomError, OSError) as error:
                log.warning("%s", error)


class Children:
    """Inside the `with` block, Ctrl-C stops the children and exits. SIGTERM lets the router drain first."""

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
            try:
                child.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()

    def start(self, role: str, arguments: list[str], listener: socket.socket, environment: dict[str, str]) -> Child:
        (child := Child(role, arguments, environment)).start(listener)
        self._children.append(child)
        return child

    def check_startup(self) -> None:
        time.sleep(POLL_SECONDS)
        for child in self._children:
            if ending := child.ending():
                raise TransomError(f"{ending} while starting")

    def supervise(self, router: Child) -> NoReturn:
        """Keep the workers alive for as long as the router is."""

        def drain(*_: object) -> None:
            self._is_draining = True
            router.process.terminate()

        signal.signal(signal.SIGTERM, drain)
        while not (ending := router.ending()):
            for child in self._children:
                if child is not router and not self._is_draining:
                    child.keep_alive()
            time.sleep(POLL_SECONDS)
        if self._is_draining:
            sys.exit(0)
        raise TransomError(ending)
