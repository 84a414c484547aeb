"""Runs an HTTP server until it is told to stop. SIGTERM drains it first; SIGINT, or a second SIGTERM, does not."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

log = logging.getLogger(__name__)

# Long enough for every router to see, at its next poll, that a worker is draining.
NOTICE_SECONDS = 1.5
# Longer than clients keep an idle connection, so that they never write to one that is being closed.
IDLE_CONNECTION_SECONDS = 75
_POLL_SECONDS = 0.1


class Drain:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.began_at: float | None = None

    @property
    def has_begun(self) -> bool:
        return self.began_at is not None

    def is_past(self, seconds: float) -> bool:
        return self.began_at is not None and time.monotonic() - self.began_at >= min(seconds, self._seconds)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, drain: Drain, has_other_work: Callable[[], bool]) -> None:
        super().__init__(config)
        self._drain, self._has_other_work = drain, has_other_work

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._drain.has_begun:
            self._drain.began_at = time.monotonic()
            log.info("draining")
        else:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop listening."""
        return await super().on_tick(counter) or self._drain.is_past(NOTICE_SECONDS)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        while not self._drain.is_past(float("inf")) and (not closing.done() or self._has_other_work()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)  # for the last words to peers
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


async def serve(
    app: ASGIApp,
    listener: socket.socket,
    background: Coroutine[Any, Any, None],
    drain: Drain,
    has_other_work: Callable[[], bool] = lambda: False,
    tls: tuple[Path | None, Path | None] = (None, None),
) -> None:
    """Also ends if `background` fails. `tls` is the certificate and its key."""
    gc.freeze()  # or each full collection would go through the libraries' objects, and stall all streams
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        ssl_certfile=tls[0],
        ssl_keyfile=tls[1],
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
    )
    async with asyncio.TaskGroup() as tasks:
        background_task = tasks.create_task(background)
        await _Server(config, drain, has_other_work).serve([listener])
        background_task.cancel()
