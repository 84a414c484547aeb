"""Reads tensors from a checkpoint's safetensors files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom import TransomError
from transom.services.models.loading import mxfp4
from transom.services.models.loading.names import TensorNames, without_wrappers

_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")

# Given an expert, some outputs and some inputs, it returns that part of the expert's matrix.
ExpertReader = Callable[[int, slice, slice], Tensor]


class _Entry(NamedTuple):
    path: Path
    stored_name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """A checkpoint's tensors, by the names that layers ask for.

    It keeps track of what was read, so that a tensor that the decoder has no use for is an error.
    """

    def __init__(self, paths: list[Path], names: TensorNames) -> None:
        self.names = names
        self._entries = {without_wrappers(entry.stored_name): entry for path in paths for entry in _entries_in(path)}
        self._unused = {name for name in self._entries if not names.is_ignored(name)}

    def __contains__(self, name: str) -> bool:
        return self.names.translate(name) in self._entries

    def read(self, name: str, *shape: int, dtypes: tuple[str, ...] = _FLOAT_TYPES) -> Tensor:
        """Return a view of the file, which stays mapped until the view is dropped. Copy what you keep."""
        name = self.names.translate(name)
        entry = self._entries.get(name)
        if entry is None:
            raise TransomError(f"the checkpoint has no tensor {name}")
        if entry.dtype not in dtypes:
            reason = "quantized weights are not supported" if dtypes is _FLOAT_TYPES else f"it must be {dtypes[0]}"
            raise TransomError(f"{entry.stored_name} is {entry.dtype}; {reason}")
        if entry.shape != shape:
            raise TransomError(f"{entry.stored_name} has shape {entry.shape}, but the config says {shape}")
        self._unused.discard(name)
        with safe_open(entry.path, "pt") as file:
            tensor: Tensor = file.get_tensor(entry.stored_name)
        return tensor

    def stacked_experts(self, name: str, experts: int, outputs: int, inputs: int) -> ExpertReader:
        """Open a tensor that holds one matrix of every expert, in MXFP4 or as floats."""
        if f"{name}_blocks" not in self:
            plain = self.read(name, experts, inputs, outputs).mT
            return lambda expert, rows, columns: plain[expert, rows, columns]
        shape = (experts, outputs, mxfp4.groups_for(inputs))
        blocks = self.read(f"{name}_blocks", *shape, mxfp4.GROUP // 2, dtypes=("U8",))
        scales = self.read(f"{name}_scales", *shape, dtypes=("U8",))
        return lambda expert, rows, columns: mxfp4.dequantize(blocks[expert, rows], scales[expert, rows], columns)

    def skip(self, module: str) -> None:
        """Let the tensors of a module, such as `layers.3`, stay unread."""
        prefix = f"{self.names.translate(module)}."
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def refuse_unused(self) -> None:
        if self._unused:
            name = self._entries[min(self._unused)].stored_name
            raise TransomError(f"the checkpoint's tensor {name} is not supported: its config has no place for it")


def _entries_in(path: Path) -> Iterator[_Entry]:
    try:
        with safe_open(path, "pt") as file:
            for stored_name in file.keys():  # noqa: SIM118
                header = file.get_slice(stored_name)
                yield _Entry(path, stored_name, tuple(header.get_shape()), header.get_dtype())
    except (SafetensorError, OSError) as error:
        raise TransomError(f"{path} is not a valid safetensors file: {error}") from None
