"""Converts KV between a rank's pool and the link, where the two differ in type.

It runs on the link's thread, for one message at a time, and on a GPU in a stream of its own. So it waits for no step,
and each rank converts its own heads. A row of 8-bit KV has its own scale, so the result does not depend on how ranks,
blocks or messages cut the KV.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.transceiver.spans import Span

# These bound the float32 copies. A CPU is fastest if they stay in its cache, and a GPU with few launches.
_ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 22}
_HIGH_PRIORITY = -1  # so that a conversion does not queue behind a step's kernels


class GroupPool(NamedTuple):
    """One group's KV in a rank's pool."""

    view: Tensor
    """With pages on its first axis, and a token's key or value for one head on its last."""
    pool_format: KvFormat | None
    link_formats: Mapping[str, KvFormat]
    """Empty for a group that is never converted."""


class _Codec(NamedTuple):
    encode: Callable[[Tensor, KvFormat], Tensor]
    decode: Callable[[Tensor, KvFormat], Tensor]


_IN_TORCH = _Codec(kv_rows.encode, kv_rows.decode)


def _compile_for_cpu(formats: Iterable[KvFormat]) -> _Codec:
    from transom.services.kernels.cpu.narrow_kv.tensors import decode, encode  # Numba is slow to import.

    for each in formats:
        decode(encode(torch.zeros(1, each.head_size), each), each)
    return _Codec(encode, decode)


class LinkConverter:
    """The link's `Packer` for spans that have a conversion."""

    def __init__(self, groups: Sequence[GroupPool]) -> None:
        self._groups = groups
        self._device = groups[0].view.device
        self._compiled: Future[_Codec] | None = None
        self._stream: torch.cuda.Stream | None = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device, priority=_HIGH_PRIORITY)  # type: ignore[no-untyped-call]

    def start_compiling(self) -> None:
        """Get a CPU's kernels ready in the background. Until they are, torch gives the same bytes more slowly.

        Any peer may ask for a conversion. Compiling on the link's thread would stop its heartbeats, and compiling at
        every start would slow the workers that never convert.
        """
        if self._compiled is None and self._device.type == "cpu":
            formats = {each for group in self._groups for each in group.link_formats.values()}
            self._compiled = ThreadPoolExecutor(1, "compiler").submit(_compile_for_cpu, formats)

    def gather(self, span: Span, buffer: Any) -> None:
        # Only the sender of an exact pool converts, since an 8-bit pool's own type is the link's.
        group, link_format = self._formats_of(span)
        pool_rows = _as_rows(group.view)
        codec = self._codec()
        with self._on_own_stream():
            for indices, link_rows in self._pieces(span, pool_rows, buffer):
                link_rows.copy_(codec.encode(pool_rows.index_select(0, indices), link_format))

    def scatter(self, buffer: Any, span: Span) -> None:
        group, link_format = self._formats_of(span)
        pool_rows = _as_rows(group.view)
        codec = self._codec()
        with self._on_own_stream():
            for indices, link_rows in self._pieces(span, pool_rows, buffer):
                rows = codec.decode(link_rows, link_format)
                if group.pool_format is not None:
                    rows = codec.encode(rows, group.pool_format)
                pool_rows.index_copy_(0, indices, rows.to(pool_rows.dtype))

    def _codec(self) -> _Codec:
        self.start_compiling()
        if self._compiled is None or not self._compiled.done():
            return _IN_TORCH
        return self._compiled.result()

    def _formats_of(self, span: Span) -> tuple[GroupPool, KvFormat]:
        assert span.conversion is not None
        group = self._groups[span.conversion.group]
        return group, group.link_formats[span.conversion.dtype]

    def _pieces(self, span: Span, pool_rows: Tensor, buffer: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices of some of the span's rows in the pool, each time with their place in the buffer."""
        _, link_format = self._formats_of(span)
        row_bytes = pool_rows.shape[1] * pool_rows.element_size()
        step_bytes = pool_rows.stride(0) * pool_rows.element_size()
        offsets = (span.row_offsets()[:, None] + np.arange(0, span.cut.row_bytes, row_bytes)).ravel()
        indices = torch.from_numpy(offsets // step_bytes).to(self._device)
        link_rows = torch.as_tensor(buffer).view(-1, link_format.row_bytes)
        count = max(1, _ELEMENTS_AT_ONCE[self._device.type] // link_format.head_size)
        for start in range(0, len(indices), count):
            yield indices[start : start + count], link_rows[start : start + count]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


def _as_rows(view: Tensor) -> Tensor:
    """Give a view one axis of rows, with a row wherever one can start. They overlap if they do not divide a page."""
    row_items = view.shape[-1]
    page_items = view.stride(0)
    all_items = (len(view) - 1) * page_items + view[0].numel()
    return view.as_strided((all_items,), (1,)).unfold(0, row_items, gcd(row_items, page_items))
