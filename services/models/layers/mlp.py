"""The dense MLP. Each rank has a share of its width."""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import MlpSpec
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.stored import StoredMatrix
from transom.services.models.quantization.matrices import packed_mlp_share


@dataclass(frozen=True)
class Mlp(Generic[Array]):
    backend: Backend[Array]
    spec: MlpSpec
    up: Projection[Array]
    """In a gated MLP, the gate's outputs come first."""
    down: Projection[Array]

    def __call__(self, x: Array) -> Array:
        spec = self.spec
        hidden = self.backend.activate(self.up(x), spec.activation, spec.is_gated, spec.activation_limit)
        return self.down(hidden)


class MlpShare(NamedTuple):
    """One rank's cuts of an MLP's matrices."""

    up: list[StoredMatrix]
    down: StoredMatrix
    own: slice | Tensor
    """Which of the MLP's width they have."""


def load_mlp(shard: Shard[Array], spec: MlpSpec, prefix: str) -> Mlp[Array]:
    whole_up = [shard.open(f"{prefix}.{name}", spec.size, shard.hidden_size) for name in spec.up_names]
    whole_down = shard.open(f"{prefix}.down_proj", shard.hidden_size, spec.size)
    parts, down, own = share_mlp(shard, whole_up, whole_down, spec.size)
    up_biases = []
    down_biases = []
    if spec.has_bias:
        up_biases = [shard.vector(f"{prefix}.{name}.bias", spec.size)[own] for name in spec.up_names]
        down_biases = shard.row_parallel_biases(f"{prefix}.down_proj.bias", shard.hidden_size)
    up = shard.fuse(parts, up_biases)
    return Mlp(shard.backend, spec, up, shard.fuse([down], down_biases))


def share_mlp(shard: Shard[Array], up: list[StoredMatrix], down: StoredMatrix, width: int) -> MlpShare:
    down = shard.rounded(down, "mlp")
    columns = shard.ranks.share(width)
    # This goes by the model and not by the matrix, since a layer's experts must have one shape even if some are wide.
    if shard.round_to or shard.weights.quantization.rules:
        columns = packed_mlp_share(width, shard.ranks.index, shard.ranks.count) or columns
    cut = down.take_columns(columns)
    # With act-order, the up projection makes its outputs in the order of the cut's columns, so no step reorders them.
    own = columns if cut.order is None else cut.order
    return MlpShare([shard.rounded(part.take_rows(own), "mlp") for part in up], replace(cut, order=None), own)
