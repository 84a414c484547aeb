"""Passes connections from the process that accepts them to one that serves them."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import uvicorn

from transom.services.server.reading.connection import LimitedConnection
from transom.services.server.reading.limits import ReadLimits

log = logging.getLogger(__name__)


def handover_pair() -> tuple[socket.socket, socket.socket]:
    """Return the giving end and the taking end. The kernel bounds how many connections wait between them."""
    giving, taking = socket.socketpair(type=socket.SOCK_SEQPACKET)
    giving.setblocking(False)
    taking.setblocking(False)
    return giving, taking


def hand_over(connection: socket.socket, giving: socket.socket) -> bool:
    """Send a copy of a connection. Return False if the other process is too far behind, or has ended."""
    try:
        socket.send_fds(giving, [b"c"], [connection.fileno()])
    except OSError:
        return False
    return True


class Handover(NamedTuple):
    """What a server is given in place of a listening socket."""

    taking: socket.socket
    on_closed: Callable[[], None]
    """Called once for each connection, when it has ended."""


class ConnectionTaker:
    """Has a uvicorn server serve each connection that is handed over, and stop when the giving end is closed."""

    def __init__(
        self, handover: Handover, server: uvicorn.Server, limits: ReadLimits, tls_arguments: dict[str, Any]
    ) -> None:
        self._handover = handover
        self._server = server
        self._limits = limits
        self._tls_arguments = tls_arguments
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        self._loop.add_reader(self._handover.taking, self._take_all)

    def _take_all(self) -> None:
        with suppress(BlockingIOError):
            while self._take_one():
                pass

    def _take_one(self) -> bool:
        """Return whether more may come."""
        data, descriptors, _, _ = socket.recv_fds(self._handover.taking, 1, 1)
        if not data:
            self._loop.remove_reader(self._handover.taking)
            self._server.should_exit = True
            return False
        if descriptors:
            task = self._loop.create_task(self._connect(socket.socket(fileno=descriptors[0])))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            log.warning("a connection was dropped, since this process has too many open files")
            self._handover.on_closed()
        return True

    async def _connect(self, connection: socket.socket) -> None:
        # Closing it again does nothing, so the connection is reported once, however it ends.
        ending = ExitStack()
        ending.callback(self._handover.on_closed)
        protocol = _ReportingConnection(ending, self._server, self._limits)
        try:
            await self._loop.connect_accepted_socket(lambda: protocol, connection, **self._tls_arguments)
        except OSError:  # The client has left already, or its TLS handshake has failed or timed out.
            connection.close()
            ending.close()


class _ReportingConnection(LimitedConnection):
    def __init__(self, ending: ExitStack, server: uvicorn.Server, limits: ReadLimits) -> None:
        super().__init__(server, limits)
        self._ending = ending

    def connection_lost(self, exc: Exception | None) -> None:
        with self._ending:
            super().connection_lost(exc)
