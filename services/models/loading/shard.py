"""Copies one rank's share of a checkpoint's tensors into a backend's matrices and norms."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Matrix, Norm
from transom.services.kernels.batch import Array
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks
from transom.services.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard(Generic[Array]):
    spec: ModelSpec
    weights: Weights
    backend: Backend[Array]
    dtype: torch.dtype
    ranks: Ranks

    def whole(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Matrix[Array]:
        bias = self.vector(f"{name}.bias", outputs) if has_bias else None
        return self.backend.matrix([self.weights.read(f"{name}.weight", outputs, inputs)], bias)

    def by_outputs(self, counts: dict[str, int], unit: int, inputs: int, has_bias: bool = False) -> Matrix[Array]:
        """Several matrices as one. Each has `count` times `unit` outputs, and a unit stays on one rank."""
        parts, biases = [], []
        for name, count in counts.items():
            own = self.ranks.share(count, unit)
            parts.append(self.weights.read(f"{name}.weight", count * unit, inputs)[own])
            if has_bias:
                biases.append(self.vector(f"{name}.bias", count * unit)[own])
        return self.backend.matrix(parts, torch.cat(biases) if biases else None)

    def by_inputs(self, name: str, count: int, unit: int, has_bias: bool) -> Matrix[Array]:
        """A matrix into the residual, whose products the ranks add up."""
        weight = self.weights.read(f"{name}.weight", self.spec.hidden_size, count * unit)
        bias = self.once(self.vector(f"{name}.bias", self.spec.hidden_size)) if has_bias else None
        return self.backend.matrix([weight[:, self.ranks.share(count, unit)]], bias)

    def once(self, bias: Tensor) -> Tensor | None:
        return bias if self.ranks.index == 0 else None

    def norm(self, name: str, size: int, epsilon: float | None = None) -> Norm[Array]:
        weight = self.backend.array(self.vector(f"{name}.weight", size) + self.spec.norm_offset)
        bias = self.backend.array(self.vector(f"{name}.bias", size)) if self.spec.layer_norm else None
        return Norm(weight, bias, epsilon or self.spec.norm_epsilon)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.dtype, copy=True).float()
