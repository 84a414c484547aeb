"""The dense MLP. Each rank has a share of its width."""

from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Backend, Matrix
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import MlpSpec
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class Mlp(Generic[Array]):
    backend: Backend[Array]
    spec: MlpSpec
    up: Matrix[Array]
    """In a gated MLP, the gate's outputs come first."""
    down: Matrix[Array]

    def __call__(self, x: Array) -> Array:
        hidden = self.backend.activate(self.up.multiply(x), self.spec.activation, self.spec.is_gated)
        return self.down.multiply(hidden)


def load_mlp(shard: Shard[Array], spec: MlpSpec, prefix: str) -> Mlp[Array]:
    names = ("gate_proj", "up_proj") if spec.is_gated else ("up_proj",)
    up = shard.column_parallel({f"{prefix}.{name}": spec.size for name in names}, has_bias=spec.has_bias)
    down = shard.row_parallel(f"{prefix}.down_proj", spec.size, has_bias=spec.has_bias)
    return Mlp(shard.backend, spec, up, down)
