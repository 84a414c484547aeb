"""Converts KV between a rank's pool and the link, where the two differ in type.

It runs on the link's thread, for one message at a time, and on a GPU in a stream of its own. So it waits for no step,
and each rank converts its own heads. A row of 8-bit KV has its own scale, so the result does not depend on how ranks,
blocks or messages cut the KV.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.kv_format import KvFormat, NarrowKv
from transom.services.kvcache.groups import Group
from transom.transceiver.spans import Span

# These bound the float32 copies. A CPU is fastest if they stay in its cache, and a GPU with few launches.
_ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 22}
_HIGH_PRIORITY = -1  # so that a conversion does not queue behind a step's kernels


def link_formats(group: Group) -> dict[str, KvFormat]:
    """The 8-bit formats of a group's KV, by name. A peer may ask for any, whatever this worker's own options are."""
    formats = {element: group.format_in(element) for element in get_args(NarrowKv)}
    return {element: each for element, each in formats.items() if each is not None}


class _Codec(NamedTuple):
    encode: Callable[[Tensor, KvFormat], Tensor]
    decode: Callable[[Tensor, KvFormat], Tensor]


_IN_TORCH = _Codec(kv_rows.encode, kv_rows.decode)


def _compile_for_cpu(formats: Mapping[str, KvFormat]) -> _Codec:
    from transom.services.kernels.cpu.narrow_kv.tensors import decode, encode  # Numba is slow to import.

    for each in formats.values():
        decode(encode(torch.zeros(1, each.head_size), each), each)
    return _Codec(encode, decode)


class LinkConverter:
    """The link's `Packer` for spans that have a conversion."""

    def __init__(self, pool: Tensor, pool_format: KvFormat | None, formats: Mapping[str, KvFormat]) -> None:
        self._rows = pool.view(-1, pool.shape[-1]) if pool.is_contiguous() else pool
        self._row_bytes = pool.shape[-1] * pool.element_size()
        self._pool_format = pool_format
        self._link_formats = formats
        self._compiled: Future[_Codec] | None = None
        self._stream: torch.cuda.Stream | None = None
        if pool.is_cuda:
            self._stream = torch.cuda.Stream(pool.device, priority=_HIGH_PRIORITY)  # type: ignore[no-untyped-call]

    def start_compiling(self) -> None:
        """Get a CPU's kernels ready in the background. Until they are, torch gives the same bytes more slowly.

        Any peer may ask for a conversion. Compiling on the link's thread would stop its heartbeats, and compiling at
        every start would slow the workers that never convert.
        """
        if self._compiled is None and not self._rows.is_cuda:
            self._compiled = ThreadPoolExecutor(1, "compiler").submit(_compile_for_cpu, self._link_formats)

    def gather(self, span: Span, buffer: Any) -> None:
        # Only the sender of an exact pool converts, since an 8-bit pool's own type is the link's.
        link_format = self._format_of(span)
        codec = self._codec()
        with self._on_own_stream():
            for indices, link_rows in self._pieces(span, buffer):
                link_rows.copy_(codec.encode(self._rows.index_select(0, indices), link_format))

    def scatter(self, buffer: Any, span: Span) -> None:
        link_format = self._format_of(span)
        codec = self._codec()
        with self._on_own_stream():
            for indices, link_rows in self._pieces(span, buffer):
                rows = codec.decode(link_rows, link_format)
                if self._pool_format is not None:
                    rows = codec.encode(rows, self._pool_format)
                self._rows.index_copy_(0, indices, rows.to(self._rows.dtype))

    def _codec(self) -> _Codec:
        self.start_compiling()
        if self._compiled is None or not self._compiled.done():
            return _IN_TORCH
        return self._compiled.result()

    def _format_of(self, span: Span) -> KvFormat:
        assert span.conversion is not None
        return self._link_formats[span.conversion.dtype]

    def _pieces(self, span: Span, buffer: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices of some of the span's rows in the pool, each time with their place in the buffer."""
        link_format = self._format_of(span)
        rows_in_a_run = span.cut.row_bytes // self._row_bytes
        indices = (span.rows()[:, None] * rows_in_a_run + np.arange(rows_in_a_run)).ravel()
        pool_rows = torch.from_numpy(indices).to(self._rows.device)
        link_rows = torch.as_tensor(buffer).view(-1, link_format.row_bytes)
        count = max(1, _ELEMENTS_AT_ONCE[self._rows.device.type] // link_format.head_size)
        for start in range(0, len(pool_rows), count):
            yield pool_rows[start : start + count], link_rows[start : start + count]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
