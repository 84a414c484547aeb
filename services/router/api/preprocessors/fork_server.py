"""Starts preprocessor processes, as forks of a process that was itself forked before the router had any load.

Forking the router for each would stop its event loop for some milliseconds, and copy locks that its threads hold.
"""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from setproctitle import setproctitle

from transom.services.router.api.preprocessors.process import serve_jobs
from transom.services.router.pipeline.served_model import ServedModel

log = logging.getLogger(__name__)

_FIRST_OWN_DESCRIPTOR = 3


class ForkServer:
    """The router's handle on that process, which ends when the router does. If it dies sooner, it is replaced."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._start()

    def start_process(self) -> socket.socket:
        """Return a connection to a new preprocessor process. Closing it ends the process, whatever that is doing."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            try:
                self._send(theirs)
            except OSError:
                log.warning("the preprocessors' fork server (%d) is lost, and is replaced", self._pid)
                self._stop()
                self._start()
                self._send(theirs)
        return ours

    def _send(self, connection: socket.socket) -> None:
        socket.send_fds(self._requests, [b"\0"], [connection.fileno()])

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            self._pid = _fork("preprocessor-forks", partial(_serve_forks, theirs, self._model))

    def _stop(self) -> None:
        self._requests.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _fork(name: str, run: Callable[[], None]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            setproctitle(f"transom {name}")
            run()
        finally:
            os._exit(0)
    return pid


def _serve_forks(requests: socket.socket, model: ServedModel) -> None:
    _leave_the_router(kept_descriptor=requests.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.

    def serve(connection: socket.socket) -> None:
        requests.close()
        serve_jobs(connection, model)

    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, bufsize=1, maxfds=1)
        if not descriptors:
            return
        # If there is no room for a process, the router finds its connection closed.
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            _fork("preprocessor", partial(serve, connection))


def _leave_the_router(kept_descriptor: int) -> None:
    """Give up the router's sockets, which must close when it closes them, and leave signals to it."""
    # A collected socket would close its descriptor again, which by then is another's.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.closerange(_FIRST_OWN_DESCRIPTOR, kept_descriptor)
    os.closerange(kept_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
