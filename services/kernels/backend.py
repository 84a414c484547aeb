"""The operations that a decoder is made of. Each backend has its own type of array."""

from dataclasses import dataclass
from typing import Generic, Literal, Protocol

from torch import Tensor

from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.transceiver.windows import Window

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm(Generic[Array]):
    """Layer norm if it has a bias, RMS norm if not. Weight and bias are float32."""

    weight: Array
    bias: Array | None
    epsilon: float


@dataclass(frozen=True)
class Attention(Generic[Array]):
    slot: LayerSlot
    window: Window
    query_heads: int
    scale: float
    soft_cap: float | None
    rotation: Array | None
    """Float32, a row for each position: the cosines of RoPE's angles, then their sines."""
    query_norm: Norm[Array] | None
    key_norm: Norm[Array] | None


class Matrix(Protocol[Array]):
    """The only copy of a weight of shape (outputs, inputs), in the form that its backend likes."""

    def multiply(self, x: Array) -> Array:
        """x @ weight.T + bias."""

    def rows(self, indices: Array) -> Array:
        """weight[indices], which makes the matrix an embedding too."""


class Backend(Protocol[Array]):
    """Activations have one row for each token."""

    def array(self, tensor: Tensor) -> Array:
        """The tensor as this backend's array. One that is on the right device already is not copied."""

    def matrix(self, parts: list[Tensor], bias: Tensor | None) -> Matrix[Array]:
        """Copy `parts`, stacked by rows, into one matrix of the backend's dtype."""

    def norm(self, x: Array, norm: Norm[Array], update: Array | None = None) -> Array:
        """Add `update` to x in place, then return the normalized x."""

    def activate(self, x: Array, activation: Activation, gated: bool) -> Array:
        """If gated, the activation of the first half of each row times the second half."""

    def store(self, qkv: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Normalize and rotate Q and K, write K and V to the pool, and return Q."""

    def attend(self, queries: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Causal attention within the window. Slots outside it may hold anything, even NaN."""

    def float_tensor(self, x: Array) -> Tensor:
        """The array as a float32 tensor."""
