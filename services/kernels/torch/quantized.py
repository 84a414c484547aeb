"""Products with quantized weights, by way of a wide copy that lasts for one product. Activations stay wide."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Matrix
from transom.services.kernels.quantization.weights import QuantizedWeight


@dataclass(frozen=True)
class DequantizingMatrix:
    weight: QuantizedWeight
    bias: Tensor | None
    dtype: torch.dtype

    def multiply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.dequantize().to(self.dtype), self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.take_rows(indices).dequantize().to(self.dtype)


@dataclass(frozen=True)
class DequantizingExperts:
    matrices: list[Matrix[Tensor]]

    def multiply_runs(self, x: Tensor, starts: Tensor) -> Tensor:
        runs = zip(self.matrices, pairwise(starts.tolist()), strict=True)
        products = [matrix.multiply(x[start:end]) for matrix, (start, end) in runs if start < end]
        return torch.cat(products) if products else self.matrices[0].multiply(x[:0])
