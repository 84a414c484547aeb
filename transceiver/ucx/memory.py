"""A rank's pool as the link sees it, with its staging buffers and the copies between the two."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import gcd
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.proto.transfer import PROOF_BYTES, ReadOffer
from transom.transceiver.spans import Cut, Span
from transom.transceiver.ucx.direct_reads import read_process
from transom.transceiver.ucx.ucp import Pieces

Bytes = NDArray[np.uint8]

_SMALLEST_OFFER_BYTES = 1 << 20  # below this, two more copies cost about as much as the offer
# UCX makes a system call for every few pieces, which costs more than packing small ones.
_SMALLEST_PIECE_BYTES = 8 << 10


class Packer(Protocol):
    """Copies between a pool and a staging buffer. A copy has ended when its method returns."""

    def gather(self, span: Span, buffer: Any) -> None:
        """Copy the span from the pool into a buffer of its size."""

    def scatter(self, buffer: Any, span: Span) -> None:
        """Copy a buffer of the span's size into the pool."""


class Memory(Packer, Protocol):
    """Moves spans that have no conversion. Buffers are vectors of bytes that UCX accepts."""

    is_on_gpu: bool
    buffers: list[Any]

    def enter(self) -> None:
        """Make the memory usable on the calling thread."""

    def as_run(self, span: Span) -> Any | None:
        """The span's own bytes in the pool, if they are contiguous and UCX may see them."""

    def as_pieces(self, span: Span) -> Pieces | None:
        """The span's runs in the pool, if UCX may see them, and they are too long to be worth packing."""

    def offer(self, span: Span) -> ReadOffer | None:
        """Say where another process on this host would find the span, if it should read it from there."""

    def can_read(self, offer: ReadOffer) -> bool:
        """Whether the process that an offer names can be read, and is the one that made it."""

    def read(self, offer: ReadOffer, span: Span) -> str | None:
        """Copy an offer's slices, which have the span's size, into the pool. Returns any error."""


class HostMemory:
    """A pool in host memory, which UCX and a peer on this host may touch directly."""

    is_on_gpu = False

    def __init__(self, pool: Bytes, buffer_count: int, buffer_bytes: int) -> None:
        if not pool.flags.c_contiguous:
            raise ValueError("the pool must be contiguous: UCX would send the wrong bytes of a strided one")
        self._pool = pool.reshape(-1)
        _ask_for_huge_pages(self._pool)
        self._proof = np.frombuffer(os.urandom(PROOF_BYTES), np.uint8)
        self._second_reader = ThreadPoolExecutor(1, "reads")
        self.buffers = list(_page_aligned(buffer_count * buffer_bytes).reshape(buffer_count, buffer_bytes))

    def enter(self) -> None:
        """Every thread can use host memory."""

    def as_run(self, span: Span) -> Bytes | None:
        run = span.as_run()
        return None if run is None else self._pool[run]

    def as_pieces(self, span: Span) -> Pieces | None:
        offsets, lengths = span.runs()
        if lengths.mean() < _SMALLEST_PIECE_BYTES:
            return None
        return Pieces(np.stack([self._pool.ctypes.data + offsets, lengths], axis=1))

    def gather(self, span: Span, buffer: Bytes) -> None:
        rows = self._as_rows(span.cut)
        packed = buffer.reshape(-1, span.cut.row_bytes)
        if rows.flags.c_contiguous:
            # In its default mode, `take` goes through a temporary array.
            rows.take(span.rows(), axis=0, out=packed, mode="clip")
        else:  # `take` would first copy the whole view.
            packed[:] = rows[span.rows()]

    def scatter(self, buffer: Bytes, span: Span) -> None:
        self._as_rows(span.cut)[span.rows()] = buffer.reshape(-1, span.cut.row_bytes)

    def _as_rows(self, cut: Cut) -> Bytes:
        """The pool as `Span.rows` indexes it. Its rows may overlap, but those of a span never do."""
        count = (len(self._pool) - cut.row_bytes) // cut.step_bytes + 1
        return np.ndarray((count, cut.row_bytes), np.uint8, self._pool.data, strides=(cut.step_bytes, 1))

    def offer(self, span: Span) -> ReadOffer | None:
        if not span.cut.is_contiguous or span.size_bytes < _SMALLEST_OFFER_BYTES:
            return None
        addresses = self._pool.ctypes.data + span.offsets
        return ReadOffer(
            first_number=span.numbers[0],
            process_id=os.getpid(),
            proof=self._proof.tobytes(),
            proof_address=self._proof.ctypes.data,
            slice_bytes=span.cut.piece_bytes,
            addresses=addresses.tobytes(),
        )

    def can_read(self, offer: ReadOffer) -> bool:
        found = np.zeros(PROOF_BYTES, np.uint8)
        source, target = np.array([[offer.proof_address], [found.ctypes.data]])
        return read_process(offer.process_id, source, target, PROOF_BYTES) is None and found.tobytes() == offer.proof

    def read(self, offer: ReadOffer, span: Span) -> str | None:
        run_bytes = gcd(offer.slice_bytes, span.cut.row_bytes)  # It is contiguous on both sides.
        sources = np.frombuffer(offer.addresses, np.int64)[:, None] + np.arange(0, offer.slice_bytes, run_bytes)
        rows = self._pool.ctypes.data + span.row_offsets()
        targets = (rows[:, None] + np.arange(0, span.cut.row_bytes, run_bytes)).ravel()
        read = partial(read_process, offer.process_id, size_bytes=run_bytes)
        # The kernel's copy is slower than memcpy, and one core cannot use all of the memory's bandwidth.
        sources, half = sources.ravel(), len(targets) // 2
        first_half = self._second_reader.submit(read, sources[:half], targets[:half])
        errors = read(sources[half:], targets[half:]), first_half.result()
        return errors[0] or errors[1]


def _ask_for_huge_pages(memory: Bytes) -> None:
    """A peer's read pins each memory page that it touches. With small ones, that takes as long as the copy."""
    start = memory.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    # It is only advice, so a system that declines it is no error.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(memory.nbytes), mmap.MADV_HUGEPAGE)


def _page_aligned(size_bytes: int) -> Bytes:
    """NumPy aligns to only 16 bytes, and some processors copy several times slower between such addresses."""
    padded = np.empty(size_bytes + mmap.PAGESIZE, np.uint8)
    start = -padded.ctypes.data % mmap.PAGESIZE
    return padded[start : start + size_bytes]
