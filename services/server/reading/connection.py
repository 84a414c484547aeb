"""An HTTP connection that cannot be kept open, or made to grow, by a request that never ends.

One timer runs while the server waits for the client:

    connected ──timer──▶ first byte ──timer──▶ last byte of the body ──▶ response ──keep-alive──▶ first byte …

It never cuts a response. If it runs out while a handler has the request, the RequestGuard answers, which is given
the deadline in the scope. A duplex handler has begun its response by then, and goes on.
"""

import asyncio
from enum import Enum, auto
from typing import Any, cast

from fastapi import Response
from uvicorn import Server
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from transom.services.server.reading.budget import REQUEST_BYTES
from transom.services.server.reading.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED_REQUESTS, ReadLimits


class _Reading(Enum):
    NOTHING = auto()
    HEAD = auto()
    BODY = auto()
    NO_MORE = auto()
    """The connection ends after the responses that are due, and all that still comes is dropped."""


class LimitedConnection(HttpToolsProtocol):
    """Uvicorn's protocol, which by itself waits for ever and takes a head of any size."""

    def __init__(self, server: Server, limits: ReadLimits) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self._limits = limits
        self._reading = _Reading.NOTHING
        self.url = b""
        self._timer: asyncio.TimerHandle | None = None
        # The parser collects a head, or the trailers of a chunked body, before it reports any of it.
        self._unreported_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and self._reading is not _Reading.NO_MORE and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._unreported_bytes
            piece, data = data[:room], data[room:]
            self._unreported_bytes += len(piece)
            super().data_received(piece)
            if self._unreported_bytes == MAX_HEAD_BYTES or self._has_too_many_headers():
                self._refuse_head()
        # Empty lines begin no request, but they do stop uvicorn's keep-alive timer.
        if self.timeout_keep_alive_task is None:
            self._time_if_waiting()

    @property
    def _path(self) -> str:
        """The path of the latest request, as far as it has been read."""
        return self.url.partition(b"?")[0].decode("latin-1")

    # The parser's callbacks

    def on_message_begin(self) -> None:
        if self._reading is _Reading.NO_MORE:
            return
        if len(self.pipeline) == MAX_PIPELINED_REQUESTS:
            self._read_no_more()
            return
        super().on_message_begin()
        self._reading = _Reading.HEAD
        self._unset_keepalive_if_required()
        self._stop_timer()
        self._time_if_waiting()

    def on_url(self, url: bytes) -> None:
        if self._reading is _Reading.HEAD:
            super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers are dropped, since nothing reads them.
        if self._reading is _Reading.HEAD:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unreported_bytes = 0
        if self._has_too_many_headers():
            self._refuse_head()
        elif self._reading is _Reading.HEAD:
            self._reading = _Reading.BODY
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unreported_bytes = 0
        if self._reading is not _Reading.BODY:
            return
        is_for_guard = not (self.cycle.response_started or self.pipeline)
        is_more_than_tiny = len(self.cycle.body) + len(body) > REQUEST_BYTES
        if is_for_guard and is_more_than_tiny and not self._limits.budget.make_room_for_read(len(body)):
            self._refuse_body()
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._unreported_bytes = 0
        if self._reading is not _Reading.BODY:
            return
        self._reading = _Reading.NOTHING
        self._stop_timer()
        super().on_message_complete()
        if self.cycle.response_complete:  # It was answered early, so only now is the connection idle.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:
            self.cycle.body.clear()  # What was read ahead of a refusal would stay until the connection ends.
        if self._reading is not _Reading.NOTHING:
            self._unset_keepalive_if_required()
            self._time_if_waiting()

    # Time

    @property
    def _is_response_due(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _time_if_waiting(self) -> None:
        """Start the timer, unless it runs, or the client may be waiting for the response to an earlier request."""
        is_behind_another = bool(self.pipeline) if self._reading is _Reading.BODY else self._is_response_due
        is_with_handler = self._reading is _Reading.BODY and self._is_response_due and self.cycle.response_started
        if self._timer is None and not is_behind_another and not is_with_handler:
            self._start_timer()

    def _start_timer(self) -> None:
        deadline = self.loop.time() + self._limits.timeout_seconds
        self._timer = self.loop.call_at(deadline, self._on_timeout)
        if self._reading is not _Reading.NOTHING:
            cast(dict[str, Any], self.scope)["read_deadline"] = deadline

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _on_timeout(self) -> None:
        self._timer = None
        if self.transport.is_closing():
            return
        if self._is_response_due:
            self.cycle.keep_alive = False
            return
        if self._reading is _Reading.HEAD:
            self._write_last(self._limits.refuse("read_timeout", self._path))
        self.transport.close()

    # Size

    def _has_too_many_headers(self) -> bool:
        return self._reading is _Reading.HEAD and len(self.headers) > MAX_HEADERS

    def _refuse_head(self) -> None:
        if self._reading is _Reading.NO_MORE or self.transport.is_closing():
            return
        refusal = self._limits.refuse("head_too_large", self._path)
        if self._reading is _Reading.BODY:
            self.transport.close()
            return
        if not self._is_response_due:
            self._write_last(refusal)
        self._read_no_more()

    def _refuse_body(self) -> None:
        """Answer in place of the handler, to which it looks as if the client had left."""
        cycle = self.cycle
        cycle.body.clear()
        cycle.disconnected = cycle.response_complete = True
        cycle.waiting_for_100_continue = False
        cycle.message_event.set()
        self._write_last(self._limits.refuse("bodies_full", self._path))
        self._read_no_more()
        self.flow.resume_reading()

    def _read_no_more(self) -> None:
        self._reading = _Reading.NO_MORE
        if self._is_response_due:
            self.cycle.keep_alive = False

    def _write_last(self, response: Response) -> None:
        """The timer or the client then closes. To close with bytes unread would reset, and could lose the response."""
        response.headers["Connection"] = "close"
        headers = [b"%s: %s\r\n" % header for header in (*self.server_state.default_headers, *response.raw_headers)]
        self.transport.write(b"".join([STATUS_LINE[response.status_code], *headers, b"\r\n", response.body]))
        if self.transport.can_write_eof():
            self.transport.write_eof()
