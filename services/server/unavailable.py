"""Answers 503 on a worker's port while it loads its model, before the real server has started."""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from transom.proto.codec import MEDIA_TYPE, encode
from transom.proto.generate import Failure

_POLL_SECONDS = 0.02
_CLIENT_TIMEOUT_SECONDS = 0.5
_MAX_REQUEST_BYTES = 1 << 16


@contextmanager
def unavailable_while_loading(listener: socket.socket) -> Iterator[None]:
    """Answer every request with a 503, from a thread, until the block ends.

    Otherwise clients would wait in the socket's backlog, and a router could miss a quick restart.
    """
    has_loaded = threading.Event()
    thread = threading.Thread(target=_reject_requests, args=(listener, has_loaded), name="loading", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_loaded.set()
        thread.join()


def _reject_requests(listener: socket.socket, has_loaded: threading.Event) -> None:
    response = _unavailable_response()
    while not has_loaded.is_set():
        readable, _, _ = select.select([listener], [], [], _POLL_SECONDS)
        if readable:
            with suppress(OSError):
                _answer_one_client(listener, response)


def _answer_one_client(listener: socket.socket, response: bytes) -> None:
    client, _ = listener.accept()
    with client:
        client.settimeout(_CLIENT_TIMEOUT_SECONDS)
        client.recv(_MAX_REQUEST_BYTES)
        client.sendall(response)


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
