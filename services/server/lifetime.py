"""A worker's process before it serves, and at its end."""

import os
import select
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from transom import TransomError
from transom.proto.codec import MEDIA_TYPE, encode
from transom.proto.generate import Failure

_POLL_SECONDS = 0.02
_CALLER_SECONDS = 0.5


@contextmanager
def turning_callers_away(listener: socket.socket) -> Iterator[None]:
    """Answers 503. Otherwise callers would wait in the backlog, and a router could miss a quick restart."""
    body, is_over = encode(Failure(reason="it is loading")), threading.Event()
    headers = f"Content-Type: {MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    reply = f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n".encode() + body

    def answer() -> None:
        while not is_over.is_set():
            if select.select([listener], [], [], _POLL_SECONDS)[0]:
                with suppress(OSError), listener.accept()[0] as caller:
                    caller.settimeout(_CALLER_SECONDS)
                    caller.recv(1 << 16)
                    caller.sendall(reply)

    (thread := threading.Thread(target=answer, name="loading", daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@contextmanager
def exiting_afterwards() -> Iterator[None]:
    """Python's own exit would wait for a step that is stuck, and NCCL's for ranks that are gone."""
    status = 1
    try:
        yield
        status = 0
    except TransomError as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
