"""A decoder layer, in two halves, and the choice of the code that runs each of its specs.

The residual is added to in place, and late: a half returns its `update`, and the next norm adds that in the same
kernel that normalizes.
"""

from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.models.layers.attention import PagedAttention, load_attention, load_attention_output
from transom.services.models.layers.mla import Mla, load_mla, load_mla_output
from transom.services.models.layers.mlp import load_mlp
from transom.services.models.layers.moe import load_moe
from transom.services.models.layers.projection import Normalized, all_reduced, load_norm
from transom.services.models.layers.rope import RopeTables
from transom.services.models.layers.specs import AttentionSpec, LayerSpec, MlaSpec, MlpSpec, MoeSpec, NormSpec
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class LayerFront(Generic[Array]):
    """The half of a layer that writes and reads the KV cache, and so mixes tokens."""

    group: int
    norm: Norm[Array]
    attention: PagedAttention[Array] | Mla[Array]


@dataclass(frozen=True)
class LayerTail(Generic[Array]):
    """The half of a layer that treats each token on its own. The layer's own KV does not depend on it."""

    backend: Backend[Array]
    attention_output: Projection[Array]
    mlp_norm: Norm[Array]
    mlp: Projection[Array]

    def __call__(self, residual: Array, attended: Array) -> Array:
        """Add attention's output to the residual, and return the MLP's."""
        update = self.attention_output(attended)
        return self.mlp(self.backend.norm(residual, self.mlp_norm, update))


def load_front(
    shard: Shard[Array], spec: LayerSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]
) -> LayerFront[Array]:
    norm = load_norm(shard, spec.attention_norm, f"{prefix}.attention_norm", shard.hidden_size)
    match spec.attention:
        case AttentionSpec():
            return LayerFront(
                slot.group, norm, load_attention(shard, spec.attention, f"{prefix}.self_attn", slot, ropes)
            )
        case MlaSpec():
            return LayerFront(slot.group, norm, load_mla(shard, spec.attention, f"{prefix}.self_attn", slot, ropes))


def load_tail(shard: Shard[Array], spec: LayerSpec, prefix: str) -> LayerTail[Array]:
    output = _load_attention_output(shard, spec.attention, f"{prefix}.self_attn")
    mlp = _load_mlp(shard, spec.mlp, f"{prefix}.mlp")
    return LayerTail(
        backend=shard.backend,
        attention_output=_completed(shard, output, spec.attention_output_norm, f"{prefix}.attention_output_norm"),
        mlp_norm=load_norm(shard, spec.mlp_norm, f"{prefix}.mlp_norm", shard.hidden_size),
        mlp=_completed(shard, mlp, spec.mlp_output_norm, f"{prefix}.mlp_output_norm"),
    )


def _load_attention_output(shard: Shard[Array], spec: AttentionSpec | MlaSpec, prefix: str) -> Projection[Array]:
    if isinstance(spec, MlaSpec):
        return load_mla_output(shard, spec, prefix)
    return load_attention_output(shard, spec, prefix)


def _load_mlp(shard: Shard[Array], spec: MlpSpec | MoeSpec, prefix: str) -> Projection[Array]:
    match spec:
        case MlpSpec():
            return load_mlp(shard, spec, prefix)
        case MoeSpec():
            return load_moe(shard, spec, prefix)


def _completed(
    shard: Shard[Array], row_parallel: Projection[Array], norm: NormSpec | None, norm_name: str
) -> Projection[Array]:
    """Add what comes between a projection and the residual: the all-reduce, and then the norm if there is one."""
    projection = all_reduced(shard, row_parallel)
    if norm is None:
        return projection
    return Normalized(shard.backend, projection, load_norm(shard, norm, norm_name, shard.hidden_size))
