"""Child processes that end when their parent does, however it ends."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple, Self

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0
POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Ended(NamedTuple):
    role: str
    pid: int
    status: int

    def __str__(self) -> str:
        how = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        return f"the {self.role} process ({self.pid}) {how}"


class Children:
    """Inside the `with` block, Ctrl-C or SIGTERM stops the children and exits."""

    def __init__(self) -> None:
        self._roles: dict[subprocess.Popen[bytes], str] = {}

    def __enter__(self) -> Self:
        for number in _STOP_SIGNALS:
            # Whoever ignores a signal, as nohup does, means it for the children too.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: sys.exit(0))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._roles:
            child.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for child in self._roles:
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()

    def start(self, role: str, arguments: list[str], listener: socket.socket, environment: dict[str, str]) -> None:
        """Run `transom ROLE`, and hand the listener over to it."""
        prctl = ctypes.CDLL(None).prctl
        with listener:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "transom", role, *arguments, f"--listen-fd={listener.fileno()}"],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        self._roles[child] = role
        log.info("started the %s process (%d)", role, child.pid)

    def wait(self, seconds: float | None) -> Ended | None:
        """The next child to end, or None if none does in time."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while deadline is None or time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for child in self._roles:
                if (status := child.poll()) is not None:
                    return Ended(self._roles.pop(child), child.pid, status)
        return None
