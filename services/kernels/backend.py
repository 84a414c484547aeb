"""The operations that a decoder is made of, which every backend implements.

Each backend has its own type of array. The `torch` backend is the reference for what an operation computes.
Activations have one row for each token of the step, flat across sequences.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, runtime_checkable

import torch
from torch import Tensor

from transom.services.kernels.activations import Activation
from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.kernels.hyper_connections import HyperConnectionKernels
from transom.services.kernels.lora import LoraKernels
from transom.services.kernels.moe import MoeKernels
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.quantization.weights import QuantizedWeight
from transom.services.kernels.recurrent import RecurrentKernels
from transom.services.kernels.sparse import SparseKernels
from transom.services.kernels.stripes import Stripe


@dataclass(frozen=True)
class Norm(Generic[Array]):
    """The parameters of a layer norm if there is a bias, and of an RMS norm if not. Both are float32, (width,)."""

    weight: Array
    bias: Array | None
    epsilon: float


@dataclass(frozen=True)
class Attention(Generic[Array]):
    """What `store` and `attend` need to know of one attention layer. The pool gives its KV heads and head size."""

    slot: LayerSlot
    window: int | None
    """How many tokens a query sees, counting its own. None is full attention."""
    query_heads: int
    scale: float
    """What each dot product of a query and a key is multiplied by."""
    soft_cap: float | None
    """If set, a score s becomes soft_cap * tanh(s / soft_cap)."""
    rotation: Array | None
    """Float32, a row for each position: the cosines of RoPE's angles, then their sines.

    If it is narrower than a head, it rotates the head's first elements, or with MLA its last.
    """
    query_norm: Norm[Array] | None
    key_norm: Norm[Array] | None
    """RMS norms of each head, before RoPE. A layer that stores KV has both or neither."""
    sinks: Array | None = None
    """Float32, for each query head: the score of one more key, whose value is zero."""
    latent_size: int = 0
    """Not 0 with MLA: the pool has only K, V is that many of its first elements, and only the rest are rotated."""
    kv_format: KvFormat | None = None
    """Set if the pool holds 8-bit KV. Its elements are then bytes, and this gives the head size."""
    kv_scales: tuple[float, float] | None = None
    """The checkpoint's scales for K and V in FP8. `store` uses them in place of those that it would find for a row."""
    is_chunked: bool = False
    """The window does not slide: a query sees back to the last multiple of `window`."""
    value_norm: Norm[Array] | None = None
    """An RMS norm of each head of V, in a layer that has the other two. All three have one epsilon."""
    query_scales: Array | None = None
    """Float32, for each position: what its queries are multiplied by, after RoPE. Not with MLA."""
    stores_kv: bool = True
    """If not, `store` is given only Q, and `slot` is that of the earlier layer whose KV this one reads."""
    projects_values: bool = True
    """If not, `store` is given no V, and takes K for it, as that is before its norm and RoPE."""
    stripe: Stripe | None = None
    """Set if the pool holds only a stripe of each block."""


class Matrix(Protocol[Array]):
    """The only copy of a weight of shape (outputs, inputs), in the form that its backend likes."""

    def multiply(self, x: Array) -> Array:
        """Return x @ weight.T + bias. (tokens, inputs) -> (tokens, outputs)."""

    def rows(self, indices: Array) -> Array:
        """Return weight[indices], which makes the matrix an embedding too. (tokens,) -> (tokens, inputs)."""


class Experts(Protocol[Array]):
    """`count` matrices of one shape, one for each expert of an MoE layer."""

    def multiply_runs(self, x: Array, starts: Array) -> Array:
        """Multiply the rows from starts[i] up to starts[i + 1] by matrix i, and add its bias: a grouped GEMM.

        (rows, inputs) -> (rows, outputs). `starts` is (count + 1,), and runs may be empty.
        Rows after the last run cost no product. The result may lack them, or hold anything there.
        """


class Stack(Experts[Array], Protocol[Array]):
    """Wide matrices of one shape, which can also be MLA's projection for each head."""

    def multiply_each(self, x: Array) -> Array:
        """Multiply x[i] by matrix i. (count, tokens, inputs) -> (count, tokens, outputs).

        The stack must have no bias. x may be strided.
        """


class Layers(Protocol[Array]):
    def __call__(
        self, residual: Array, extra: Array | None, batch: Batch[Array], pools: Sequence[Array], /
    ) -> Array | None:
        """Run a decoder's layers on its embeddings, which this overwrites. Returns the output rows' hidden state.

        `extra` is what else the embedding makes for the layers: learned positions, or each layer's own input.
        """


class Backend(Protocol[Array]):
    """Holds a model's weights, and computes with them on one device."""

    @property
    def activation_dtype(self) -> torch.dtype:
        """That of `tensor(x)` for an activation x."""

    @property
    def moe(self) -> MoeKernels[Array]:
        """The kernels around the products of a mixture of experts."""

    @property
    def hyper_connections(self) -> HyperConnectionKernels[Array]:
        """The kernels of a residual that has several streams."""

    @property
    def recurrent(self) -> RecurrentKernels[Array]:
        """The kernels of recurrent layers."""

    @property
    def sparse(self) -> SparseKernels[Array]:
        """The kernels of sparse and of compressed attention."""

    @property
    def lora(self) -> LoraKernels[Array]:
        """The kernels of LoRA adapters."""

    def array(self, tensor: Tensor) -> Array:
        """Convert a tensor to this backend's array. One that is on the right device already is not copied."""

    def matrix(self, parts: list[Tensor], bias: Tensor | None, dtype: torch.dtype | None = None) -> Matrix[Array]:
        """Copy `parts`, each (some outputs, inputs), one below the other into a matrix. `bias` is (outputs,).

        The matrix has the given dtype, or else the backend's.
        """

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> Stack[Array]:
        """Build `count` matrices as `matrix` does, asking for their parts one at a time. `bias` is (count, outputs)."""

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> Matrix[Array]:
        """Copy a weight into a matrix that stays packed: it takes about the size that the format gives."""

    def quantized_experts(
        self, count: int, weight_of: Callable[[int], QuantizedWeight], bias: Tensor | None
    ) -> Experts[Array]:
        """Copy `count` weights of one format and shape, asking for them one at a time. `bias` is (count, outputs)."""

    def norm(self, x: Array, norm: Norm[Array], update: Array | None = None) -> Array:
        """Add `update` to the residual stream x in place, then return the normalized x. All are (tokens, width)."""

    def activate(self, x: Array, activation: Activation, gated: bool, limit: float | None = None) -> Array:
        """Apply an MLP's activation. (tokens, width) -> (tokens, width).

        If gated, each row is a gate and then an up projection, and the result is the gate's activation times the
        other: (tokens, 2 * width) -> (tokens, width). "clamped" is always gated.

        A `limit` first clamps the gate from above, and the up projection from both sides.
        """

    def activate_times(self, x: Array, activation: Activation, factors: Array, first_column: int) -> Array:
        """Apply a gated activation to x, with the columns of `factors` from `first_column` on as its up projection."""

    def gate(self, x: Array, logits: Array) -> Array:
        """Return x times the sigmoid of as many last columns of `logits`, or of its only one."""

    def add(self, x: Array, update: Array, scale: float) -> None:
        """Overwrite x with (x + update) * scale. Both are (tokens, width)."""

    def concatenate(self, parts: list[Array]) -> Array:
        """Put activations side by side. Each is (tokens, some width)."""

    def copy_columns(self, x: Array, out: Array, first_column: int) -> None:
        """Overwrite the columns of `out` from `first_column` on with x. Both have a row for each token."""

    def split(self, x: Array, parts: int) -> list[Array]:
        """Cut activations into equally wide parts, each of which a matrix can multiply."""

    def sum_squares(self, qkv: Array, widths: tuple[int, int]) -> Array:
        """Add up the squares of each row's Q and of its K, which are this wide. Returns float32, (tokens, 2)."""

    def normalize_by(self, qkv: Array, sums: Array, widths: tuple[int, int], ranks: int, norm: Norm[Array]) -> None:
        """Apply RMS norms that span all ranks' heads to Q and to K, in place. `sums` is the ranks' `sum_squares`.

        The norm's weight has an element for each of this rank's columns of Q and K.
        """

    def store(self, qkv: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Normalize and rotate Q and K, write K and V to the pool, and return Q.

        (tokens, (query heads + 2 * KV heads) * head size) -> (tokens, query heads * head size). A row of `qkv` has
        all heads of Q, then of K, then of V. With MLA it has no V. Any further heads, such as an output gate's, are
        ignored. The `batch` module describes the pool. With a stripe only its tokens are written, but all have a Q.
        """

    def attend(self, queries: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        """Compute attention within the window, on the KV that `store` has written in this and earlier steps.

        It is causal unless the batch has `visible_ends`.

        (tokens, query heads * head size) -> the same, or with MLA (tokens, query heads * latent size).
        Slots of the pool that are outside the window may hold anything, even NaN.

        With a stripe it returns the partial that the `stripes` module describes.
        """

    def merge_partials(self, partials: Array, sinks: Array | None) -> Array:
        """Complete attention from all context ranks' partials, and the layer's sinks.

        (ranks, tokens, query heads, value size + 1) -> (tokens, query heads * value size).
        A query that has seen no key on any rank gets zeros.
        """

    def tensor(self, x: Array) -> Tensor:
        """View an activation or a batch's array as a tensor on the same memory."""


@runtime_checkable
class ReplayingBackend(Protocol):
    """What a backend has as well if it can repeat the kernels of a decode step without Python."""

    def replaying(self, layers: Layers[Any]) -> Layers[Any]:
        """Wrap layers that compute only with the backend's operations, or with torch by way of `tensor`."""


@runtime_checkable
class ExpandingBackend(Protocol):
    """What a backend has as well if it can run MLA's prefill on expanded heads. Its arrays are tensors.

    Queries are (tokens, query heads, a head's own size), with the part that RoPE rotates last. Its `attend` also
    takes the queries of a batch's decodes alone.
    """

    def store_latents(
        self, queries: Tensor, cached: Tensor, layer: Attention[Tensor], batch: Batch[Tensor], pool: Tensor
    ) -> None:
        """Rotate the queries in place. Rotate `cached`, which has each token's row of the pool, and write it there."""

    def attend_expanded(
        self,
        queries: Tensor,
        absorbed_keys: Stack[Tensor],
        values: Stack[Tensor],
        layer: Attention[Tensor],
        batch: Batch[Tensor],
        pool: Tensor,
    ) -> Tensor:
        """Compute full causal attention for the tokens after the batch's decodes, whose rows alone `queries` has.

        A head's V is its matrix of `values` times the latent, and its K the transpose of its `absorbed_keys` times the
        latent, followed by the rest of the cached row. Returns (tokens, query heads * a value's size).
        """
