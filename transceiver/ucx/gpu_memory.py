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
from transom.transceiver.spans import Span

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
            torch.index_select(_as_rows(self._pool, span), 0, self._indices(span), out=_as_rows(buffer, span))
        self._stream.synchronize()

    def scatter(self, buffer: Tensor, span: Span) -> None:
        with torch.cuda.stream(self._stream):
            _as_rows(self._pool, span).index_copy_(0, self._indices(span), _as_rows(buffer, span))
        self._stream.synchronize()

    def offer(self, span: Span) -> None:
        return None

    def can_read(self, offer: ReadOffer) -> bool:
        return False

    def read(self, offer: ReadOffer, span: Span) -> str:
        return "a GPU's pool cannot be read into directly"

    def _indices(self, span: Span) -> Tensor:
        return torch.from_numpy(span.rows()).to(self._pool.device)


def _as_rows(memory: Tensor, span: Span) -> Tensor:
    """View bytes as the span's rows, in the widest integers that fit, since the kernels copy element by element."""
    row_bytes = span.cut.row_bytes
    word = _WORDS[gcd(row_bytes, max(_WORDS))]
    return memory.view(-1, row_bytes).view(word)
