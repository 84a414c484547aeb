"""LoRA: each row of a projection's output gains scale * B(A x), with the A, B and scale of that row's adapter.

A worker holds adapters in numbered slots. Once in a step, `group` sorts the rows by their slot, so that those of one
adapter share a pass over its weights. Each adapted projection then has a `LoraTable`, which adds to the base's output.

No operation reads a value back from the device, and writing a slot moves nothing. So a CUDA graph or a replay that was
recorded with some adapters serves any others.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol

from torch import Tensor

from transom.services.kernels.batch import Array


class LoraWeights(NamedTuple):
    """One adapter's weights for one module, on the host, in any floating-point type."""

    a: Tensor
    """(rank, inputs)"""
    b: Tensor
    """(outputs, rank)"""
    scale: float


class LoraRows(NamedTuple, Generic[Array]):
    """A step's rows by their slot. Both arrays are int32."""

    order: Array
    """(rows,): the rows of slot 0, then those of slot 1, and so on. Anything may follow the last slot's."""
    starts: Array
    """(slots + 1,): where each slot's run of `order` starts."""


class LoraTable(Protocol[Array]):
    """All slots' weights for one projection. It has one or more parts, such as Q, K and V, side by side."""

    @property
    def nbytes(self) -> int:
        """The memory that it keeps."""

    def write(self, slot: int, parts: Sequence[LoraWeights | None]) -> None:
        """Replace all that a slot holds. A part with None is not adapted, like all parts of a slot never written."""

    def add(self, x: Array, out: Array, rows: LoraRows[Array]) -> None:
        """Add to `out`, which is the base's projection of x. What is not adapted keeps its bits.

        x is (rows, inputs). `out` is (rows, the parts' outputs), is contiguous, and may be float32 on any backend.
        """


class LoraKernels(Protocol[Array]):
    def table(self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int) -> LoraTable[Array]:
        """Make empty slots for parts of these `outputs`. Memory follows `most_rank`, and work each part's own rank."""

    def group(self, row_slots: Array, slots: int) -> LoraRows[Array]:
        """Sort the rows. `row_slots` is int32, and has each row's slot or NO_ADAPTER."""

    def compile(self) -> None:
        """Compile the kernels that serve all shapes, if there are such. Any thread may call this, while steps run."""
