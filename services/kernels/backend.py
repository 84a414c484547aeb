"""The operations that a decoder is made of. Each backend has its own type of array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol

import torch
from torch import Tensor

from transom.services.kernels.activations import Activation
from transom.services.kernels.batch import Array, Batch, LayerSlot


@dataclass(frozen=True)
class Norm(Generic[Array]):
    """Layer norm if it has a bias, RMS norm if not. Weight and bias are float32."""

    weight: Array
    bias: Array | None
    epsilon: float


@dataclass(frozen=True)
class Attention(Generic[Array]):
    slot: LayerSlot
    window: int | None
    query_heads: int
    scale: float
    soft_cap: float | None
    rotation: Array | None
    """Float32, a row for each position: the cosines of RoPE's angles, then their sines."""
    query_norm: Norm[Array] | None
    key_norm: Norm[Array] | None
    sinks: Array | None = None
    """Float32, for each query head: the score of one more key, whose value is zero."""
    latent_size: int = 0
    """If not 0, the pool has only K. V is that many of its first elements, and only the others are rotated."""


class Matrix(Protocol[Array]):
    """The only copy of a weight of shape (outputs, inputs), in the form that its backend likes."""

    def multiply(self, x: Array) -> Array:
        """x @ weight.T + bias."""

    def rows(self, indices: Array) -> Array:
        """weight[indices], which makes the matrix an embedding too."""


class Stack(Protocol[Array]):
    """Matrices of one shape."""

    def multiply_each(self, x: Array) -> Array:
        """x[i] times matrix i. It has no bias, and x may be strided."""

    def multiply_runs(self, x: Array, starts: Array) -> Array:
        """The rows from starts[i] up to starts[i + 1] times matrix i."""


class Backend(Protocol[Array]):
    """Activations have one row for each token."""

    def array(self, tensor: Tensor) -> Array:
        """The tensor as this backend's array. One that is on the right device already is not copied."""

    def matrix(self, parts: list[Tensor], bias: Tensor | None, dtype: torch.dtype | None = None) -> Matrix[Array]:
        """Copy `parts`, stacked by rows, into one matrix of the given dtype, or of the backend's."""

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> Stack[Array]:
        """The same for `count` matrices, one at a time. `bias` has a row for each."""

    def norm(self, x: Array, norm: Norm[Array], update: Array | None = None) -> Array:
        """Add `update` to x in place, then return the normalized x."""

    def activate(self, x: Array, activation: Activation, gated: bool) -> Array:
        """If gated, the activation of the first half of each row times the second half."""

    def store(self, qkv: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Normalize and rotate Q and K, write K and V to the pool, and return Q."""

    def attend(self, queries: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Causal attention within the window. Slots outside it may hold anything, even NaN."""

    def tensor(self, x: Array) -> Tensor:
        """An activation or a batch's array as a tensor on the same memory."""
