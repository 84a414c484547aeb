"""Finds the tensors of one linear layer: its weight, and the scales and zero points that a quantized one has."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from transom.services.kernels.quantization.formats import ScaleType
from transom.services.models.loading.files.read_ahead import Footprint
from transom.services.models.loading.files.tensors import Extent
from transom.services.models.loading.weights import Weights

SCALE_TYPES: dict[str, ScaleType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Every maker's names for the tensors that grow with a matrix.
_CODES = ("weight", "weight_packed", "qweight")
_SCALES_AND_ZEROS = ("weight_scale", "weight_scale_inv", "scale", "scales", "weight_zero_point", "qzeros")


@dataclass(frozen=True)
class Linear:
    """A layer whose tensors are its own, such as `up_proj.weight` and `up_proj.weight_scale`."""

    weights: Weights
    name: str
    rows: int
    columns: int

    def name_of(self, tensor: str) -> str:
        return f"{self.name}.{tensor}"

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        return self.weights.shape_of(self.name_of(tensor))

    def fetch(self, tensor: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        return self.weights.read(self.name_of(tensor), *shape, dtypes=dtypes)

    def first_of(self, *tensors: str) -> str:
        """The makers' name that this checkpoint has for a tensor."""
        return next(filter(self.has, tensors), tensors[0])

    def has(self, tensor: str) -> bool:
        return self.name_of(tensor) in self.weights

    def read(self, tensor: str, dtype: str, *shape: int) -> Tensor:
        return self.fetch(tensor, (dtype,), shape)

    def words(self, tensor: str, *shape: int) -> Tensor:
        """Read int32 words. The first number in a word is in its lowest bits, and so in its first byte."""
        return self.read(tensor, "I32", *shape)

    def spread(self, tensor: str, dtypes: tuple[str, ...], groups: int, block_rows: int = 1) -> Tensor:
        """Read a number for the whole tensor, or one for each block, as one for each row and group."""
        stored = self.shape_of(tensor)
        blocks = (-(-self.rows // block_rows), groups)
        # Makers differ in their axes of length 1.
        lengths = [length for length in stored if length != 1]
        if not lengths and groups == 1:
            return self.fetch(tensor, dtypes, stored).view(1, 1).expand(self.rows, 1)
        shape = stored if lengths == [length for length in blocks if length != 1] else blocks
        by_block = self.fetch(tensor, dtypes, shape).reshape(blocks)
        return by_block if block_rows == 1 else by_block[torch.arange(self.rows) // block_rows]

    def scale_type(self, tensor: str) -> ScaleType:
        return SCALE_TYPES.get(self.weights.dtype_of(self.name_of(tensor)), "float32")

    def footprint(self, is_read_whole: bool = False) -> Footprint:
        """A format `is_read_whole` if its bytes must be rearranged before rows can be cut."""
        by_row: list[Extent] = []
        whole: list[Extent] = []
        for tensor in filter(self.has, (*_CODES, *_SCALES_AND_ZEROS)):
            can_be_cut = not is_read_whole and self._lies_by_row(tensor)
            (by_row if can_be_cut else whole).append(self._extent_of(tensor))
        return Footprint(tuple(by_row), tuple(whole), self.rows, range(self.rows))

    def _extent_of(self, tensor: str) -> Extent:
        return self.weights.extent_of(self.name_of(tensor))

    def _lies_by_row(self, tensor: str) -> bool:
        return self.shape_of(tensor)[:1] == (self.rows,)


@dataclass(frozen=True)
class StackedLinear(Linear):
    """One expert's part of tensors that hold all experts, such as `down_proj` and `down_proj_weight_scale`."""

    expert: int
    experts: int

    def name_of(self, tensor: str) -> str:
        suffixes = {"weight": "", "weight_scale_inv": "_scale_inv"}
        return self.name + suffixes.get(tensor, f"_{tensor}")

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        return () if self._is_shared(tensor) else self._in_other_order(super().shape_of(tensor)[1:])

    def fetch(self, tensor: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        if not shape and self._is_shared(tensor):
            return super().fetch(tensor, dtypes, super().shape_of(tensor))
        own = super().fetch(tensor, dtypes, (self.experts, *self._in_other_order(shape)))[self.expert]
        return own.permute(self._in_other_order(tuple(range(own.dim()))))

    def _extent_of(self, tensor: str) -> Extent:
        return super()._extent_of(tensor).part(self.expert, self.expert + 1, self.experts)

    def _lies_by_row(self, tensor: str) -> bool:
        return not self.weights.names.stacked_experts.has_inputs_first and super()._lies_by_row(tensor)

    def _is_shared(self, tensor: str) -> bool:
        """One scale may serve all experts."""
        return prod(super().shape_of(tensor)) == 1

    def _in_other_order(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """From the order of a linear layer's axes to the stack's, or back."""
        return axes[::-1] if self.weights.names.stacked_experts.has_inputs_first else axes
