"""Asks the kernel how many bytes a UCX worker's TCP sockets have carried."""

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The fields bytes_received, notsent_bytes and bytes_sent of Linux's struct tcp_info.
_TCP_INFO = struct.Struct("=128xQ8xI52xQ")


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
        for descriptor in _watched_by(self._epoll_descriptor):
            # Some are not TCP sockets, and UCX's own thread may close one meanwhile.
            with suppress(OSError, struct.error):
                sizes[os.fstat(descriptor).st_ino] = _bytes_carried_by(descriptor)
        return sizes


def _bytes_carried_by(descriptor: int) -> int:
    borrowed = socket.socket(fileno=descriptor)
    try:
        tcp_info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    finally:
        borrowed.detach()
    return sum(_TCP_INFO.unpack(tcp_info))


def _watched_by(descriptor: int) -> Iterator[int]:
    """Yield what an epoll descriptor watches, also through other epoll descriptors. Any other kind watches nothing."""
    try:
        description = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    except OSError:
        return
    for watched in map(int, re.findall(r"^tfd: +(\d+)", description, re.MULTILINE)):
        yield watched
        yield from _watched_by(watched)
