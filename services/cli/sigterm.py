"""Makes SIGTERM mean the same to `transom serve`, whichever of its processes get it, and in whatever order.

A terminal, `timeout` or systemd signals the children along with their parent. Left to itself, the router would take
its own signal and the one that `serve` passes on for two, and stop at once. The workers would drain, and turn away the
choices that the router has yet to place. So a child is forked with SIGTERM blocked, and a thread of it decides which
ones its server sees.
"""

import _thread
import mmap
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# For how long a worker waits to see whether its SIGTERM is one of those that stop the whole service.
WORKER_WAIT_SECONDS = 1.0
_SIGTERM = {signal.SIGTERM}


def exit_on_sigterm() -> None:
    """Until a server has a handler of its own it has nothing to drain. As PID 1 it would not even end by default."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


@contextmanager
def sigterm_blocked() -> Iterator[None]:
    """A child that is forked in this block has SIGTERM blocked from its start, in all the threads that it will have."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class ServiceStop:
    """Tells `serve` and its children, in memory that they share, whether the whole service is stopping."""

    def __init__(self) -> None:
        self._flag = mmap.mmap(-1, 1)

    @property
    def has_begun(self) -> bool:
        return bool(self._flag[0])

    def begin(self) -> None:
        self._flag[0] = 1

    def screen_sigterm(self, role: str) -> None:
        """Call this first in a child."""
        screen = self._pass_on_the_first if role == "router" else self._pass_on_those_for_this_worker
        threading.Thread(target=screen, name="sigterm", daemon=True).start()

    def _pass_on_the_first(self) -> None:
        signal.sigwait(_SIGTERM)
        self.begin()
        is_serving = callable(signal.getsignal(signal.SIGTERM))
        if not is_serving:
            os._exit(0)
        # This calls the handler with the signal still blocked, so that a second one cannot slip through.
        _thread.interrupt_main(signal.SIGTERM)

    def _pass_on_those_for_this_worker(self) -> None:
        while True:
            signal.sigwait(_SIGTERM)
            time.sleep(WORKER_WAIT_SECONDS)
            if self.has_begun:
                return
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)
