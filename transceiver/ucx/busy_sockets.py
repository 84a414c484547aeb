"""Breaks an endpoint's busy TCP connections before it is closed, because UCX 1.21 cannot safely close them.

UCX keeps the socket of a closed endpoint open for reading, and writes a last packet into it, even in the middle of a
half-sent message. It also goes on watching for room to write. When the peer's own last packet then comes together with
that room, `uct_tcp_iface_handle_events` frees the connection for the one event and uses it for the other, and the
process crashes. If the socket is shut down, UCX cannot write that packet, and frees the connection at once.
"""

import ctypes
import select
import socket

from transom.transceiver.ucx.epoll_sets import Watch, watched_by
from transom.transceiver.ucx.tcp_traffic import carried_by

_ENDPOINT_WORDS = 8  # struct ucp_ep is one cache line. Its words are only compared, so their order does not matter.
_HANDSHAKE_BYTES = 1024  # more than UCX writes to connect, and less than fills any socket


def shut_down_busy_sockets(endpoint_handle: int, epoll_descriptor: int) -> None:
    """The endpoint must be alive. `epoll_descriptor` is the one on which its UCX worker sleeps."""
    # Among an endpoint's words are the pointers to its connections.
    pointers = set((ctypes.c_uint64 * _ENDPOINT_WORDS).from_address(endpoint_handle)) - {0}
    for watch in watched_by(epoll_descriptor):
        if watch.pointer in pointers and _is_busy(watch):
            # Failure is no error: the connection has broken already.
            ctypes.CDLL(None).shutdown(watch.descriptor, socket.SHUT_RDWR)


def _is_busy(watch: Watch) -> bool:
    """Whether UCX has more to write, or the socket is full, so that UCX would wait to write its last packet."""
    # UCX also waits to write while it connects. If a connection breaks then, the peer can leak its socket.
    if carried_by(watch.descriptor).written < _HANDSHAKE_BYTES:
        return False
    room = select.poll()
    room.register(watch.descriptor, select.POLLOUT)
    return bool(watch.events & select.EPOLLOUT) or not room.poll(0)
