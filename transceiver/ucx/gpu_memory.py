"""A pool on a GPU, of which UCX sees only the staging buffers.

Theory of operation
-------------------

To copy from a peer's GPU, UCX maps the whole allocation that the bytes are in, and keeps it mapped until its own
process ends. A mapped pool would so outlive its worker, and leave no room for the restart. Therefore nothing moves in
place, not even for a peer that cannot pack, and the buffers are an allocation of their own.

Packing or unpacking a message is one upload of indices and one kernel, on the link's own stream. That stream never
waits for the compute stream: the engine hands over only blocks that no running step writes.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from transom.proto.transfer import ReadOffer
from transom.transceiver.spans import Cut, Span

_HIGH_PRIORITY = -1  # so that a short copy does not queue behind a step's kernels
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GpuMemory:
    is_on_gpu = True

    def __init__(self, pool: Tensor, buffer_count: int, buffer_bytes: int) -> None:
        self._pool = pool.view(-1).view(torch.uint8)
        self._stream = torch.cuda.Stream(pool.device, priority=_HIGH_PRIORITY)  # type: ignore[no-untyped-call]
        # torch caches memory by stream, so on a new one it cannot carve the buffers out of some larger allocation.
        with torch.cuda.stream(self._stream):
            buffers = torch.empty(buffer_count, buffer_bytes, dtype=torch.uint8, device=pool.device)
        self.buffers: list[Any] = list(buffers)

    def enter(self) -> None:
        """UCX goes by the thread's current CUDA context."""
        torch.cuda.set_device(self._pool.device)
        torch.cuda.synchronize(self._pool.device)  # set_device does nothing for a new thread's default GPU

    def as_run(self, span: Span) -> None:
        return None

    def as_pieces(self, span: Span) -> None:
        return None

    def gather(self, span: Span, buffer: Tensor) -> None:
        with torch.cuda.stream(self._stream):
            torch.index_select(
                _pool_rows(self._pool, span.cut), 0, self._indices(span), out=_packed_rows(buffer, span.cut)
            )
        self._stream.synchronize()

    def scatter(self, buffer: Tensor, span: Span) -> None:
        with torch.cuda.stream(self._stream):
            _pool_rows(self._pool, span.cut).index_copy_(0, self._indices(span), _packed_rows(buffer, span.cut))
        self._stream.synchronize()

    def offer(self, span: Span) -> None:
        return None

    def can_read(self, offer: ReadOffer) -> bool:
        return False

    def read(self, offer: ReadOffer, span: Span) -> str:
        return "a GPU's pool cannot be read into directly"

    def _indices(self, span: Span) -> Tensor:
        return torch.from_numpy(span.rows()).to(self._pool.device)


def _pool_rows(pool: Tensor, cut: Cut) -> Tensor:
    """A vector of bytes as `Span.rows` indexes it. Its rows may overlap, but those of a span never do."""
    word = _word_of(cut)
    return pool.view(word).unfold(0, cut.row_bytes // word.itemsize, cut.step_bytes // word.itemsize)


def _packed_rows(buffer: Tensor, cut: Cut) -> Tensor:
    return buffer.view(-1, cut.row_bytes).view(_word_of(cut))


def _word_of(cut: Cut) -> torch.dtype:
    """The widest integer that fits, since the kernels copy element by element."""
    return _WORDS[gcd(cut.step_bytes, max(_WORDS))]
