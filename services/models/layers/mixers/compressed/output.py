"""The grouped output projection: a matrix for each group of heads, and then one for all their outputs together.

A rank has the groups that its heads are in. With more ranks than groups it has some inputs of one group's matrix, and
so makes one term of that group's output. The second matrix is linear, so the usual all-reduce adds those terms too.
"""

from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import CompressedAttentionSpec
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.stored import StoredMatrix


@dataclass(frozen=True)
class GroupedOutput(Generic[Array]):
    backend: Backend[Array]
    groups: list[Projection[Array]]
    together: Projection[Array]

    def __call__(self, x: Array) -> Array:
        if len(self.groups) == 1:
            return self.together(self.groups[0](x))
        parts = self.backend.split(x, len(self.groups))
        outputs = [project(part) for project, part in zip(self.groups, parts, strict=True)]
        return self.together(self.backend.concatenate(outputs))


def load_grouped_output(shard: Shard[Array], spec: CompressedAttentionSpec, prefix: str) -> Projection[Array]:
    all_outputs = spec.output_groups * spec.output_rank
    own_outputs = shard.ranks.share(spec.output_groups, spec.output_rank)
    own_inputs = _own_inputs_of_a_group(shard, spec)

    stacked = shard.open(f"{prefix}.wo_a", all_outputs, spec.group_inputs)
    groups = []
    for first in range(own_outputs.start, own_outputs.stop, spec.output_rank):
        group = stacked.take_rows(slice(first, first + spec.output_rank))
        groups.append(_load_columns(shard, group, own_inputs, spec.group_inputs))
    together = shard.open(f"{prefix}.wo_b", shard.hidden_size, all_outputs)
    return GroupedOutput(shard.backend, groups, _load_columns(shard, together, own_outputs, all_outputs))


def _own_inputs_of_a_group(shard: Shard[Array], spec: CompressedAttentionSpec) -> slice:
    of_all_groups = shard.ranks.share(spec.query_heads, spec.head_size)
    first = of_all_groups.start % spec.group_inputs
    return slice(first, first + min(of_all_groups.stop - of_all_groups.start, spec.group_inputs))


def _load_columns(shard: Shard[Array], stored: StoredMatrix, columns: slice, inputs: int) -> Projection[Array]:
    stored = shard.rounded(stored, "attention")
    if columns == slice(0, inputs):
        return shard.fuse([stored], [])
    # With act-order, the columns that share a scale belong to several ranks. So the cut cannot stay packed.
    in_order = stored if stored.order is None else stored.unpacked()
    return shard.fuse([in_order.take_columns(columns)], [])
