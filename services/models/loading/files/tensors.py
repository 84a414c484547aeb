"""Finds the tensors in a safetensors file, and maps them one at a time.

The library parses a file's whole header whenever it is opened, and an open file keeps every page that was touched. With
thousands of tensors to a file the first takes longer than all copying, and the second counts the file as our memory.
"""

import json
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom import TransomError

_LENGTH_BYTES = 8
# A smaller tensor is copied, since the first touch of a mapping would read far more than it from the disk.
WORTH_MAPPING_BYTES = 64 << 10
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Extent(NamedTuple):
    """A run of a file's bytes."""

    path: Path
    start: int
    size: int

    def part(self, first: int, end: int, parts: int) -> "Extent":
        """Parts `first` to `end`, of so many equal ones."""
        start = self.size * first // parts
        return Extent(self.path, self.start + start, self.size * end // parts - start)


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent

    def view(self) -> Tensor:
        """The disk is read as the view is touched. Its pages stay mapped until it is dropped."""
        if self.dtype not in _DTYPES:
            raise TransomError(f"{self.name} is {self.dtype}, which is not supported")
        dtype = _DTYPES[self.dtype]
        if not self.extent.size:
            return torch.empty(self.shape, dtype=dtype)
        try:
            content = _content(self.extent, dtype.itemsize)
        except (OSError, ValueError) as error:
            raise TransomError(f"cannot read {self.name} from {self.extent.path}: {error}") from None
        return torch.frombuffer(content, dtype=dtype).view(self.shape)


def _content(extent: Extent, alignment: int) -> memoryview:
    path, start, size = extent
    with path.open("rb", buffering=0) as file:
        if size < WORTH_MAPPING_BYTES:
            copy = bytearray(os.pread(file.fileno(), size, start))
            if len(copy) < size:
                raise ValueError("the file has become shorter")
            return memoryview(copy)
        lead = start % mmap.ALLOCATIONGRANULARITY
        mapped = memoryview(mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start - lead))[lead:]
    # Early writers did not pad the header, and torch needs aligned elements.
    return memoryview(bytearray(mapped)) if start % alignment else mapped


def tensors_in(path: Path) -> list[StoredTensor]:
    try:
        # The library checks that the header describes the file, but does not tell where a tensor lies.
        with safe_open(path, "numpy"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        return [_described(name, fields, path, _LENGTH_BYTES + header_bytes) for name, fields in header.items()]
    except (SafetensorError, OSError, TypeError) as error:  # The library also takes a list for a tensor's fields.
        raise TransomError(f"{path} is not a valid safetensors file: {error}") from None


def _described(name: str, fields: dict[str, Any], path: Path, data_start: int) -> StoredTensor:
    start, end = fields["data_offsets"]
    extent = Extent(path, data_start + start, end - start)
    return StoredTensor(name, str(fields["dtype"]), tuple(fields["shape"]), extent)
