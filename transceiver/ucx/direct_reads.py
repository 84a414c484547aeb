"""Lets a receiver read scattered pages straight from the pool of a sender on the same host.

Theory of operation
-------------------

Packing scattered pages in host memory makes three copies: into a buffer, to the peer's buffer, and out of that. Linux
can copy between two lists of addresses in two processes at once, but UCX gives it only one pair in a call. So where UCX
has found that it may copy between the two processes, pages are replaced by their addresses:

    sender                                receiver
        |---------- ReadOffer ---------->|  checks the slices like any message's, and reads them
        |<--------- ReadReply -----------|
    the send has ended

This is UCX's own rendezvous with a list in it, and it has the same hazard: the read succeeds even if the sender has
given up and reused its pages. The Commit covers both. A receiver that cannot read, such as one whose pool is on a GPU,
declines, and is from then on sent packed messages.
"""

import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transom.transceiver.link import Route
from transom.transceiver.spans import Integers
from transom.transceiver.ucx.driver import OnEnd

MOST_OFFERED_BYTES = 64 << 20
"""The receiver's link does nothing else while it reads an offer."""

_MOST_VECTORS = 1024  # IOV_MAX

_process_vm_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_process_vm_readv.restype = ctypes.c_ssize_t
_process_vm_readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


class _Offer(NamedTuple):
    on_end: OnEnd
    send_instead: Callable[[], None]


class Offers:
    """A sender's offers that wait for their reply. Here a route's peer is the rank that got the offer."""

    def __init__(self) -> None:
        self._open: dict[tuple[Route, int], _Offer] = {}
        self._declining_peers: set[bytes] = set()

    def has_declined(self, peer: bytes) -> bool:
        return peer in self._declining_peers

    def add(self, route: Route, first_number: int, on_end: OnEnd, send_instead: Callable[[], None]) -> None:
        self._open[route, first_number] = _Offer(on_end, send_instead)

    def end(self, route: Route, first_number: int, error: str | None) -> None:
        offer = self._open.pop((route, first_number), None)
        if offer is not None:
            offer.on_end(error)

    def decline(self, route: Route, first_number: int) -> None:
        offer = self._open.pop((route, first_number), None)
        if offer is not None:
            self._declining_peers.add(route.peer)
            offer.send_instead()

    def abandon(self, peer: bytes) -> None:
        """Fail the offers to a peer whose endpoint has closed, since their replies may never come."""
        self._declining_peers.discard(peer)
        for route, first_number in list(self._open):
            if route.peer == peer:
                self.end(route, first_number, "the connection was closed")


def read_process(process_id: int, sources: Integers, targets: Integers, size_bytes: int) -> str | None:
    """Copy that many bytes from each address in another process to the matching one in ours. Returns any error."""
    for start in range(0, len(sources), _MOST_VECTORS):
        theirs = _vectors(sources[start : start + _MOST_VECTORS], size_bytes)
        ours = _vectors(targets[start : start + _MOST_VECTORS], size_bytes)
        copied_bytes = _process_vm_readv(process_id, ours.ctypes.data, len(ours), theirs.ctypes.data, len(theirs), 0)
        if copied_bytes < 0:
            return f"the sender's memory cannot be read: {os.strerror(ctypes.get_errno())}"
        if copied_bytes != len(ours) * size_bytes:
            return "only a part of the sender's memory could be read"
    return None


def _vectors(addresses: Integers, size_bytes: int) -> Integers:
    """An array of struct iovec."""
    vectors = np.full((len(addresses), 2), size_bytes, np.int64)
    vectors[:, 0] = addresses
    return vectors
