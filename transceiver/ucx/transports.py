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
    """Return which of `TRANSPORTS` an endpoint uses for pages in that kind of memory."""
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
