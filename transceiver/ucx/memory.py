"""A rank's pool as the link sees it, with its staging buffers and the copies between the two."""

import mmap
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.transceiver.spans import Span

Bytes = NDArray[np.uint8]


class Memory(Protocol):
    """Buffers are vectors of bytes that UCXX accepts. A copy has ended when its method returns."""

    is_on_gpu: bool
    buffers: list[Any]

    def enter(self) -> None:
        """Make the memory usable on the calling thread."""

    def in_place(self, span: Span) -> Any | None:
        """The span's own bytes in the pool, if UCX may move them without a staging buffer."""

    def gather(self, span: Span, buffer: Any) -> None:
        """Copy the span from the pool into a buffer of its size."""

    def scatter(self, buffer: Any, span: Span) -> None:
        """Copy a buffer of the span's size into the pool."""


class HostMemory:
    """A pool in host memory. Slices that form a run move in place, and all others are packed."""

    is_on_gpu = False

    def __init__(self, pool: Bytes, buffer_count: int, buffer_bytes: int) -> None:
        if not pool.flags.c_contiguous:
            raise ValueError("the pool must be contiguous: UCX would send the wrong bytes of a strided one")
        self._pool = pool.reshape(-1)
        self.buffers = list(_page_aligned(buffer_count * buffer_bytes).reshape(buffer_count, buffer_bytes))

    def enter(self) -> None:
        """Every thread can use host memory."""

    def in_place(self, span: Span) -> Bytes | None:
        run = span.as_run()
        return None if run is None else self._pool[run]

    def gather(self, span: Span, buffer: Bytes) -> None:
        row_bytes = span.cut.row_bytes
        # In its default mode, `take` goes through a temporary array.
        self._pool.reshape(-1, row_bytes).take(span.rows(), axis=0, out=buffer.reshape(-1, row_bytes), mode="clip")

    def scatter(self, buffer: Bytes, span: Span) -> None:
        row_bytes = span.cut.row_bytes
        self._pool.reshape(-1, row_bytes)[span.rows()] = buffer.reshape(-1, row_bytes)


def _page_aligned(size_bytes: int) -> Bytes:
    """NumPy aligns to only 16 bytes, and some processors copy several times slower between such addresses."""
    padded = np.empty(size_bytes + mmap.PAGESIZE, np.uint8)
    start = -padded.ctypes.data % mmap.PAGESIZE
    return padded[start : start + size_bytes]
