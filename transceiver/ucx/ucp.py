"""Tagged sends and receives, straight from UCX's C library.

UCXX takes only contiguous buffers, while UCX also takes a list of pieces. Over TCP it hands those pieces to the socket,
and copies what arrives straight into them, which saves packing on both sides. The peer cannot tell the difference.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_char, c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from transom.transceiver.spans import Integers

_OK = 0
_IN_PROGRESS = 1
_LAST_ERROR = -100
_FIELD_DATATYPE = 1 << 3
_DATATYPE_IOV = 2


class Pieces(NamedTuple):
    """A message's place in host memory, where it is not contiguous."""

    vectors: Integers
    """An array of ucp_dt_iov_t: a row of address and length for each piece."""


class Arrival(NamedTuple):
    """A message that has announced itself."""

    tag: int
    length: int
    handle: int


class _Parameters(ctypes.Structure):
    """ucp_request_param_t. UCX reads only the fields that the mask names."""

    _fields_ = (
        ("field_mask", c_uint32),
        ("flags", c_uint32),
        ("request", c_void_p),
        ("callback", c_void_p),
        ("datatype", c_uint64),
        ("later_fields", c_char * 40),
    )


class Ucp:
    """The calls on one UCX worker. A buffer is `Pieces`, or a vector of bytes on the host or on a GPU.

    `send` and `receive` return a request, which is UCX's pointer or, if the operation has ended at once, its status.
    The buffer must stay alive until the request has ended, and the request must be freed.
    """

    def __init__(self, worker_handle: int, as_array: Callable[[Any], Any]) -> None:
        self._worker = worker_handle
        self._as_array = as_array
        # By its soname, which finds the copy that UCXX has loaded.
        library = ctypes.CDLL("libucp.so.0")

        def declare(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))

        posting = (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64, ctypes.POINTER(_Parameters))
        self._send = declare("ucp_tag_send_nbx", *posting)
        self._receive = declare("ucp_tag_msg_recv_nbx", *posting)
        self._probe = declare("ucp_tag_probe_nb", c_void_p, c_void_p, c_uint64, c_uint64, c_int, c_void_p)
        self._check_status = declare("ucp_request_check_status", c_int8, c_void_p)
        self._free = declare("ucp_request_free", None, c_void_p)
        self._status_text = declare("ucs_status_string", c_char_p, c_int8)

    def send(self, endpoint_handle: int, buffer: Any, tag: int) -> int:
        address, count, parameters = self._describe(buffer)
        return int(self._send(endpoint_handle, address, count, tag, parameters))

    def next_arrival(self) -> Arrival | None:
        """Take the oldest message with any tag out of UCX's queue. It must then be received."""
        tag_and_length = (c_uint64 * 2)()
        any_tag, removes = (0, 0), True
        handle = self._probe(self._worker, *any_tag, removes, tag_and_length)
        return Arrival(tag_and_length[0], tag_and_length[1], handle) if handle else None

    def receive(self, arrival: Arrival, buffer: Any) -> int:
        address, count, parameters = self._describe(buffer)
        return int(self._receive(self._worker, address, count, arrival.handle, parameters))

    def has_ended(self, request: int) -> bool:
        return self._status(request) != _IN_PROGRESS

    def error_of(self, request: int) -> str | None:
        """The error of a request that has ended."""
        status = self._status(request)
        return None if status == _OK else str(self._status_text(status).decode())

    def free(self, request: int) -> None:
        if _is_pointer(request):
            self._free(request)

    def _status(self, request: int) -> int:
        return int(self._check_status(request)) if _is_pointer(request) else request

    def _describe(self, buffer: Any) -> tuple[int, int, _Parameters]:
        if isinstance(buffer, Pieces):
            parameters = _Parameters(field_mask=_FIELD_DATATYPE, datatype=_DATATYPE_IOV)
            return buffer.vectors.ctypes.data, len(buffer.vectors), parameters
        array = self._as_array(buffer)
        return array.ptr, array.nbytes, _Parameters()


def _is_pointer(request: int) -> bool:
    return not _LAST_ERROR <= request <= _OK
