"""Answers on a worker's port where there is no real server: while it loads, and on its machines after the first."""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from transom.proto.codec import MEDIA_TYPE, encode
from transom.proto.generate import Failure

_POLL_SECONDS = 0.02
# Beside a rank that is at work, whose interpreter each poll would take away.
_IDLE_POLL_SECONDS = 1.0
_READ_BYTES = 1 << 16
_LOADING = "it is loading"
_PROBES = (b"GET /live ", b"GET /health ")


@contextmanager
def unavailable_while_loading(listener: socket.socket, timeout_seconds: float) -> Iterator[None]:
    """Answer every request with a 503, from a thread, until the block ends. No connection outlasts the timeout.

    Otherwise clients would wait in the socket's backlog, and a router could miss a quick restart.
    """
    has_loaded = threading.Event()
    responder = _Responder(listener, timeout_seconds, lambda _: _unavailable(_LOADING))
    thread = threading.Thread(target=responder.run, args=(has_loaded, _POLL_SECONDS), name="loading", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_loaded.set()
        thread.join()


def answer_only_probes(
    listener: socket.socket, timeout_seconds: float, is_ready: Callable[[], bool], refusal: str
) -> None:
    """From now on, answer /live and /health from a thread, and any other request with a 503 that has the `refusal`."""

    def respond(request: bytes) -> bytes:
        if not request.startswith(_PROBES):
            return _unavailable(refusal)
        return _response("200 OK", "application/json", b'{"status":"ok"}') if is_ready() else _unavailable(_LOADING)

    responder = _Responder(listener, timeout_seconds, respond)
    threading.Thread(
        target=responder.run, args=(threading.Event(), _IDLE_POLL_SECONDS), name="probes", daemon=True
    ).start()


class _Responder:
    """Answers at a client's first bytes, and drops the rest, so that a silent or slow one holds up no other."""

    def __init__(self, listener: socket.socket, timeout_seconds: float, respond: Callable[[bytes], bytes]) -> None:
        self._listener = listener
        self._respond = respond
        self._timeout_seconds = timeout_seconds
        self._selector = selectors.DefaultSelector()
        self._deadlines: dict[socket.socket, float] = {}
        self._unanswered: set[socket.socket] = set()

    def run(self, is_over: threading.Event, poll_seconds: float) -> None:
        with self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
            while not is_over.is_set():
                for key, _ in self._selector.select(poll_seconds):
                    if key.data is self._listener:
                        self._accept()
                    else:
                        self._read(key.data)
                now = time.monotonic()
                for client in [client for client, deadline in self._deadlines.items() if deadline <= now]:
                    self._close(client)
            for client in list(self._deadlines):
                self._answer(client, b"")
                self._close(client)

    def _accept(self) -> None:
        with suppress(OSError):
            client, _ = self._listener.accept()
            client.setblocking(False)
            self._selector.register(client, selectors.EVENT_READ, client)
            self._deadlines[client] = time.monotonic() + self._timeout_seconds
            self._unanswered.add(client)

    def _read(self, client: socket.socket) -> None:
        data = b""
        with suppress(OSError):
            data = client.recv(_READ_BYTES)
        if data:
            self._answer(client, data)
        else:
            self._close(client)

    def _answer(self, client: socket.socket, request: bytes) -> None:
        if client in self._unanswered:
            self._unanswered.remove(client)
            with suppress(OSError):
                client.sendall(self._respond(request))
                client.shutdown(socket.SHUT_WR)

    def _close(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        del self._deadlines[client]
        self._unanswered.discard(client)
        client.close()


def _unavailable(reason: str) -> bytes:
    return _response("503 Service Unavailable", MEDIA_TYPE, encode(Failure(reason=reason)))


def _response(status: str, media_type: str, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: {media_type}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
