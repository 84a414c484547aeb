"""Asks the kernel how many bytes a UCX worker's TCP sockets have carried."""

import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from transom.transceiver.ucx.epoll_sets import watched_by

# The fields bytes_received, notsent_bytes and bytes_sent of Linux's struct tcp_info.
_TCP_INFO = struct.Struct("=128xQ8xI52xQ")


class Carried(NamedTuple):
    """The bytes that have gone through one socket. What is written may not have been sent yet."""

    received: int
    written: int


class TcpTraffic:
    """Counts from the moment that it is made. `epoll_descriptor` is the one on which the UCX worker sleeps."""

    def __init__(self, epoll_descriptor: int) -> None:
        self._epoll_descriptor = epoll_descriptor
        self._at_start = self._bytes_by_socket()

    def size_bytes(self) -> int:
        """What has been sent and received since then."""
        return sum(max(0, size - self._at_start.get(inode, 0)) for inode, size in self._bytes_by_socket().items())

    def _bytes_by_socket(self) -> dict[int, int]:
        sizes = {}
        for watch in watched_by(self._epoll_descriptor):
            with suppress(OSError):  # UCX's own thread may close one meanwhile.
                sizes[os.fstat(watch.descriptor).st_ino] = sum(carried_by(watch.descriptor))
        return sizes


def carried_by(descriptor: int) -> Carried:
    """Anything but an open TCP socket has carried nothing."""
    with suppress(OSError, struct.error):
        borrowed = socket.socket(fileno=descriptor)
        try:
            tcp_info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        finally:
            borrowed.detach()
        received, unsent, sent = _TCP_INFO.unpack(tcp_info)
        return Carried(received, unsent + sent)
    return Carried(0, 0)
