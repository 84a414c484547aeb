"""Asks UCX which transport an endpoint's pages take. It falls back to TCP silently, and UCXX does not tell."""

import ctypes
from collections.abc import Collection

TRANSPORTS = ("cuda_ipc", "rdma", "cma", "tcp", "other")

_FIELD_TRANSPORTS = 1 << 3
_MOST_LANES = 64


class _Attributes(ctypes.Structure):
    """ucp_ep_attr_t, as far as its `transports`. Each entry is two names: the transport's and the device's."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.c_void_p),
        ("entry_count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
    )


def transport_of(endpoint_handle: int, is_device_memory: bool) -> str:
    names = (ctypes.c_char_p * (2 * _MOST_LANES))()
    attributes = _Attributes(
        _FIELD_TRANSPORTS, b"", ctypes.addressof(names), _MOST_LANES, 2 * ctypes.sizeof(ctypes.c_char_p)
    )
    # By its soname, which finds the copy that UCXX has loaded.
    if ctypes.CDLL("libucp.so.0").ucp_ep_query(ctypes.c_void_p(endpoint_handle), ctypes.byref(attributes)):
        return "other"
    return fastest_of({name.decode() for name in names[: 2 * attributes.entry_count : 2] if name}, is_device_memory)


def fastest_of(lanes: Collection[str], is_device_memory: bool) -> str:
    """Of an endpoint's lanes, the one that UCX prefers for large messages in that kind of memory."""
    if (direct := "cuda_ipc" if is_device_memory else "cma") in lanes:
        return direct
    if any(lane.startswith(("rc_", "dc_", "ud_", "srd")) for lane in lanes):
        return "rdma"
    return "tcp" if "tcp" in lanes else "other"
