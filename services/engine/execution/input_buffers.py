"""Takes small arrays to the device in one copy, from pinned memory, to addresses that never move."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BUFFER_BYTES = 32 << 20
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is aligned less well


class InputBuffers:
    """A buffer on the device. Call `place` for each array, and then `send` once, before launching what reads them.

    Arrays of the same sizes, placed in the same order, get the same addresses, as CUDA graphs need.
    """

    def __init__(self, device: torch.device, size: int = BUFFER_BYTES) -> None:
        self._size = size
        self._device = torch.empty(size, dtype=torch.uint8, device=device)
        self._unsent: list[tuple[int, NDArray[Any]]] = []
        self._used = 0

    def has_room(self, arrays: list[NDArray[Any]]) -> bool:
        return self._used + sum(array.nbytes + _ALIGNMENT for array in arrays) <= self._size

    def place(self, array: NDArray[Any]) -> Tensor:
        """A tensor that holds the array from the next `send` until the one after."""
        source = torch.from_numpy(array)
        if not self.has_room([array]):
            return source.to(self._device.device)
        start = self.write(array)
        return self._device[start : start + array.nbytes].view(source.dtype).view(array.shape)

    def lend(self, array: NDArray[Any]) -> Tensor:
        """As `place`, where no graph needs the address to stay. A CPU reads the array where it is."""
        return torch.from_numpy(array) if self._device.is_cpu else self.place(array)

    def write(self, array: NDArray[Any]) -> int:
        """As `place`, for an array that has room and whose tensor the caller has already. Returns its offset."""
        start = self._used
        self._unsent.append((start, array))
        self._used += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start

    def to_the_end(self, placed: Tensor) -> Tensor:
        """A placed vector, extended over the rest of the buffer, for an array whose length varies."""
        return self._device.view(placed.dtype)[placed.storage_offset() :]

    def send(self) -> None:
        """Queue the copy behind the kernels that read the buffer's present contents."""
        if not self._unsent:
            return
        # Earlier copies may still be queued, so each has its own source. torch reuses one once its copy has run.
        source = torch.empty(self._used, dtype=torch.uint8, pin_memory=self._device.is_cuda)
        source_bytes = source.numpy()
        for start, array in self._unsent:
            source_bytes[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        self._device[: self._used].copy_(source, non_blocking=True)
        self._unsent.clear()
        self._used = 0
