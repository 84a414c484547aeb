"""Breaks an endpoint's TCP connections before it is closed, because UCX 1.21 cannot safely close a busy one.

UCX keeps the socket of a closed endpoint open for reading, and writes a goodbye into it, even in the middle of a
half-sent message. It also goes on watching for room to write. When the peer's own goodbye then comes together with
that room, `uct_tcp_iface_handle_events` frees the connection for the one event and uses it for the other, and the
process crashes. If the socket is shut down, UCX cannot say goodbye, and frees the connection at once.

UCX has no call that names an endpoint's sockets. But the endpoint points to each of its connections, and the kernel
lists those same pointers beside the sockets that UCX's epoll sets watch. While an endpoint is still being wired up,
it points to stand-ins, and no socket is found. That is safe, since it sends no large message until then.
"""

import ctypes
import re
import socket
from collections.abc import Iterator
from pathlib import Path

_ENDPOINT_WORDS = 8  # struct ucp_ep is one cache line. Its words are only compared, so their order does not matter.
_WATCHED = re.compile(r"^tfd: +(\d+) .* data: +([0-9a-f]+)", re.MULTILINE)


def shut_down_sockets(endpoint_handle: int, epoll_descriptor: int) -> None:
    """Shut down the sockets of a live endpoint, whose UCX worker is watched by `epoll_descriptor`."""
    pointers = set((ctypes.c_uint64 * _ENDPOINT_WORDS).from_address(endpoint_handle)) - {0}
    for descriptor, pointer in _watched_by(epoll_descriptor):
        if pointer in pointers:
            # Failure is no error: the connection has broken already.
            ctypes.CDLL(None).shutdown(descriptor, socket.SHUT_RDWR)


def _watched_by(descriptor: int) -> Iterator[tuple[int, int]]:
    """Each descriptor in an epoll set and in the sets inside it, with the pointer that it was registered with."""
    for watched, pointer in _WATCHED.findall(Path(f"/proc/self/fdinfo/{descriptor}").read_text()):
        yield int(watched), int(pointer, 16)
        yield from _watched_by(int(watched))
