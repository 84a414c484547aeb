"""Runs an HTTP server until a signal stops it.

SIGTERM starts a graceful shutdown, the drain. SIGINT, or a second SIGTERM, ends the process at once.

    SIGTERM             NOTICE_SECONDS              all work is done, or --drain-timeout
       |  /health fails       |  the port is closed;       |  the remaining
       |                      |  open requests finish      |  connections are cut
"""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from transom import TransomError
from transom.services.server.handover import ConnectionTaker, Handover
from transom.services.server.http import with_direct_send
from transom.services.server.reading.connection import LimitedConnection
from transom.services.server.reading.limits import ReadLimits

log = logging.getLogger(__name__)

# Long enough for every router to see, at its next poll, that a worker is draining.
NOTICE_SECONDS = 1.5
# Longer than clients keep an idle connection, so that they never write to one that is being closed.
IDLE_CONNECTION_SECONDS = 75
_POLL_SECONDS = 0.1
# A step's tokens make thousands of objects that die at once. The default, 700, would collect several times a step.
_OBJECTS_PER_COLLECTION = 20_000


class Drain:
    """Tells whether a graceful shutdown has begun, and how far along it is."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._began_at: float | None = None
        self.on_begin: Callable[[], None] = lambda: None
        """For telling the other processes that drain with this one."""

    def begin(self) -> None:
        self.follow()
        self.on_begin()

    def follow(self) -> None:
        """Join a drain that another process has begun."""
        if self._began_at is None:
            self._began_at = time.monotonic()

    async def until_begun(self) -> None:
        """It polls, since a drain begins in a signal handler or on another thread."""
        while not self.has_begun:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    @property
    def has_begun(self) -> bool:
        return self._began_at is not None

    @property
    def has_given_notice(self) -> bool:
        return self._has_lasted(min(NOTICE_SECONDS, self._timeout_seconds))

    @property
    def has_timed_out(self) -> bool:
        return self._has_lasted(self._timeout_seconds)

    def _has_lasted(self, seconds: float) -> bool:
        return self._began_at is not None and time.monotonic() - self._began_at >= seconds


class _DrainingServer(uvicorn.Server):
    """A uvicorn server whose shutdown follows the picture above."""

    def __init__(
        self, config: uvicorn.Config, limits: ReadLimits, drain: Drain, has_other_work: Callable[[], bool]
    ) -> None:
        super().__init__(config)
        self._limits = limits
        self._drain = drain
        self._has_other_work = has_other_work
        self._has_had_sigterm = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn has no setting for the time that a TLS handshake may take, so it is given no socket to listen on.
        await super().startup(sockets=[])
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                lambda: LimitedConnection(self, self._limits),
                sock=listener,
                backlog=self.config.backlog,
                **self._tls_arguments(),
            )
            self.servers.append(server)

    def _tls_arguments(self) -> dict[str, Any]:
        if self.config.ssl is None:
            return {}
        return {"ssl": self.config.ssl, "ssl_handshake_timeout": self._limits.timeout_seconds}

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # The drain may have begun on another of the worker's machines, each of which gets a SIGTERM of its own.
        if sig == signal.SIGTERM and not self._has_had_sigterm:
            self._has_had_sigterm = True
            self._drain.begin()
            log.info("draining")
        else:
            signal.signal(sig, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {sig})  # The children of `serve` have SIGTERM blocked.
            signal.raise_signal(sig)

    async def on_tick(self, counter: int) -> bool:
        """Return whether to stop listening."""
        should_exit = await super().on_tick(counter)
        return should_exit or self._drain.has_given_notice

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn closes the port, and then waits for the open requests.
        closing = asyncio.create_task(super().shutdown(sockets))
        while not self._drain.has_timed_out:
            if closing.done() and not self._has_other_work():
                break
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)  # The last messages to peers need a moment to leave.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


class _HandedServer(_DrainingServer):
    """A server without a port of its own. The process that hands it connections also begins its drain."""

    def __init__(
        self,
        config: uvicorn.Config,
        limits: ReadLimits,
        drain: Drain,
        has_other_work: Callable[[], bool],
        handover: Handover,
    ) -> None:
        super().__init__(config, limits, drain, has_other_work)
        self._handover = handover

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup()
        ConnectionTaker(self._handover, self, self._limits, self._tls_arguments()).start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        pass

    async def on_tick(self, counter: int) -> bool:
        """Return whether to stop, which is only once no more connections can be handed over."""
        await super().on_tick(counter)
        return self.should_exit


@contextmanager
def errors_out_of_groups() -> Iterator[None]:
    """A task group wraps what a task raises. Let an error that is meant for the user out as itself."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TransomError):
            raise error from None
        raise


async def serve(
    app: ASGIApp,
    listener: socket.socket | Handover,
    limits: ReadLimits,
    background: Coroutine[Any, Any, None],
    drain: Drain,
    has_other_work: Callable[[], bool] = lambda: False,
    tls: tuple[Path | None, Path | None] = (None, None),
) -> None:
    """Serve `app`, with `background` running beside it, until the drain is over or `background` fails.

    The drain also waits while `has_other_work`, which is for work that no HTTP request stands for, such as a KV
    transfer. `tls` is the certificate file and the key file.
    """
    # Otherwise each full collection would go through the libraries' objects, and stall all streams.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    certificate_file, key_file = tls
    config = uvicorn.Config(
        with_direct_send(app),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        ssl_certfile=certificate_file,
        ssl_keyfile=key_file,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
    )
    async with asyncio.TaskGroup() as tasks:
        background_task = tasks.create_task(background)
        if isinstance(listener, Handover):
            await _HandedServer(config, limits, drain, has_other_work, listener).serve()
        else:
            await _DrainingServer(config, limits, drain, has_other_work).serve([listener])
        background_task.cancel()
