"""Memory for weights. A decode step reads them all once, and on small pages much of that is spent on TLB misses."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


class HugePages:
    """Cuts tensors from large slabs, since one matrix may be smaller than a huge page.

    The end of a slab that stays unused is never touched, and so takes no memory.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = _slab(max(size, _SLAB_BYTES))
        taken = self._rest[:size]
        self._rest = self._rest[size + -size % _CACHE_LINE_BYTES :]
        return taken.view(dtype).view(shape)


def _slab(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux can be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
