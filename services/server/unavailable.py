"""Answers 503 on a worker's port while it loads its model, before the real server has started."""

import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from transom.proto.codec import MEDIA_TYPE, encode
from transom.proto.generate import Failure

_POLL_SECONDS = 0.02
_READ_BYTES = 1 << 16


@contextmanager
def unavailable_while_loading(listener: socket.socket, timeout_seconds: float) -> Iterator[None]:
    """Answer every request with a 503, from a thread, until the block ends. No connection outlasts the timeout.

    Otherwise clients would wait in the socket's backlog, and a router could miss a quick restart.
    """
    has_loaded = threading.Event()
    responder = _Responder(listener, timeout_seconds)
    thread = threading.Thread(target=responder.run, args=(has_loaded,), name="loading", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_loaded.set()
        thread.join()


class _Responder:
    """Answers at a client's first bytes, and drops the rest, so that a silent or slow one holds up no other."""

    def __init__(self, listener: socket.socket, timeout_seconds: float) -> None:
        self._listener = listener
        self._timeout_seconds = timeout_seconds
        self._selector = selectors.DefaultSelector()
        self._deadlines: dict[socket.socket, float] = {}
        self._unanswered: set[socket.socket] = set()

    def run(self, has_loaded: threading.Event) -> None:
        with self._selector:
            self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
            while not has_loaded.is_set():
                for key, _ in self._selector.select(_POLL_SECONDS):
                    if key.data is self._listener:
                        self._accept()
                    else:
                        self._read(key.data)
                now = time.monotonic()
                for client in [client for client, deadline in self._deadlines.items() if deadline <= now]:
                    self._close(client)
            for client in list(self._deadlines):
                self._answer(client)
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
            self._answer(client)
        else:
            self._close(client)

    def _answer(self, client: socket.socket) -> None:
        if client in self._unanswered:
            self._unanswered.remove(client)
            with suppress(OSError):
                client.sendall(_unavailable_response())
                client.shutdown(socket.SHUT_WR)

    def _close(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        del self._deadlines[client]
        self._unanswered.discard(client)
        client.close()


def _unavailable_response() -> bytes:
    body = encode(Failure(reason="it is loading"))
    head = (
        "HTTP/1.1 503 Service Unavailable\r\n"
        f"Content-Type: {MEDIA_TYPE}\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n"
        "\r\n"
    )
    return head.encode() + body
