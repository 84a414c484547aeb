"""Copies one rank's shard of a checkpoint's tensors into a backend's matrices."""

from dataclasses import dataclass, field, replace
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.kernels.quantization.kv_format import KvFormat, NarrowKv
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.loading.cuts import Adapting
from transom.services.models.loading.kv_scales import read_kv_scales, skip_kv_scales
from transom.services.models.loading.projections import Projection, adaptable, load_projection
from transom.services.models.loading.quantized import open_matrix
from transom.services.models.loading.stored import StoredMatrix
from transom.services.models.loading.weights import Weights
from transom.services.models.mesh import Mesh
from transom.services.models.quantization.matrices import MatrixRole, rounded_format
from transom.services.models.ranks import Ranks


@dataclass(frozen=True)
class Shard(Generic[Array]):
    """What layers load their weights through. A `unit` is a run of elements that stays on one rank, such as a head."""

    weights: Weights
    backend: Backend[Array]
    dtype: torch.dtype
    ranks: Ranks
    """Those that split the weights which are loaded through it."""
    hidden_size: int
    tokens_per_block: int
    kv_element: NarrowKv | None = None
    """Set if the pool holds 8-bit KV."""
    round_to: str | None = None
    """The value of --quantization."""
    mesh: Mesh = field(default_factory=Mesh)
    has_whole_experts: bool = False
    """The value of --enable-expert-parallel."""
    exchange: ExpertExchange | None = None
    """Set if the experts are dealt among several replicas."""
    adapters: Adapting | None = None
    """Set while a decoder loads whose projections LoRA adapters may change."""
    most_decode_rows: int = 0
    """Only on a worker that verifies drafts: the most rows that a step's streams have, with their drafts."""

    @property
    def for_mixers(self) -> "Shard[Array]":
        """Context ranks split a mixer's positions, and have the same heads of it."""
        return self if self.mesh.context.count == 1 else replace(self, ranks=self.mesh.tensor)

    def open(self, name: str, outputs: int, inputs: int) -> StoredMatrix:
        return open_matrix(self.weights, name, outputs, inputs).named(name, outputs, inputs)

    def rounded(self, stored: StoredMatrix, role: MatrixRole) -> StoredMatrix:
        """Apply --quantization. Columns are cut after it, so that the weights do not depend on the number of ranks."""
        return stored.rounded(rounded_format(self.round_to, role))

    def fuse(self, parts: list[StoredMatrix], biases: list[Tensor]) -> Projection[Array]:
        """Load matrices of one input, as `load_projection` does."""
        return load_projection(self.backend, parts, biases, self.adapters)

    def wide(
        self, parts: list[StoredMatrix], bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Projection[Array]:
        """Fuse matrices that are never quantized in memory."""
        unpacked = [part.unpacked() for part in parts]
        matrix = self.backend.matrix([part.read() for part in unpacked], bias, dtype)
        return adaptable(matrix.multiply, unpacked, self.adapters)

    def project(self, stored: StoredMatrix, bias: Tensor | None = None) -> Projection[Array]:
        """Load a matrix of the attention, or some of its rows."""
        return self.fuse([self.rounded(stored, "attention")], [] if bias is None else [bias])

    def row_parallel(self, name: str, units: int, unit_size: int, has_bias: bool) -> Projection[Array]:
        """Load attention's matrix into the hidden state, with this rank's share of the inputs.

        Products need an all-reduce.
        """
        stored = self.rounded(self.open(name, self.hidden_size, units * unit_size), "attention")
        biases = self.row_parallel_biases(f"{name}.bias", self.hidden_size) if has_bias else []
        projection = self.fuse([stored.take_columns(self.ranks.share(units, unit_size))], biases)
        if stored.order is None or self.ranks.count == 1:
            return projection
        # With act-order a group has columns of all ranks' heads. To keep groups whole, every rank gets all inputs.
        return lambda x: projection(self._all_gathered(x))

    def _all_gathered(self, x: Array) -> Array:
        return self.backend.array(torch.cat(list(self.ranks.all_gather(self.backend.tensor(x))), dim=1))

    def row_parallel_biases(self, name: str, *shape: int) -> list[Tensor]:
        """Only the first rank gets the bias, so that the all-reduce adds it once."""
        bias = self.vector(name, *shape)
        return [bias] if self.ranks.index == 0 else []

    def kv_format(self, head_size: int, wide_tail: int = 0) -> KvFormat | None:
        """How a layer's rows lie in a pool of 8-bit KV. None if the pool is wide."""
        return None if self.kv_element is None else KvFormat(self.kv_element, head_size, wide_tail)

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """The checkpoint's scales for K and V, if it has them and the pool is of the type that they are for."""
        skip_kv_scales(self.weights, attention)
        if self.kv_element == "fp8" and self.weights.quantization.has_fp8_kv_scales:
            return read_kv_scales(self.weights, attention)
        return None

    def vector(self, name: str, *shape: int) -> Tensor:
        """Copy a small tensor as float32, after rounding it to the model's dtype."""
        return self.weights.read(name, *shape).to(self.dtype, copy=True).float()
