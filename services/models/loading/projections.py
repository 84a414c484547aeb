"""Copies stored matrices into a backend, with what act-order and mixed formats need around the product.

A backend takes one format for a matrix, and columns in the order of its inputs. So the rest is done here, and only
for the layers that need it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Experts, Matrix
from transom.services.kernels.batch import Array
from transom.services.kernels.quantization.weights import concatenate
from transom.services.models.loading.cuts import Adapting
from transom.services.models.loading.files.read_ahead import read_now, reading_ahead
from transom.services.models.loading.stored import StoredMatrix

# Anything that maps each token's row to another on its own: a matrix, an MLP, or a chain of such.
Projection = Callable[[Array], Array]
# It takes rows that are sorted by their expert, and where each expert's run of rows starts.
ExpertProjection = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class _SideBySide(Generic[Array]):
    """Matrices that would be fused into one, but differ in format."""

    backend: Backend[Array]
    parts: list[Callable[..., Array]]

    def __call__(self, *inputs: Array) -> Array:
        return self.backend.concatenate([part(*inputs) for part in self.parts])


@dataclass(frozen=True)
class _Reordered(Generic[Array]):
    backend: Backend[Array]
    projection: Projection[Array]
    order: Tensor

    def __call__(self, x: Array) -> Array:
        return self.projection(self.backend.array(self.backend.tensor(x).index_select(1, self.order)))


@dataclass(frozen=True)
class _ReorderedByExpert(Generic[Array]):
    backend: Backend[Array]
    projection: ExpertProjection[Array]
    orders: Tensor

    def __call__(self, x: Array, starts: Array) -> Array:
        inputs = self.backend.tensor(x)
        ends = self.backend.tensor(starts)[1:]
        experts = torch.searchsorted(ends, torch.arange(len(inputs), device=ends.device), right=True)
        experts = experts.clamp(max=len(self.orders) - 1)  # for the rows after the last run
        return self.projection(self.backend.array(inputs.gather(1, self.orders[experts].long())), starts)


def load_matrix(backend: Backend[Array], parts: list[StoredMatrix], bias: Tensor | None) -> Matrix[Array]:
    """Fuse parts of one format into a matrix, whose columns stay in their stored order."""
    read_now(part.footprint for part in parts)
    weights = [part.read() for part in parts]
    if parts[0].format is None:
        return backend.matrix(weights, bias)
    return backend.quantized_matrix(concatenate(weights), bias)


def load_projection(
    backend: Backend[Array], parts: list[StoredMatrix], biases: list[Tensor], adapters: Adapting | None = None
) -> Projection[Array]:
    """Load matrices of one input, whose outputs follow one another. There is a bias for each, or for none."""
    runs = _fusable_runs(parts)
    if len(runs) > 1:
        return _SideBySide(backend, [load_projection(backend, parts[run], biases[run], adapters) for run in runs])
    matrix = load_matrix(backend, parts, torch.cat(biases) if biases else None)
    multiply = adaptable(matrix.multiply, parts, adapters)
    order = parts[0].order
    return multiply if order is None else _Reordered(backend, multiply, _on_device(backend, order))


def adaptable(multiply: Projection[Array], parts: list[StoredMatrix], adapters: Adapting | None) -> Projection[Array]:
    """Let adapters add to the product with these parts. Every projection of a decoder comes through here."""
    return multiply if adapters is None else adapters.adaptable(multiply, [part.cut for part in parts if part.cut])


def _fusable_runs(parts: list[StoredMatrix]) -> list[slice]:
    """Divide the parts wherever one cannot be in a matrix with the one before it."""
    cuts = [index for index in range(1, len(parts)) if not parts[index - 1].fuses_with(parts[index])]
    return [slice(start, end) for start, end in pairwise([0, *cuts, len(parts)])]


def load_experts(
    backend: Backend[Array], experts: list[list[StoredMatrix]], biases: list[Tensor]
) -> ExpertProjection[Array]:
    """Do as `load_projection` does, for each expert's parts. A bias has a row for each expert."""
    if not all(parts[0].fuses_with(part) for parts in experts for part in parts):
        by_part = [[[part] for part in same_part] for same_part in zip(*experts, strict=True)]
        return _SideBySide(backend, [load_experts(backend, each, biases[i : i + 1]) for i, each in enumerate(by_part)])
    # One kernel runs all experts, so those that differ in format have only the wide one in common.
    if len({parts[0].format for parts in experts}) > 1:
        experts = [[part.widened() for part in parts] for parts in experts]

    multiply = _copy_experts(backend, experts, torch.cat(biases, dim=1) if biases else None).multiply_runs

    orders = [parts[0].order for parts in experts]
    inputs = max(0 if order is None else len(order) for order in orders)
    if not inputs:
        return multiply
    stacked = torch.stack([torch.arange(inputs) if order is None else order for order in orders])
    return _ReorderedByExpert(backend, multiply, _on_device(backend, stacked))


def _copy_experts(backend: Backend[Array], experts: list[list[StoredMatrix]], bias: Tensor | None) -> Experts[Array]:
    with reading_ahead([[part.footprint for part in parts] for parts in experts]) as wait_for:

        def read(expert: int) -> list[Any]:
            wait_for(expert)
            return [part.read() for part in experts[expert]]

        if experts[0][0].format is None:
            return backend.stack(len(experts), read, bias)
        return backend.quantized_experts(len(experts), lambda expert: concatenate(read(expert)), bias)


def _on_device(backend: Backend[Array], indices: Tensor) -> Tensor:
    return backend.tensor(backend.array(indices.int()))
