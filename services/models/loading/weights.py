"""Reads tensors from a checkpoint's safetensors files."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from torch import Tensor

from transom import TransomError
from transom.services.models.loading.files.tensors import Extent, StoredTensor, tensors_in
from transom.services.models.loading.names import TensorNames
from transom.services.models.quantization.scheme import Quantization

FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class Weights:
    """A checkpoint's tensors, by the names that layers ask for.

    It keeps track of what was read, so that a tensor that the decoder has no use for is an error.
    """

    def __init__(self, paths: list[Path], names: TensorNames, quantization: Quantization) -> None:
        self.names = names
        self.quantization = quantization
        with ThreadPoolExecutor() as threads:
            stored = chain.from_iterable(threads.map(tensors_in, paths))
            self._entries = {names.normalize(entry.name): entry for entry in stored}
        self._unused = {name for name in self._entries if not names.is_ignored(name)}
        self._unread = set(self._unused)
        self._skipped: set[str] = set()
        self.total_bytes = self._size_of(self._unread)
        """The size of the tensors that this rank is to read, as far as that is known."""
        self.done_bytes = 0
        """The whole size of the tensors that have been read. Other ranks read the rest of each meanwhile."""

    def __contains__(self, name: str) -> bool:
        return self.names.translate(name) in self._entries

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def dtype_of(self, name: str) -> str:
        return self._entry(name).dtype

    def extent_of(self, name: str) -> Extent:
        return self._entry(name).extent

    def is_quantized(self, module: str) -> bool:
        if f"{module}.weight" in self:
            return self.dtype_of(f"{module}.weight") not in FLOAT_TYPES
        return f"{module}.qweight" in self or f"{module}.weight_packed" in self

    def read(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        """Return a view of the file, which stays mapped until the view is dropped. Copy what you keep."""
        return self.reader(name, *shape, dtypes=dtypes)()

    def reader(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOAT_TYPES) -> Callable[[], Tensor]:
        """Check a tensor now, and leave the file unmapped until it is read."""
        entry = self._entry(name)
        if entry.dtype not in dtypes:
            raise TransomError(f"{entry.name} is {entry.dtype}; it must be {' or '.join(dtypes)}")
        if entry.shape != shape:
            raise TransomError(f"{entry.name} has shape {entry.shape}, but the config says {shape}")
        self.skip_tensors(name)
        return lambda: self.peek(name)

    def peek(self, name: str) -> Tensor:
        """View a tensor of any shape and type, which does not count as using it."""
        entry = self._entry(name)
        key = self.names.translate(name)
        if key in self._skipped:
            self._skipped.remove(key)
            self.total_bytes += entry.extent.size
        if key in self._unread:
            self._unread.remove(key)
            self.done_bytes += entry.extent.size
        return entry.view()

    def _entry(self, name: str) -> StoredTensor:
        name = self.names.translate(name)
        if name not in self._entries:
            raise TransomError(f"the checkpoint has no tensor {name}")
        return self._entries[name]

    def skip_tensors(self, *names: str) -> None:
        self._unused.difference_update(map(self.names.translate, names))

    def skip(self, *modules: str) -> None:
        """Let the tensors of modules, such as `layers.3`, stay unread."""
        prefixes = tuple(f"{self.names.translate(module)}." for module in modules)
        # The first test spares most names a comparison with each of a layer's hundreds of experts.
        first, end = min(prefixes, default=""), max(prefixes, default="") + chr(sys.maxunicode)
        skipped = {name for name in self._unused if first <= name < end and name.startswith(prefixes)}
        self._unused -= skipped
        never_read = skipped & self._unread
        self._skipped |= never_read
        self.total_bytes -= self._size_of(never_read)

    def _size_of(self, names: set[str]) -> int:
        return sum(self._entries[name].extent.size for name in names)

    def refuse_unused(self) -> None:
        if self._unused:
            name = self._entries[min(self._unused)].name
            raise TransomError(f"the checkpoint's tensor {name} is not supported: its config has no place for it")
