"""Finds out which transport each peer's pages take. UCX falls back to TCP silently, and UCXX does not tell.

Theory of operation
-------------------

UCX lists an endpoint's lanes, and the fastest is a good first answer. But it chooses for each message, and may find
only then that a lane is of no use: cuda_ipc, when the peer's pool is in host memory or on a GPU that ours cannot reach.
So large messages are watched until one has ended with less TCP traffic than its size, which proves that it took another
way. Until then the peer counts as one on TCP.
"""

import ctypes
from collections.abc import Collection
from dataclasses import dataclass

from transom.transceiver.ucx.driver import Driver, OnEnd
from transom.transceiver.ucx.tcp_traffic import TcpTraffic

TRANSPORTS = ("cuda_ipc", "rdma", "cma", "tcp", "other")

_FIELD_TRANSPORTS = 1 << 3
_MOST_LANES = 64
_SMALLEST_WATCHED_BYTES = 1 << 20  # UCX may send a smaller message by TCP although it has a better lane


@dataclass
class _Peer:
    fastest_lane: str
    is_settled: bool = False
    is_watched: bool = False


class Transports:
    """Keeps the answer for each open endpoint. Only `by_peer` is for other threads than the link's."""

    def __init__(self, driver: Driver) -> None:
        self.by_peer: dict[bytes, str] = {}
        """Of those with which pages have moved. It is replaced whole, so any thread may read it."""
        self._driver = driver
        self._peers: dict[bytes, _Peer] = {}

    def watch(self, address: bytes, endpoint_handle: int, size_bytes: int, on_end: OnEnd) -> OnEnd:
        """Take note of a message of pages that is about to move. Returns what to call at its end, for `on_end`."""
        if address not in self._peers:
            lane = fastest_lane(endpoint_handle, self._driver.is_device_memory)
            self._peers[address] = _Peer(lane, is_settled=lane == "tcp")
            self.by_peer = self.by_peer | {address: lane}
        peer = self._peers[address]
        if peer.is_settled or peer.is_watched or size_bytes < _SMALLEST_WATCHED_BYTES:
            return on_end
        peer.is_watched = True
        traffic = TcpTraffic(self._driver.file_descriptor)

        def on_watched_end(error: str | None) -> None:
            peer.is_watched = False
            if error is None and self._peers.get(address) is peer:
                # Half, since the start of a message may arrive before it is noticed.
                peer.is_settled = traffic.size_bytes() < size_bytes // 2
                self.by_peer = self.by_peer | {address: peer.fastest_lane if peer.is_settled else "tcp"}
            on_end(error)

        return on_watched_end

    def forget(self, address: bytes) -> None:
        self._peers.pop(address, None)
        self.by_peer = {other: name for other, name in self.by_peer.items() if other != address}


class _Attributes(ctypes.Structure):
    """ucp_ep_attr_t, as far as its `transports`. Each entry is two names: the transport's and the device's."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.c_void_p),
        ("entry_count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
    )


def fastest_lane(endpoint_handle: int, is_device_memory: bool) -> str:
    """Return which of `TRANSPORTS` is an endpoint's best for pages in that kind of memory."""
    names = (ctypes.c_char_p * (2 * _MOST_LANES))()
    attributes = _Attributes(
        field_mask=_FIELD_TRANSPORTS,
        entries=ctypes.addressof(names),
        entry_count=_MOST_LANES,
        entry_size=2 * ctypes.sizeof(ctypes.c_char_p),
    )
    # By its soname, which finds the copy that UCXX has loaded.
    libucp = ctypes.CDLL("libucp.so.0")
    status = libucp.ucp_ep_query(ctypes.c_void_p(endpoint_handle), ctypes.byref(attributes))
    if status != 0:
        return "other"
    transport_names = names[: 2 * attributes.entry_count : 2]
    lanes = {name.decode() for name in transport_names if name}
    return fastest_of(lanes, is_device_memory)


def fastest_of(lanes: Collection[str], is_device_memory: bool) -> str:
    """Return, of an endpoint's lanes, the one that UCX prefers for large messages in that kind of memory."""
    direct_copy = "cuda_ipc" if is_device_memory else "cma"
    if direct_copy in lanes:
        return direct_copy
    if any(lane.startswith(("rc_", "dc_", "ud_", "srd")) for lane in lanes):
        return "rdma"
    return "tcp" if "tcp" in lanes else "other"
